"""What became of each tensor between two checkpoints."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import State
from initaudit.model.keys import match_keys
from initaudit.model.tensor import ArrayTensor, Tensor
from initaudit.statistics.relation import MOSTLY_KEPT, Relation, relate
from initaudit.statistics.scan import Progress
from initaudit.statistics.threads import run_all

#: In a small tensor, chance explains much more correlation than this, but so does training.
NOTHING_KEPT = 0.2


class Fate(StrEnum):
    ADDED = auto()
    LOST = auto()
    RESHAPED = auto()
    UNCHANGED = auto()
    RESCALED = auto()
    REDRAWN = auto()
    UPDATED = auto()


class TensorChange(NamedTuple):
    name: str
    fate: Fate
    #: For a rescaled tensor, new over old.
    factor: float | None = None
    #: Its name in the earlier checkpoint, and whether it was trained there.
    earlier_name: str | None = None
    was_trained: bool = False


class Changes(NamedTuple):
    #: The earlier checkpoint.
    path: str
    tensors: list[TensorChange]
    was_trained: bool = False


def _by_source_name(facts: Facts) -> dict[str, str]:
    """An ONNX export numbers some of its keys, and differently each time."""
    found: dict[str, str] = {}
    for key in facts.tensors:
        name = facts.model.source_names.get(key, key)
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


def compare(old: Facts, new: Facts, progress: Progress) -> Changes:
    old_keys, new_keys = _by_source_name(old), _by_source_name(new)
    earlier = {new_keys[now]: old_keys[was] for now, was in match_keys(new_keys, old_keys).items()}
    pairs = {name: (old.tensors[was], new.tensors[name]) for name, was in earlier.items()}
    exported = (old.model.format == "onnx") != (new.model.format == "onnx")
    relations = _relations(pairs, exported, progress)
    kept = (relations[layer.name].correlation for layer in new.layers if layer.name in relations)
    brief = any(correlation > MOSTLY_KEPT for correlation in kept)

    def change(name: str) -> TensorChange:
        if name not in earlier:
            return TensorChange(name, Fate.ADDED)
        kind, correlation, factor = relations[name]
        was_trained = old.states[earlier[name]] is State.TRAINED
        if kind == "unrelated":
            # Long training forgets old values too, but not while other layers keep theirs.
            replaced = brief and was_trained and correlation < NOTHING_KEPT
            learned = new.states[name] in (State.TRAINED, State.UNKNOWN)
            kind = Fate.UPDATED if learned and not replaced else Fate.REDRAWN
        return TensorChange(name, Fate(kind), factor, earlier[name], was_trained)

    matched = set(earlier.values())
    lost = [TensorChange(name, Fate.LOST) for name in old.tensors if name not in matched]
    return Changes(
        old.model.path,
        [*map(change, new.tensors), *lost],
        old.state in (State.TRAINED, State.MIXED),
    )
