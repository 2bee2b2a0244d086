"""Reads layers, vectors and attention off the lowered graph: each tensor's role and true fans."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from initaudit.analysis.activations import named
from initaudit.analysis.layers import Attention, Layer, Vector
from initaudit.analysis.topology import REACH, Topology
from initaudit.model.graph import Node, Op
from initaudit.model.hints import Hints, lookup
from initaudit.model.tensor import Tensor
from initaudit.statistics.sums import Part, whole

#: Per-row and per-column sums are held in memory, so larger matrices get moments only.
LONGEST_LINE = 1 << 22
#: A stack of more matrices than this is judged as one.
MOST_PARTS = 1024
#: An adapter's inner width is at most this share of its outer ones.
ADAPTER_WIDTH = 0.5
SLOTS = ("query", "key", "value")


class _Leaf(NamedTuple):
    """A stored tensor, and what the graph does to it before use."""

    name: str
    flipped: bool = False
    factor: float = 1.0
    offset: float = 0.0
    standardized: bool = False
    #: It passes through a nonlinear function, so its values are not the weights.
    transformed: bool = False
    bounds: tuple[int, int] | None = None


def _step_back(node: Node, leaf: _Leaf) -> _Leaf:
    if node.op is Op.TRANSPOSE:
        perm = node.attrs.get("perm")
        return leaf._replace(flipped=leaf.flipped ^ (not perm or perm[-1] != len(perm) - 1))
    if node.op is Op.NORM:
        return leaf._replace(standardized=True)
    if node.op is Op.SLICE and "stop" in node.attrs:
        return leaf._replace(bounds=(node.attrs.get("start", 0), node.attrs["stop"]))
    if node.op is Op.FUNCTION:
        function = node.attrs["activation"]
        if function.slope is None:
            return leaf._replace(transformed=True)
        offset = leaf.offset + leaf.factor * function.at_zero
        return leaf._replace(factor=leaf.factor * function.slope, offset=offset)
    return leaf


def _tile(bounds: set[tuple[int, int]], length: int) -> list[int] | None:
    """The edges, if the slices cut ``length`` into a few pieces without gaps."""
    edges = sorted({0, *(min(stop, length) for _, stop in bounds)})
    pieces = {(start, min(stop, length)) for start, stop in bounds}
    return (
        edges
        if pieces == set(pairwise(edges)) and edges[-1] == length and len(edges) <= 9
        else None
    )


class Placement:
    """``layers`` in forward order, ``vectors`` by name, and ``attentions``."""

    def __init__(self, topology: Topology, tensors: Mapping[str, Tensor], hints: Hints) -> None:
        self._topology, self._nodes, self._tensors = topology, topology.nodes, tensors
        self._by_use: dict[tuple[str, bool], Layer] = {}
        self._slices: dict[Layer, set[tuple[int, int]]] = {}
        self._slots: dict[Layer, list[str]] = {}
        #: The names of each identity.
        self.aliases: dict[object, list[str]] = {}
        for name, tensor in tensors.items():
            self.aliases.setdefault(tensor.identity, []).append(name)
        self.layers: list[Layer] = []
        self.vectors: dict[str, Vector] = {}
        self.attentions: list[Attention] = []
        #: The layer that each node applies.
        self.layer_at: dict[int, Layer] = {}
        self._gain_at: dict[int, str] = {}
        for index, node in enumerate(self._nodes):
            if node.op is Op.RECURRENT:
                self._place_recurrent(index)
            elif topology.is_layer(index):
                self._place_layer(index)
            elif node.op is Op.ATTENTION:
                self._place_attention(index)
            elif node.op in (Op.ADD, Op.MULTIPLY):
                self._place_vector(index)
        for layer in self.layers:
            self._settle(layer, hints)
        self._place_the_rest()

    def _leaves(self, index: int) -> list[_Leaf]:
        """The stored tensors behind a static node, the largest first."""
        leaves = []
        pending = [(index, _Leaf(""))]
        for index, leaf in pending:
            node = self._nodes[index]
            if node.op is Op.TENSOR:
                leaves.append(leaf._replace(name=node.attrs["name"]))
            elif len(pending) < REACH and index not in self.layer_at:
                pending += [(source, _step_back(node, leaf)) for source in node.inputs[:REACH]]
        return sorted(leaves, key=lambda leaf: -self._tensors[leaf.name].size)

    def _add(self, name: str, index: int, kind: str, fan_in: int, fan_out: int) -> Layer:
        """The layer of this tensor. A table that is also the head makes two, under two names."""
        use = (name, kind == "embedding")
        if use not in self._by_use:
            if (name, not use[1]) in self._by_use:
                others = [n for n in self.aliases[self._tensors[name].identity] if n != name]
                name = others[-1] if others else name
            layer = self._by_use[use] = Layer(name, self._tensors[name], kind, fan_in, fan_out)
            layer.node = layer.output = index
            self.layers.append(layer)
        self.layer_at[index] = self._by_use[use]
        return self._by_use[use]

    def _place_layer(self, index: int) -> None:
        node, operand = self._nodes[index], self._topology.weight_of(index)
        assert operand is not None
        leaves = [leaf for leaf in self._leaves(operand) if not leaf.transformed]
        if not leaves or len(shape := self._tensors[leaves[0].name].shape) < 2 or 0 in shape:
            return
        leaf, inputs_first = leaves[0], False
        if node.op is Op.EMBEDDING:
            layer = self._add(leaf.name, index, "embedding", 1, shape[-1])
        elif node.op is Op.CONV:
            layer = self._add_convolution(leaf.name, index, shape)
            inputs_first = layer.kind == "transposed_conv"
        else:
            rows, columns = shape[-2:] if len(shape) <= 3 else (shape[0], math.prod(shape[1:]))
            on_right = node.op is Op.MATMUL and operand == node.inputs[1]
            inputs_first = on_right != leaf.flipped
            if (
                node.shape
                and rows != columns
                and not leaf.bounds
                and node.shape[-1] in (rows, columns)
                and operand == node.inputs[1]
            ):
                inputs_first = node.shape[-1] == columns
            fans = (rows, columns) if inputs_first else (columns, rows)
            layer = self._add(leaf.name, index, "linear", *fans)
        layer.inputs_first, layer.standardized = inputs_first, leaf.standardized
        layer.multiplier = abs(leaf.factor) or 1.0
        node.attrs["fans"] = (layer.fan_in, layer.fan_out)
        if leaf.bounds:
            self._slices.setdefault(layer, set()).add(leaf.bounds)

    def _add_convolution(self, name: str, index: int, shape: tuple[int, ...]) -> Layer:
        attrs = self._nodes[index].attrs
        groups, taps = max(attrs.get("groups", 1), 1), math.prod(shape[2:])
        first, second = shape[0] // groups * taps, shape[1] * taps
        if attrs.get("transposed"):
            reached = round(first / max(math.prod(attrs.get("stride", ())), 1))
            layer = self._add(name, index, "transposed_conv", reached, second)
        else:
            layer = self._add(
                name, index, "depthwise" if groups > 1 == shape[1] else "conv", second, first
            )
        layer.groups, layer.taps = groups, taps
        return layer

    def _place_recurrent(self, index: int) -> None:
        node = self._nodes[index]
        gates, fans, last = node.attrs["gates"], [], None
        for operand in node.inputs[1:3]:
            for name in dict.fromkeys(leaf.name for leaf in self._leaves(operand)):
                tensor = self._tensors[name]
                if len(tensor.shape) < 2 or not tensor.size or tensor.shape[-2] % len(gates):
                    continue
                width, units = tensor.shape[-1], tensor.shape[-2] // len(gates)
                last = self._add(name, index, "recurrent", width, units)
                last.activation = named("relu" if node.attrs["cell"] == "relu" else "tanh")
                starts = range(0, tensor.size // width, units)
                if len(starts) <= MOST_PARTS:
                    last.parts = tuple(
                        Part(width, range(s, s + units), range(width)) for s in starts
                    )
            fans.append(last.fan_in if last else 1)
        node.attrs["fans"] = tuple(fans)
        for operand in node.inputs[3:]:
            for leaf in self._leaves(operand):
                if last and leaf.name not in self.vectors:
                    self.vectors[leaf.name] = Vector(leaf.name, "bias", index, last)
                    last.biases.append(leaf.name)

    def _place_attention(self, index: int) -> None:
        sources: list[Layer | None] = []
        for slot, operand in zip(SLOTS, self._nodes[index].inputs, strict=False):
            behind = [
                self.layer_at[i] for i in self._topology.behind(operand) if i in self.layer_at
            ]
            # Beside an adapter, the base layer is the one with the larger fan-in.
            layer = max(
                (x for x in behind[:2] if x.kind != "embedding"),
                key=lambda x: x.fan_in,
                default=None,
            )
            sources.append(layer)
            if layer and slot not in (slots := self._slots.setdefault(layer, [])):
                slots.append(slot)
        self.attentions.append(Attention(index, *sources))

    def _place_vector(self, index: int) -> None:
        node, static = self._nodes[index], self._topology.static
        signal, operand = node.inputs
        if static[signal] and (not static[operand] or operand in self.layer_at):
            signal, operand = operand, signal
        if not static[operand] or (static[signal] and signal not in self.layer_at):
            return
        leaves = [leaf for leaf in self._leaves(operand) if not leaf.transformed]
        if len(leaves) != 1:
            return
        name, offset = leaves[0].name, leaves[0].offset
        tensor, layer = self._tensors[name], self.layer_at.get(signal)
        after_norm = self._nodes[signal].op is Op.NORM
        if not tensor.size:
            return
        if tensor.size > max(tensor.shape, default=1):
            if node.op is Op.ADD and tensor.trainable is not False and not after_norm:
                self._add(name, operand, "embedding", 1, tensor.shape[-1])
        elif node.op is Op.MULTIPLY:
            self.vectors.setdefault(
                name, Vector(name, "gain" if after_norm else "scale", index, None, offset)
            )
            if after_norm:
                self._gain_at[index] = name
        elif layer is not None and layer.kind != "embedding":
            if name not in self.vectors:
                self.vectors[name] = Vector(name, "bias", index, layer)
                layer.biases.append(name)
            if layer.node == signal:
                layer.output = index
        elif after_norm or signal in self._gain_at:
            self.vectors.setdefault(name, Vector(name, "shift", index))
            if gain := self._gain_at.get(signal):
                self.vectors[gain] = self.vectors[gain]._replace(partner=name)

    def _settle(self, layer: Layer, hints: Hints) -> None:
        """Set what follows from the nodes after the layer."""
        assert layer.node is not None and layer.output is not None
        topology = self._topology
        layer.ahead = ahead = topology.ahead[layer.output]
        layer.activation_source = self._nodes[layer.node].attrs.get("source", "graph")
        declared = lookup(layer.name, hints.activations)
        if ahead.activation is not None and layer.kind != "recurrent":
            attrs = self._nodes[ahead.activation].attrs
            if declared:
                attrs["activation"], attrs["source"] = named(declared), "user"
            layer.activation, layer.activation_source = attrs["activation"], attrs["source"]
        elif declared:
            layer.activation, layer.activation_source = named(declared), "user"
        layer.declared_gain = lookup(layer.name, hints.gains)
        users = [self._nodes[i] for i in topology.consumers[layer.output]]
        if len(users) == 1 and users[0].op is Op.FUNCTION:
            layer.multiplier *= abs(users[0].attrs["activation"].slope or 1.0)
        layer.role = self._role(layer, users)
        if not layer.parts:
            self._split(layer, users)

    def _role(self, layer: Layer, users: list[Node]) -> str:
        assert layer.node is not None
        if layer.kind == "embedding":
            return "position" if self._topology.static[layer.node] else "token"
        if slots := self._slots.get(layer):
            return slots[0] if len(slots) == 1 else "qkv"
        if layer.ahead.ends is not None:
            first = self._adapter_input(layer)
            if first is not None:
                first.role = "adapter"
                return "adapter"
            return "branch_end"
        if not layer.ahead.hidden:
            return "hidden" if layer.kind == "recurrent" else "head"
        return "router" if any(user.op is Op.SOFTMAX for user in users) else "hidden"

    def _adapter_input(self, layer: Layer) -> Layer | None:
        """The narrow layer that feeds this one directly, if the pair runs beside a single layer."""
        assert layer.node is not None and layer.ahead.ends is not None
        topology = self._topology
        first = self.layer_at.get(self._nodes[layer.node].inputs[0])
        if first is None or layer.fan_in > ADAPTER_WIDTH * layer.fan_out:
            return None
        branch = topology.branches[layer.ahead.ends]
        (skip,) = (i for i in self._nodes[layer.ahead.ends].inputs if i != branch)
        beside = next((i for i in (skip, *self._nodes[skip].inputs) if i in self.layer_at), None)
        fits = beside is not None and self.layer_at[beside].fan_in == first.fan_in
        return first if fits else None

    def _split(self, layer: Layer, users: list[Node]) -> None:
        """Cut a stack into its experts, and a fused matrix into its pieces."""
        shape, size = layer.tensor.shape, layer.tensor.size
        flat = layer.kind == "embedding" or (layer.kind == "linear" and len(shape) == 3)
        width = shape[-1] if flat else size // shape[0]
        if max(width, size // width) > LONGEST_LINE:
            layer.parts = (whole(layer.tensor),)
            return
        rows, columns = range(size // width), range(width)
        layer.parts = (Part(width, rows, columns),)
        if layer.kind == "linear" and len(shape) == 3:
            if shape[0] <= MOST_PARTS:
                layer.parts = tuple(
                    Part(width, rows[s : s + shape[1]], columns) for s in rows[:: shape[1]]
                )
            return
        if layer.kind not in ("linear", "conv"):
            return
        length, slots = len(columns if layer.inputs_first else rows), self._slots.get(layer, [])
        bounds = self._slices.get(layer) or {
            (user.attrs.get("start", 0), user.attrs["stop"])
            for user in users
            if user.op is Op.SLICE and "stop" in user.attrs
        }
        edges = _tile(bounds, length)
        if len(slots) > 1 and (not edges or len(edges) != len(slots) + 1):
            even = length % len(slots) == 0
            edges = list(range(0, length + 1, length // len(slots))) if even else None
        if not edges or len(edges) < 3:
            return
        labels = sorted(slots, key=SLOTS.index) if len(slots) > 1 else [""] * (len(edges) - 1)
        pieces = [range(*pair) for pair in pairwise(edges)]
        layer.parts = tuple(
            Part(width, rows, piece, label)
            if layer.inputs_first
            else Part(width, piece, columns, label)
            for piece, label in zip(pieces, labels, strict=True)
        )
        if len(slots) > 1 or len({len(piece) for piece in pieces}) == 1:
            layer.fan_out = max(layer.fan_out * len(pieces[0]) // length, 1)

    def _place_the_rest(self) -> None:
        """Weights that no op uses: an idle head, an expert that no token chose, a frozen copy."""
        used = {self._tensors[n.attrs["name"]].identity for n in self._nodes if n.op is Op.TENSOR}
        for name, tensor in self._tensors.items():
            shape = tensor.shape
            if (
                len(shape) > 1
                and tensor.size
                and name.endswith("weight")
                and tensor.identity not in used
            ):
                taps = math.prod(shape[2:])
                layer = Layer(
                    name,
                    tensor,
                    "conv" if shape[2:] else "linear",
                    shape[1] * taps,
                    shape[0] * taps,
                )
                layer.role, layer.activation_source, layer.taps = "unused", "assumed", taps
                self._split(layer, [])
                self.layers.append(layer)
