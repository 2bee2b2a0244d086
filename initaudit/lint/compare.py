"""What became of each tensor between two checkpoints, and what that says about the training."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from initaudit.analysis.reparametrized import fold
from initaudit.lint.findings import Finding, Severity
from initaudit.lint.registry_pages import OVERWRITTEN, UNCHANGED
from initaudit.lint.result import Result
from initaudit.model.keys import match_keys
from initaudit.model.network import Model
from initaudit.model.tensor import ArrayTensor, Tensor
from initaudit.settings.baseline import keys, unknown
from initaudit.statistics.relation import MOSTLY_KEPT, Relation, relate
from initaudit.statistics.scan import Progress
from initaudit.statistics.threads import run_all

#: In a small tensor, chance explains much more correlation than this, but so does training.
NOTHING_KEPT = 0.2


class TensorChange(NamedTuple):
    name: str
    #: "added", "lost", "reshaped", "unchanged", "rescaled", "redrawn" or "updated".
    kind: str
    #: Of a rescaled tensor: new over old.
    factor: float | None = None


class Comparison(NamedTuple):
    #: The earlier checkpoint.
    path: str
    tensors: list[TensorChange]
    #: Findings that name a tensor which the same rule did not name before, and the reverse.
    new: list[Finding]
    resolved: list[Finding]


def _trained(result: Result) -> Callable[[str], bool]:
    """A bias is as trained as the weight beside it; a tensor with none, as the model."""
    states = {layer.name.rpartition(".")[0]: layer.state for layer in result.layers}
    states |= {layer.name: layer.state for layer in result.layers}
    return lambda name: (
        (states.get(name) or states.get(name.rpartition(".")[0], result.state))
        in ("trained", "mixed")
    )


def _by_source_name(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """An ONNX export numbers some of its keys, and differently each time."""
    found: dict[str, str] = {}
    for key in tensors:
        name = model.source_names.get(key, key)
        found[key if name in found else name] = key
    return found


def _relations(
    pairs: Mapping[str, tuple[Tensor, Tensor]], exported: bool, progress: Progress
) -> dict[str, Relation]:
    """If only one side is ``exported`` to ONNX, it may hold a matrix transposed."""
    found: dict[str, Relation] = {}
    done, total = 0, sum(new.size for _, new in pairs.values())

    def examine(name: str) -> None:
        nonlocal done
        old, new = pairs[name]
        ways = [relate(old, new)]
        transposable = exported and len(old.shape) == 2 and old.shape[::-1] == new.shape
        if transposable and ways[0].correlation < MOSTLY_KEPT:
            ways.append(relate(ArrayTensor(old.read().T.copy(), old.dtype), new))
        found[name] = max(ways, key=lambda way: (way.kind != "reshaped", way.correlation))
        done += new.size
        progress(done, total)

    run_all(examine, sorted(pairs, key=lambda name: -pairs[name][1].size))
    return found


def _news(before: list[Finding], after: list[Finding]) -> tuple[list[Finding], list[Finding]]:
    """The findings that appeared or grew worse, and those that are gone."""
    appeared = []
    for level in reversed(Severity):
        as_bad = keys(finding for finding in before if finding.severity >= level)
        appeared += unknown([finding for finding in after if finding.severity == level], as_bad)
    remaining = keys(after)
    return appeared, [finding for finding in before if remaining.isdisjoint(keys([finding]))]


def _findings(
    changes: list[TensorChange], was_trained: Callable[[str], bool], after: Result, path: str
) -> Iterator[Finding]:
    kinds = {change.name: change.kind for change in changes}
    layers = [layer.name for layer in after.layers]

    lost = [name for name in layers if kinds.get(name) == "redrawn" and was_trained(name)]
    if lost:
        only_head = {layer.name for layer in after.layers if layer.role == "head"}.issuperset(lost)
        yield Finding(
            OVERWRITTEN,
            Severity.NOTE if only_head else Severity.WARNING,
            tuple(lost),
            f"Trained in {path}, and now unrelated to those values: "
            + ("a new last layer, as in transfer learning." if only_head else "that work is lost."),
            unfixable="the trained values are only in the earlier checkpoint",
        )

    if moved := sum(kinds.get(name) == "updated" for name in layers):
        still = [
            layer
            for layer in after.layers
            if kinds.get(layer.name) in ("unchanged", "rescaled") and layer.state != "structured"
        ]
        for frozen, severity, meaning in (
            (False, Severity.WARNING, "These are still the initial values, which never trained."),
            (True, Severity.NOTE, "These were trained before, so they may be frozen on purpose."),
        ):
            if names := tuple(layer.name for layer in still if was_trained(layer.name) == frozen):
                message = f"No update since {path}, in which time {moved} of {len(layers)} layers"
                yield Finding(UNCHANGED, severity, names, f"{message} trained. {meaning}")


def compare(
    old: Model, before: Result, new: Model, after: Result, progress: Progress
) -> tuple[Comparison, list[Finding]]:
    """The differences between two audited models, and the findings that only they show."""
    old_tensors, new_tensors = fold(old.tensors), fold(new.tensors)
    old_keys, new_keys = _by_source_name(old, old_tensors), _by_source_name(new, new_tensors)
    earlier = {new_keys[now]: old_keys[was] for now, was in match_keys(new_keys, old_keys).items()}
    pairs = {name: (old_tensors[was], new_tensors[name]) for name, was in earlier.items()}
    relations = _relations(pairs, (old.format == "onnx") != (new.format == "onnx"), progress)

    trained_before, looks_trained = _trained(before), _trained(after)
    kept = (relations[layer.name].correlation for layer in after.layers if layer.name in relations)
    brief = any(correlation > MOSTLY_KEPT for correlation in kept)

    def was_trained(name: str) -> bool:
        return trained_before(earlier[name])

    def change(name: str) -> TensorChange:
        kind, correlation, factor = relations.get(name, Relation("added", 0.0))
        if kind == "unrelated":
            # Long training forgets old values too, but not while other layers keep theirs.
            replaced = brief and was_trained(name) and correlation < NOTHING_KEPT
            kind = "redrawn" if replaced or not looks_trained(name) else "updated"
        return TensorChange(name, kind, factor)

    later = {was: name for name, was in earlier.items()}
    changes = [change(name) for name in new_tensors]
    changes += [TensorChange(name, "lost") for name in old_tensors if name not in later]
    renamed = [
        finding._replace(tensors=tuple(later.get(name, name) for name in finding.tensors))
        for finding in before.findings
    ]
    comparison = Comparison(before.path, changes, *_news(renamed, after.findings))
    return comparison, list(_findings(changes, was_trained, after, before.path))
