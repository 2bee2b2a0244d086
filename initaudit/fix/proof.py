"""What a repair may change: what is provably fresh or corrupt, and feeds nothing trained."""

from collections.abc import Collection
from math import inf

from initaudit.analysis.alignment import scores
from initaudit.analysis.declared import recorded_states
from initaudit.analysis.evidence import (
    Evidence,
    is_continuous,
    read_vector,
    sharp_edge,
    unlike_a_draw,
)
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role, State, VectorRole
from initaudit.diagnosis.adapters import zero_factors
from initaudit.diagnosis.suspects import GROSS
from initaudit.repair.actions import MeanOfRows, Repair
from initaudit.statistics.distribution import Distribution, irregularity

TRAINED = "the tensors are trained; --reinit draws them anew"
UNSURE = "the tensors may be trained; --fresh says that they are not"
_DEPENDS = "{} may have been trained on these values; --fresh or --reinit changes them all the same"
_ENDS = (Role.HEAD, Role.ADAPTER)
#: A draw has no exact zeros but for a padding row, so this share of them is pruning.
PRUNED_SHARE = 0.05
#: Only the head gets this stricter test, so about one fresh model in a thousand fails it.
HEAD_SIGMAS = 3.5


def _is_a_draw(layer: Layer) -> bool:
    """Whether independent or orthogonal values explain it, with nothing left over."""
    if layer.distribution is Distribution.ORTHOGONAL:
        return is_continuous(layer)
    dense = layer.stats.sample.zero_share < PRUNED_SHARE or layer.kind is Kind.EMBEDDING
    drawn = layer.distribution is Distribution.RANDOM or layer.random_bulk
    return drawn and dense and is_continuous(layer) and not unlike_a_draw(layer)


class Proof:
    """``redrawn`` are the tensors that the user wants drawn anew, whatever they hold."""

    def __init__(self, facts: Facts, redrawn: Collection[str] = ()) -> None:
        self._facts = facts
        self._granted = {*redrawn, *facts.declared_fresh}
        # A trained adapter of a low rank looks like a draw. A new one would be a no-op.
        self._active = {n for x in facts.adapters if not zero_factors(facts, x) for n in x.tensors}
        self._recorded = recorded_states(facts.model, facts.tensors)
        self._granted.update(facts.model.record.blanks if facts.model.record else ())
        self._kept = facts.declared_trained
        vectors = facts.vectors.values()
        self._evidence = {v.name: read_vector(v.stats, v.layer) for v in vectors}
        found = set(self._evidence.values()) - {None}
        sharp = any(sharp_edge(layer) and _is_a_draw(layer) for layer in facts.layers)
        as_made = bool(found) and Evidence.OTHER not in found
        #: Whether something that training would have moved shows that none took place.
        self._untouched = facts.state is State.FRESH and (sharp or as_made)
        gains = (self._evidence[v.name] for v in vectors if v.role is VectorRole.GAIN)
        #: Biases alone show less: a layer may be trained without its bias.
        self.is_firm = sharp or Evidence.EXACT in gains or bool(self._recorded)
        self._doubts = {name: self._doubt(name) for name in facts.tensors}
        self._feeds, self._fed = self._dependents(), self._upstream()

    def _may_be_fitted(self, head: Layer) -> bool:
        """A head is often trained alone, which leaves the rest of the model as it was drawn."""
        facts, own = self._facts, {self._evidence.get(name) for name in head.biases}
        others = {found for name, found in self._evidence.items() if name not in head.biases}
        if Evidence.OTHER in own and others == {Evidence.EXACT}:
            return True
        # Compression wipes out the traces of training in the body, and so every witness.
        if not self._untouched and any(x.state is State.STRUCTURED for x in facts.layers):
            return True
        lined_up = scores(facts.layers, facts.placement)[:1] if head is facts.layers[-1] else []
        return max([irregularity(head.part_stats[0]), *map(abs, lined_up)]) > HEAD_SIGMAS

    def _is_proven(self, layer: Layer) -> bool:
        if layer.state in (State.CORRUPT, State.CONSTANT):
            return True
        # A least-squares fit to weak features makes a head vastly larger than any layer before it.
        others = (x.gain for x in self._facts.layers if x is not layer)
        if layer.role is Role.HEAD and layer.gain > GROSS**2 * max(others, default=inf):
            return False
        random_head = layer.role is Role.HEAD and layer.distribution is Distribution.RANDOM
        if random_head and not sharp_edge(layer) and self._may_be_fitted(layer):
            return False
        if _is_a_draw(layer):
            return True
        # Quantized codes fill the range of their type, and no weight comes near its end.
        dtype = layer.tensor.dtype
        codes = dtype.itemsize == 1 and 4 * layer.stats.peak > dtype.largest
        if layer.distribution is Distribution.IRREGULAR or codes:
            return False
        if layer.distribution is Distribution.REPEATED and layer.name in self._facts.model.shards:
            return True
        # A pattern may be a faulty init, or what compression made of trained weights.
        own = {self._evidence.get(name) for name in layer.biases} - {None}
        return Evidence.OTHER not in own and (bool(own) or self._untouched)

    def _doubt(self, name: str) -> str:
        facts, state = self._facts, self._facts.states[name]
        if name in self._granted:
            return ""
        if state is State.TRAINED or name in self._kept:
            return TRAINED
        if name in self._recorded:
            return ""
        if name in self._active and facts.stats[name].finite:
            return UNSURE
        vector = facts.vectors.get(name)
        layer = vector.layer if vector else facts.layer_named.get(name)
        unproven = layer and layer.name not in self._granted and not self._is_proven(layer)
        return UNSURE if state is State.UNKNOWN or unproven else ""

    def _dependents(self) -> dict[int, str]:
        """For each node, a tensor after it that may have been trained on its output."""
        facts, feeds = self._facts, dict[int, str]()
        for layer in facts.layers:
            active = layer.name in self._active and layer.ahead.ends
            learned = self._doubts[layer.name] and layer.state is not State.STRUCTURED
            if layer.node is not None and layer.name not in self._granted and (learned or active):
                feeds[(active and layer.ahead.ends) or layer.node] = layer.name
        moved = (vector for vector in facts.vectors.values() if not vector.stats.constant)
        feeds |= {vector.node: vector.name for vector in moved if self._doubts[vector.name]}
        for index in reversed(range(len(facts.topology.nodes))):
            # Nothing depends on what a zero matrix multiplies.
            if index in feeds and not (
                index in facts.layer_at and facts.layer_at[index].stats.zero
            ):
                for source in facts.topology.nodes[index].inputs:
                    feeds.setdefault(source, feeds[index])
        return feeds

    def _upstream(self) -> dict[int, str]:
        """For each node, a tensor before it that may have been trained through it."""
        fed = {
            layer.node: layer.name
            for layer in self._facts.layers
            if layer.node is not None and layer.kind is not Kind.EMBEDDING
            if self._doubts[layer.name] and layer.name not in self._kept
            if layer.state is not State.STRUCTURED
        }
        vectors = self._facts.vectors.values()
        fed |= {
            v.node: v.name for v in vectors if v.state is State.UNKNOWN and self._doubts[v.name]
        }
        for index, node in enumerate(self._facts.topology.nodes):
            if source := next((fed[i] for i in node.inputs if i in fed), None):
                fed.setdefault(index, source)
        return fed

    def is_granted(self, names: Collection[str]) -> bool:
        """Whether the user's word covers them all."""
        return self._granted.issuperset(names)

    def obstacle(self, name: str) -> str:
        """Why the tensor must stay as it is, with the option that settles it; else empty."""
        facts = self._facts
        if facts.tensors[name].unwritable:
            return facts.tensors[name].unwritable
        if name in self._granted or self._doubts[name] or name in facts.adapting:
            return self._doubts[name]
        # Without a graph an adapter has no place, so any layer may lie before it.
        if adapter := next(
            (x for x in sorted(self._active) if facts.rebuilt and self._doubts[x]), None
        ):
            return _DEPENDS.format(adapter)
        vector = facts.vectors.get(name)
        for tie in facts.ties(name):
            place = facts.vectors.get(tie) or facts.layer_named.get(tie)
            if place and place.node in self._feeds:
                return _DEPENDS.format(self._feeds[place.node])
        layer = vector.layer if vector else facts.layer_named.get(name)
        # A new head or adapter is usual on layers that are known to be trained.
        is_new = layer and layer.role in _ENDS and facts.state is State.MIXED
        if layer and layer.fresh and not is_new and layer.node in self._fed:
            return (
                f"{self._fed[layer.node]} may have been trained through these values; --fresh or "
                "--pretrained says that it was not"
            )
        placed = (vector or (layer and layer.node is not None)) and not facts.rebuilt
        # In a partly trained model whose graph is not known, only these surely feed nothing.
        known = facts.state is State.FRESH or placed or (layer and layer.role in _ENDS)
        return "" if known else UNSURE

    def against(self, repair: Repair) -> str:
        """The same for one repair. Rows that were added to a trained table are not trained."""
        is_added = isinstance(repair.action, MeanOfRows) and repair.tensor not in self._kept
        return "" if is_added else self.obstacle(repair.tensor)
