"""Gives each weight its place: its role, the activation that it feeds, and its parts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import pairwise

from initaudit.analysis.activations import LINEAR, Activation, Elementwise, named
from initaudit.analysis.layers import ATTENTION_SLOTS, Kind, Place, Role, VectorPlace
from initaudit.analysis.topology import Ahead, Topology
from initaudit.analysis.uses import Operand, Use, Uses
from initaudit.model import ops
from initaudit.model.adapters import Adapter, Method, named_adapters
from initaudit.model.hints import Hints, lookup
from initaudit.model.ops import Source
from initaudit.model.tensor import Tensor
from initaudit.statistics.sums import Part, whole

#: Per-row and per-column sums are held in memory, so larger matrices get moments only.
LONGEST_LINE = 1 << 22
#: A stack of more matrices than this is judged as one.
MOST_PARTS = 1024
#: A fused matrix has a few pieces. More slices than this are no such pieces.
MOST_PIECES = 8
#: An adapter's inner width is at most this share of its outer ones.
ADAPTER_WIDTH = 0.5


def _edges(bounds: set[tuple[int, int]], length: int) -> list[int]:
    """The edges, if the slices cut ``length`` into a few pieces without gaps."""
    pieces = {(start, min(stop, length)) for start, stop in bounds}
    edges = sorted({0, length, *(stop for _, stop in pieces)})
    return edges if pieces == set(pairwise(edges)) and len(pieces) <= MOST_PIECES else []


def _parts(use: Use, tensor: Tensor, bounds: set[tuple[int, int]], slots: set[Role]) -> list[Part]:
    """Cut a stack into its gates or experts, and a fused matrix into its pieces."""
    shape = tensor.shape
    stacked = use.kind is Kind.RECURRENT or (use.kind is Kind.LINEAR and len(shape) == 3)
    width = shape[-1] if stacked or use.kind is Kind.EMBEDDING else tensor.size // shape[0]
    rows, columns = range(tensor.size // width), range(width)
    if max(len(rows), width) > LONGEST_LINE:
        return [whole(tensor)]
    height = use.fan_out if use.kind is Kind.RECURRENT else shape[1]
    if stacked and len(rows) <= MOST_PARTS * height:
        return [Part(width, rows[start : start + height], columns) for start in rows[::height]]
    length = len(columns if use.inputs_first else rows)
    edges, labels = (
        _edges(bounds, length),
        [slot.value for slot in ATTENTION_SLOTS if slot in slots],
    )
    if len(slots) > 1 and len(edges) != len(slots) + 1:
        edges = [] if length % len(slots) else [*range(0, length + 1, length // len(slots))]
    if stacked or use.kind not in (Kind.LINEAR, Kind.CONV) or len(edges) < 3:
        return [Part(width, rows, columns)]
    pieces = [range(*pair) for pair in pairwise(edges)]
    return [
        Part(width, rows, piece, label) if use.inputs_first else Part(width, piece, columns, label)
        for piece, label in zip(pieces, labels * (len(slots) > 1) or [""] * length, strict=False)
    ]


def _fan_out(use: Use, parts: list[Part]) -> int:
    """A fused matrix has the fan-out of one piece, if those are attention's or of one size."""
    sizes = [part.size for part in parts]
    stacked = sizes[0] == use.fan_in * use.fan_out
    fused = not stacked and (parts[0].label or len(set(sizes)) == 1)
    return max(use.fan_out * sizes[0] // sum(sizes) if fused else use.fan_out, 1)


class Placement:
    """``places`` are in forward order, with those that no op uses last."""

    def __init__(
        self,
        topology: Topology,
        tensors: Mapping[str, Tensor],
        hints: Hints,
        source: Source,
        twins: Mapping[str, Sequence[str]],
    ) -> None:
        """``source`` says where the graph came from. ``twins`` share a tensor's place in it."""
        self.topology, self.uses = topology, Uses(topology, tensors)
        self.tensors, self._hints, self._source = tensors, hints, source
        self.twins, self.adapters = twins, named_adapters(tensors)
        named = {name for adapter in self.adapters for name in adapter.tensors}
        found = filter(None, map(self._adapter, range(len(self.uses.layers))))
        self.adapters += [adapter for adapter in found if named.isdisjoint(adapter.factors)]
        #: The names of all that the adapters are made of.
        self.adapting = {name for adapter in self.adapters for name in adapter.tensors}
        self.places: list[Place] = []
        positions = []
        for index, use in enumerate([*self.uses.layers, *self._unused()]):
            positions.append(len(self.places))
            self.places.append(place := self._place(index, use))
            self.places += self._twins(place) if use.node is not None else ()
        #: By node: the place that it applies, and those that make an attention's operands.
        self.layer_at = {node: positions[index] for node, index in self.uses.layer_at.items()}
        self.attentions = {
            node: [None if index is None else positions[index] for index in sources]
            for node, sources in self.uses.attentions.items()
        }
        self.vectors: dict[str, VectorPlace] = {}
        for name, vector in self.uses.vectors.items():
            self.vectors[name], partners = vector, twins.get(vector.partner or "")
            for index, twin in enumerate(twins.get(name, ())):
                self.vectors[twin] = (
                    vector._replace(partner=partners[index]) if partners else vector
                )

    def with_twins(self, names: Iterable[str]) -> set[str]:
        """Tensors of the graph, and those that they stand for."""
        return {each for name in names for each in (name, *self.twins.get(name, ()))}

    def _twins(self, place: Place) -> Iterator[Place]:
        own = {field.name: getattr(place, field.name) for field in fields(place)}
        for name, *biases in zip(*(self.twins.get(x, ()) for x in (place.name, *place.biases))):  # noqa: B905
            own.update(name=name, tensor=self.tensors[name], biases=tuple(biases))
            yield Place(**own)

    def _unused(self) -> Iterator[Use]:
        """Weights that no op uses: an idle head, an expert that no token chose, a frozen copy."""
        stored = (node.op for node in self.topology.nodes if isinstance(node.op, ops.Stored))
        used = {self.tensors[x].identity for x in self.with_twins(op.name for op in stored)}
        for name, tensor in self.tensors.items():
            is_weight = name.endswith("weight") or name in self.adapting
            is_weight = is_weight and len(tensor.shape) > 1 and tensor.size > 0
            if is_weight and tensor.identity not in used:
                rows, columns, *kernel = tensor.shape
                kind, taps = Kind.CONV if kernel else Kind.LINEAR, math.prod(kernel)
                yield Use(Operand(name), None, kind, columns * taps, rows * taps, taps=taps)

    def _adapter(self, index: int) -> Adapter | None:
        """This layer and the narrow one that feeds it, if the pair runs beside a single layer."""
        topology, uses, use = self.topology, self.uses, self.uses.layers[index]
        assert use.node is not None
        total = topology.ahead[uses.outputs.get(index, use.node)].ends
        if total is None or use.kind is Kind.EMBEDDING or use.fan_in > ADAPTER_WIDTH * use.fan_out:
            return None
        first = uses.layer_at.get(topology.nodes[use.node].inputs[0])
        (skip,) = (i for i in topology.nodes[total].inputs if i != topology.branches[total])
        beside = [
            uses.layer_at[i] for i in (skip, *topology.nodes[skip].inputs) if i in uses.layer_at
        ]
        if first is None or not beside:
            return None
        base, down = uses.layers[beside[0]], uses.layers[first]
        factors = (use.operand.name, down.operand.name)
        return (
            Adapter(Method.LOW_RANK, factors, base.operand.name)
            if base.fan_in == down.fan_in
            else None
        )

    def _role(self, index: int, use: Use, ahead: Ahead, users: list[ops.Op]) -> Role:
        if use.operand.name in self.adapting:
            return Role.ADAPTER
        if use.node is None:
            return Role.UNUSED
        if use.kind is Kind.EMBEDDING:
            return Role.POSITION if self.topology.static[use.node] else Role.TOKEN
        if slots := self.uses.slots.get(index):
            return min(slots) if len(slots) == 1 else Role.QKV
        if ahead.ends is not None:
            return Role.BRANCH_END
        if not ahead.hidden:
            return Role.HIDDEN if use.kind is Kind.RECURRENT else Role.HEAD
        return Role.ROUTER if any(isinstance(op, ops.Softmax) for op in users) else Role.HIDDEN

    def _activation(self, use: Use, ahead: Ahead) -> tuple[Activation, Source]:
        if use.node is None:
            return LINEAR, Source.ASSUMED
        if declared := lookup(use.operand.name, self._hints.activations):
            return named(declared), Source.USER
        if isinstance(op := self.topology.nodes[use.node].op, ops.Recurrent):
            return named("relu" if op.cell is ops.Cell.RELU else "tanh"), self._source
        if ahead.activation is not None:
            function = self.topology.nodes[ahead.activation].op
            assert isinstance(function, Elementwise)
            return function.activation, function.source
        return LINEAR, self._source

    def _place(self, index: int, use: Use) -> Place:
        topology, uses, name = self.topology, self.uses, use.operand.name
        output = uses.outputs.get(index, use.node)
        ahead = Ahead() if output is None else topology.ahead[output]
        users = [] if output is None else [topology.nodes[i].op for i in topology.consumers[output]]
        multiplier = abs(use.operand.factor) or 1.0
        if len(users) == 1 and isinstance(users[0], Elementwise):
            multiplier *= abs(users[0].activation.slope or 1.0)
        bounds = uses.slices.get(index) or {
            op.bounds for op in users if isinstance(op, ops.Slice) and op.bounds
        }
        parts = _parts(use, self.tensors[name], bounds, uses.slots.get(index, set()))
        activation, source = self._activation(use, ahead)
        return Place(
            name=name,
            tensor=self.tensors[name],
            kind=use.kind,
            role=self._role(index, use, ahead, users),
            fan_in=max(use.fan_in, 1),
            fan_out=_fan_out(use, parts),
            inputs_first=use.inputs_first,
            groups=use.groups,
            taps=use.taps,
            standardized=use.operand.standardized,
            multiplier=multiplier,
            activation=activation,
            activation_source=source,
            declared_gain=lookup(name, self._hints.gains),
            node=use.node,
            output=output,
            ahead=ahead,
            biases=tuple(uses.biases.get(index, ())),
            parts=tuple(parts),
        )
