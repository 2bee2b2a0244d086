"""Fresh, trained or unknown: for each layer, each vector and the model.

A tensor is *fresh* only if an initializer explains it with nothing left over, and *trained* only if
the model shows training. The rest is *unknown*: it is judged as if fresh, but never repaired.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property

from initaudit.analysis.alignment import alignment
from initaudit.analysis.evidence import (
    Evidence,
    is_continuous,
    read_vector,
    sharp_edge,
    unlike_a_draw,
)
from initaudit.analysis.layers import TESTABLE_SIZE, Kind, Role, State, VectorRole, Weights
from initaudit.analysis.placement import Placement
from initaudit.analysis.schemes import closest_scheme, tolerance
from initaudit.model.dtypes import FLOAT16
from initaudit.statistics.distribution import SIGMAS, Distribution
from initaudit.statistics.summary import Stats

#: From this size on, a well trained matrix does not pass the tests of a draw.
CONCLUSIVE_SIZE = 2048
#: Orthogonal rows, rounded to bfloat16, still have a spread below this over their number.
EXACTLY_EQUAL = 1e-4
_BY_VALUES = {
    Distribution.GARBAGE: State.CORRUPT,
    Distribution.CONSTANT: State.CONSTANT,
    Distribution.STRUCTURED: State.STRUCTURED,
}


class Training:
    """Weighs the evidence of one model. ``steps`` is an optimizer's count, if the file has one."""

    def __init__(
        self,
        layers: Sequence[Weights],
        placement: Placement,
        stats: Mapping[str, Stats],
        steps: int | None,
    ) -> None:
        self._layers, self._placement, self._stats, self._steps = layers, placement, stats, steps
        self._vectors = placement.vectors
        self._owners = {name: layer for layer in layers for name in layer.biases}
        found = {name: read_vector(stats[name], self._owners.get(name)) for name in self._vectors}
        self._evidence = {name: evidence for name, evidence in found.items() if evidence}
        self._in_order = sorted(self._evidence, key=lambda name: self._vectors[name].node)
        self._tested = [layer for layer in layers if layer.tensor.size >= TESTABLE_SIZE]
        self._unlike = {layer for layer in layers if unlike_a_draw(layer)}

    def _vectors_beside(self, layer: Weights) -> list[str]:
        """A layer's biases, or else the next vector after it."""
        if own := [name for name in layer.biases if name in self._evidence]:
            return own
        if layer.node is None or not self._in_order:
            return []
        index = bisect_left(self._in_order, layer.node, key=lambda name: self._vectors[name].node)
        return [self._in_order[min(index, len(self._in_order) - 1)]]

    def _beside(self, layer: Weights) -> set[Evidence]:
        return {self._evidence[name] for name in self._vectors_beside(layer)}

    def _count(self, evidence: Evidence) -> int:
        return sum(found is evidence for found in self._evidence.values())

    @cached_property
    def shown(self) -> bool:
        """Whether the model, or a large part of it, has been trained."""
        failed = [x for x in self._tested if x in self._unlike]
        failed = [x for x in failed if x.distribution is not Distribution.PATCHY]
        if sum(Evidence.OTHER in self._beside(layer) for layer in failed) > 1:
            return True
        others = self._count(Evidence.OTHER)
        moved = {name for name, evidence in self._evidence.items() if evidence is Evidence.OTHER}
        # No initializer draws both the gain and the shift of one norm, and leaves the others exact.
        if failed and any(self._vectors[name].partner in moved for name in moved):
            return True
        if self._count(Evidence.EXACT) > others:
            return self._is_thorough and alignment(self._layers, self._placement) > SIGMAS
        if self._steps or any(map(self._has_seen_data, self._evidence)):
            return True
        blurred = any(sharp_edge(layer) is False for layer in failed)
        if (others or blurred) and 4 * len(failed) > len(self._tested):
            return True
        untouched = any(sharp_edge(layer) for layer in self._layers[-1:]) and not others
        return not untouched and alignment(self._layers, self._placement) > SIGMAS

    def _running_variance(self, name: str) -> Stats | None:
        return self._stats.get(name.rpartition(".")[0] + ".running_var")

    def _has_seen_data(self, name: str) -> bool:
        """Whether it is a batch norm's shift that moved, as did the running statistics."""
        if self._vectors[name].role is not VectorRole.SHIFT:
            return False
        running = self._running_variance(name)
        return self._evidence[name] is Evidence.OTHER and bool(running and not running.constant)

    @cached_property
    def _usual_std(self) -> float:
        return sorted([0.0, *(x.stats.std for x in self._layers)])[(len(self._layers) + 1) // 2]

    def _is_explained(self, name: str) -> bool:
        """Whether an initializer explains this vector, in a model that shows no training."""
        if self._evidence.get(name) is not Evidence.OTHER:
            return True
        vector, stats, layer = self._vectors[name], self._stats[name], self._owners.get(name)
        running = self._running_variance(name)
        # Training would have moved a norm's shift and running statistics, and blurred an edge.
        if self._evidence.get(vector.partner or "") is Evidence.EXACT or (
            running and running.constant
        ):
            return True
        if layer and (layer in self._unlike or sharp_edge(layer)):
            return layer not in self._unlike
        distance = stats.std if vector.role is VectorRole.SCALE else stats.rms
        if vector.role is VectorRole.GAIN:
            ends_branch = self._placement.topology.ahead[vector.node].ends is not None
            distance = math.hypot(stats.std, 0 if ends_branch else stats.mean + vector.offset - 1)
        # Weights that training moved by their own size would no longer look random, and a
        # change below the rounding of half precision is nothing learned.
        size = layer.stats.std if layer else self._usual_std
        return not FLOAT16.eps * size < distance < size * math.exp(-tolerance(stats.size))

    @cached_property
    def _unexplained(self) -> set[str]:
        return {name for name in self._evidence if not self._is_explained(name)}

    @cached_property
    def _all_in_doubt(self) -> bool:
        return len(self._unexplained) >= max(self._count(Evidence.EXACT), 1)

    @cached_property
    def _is_thorough(self) -> bool:
        """Whether training went far enough to show in any large matrix that took part."""
        body = [layer for layer in self._tested if layer.role is not Role.ADAPTER]
        return 2 * sum(
            x in self._unlike and x.distribution is not Distribution.RANDOM for x in body
        ) > len(body)

    @cached_property
    def _last_trained_node(self) -> int:
        """The node up to which a sharp edge proves nothing, as a few steps leave most edges so."""
        if self._is_thorough or self._count(Evidence.EXACT):
            return -1
        moved = (n for n, evidence in self._evidence.items() if evidence is Evidence.OTHER)
        return max(
            [-1, *(self._vectors[n].node for n in moved), *(x.node or 0 for x in self._unlike)]
        )

    def _took_no_part(self, layer: Weights) -> bool:
        """Whether a layer is provably as it was drawn, in a model that shows training."""
        beside, first = self._beside(layer), layer.part_stats[0]
        if (layer.biases and Evidence.OTHER in beside) or not is_continuous(layer):
            return False
        if layer.distribution is Distribution.ORTHOGONAL:
            spreads = (min(x.rows.spread, x.columns.spread) * x.side for x in layer.matrices)
            return max(spreads, default=0) < EXACTLY_EQUAL
        if layer.biases and beside == {Evidence.EXACT}:
            return layer not in self._unlike or layer.distribution is Distribution.PATCHY
        if layer in self._unlike or layer.distribution is not Distribution.RANDOM:
            return False
        sharp = bool(sharp_edge(layer)) and (layer.node or 0) > self._last_trained_node
        if layer.role is Role.ADAPTER:
            return sharp or self._is_thorough
        if first.size < CONCLUSIVE_SIZE:
            convinced = self._is_thorough or layer.role is Role.HEAD
            return sharp and convinced and closest_scheme(layer) is not None
        spreads = (self._stats[name].std for name in self._vectors_beside(layer))
        # Weights that had moved as far as the norm beside them would no longer look random.
        outrun = max(spreads, default=0.0) > layer.stats.std
        convinced = self._is_thorough or outrun or beside == {Evidence.EXACT}
        return sharp or (convinced and not layer.biases and closest_scheme(layer) is not None)

    def of_layer(self, layer: Weights, declared: State | None) -> State:
        """The user's word settles all but what the values show beyond doubt."""
        if state := _BY_VALUES.get(layer.distribution):
            return state
        unlike, beside = layer in self._unlike, self._beside(layer)
        shown = self.shown and not self._took_no_part(layer)
        trained = declared is State.TRAINED if declared else shown
        if layer.distribution in (Distribution.NON_FINITE, Distribution.PATCHY):
            # What is left of trained values is worth keeping.
            return State.TRAINED if trained and layer.stats.std else State.CORRUPT
        if declared:
            return declared
        if trained or (
            layer.distribution is Distribution.IRREGULAR and layer.kind is Kind.EMBEDDING
        ):
            return State.TRAINED
        untouched = bool(layer.biases) and Evidence.OTHER not in beside
        # A head can be fitted by itself, in closed form, which leaves its bias alone.
        if unlike and (layer.role is Role.HEAD or not untouched):
            return State.UNKNOWN
        if self.shown or (untouched and beside == {Evidence.EXACT}):
            return State.FRESH
        doubted = self._all_in_doubt or not self._unexplained.isdisjoint(layer.biases)
        return State.UNKNOWN if doubted else State.FRESH

    def of_vector(self, name: str, owner: State | None, model: State) -> State:
        """``owner`` is the state of the layer that a bias belongs to."""
        evidence = self._evidence.get(name)
        if owner is State.TRAINED:
            return State.TRAINED
        if not self.shown:
            return State.UNKNOWN if name in self._unexplained else State.FRESH
        if owner:
            return State.TRAINED if evidence is Evidence.OTHER else State.FRESH
        return State.FRESH if name in self._unmoved and model is State.MIXED else State.TRAINED

    @cached_property
    def _unmoved(self) -> set[str]:
        """The norms and scales that hold exactly what an initializer gave them."""
        exact = {name for name, evidence in self._evidence.items() if evidence is Evidence.EXACT}
        factors = {
            n: v for n, v in self._vectors.items() if v.role in (VectorRole.GAIN, VectorRole.SCALE)
        }
        found = {n: v.partner for n, v in factors.items() if {n, v.partner or n} <= exact}
        # Training in half precision rounds every small step of a gain of one away.
        halves = (self._placement.tensors[name].dtype.itemsize <= 2 for name in found)
        if len(found) == len(factors) and not any(found.values()) and all(halves):
            return set()
        return {name for pair in found.items() for name in pair if name}

    def of_model(self, states: Sequence[State], declared: Mapping[str, State]) -> State:
        """From the states of its layers, and of its norms."""
        pairs = list(zip(self._layers, states, strict=True))
        used = [pair for pair in pairs if pair[0].role is not Role.UNUSED] or pairs
        if any(state is State.TRAINED for _, state in used):
            body = (state for _, state in used)
            unmoved = (State.FRESH for name in self._unmoved if self.shown and name not in declared)
            vectors = (declared.get(name) for name in self._vectors)
            return State.MIXED if State.FRESH in (*body, *unmoved, *vectors) else State.TRAINED
        if self.shown and (not used or State.FRESH not in states):
            return State.TRAINED
        unknown = any(state is State.UNKNOWN for _, state in used)
        return State.UNKNOWN if unknown else State.FRESH
