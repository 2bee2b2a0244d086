"""What became of each tensor between two checkpoints, from every value of both."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from initaudit.analysis.scan import Progress
from initaudit.analysis.threads import run_all
from initaudit.lint.baseline import keys, unknown
from initaudit.lint.compare_pages import OVERWRITTEN, UNCHANGED
from initaudit.lint.findings import Finding, Severity
from initaudit.lint.result import Result
from initaudit.model.dtypes import Array
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor

#: The correlation of two independent draws of n values has a std of 1 / sqrt(n).
CHANCE_SIGMAS = 5.0
#: With fewer values, being a multiple of the old ones may be chance.
FEWEST_FOR_A_FACTOR = 4
#: Three float64 copies of this many values stay in the cache.
_CHUNK = 1 << 15
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")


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


def _side_by_side(old: Tensor, new: Tensor) -> Iterator[tuple[Array, Array]]:
    size = min(old.chunk_size, new.chunk_size)
    for a, b in zip(old.chunks(0, old.size, size), new.chunks(0, new.size, size), strict=True):
        a, b = old.to_host(a), new.to_host(b)
        for start in range(0, len(a), _CHUNK):
            yield a[start : start + _CHUNK], b[start : start + _CHUNK]


def _is_multiple(old: Tensor, new: Tensor, factor: float, roundings: float) -> bool:
    """Whether each new value is the old one times the factor, to within so many roundings."""
    relative = roundings * max(old.dtype.eps, new.dtype.eps)
    floor = roundings * max(old.dtype.smallest * abs(factor), new.dtype.smallest)
    return all(
        np.array_equal(factor * a, b) or np.allclose(factor * a, b, relative, floor, equal_nan=True)
        for a, b in _side_by_side(old, new)
    )


def _fit(old: Tensor, new: Tensor) -> tuple[float, float]:
    """The least-squares factor from old to new, and their correlation; NaN if a value is."""
    sums = np.zeros(5)
    for narrow_a, narrow_b in _side_by_side(old, new):
        a, b = narrow_a.astype(np.float64), narrow_b.astype(np.float64)
        sums += a.sum(), b.sum(), a @ a, b @ b, a @ b
    a, b, aa, bb, ab = sums / old.size
    spread = np.sqrt(np.maximum(aa - a * a, 0)) * np.sqrt(np.maximum(bb - b * b, 0))
    return float(ab / aa), float((ab - a * b) / spread) if spread else 0.0


def _change(name: str, old: Tensor, new: Tensor, looks_trained: bool) -> TensorChange:
    if old.shape != new.shape:
        return TensorChange(name, "reshaped")
    if old.unexpanded().shape == new.unexpanded().shape:
        old, new = old.unexpanded(), new.unexpanded()
    with np.errstate(all="ignore"):
        # A cast to another type rounds once; within one type, unchanged means equal.
        if _is_multiple(old, new, 1.0, roundings=old.dtype != new.dtype):
            return TensorChange(name, "unchanged")
        factor, correlation = _fit(old, new)
        # Weight decay rounds at each step, so float32 gets more room than one rescaling needs.
        roundings = 2 if min(old.dtype.itemsize, new.dtype.itemsize) < 4 else 64
        could_be = old.size >= FEWEST_FOR_A_FACTOR and 0 < abs(factor) < math.inf
        # A few steps move half-precision values by less than their rounding, too.
        could_be &= roundings > 2 or abs(factor - 1) > max(old.dtype.eps, new.dtype.eps)
        if could_be and _is_multiple(old, new, factor, roundings):
            return TensorChange(name, "rescaled", factor)
    # Long training forgets the initial draw too, so the new values must also look untrained.
    unrelated = correlation < min(0.9, CHANCE_SIGMAS / math.sqrt(old.size))
    return TensorChange(name, "redrawn" if unrelated and not looks_trained else "updated")


def _trained(result: Result) -> Callable[[str], bool]:
    """A bias is as trained as the weight beside it; a tensor with none, as the model."""
    states = {layer.name.rpartition(".")[0]: layer.state for layer in result.layers}
    states |= {layer.name: layer.state for layer in result.layers}
    return lambda name: (
        (states.get(name) or states.get(name.rpartition(".")[0], result.state))
        in ("trained", "mixed")
    )


def _counterparts(old: Model, new: Model) -> dict[str, str]:
    """New name to old name. Wrappers such as DDP add to a key, and ONNX exports number theirs."""

    def plain(model: Model, name: str) -> str:
        return _WRAPPERS.sub("", model.source_names.get(name, name))

    by_plain = {plain(old, name): name for name in old.tensors}
    found = {name: by_plain.get(plain(new, name), name) for name in new.tensors}
    found |= {n: n for n in new.tensors if n in old.tensors and n not in new.source_names}
    return {name: earlier for name, earlier in found.items() if earlier in old.tensors}


def _findings(
    changes: list[TensorChange], was_trained: Callable[[str], bool], after: Result, path: str
) -> Iterator[Finding]:
    kinds = {change.name: change.kind for change in changes}
    layers = [layer.name for layer in after.layers]

    lost = [name for name in layers if kinds.get(name) == "redrawn" and was_trained(name)]
    if lost:
        only_head = lost == layers[-1:]
        yield Finding(
            OVERWRITTEN,
            Severity.NOTE if only_head else Severity.WARNING,
            tuple(lost),
            f"Trained in {path}, and now unrelated to those values and untrained: "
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
    earlier, looks_trained = _counterparts(old, new), _trained(after)

    found = {name: TensorChange(name, "added") for name in new.tensors}
    done, total = 0, sum(new.tensors[name].size for name in earlier)

    def examine(name: str) -> None:
        nonlocal done
        tensor = new.tensors[name]
        found[name] = _change(name, old.tensors[earlier[name]], tensor, looks_trained(name))
        done += tensor.size
        progress(done, total)

    run_all(examine, sorted(earlier, key=lambda name: -new.tensors[name].size))
    changes = list(found.values())
    later = {was: name for name, was in earlier.items()}
    changes += [TensorChange(name, "lost") for name in old.tensors if name not in later]

    renamed = [
        f._replace(tensors=tuple(later.get(t, t) for t in f.tensors)) for f in before.findings
    ]
    appeared = unknown(after.findings, keys(renamed))
    # A finding that grew worse is news too.
    for level in (Severity.WARNING, Severity.ERROR):
        as_bad = keys(finding for finding in renamed if finding.severity >= level)
        worse = unknown([f for f in after.findings if f.severity == level], as_bad)
        appeared += [finding for finding in worse if finding not in appeared]
    remaining = keys(after.findings)
    resolved = [finding for finding in renamed if remaining.isdisjoint(keys([finding]))]
    was_trained = _trained(before)
    extra = _findings(changes, lambda name: was_trained(earlier[name]), after, before.path)
    return Comparison(before.path, changes, appeared, resolved), list(extra)
