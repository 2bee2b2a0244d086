"""Which fresh tensors belong to a body that was meant to be loaded, and which are just new."""

import difflib
import re
import statistics
from collections.abc import Collection, Iterable, Sequence

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role, State, Vector, VectorRole
from initaudit.diagnosis.suspects import USUAL
from initaudit.model import ops
from initaudit.model.record import Provenance

#: LayerScale starts at 1e-4 or less where a branch is meant to begin as a no-op.
SHUT = 1e-3
#: Each missing key is held against this many left-over ones at most.
MOST_COMPARED = 64


def is_kept(facts: Facts, name: str) -> bool:
    """Whether it holds trained or loaded values."""
    written = facts.written(name)
    loaded = bool(written and written.provenance is Provenance.LOADED)
    return name not in facts.declared_fresh and (loaded or facts.states[name] is State.TRAINED)


def _reach(facts: Facts, start: Iterable[int | None], forward: bool) -> set[int | None]:
    found, nodes = set(start), list(enumerate(facts.topology.nodes))
    for index, node in nodes if forward else reversed(nodes):
        if forward and not found.isdisjoint(node.inputs):
            found.add(index)
        elif not forward and index in found:
            found.update(node.inputs)
    return found


def _silent_branches(facts: Facts, fresh: Collection[str]) -> set[int | None]:
    """The residual sums whose branch starts as a no-op."""
    nodes = [x.node for x in facts.layers if x.stats.zero and x.node is not None]
    shut = (v for v in facts.vectors.values() if v.multiplies and v.name in fresh and not v.offset)
    nodes += [vector.node for vector in shut if vector.stats.peak < SHUT]
    # A branch with a trained layer is no new one, so shutting it loses that layer.
    trained = {
        x.ahead.branch for x in facts.layers if x.name not in fresh and x.role is not Role.ADAPTER
    }
    return {facts.topology.ahead[node].ends for node in nodes} - trained - {None}


class Body:
    """``fresh`` are the tensors that were not loaded; the others that have a place were."""

    def __init__(self, facts: Facts, fresh: Collection[str]) -> None:
        self._facts, self._fresh = facts, fresh
        idle = (State.STRUCTURED, State.CONSTANT)
        self._kept = [x for x in facts.layers if x.name not in fresh and x.state not in idle]
        self._kept = [x for x in self._kept if x.role is not Role.ADAPTER and x.node is not None]
        moved = [v for v in facts.vectors.values() if v.name not in fresh and not v.stats.constant]
        nodes = [x.node for x in self._kept] + [
            v.node for v in moved if v.name not in facts.adapting
        ]
        # A head that is tied to the embedding is trained however the layers before it started.
        tied = {x.node for x in self._kept if x.role is Role.HEAD and len(facts.ties(x.name)) > 1}
        self._before = _reach(facts, (node for node in nodes if node not in tied), forward=False)
        self._after = _reach(facts, nodes, forward=True)
        self._silent = _silent_branches(facts, fresh)

    def _holds_layer(self, layer: Layer) -> bool:
        if (
            layer.role in (Role.ADAPTER, Role.ROUTER, Role.UNUSED)
            or layer.ahead.branch in self._silent
        ):
            return False
        if layer.kind is Kind.EMBEDDING:
            # A fixed table has the same values whether it was loaded or not.
            fixed = layer.state is State.STRUCTURED or layer.tensor.trainable is False
            # Steps that reshape the other layers hardly show in a table that is far larger.
            usual = statistics.median([x.stats.std for x in self._kept] or [0.0])
            if layer.stats.std > USUAL * usual and not self._facts.written(layer.name):
                return False
            return not (fixed and layer.role is Role.POSITION) and layer.ahead.hidden
        return layer.ahead.bypassed or (layer.node in self._before and layer.node in self._after)

    def _follows_the_body(self, vector: Vector) -> bool:
        """Whether a norm reads a trained layer or the residual stream, before any pooling."""
        topology, node = self._facts.topology, vector.node
        while node not in topology.branches and node not in self._facts.layer_at:
            op, inputs, *_ = topology.nodes[node]
            live = [i for i in inputs if not topology.static[i]]
            if not live or isinstance(op, (ops.Reduce, ops.Slice)):
                return False
            node = live[0]
        layer = self._facts.layer_at.get(node)
        return layer is None or layer.name not in self._fresh

    def _holds_vector(self, vector: Vector) -> bool:
        ahead = self._facts.topology.ahead[vector.node]
        if vector.name in self._facts.adapting or ahead.branch in self._silent:
            return False
        return ahead.bypassed or vector.node in self._before or self._follows_the_body(vector)

    def fresh_parts(self) -> list[str]:
        """The fresh layers, tables, norms and scales within it, in forward order."""
        facts, fresh = self._facts, self._fresh
        layers = [x for x in facts.layers if x.name in fresh and x.node is not None]
        found = {x.name: x.node or 0 for x in layers if self._holds_layer(x)}
        vectors = [v for v in facts.vectors.values() if v.name in fresh and v.multiplies]
        found |= {v.name: v.node for v in vectors if self._holds_vector(v)}
        # One new first layer is how a model takes other inputs. Several are a part that is missing.
        stem = [x for x in layers if x.node in self._before and x.node not in self._after]
        if len(stem) > 1 or any(node not in self._after for node in found.values()):
            found |= {
                x.name: x.node or 0
                for x in stem
                if x.role is not Role.ADAPTER and x.kind is not Kind.EMBEDDING
            }
        return sorted(found, key=found.__getitem__)

    def is_new(self, name: str) -> bool:
        """Whether a tensor that a checkpoint lacks is of a head, an adapter or a shut branch."""
        facts = self._facts
        vector = facts.vectors.get(name)
        layer = vector.layer if vector else facts.layer_named.get(name)
        if name in facts.adapting or (layer and layer.ahead.branch in self._silent):
            return True
        if layer is None:
            if vector is None or vector.role is VectorRole.BIAS:
                return vector is None and name.rpartition(".")[0] + ".weight" in facts.layer_named
            return bool(self._kept) and not self._holds_vector(vector)
        if layer.role in (Role.HEAD, Role.UNUSED):
            return len(facts.ties(layer.name)) == 1
        twin = any(_is_alike(layer, other) for other in self._kept)
        return bool(self._kept) and not (
            twin or layer.node in self._before or self._holds_layer(layer)
        )


def _is_alike(first: Layer, second: Layer) -> bool:
    """Whether they are of one numbered stack."""
    same_shape = first.tensor.shape == second.tensor.shape
    return same_shape and re.sub(r"\d+", "", first.name) == re.sub(r"\d+", "", second.name)


def resembling(missing: Sequence[str], left_over: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of a missing key and the left-over key that is spelled most like it."""
    by_numbers: dict[tuple[str, ...], list[str]] = {}
    for key in left_over:
        by_numbers.setdefault(tuple(re.findall(r"\d+", key))[:1], []).append(key)
    pairs = []
    for key in missing:
        pool = by_numbers.get(tuple(re.findall(r"\d+", key))[:1]) or left_over
        for match in difflib.get_close_matches(key, pool[:MOST_COMPARED], 1, 0.5):
            pairs.append((key, match))
    return pairs
