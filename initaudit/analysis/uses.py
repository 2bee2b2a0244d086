"""How the lowered graph uses each stored tensor: as which kind of layer, or as which vector."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from initaudit.analysis.activations import Elementwise
from initaudit.analysis.layers import ATTENTION_SLOTS, Kind, Role, VectorPlace, VectorRole
from initaudit.analysis.topology import REACH, Topology
from initaudit.model import ops
from initaudit.model.graph import Shape
from initaudit.model.tensor import Tensor


class Operand(NamedTuple):
    """A stored tensor, and what the graph does to it before use."""

    name: str = ""
    transposed: bool = False
    factor: float = 1.0
    offset: float = 0.0
    standardized: bool = False
    bounds: tuple[int, int] | None = None


class Use(NamedTuple):
    """The first node that applies a weight, with the true fans there."""

    operand: Operand
    node: int | None
    kind: Kind
    fan_in: int
    fan_out: int
    inputs_first: bool = False
    groups: int = 1
    taps: int = 1


def _step_back(op: ops.Op, operand: Operand) -> Operand | None:
    """None behind a nonlinear function, since the stored values are then not the weights."""
    if isinstance(op, ops.Transpose):
        swaps = not op.perm or op.perm[-1] != len(op.perm) - 1
        return operand._replace(transposed=operand.transposed ^ swaps)
    if isinstance(op, ops.Norm):
        return operand._replace(standardized=True)
    if isinstance(op, ops.Slice) and op.bounds:
        return operand._replace(bounds=op.bounds)
    if isinstance(op, Elementwise):
        if op.activation.slope is None:
            return None
        offset = operand.offset + operand.factor * op.activation.at_zero
        return operand._replace(factor=operand.factor * op.activation.slope, offset=offset)
    return operand


def _convolution(operand: Operand, index: int, op: ops.Conv, shape: Shape) -> Use:
    taps = math.prod(shape[2:])
    rows, columns = shape[0] // op.groups * taps, shape[1] * taps
    if op.transposed:
        reached = round(rows / op.stride)
        return Use(operand, index, Kind.TRANSPOSED_CONV, reached, columns, True, op.groups, taps)
    kind = Kind.DEPTHWISE if op.groups > 1 == shape[1] else Kind.CONV
    return Use(operand, index, kind, columns, rows, False, op.groups, taps)


class Uses:
    """One walk over the graph. A layer is known by its index in ``layers``, in forward order."""

    def __init__(self, topology: Topology, tensors: Mapping[str, Tensor]) -> None:
        self._topology, self._nodes, self._tensors = topology, topology.nodes, tensors
        self._known: dict[tuple[str, bool], int] = {}
        self._gain_at: dict[int, str] = {}
        #: The names of each identity.
        self.aliases: dict[object, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            self.aliases[tensor.identity].append(name)
        self.layers: list[Use] = []
        self.vectors: dict[str, VectorPlace] = {}
        #: By node: the layer that it applies, and its fans there.
        self.layer_at: dict[int, int] = {}
        self.fans: dict[int, tuple[int, int]] = {}
        #: By attention node: the layers that make the query, the key and the value.
        self.attentions: dict[int, list[int | None]] = {}
        #: By layer: its biases, the node after them, its slices and the slots that it feeds.
        self.biases: dict[int, list[str]] = defaultdict(list)
        self.outputs: dict[int, int] = {}
        self.slices: dict[int, set[tuple[int, int]]] = defaultdict(set)
        self.slots: dict[int, set[Role]] = defaultdict(set)
        for index, node in enumerate(self._nodes):
            if isinstance(node.op, ops.Recurrent):
                self._recurrent(index, node.op.cell.gates)
            elif (weight := topology.weight_of(index)) is not None:
                self._layer(index, weight)
            elif isinstance(node.op, ops.Attention):
                self._attention(index)
            elif isinstance(node.op, ops.Add | ops.Multiply):
                self._vector(index)

    def _operands(self, index: int) -> list[Operand]:
        """The stored tensors behind a static node, the largest first."""
        found, pending = [], [(index, Operand())]
        for index, operand in pending:
            node = self._nodes[index]
            if isinstance(node.op, ops.Stored):
                found.append(operand._replace(name=node.op.name))
            elif len(pending) < REACH and index not in self.layer_at:
                before = _step_back(node.op, operand)
                pending += [(source, before) for source in node.inputs[:REACH] if before]
        return sorted(found, key=lambda operand: -self._tensors[operand.name].size)

    def _add(self, use: Use) -> int:
        """The layer of this use. A table that is also the head makes two, under two names."""
        name, node, is_table = use.operand.name, use.node, use.kind is Kind.EMBEDDING
        assert node is not None
        if (name, is_table) not in self._known:
            others = [n for n in self.aliases[self._tensors[name].identity] if n != name]
            if others and (name, not is_table) in self._known:
                use = use._replace(operand=use.operand._replace(name=others[-1]))
            self._known[name, is_table] = len(self.layers)
            self.layers.append(use)
        self.layer_at[node] = self._known[name, is_table]
        return self.layer_at[node]

    def _layer(self, index: int, weight: int) -> None:
        node, operands = self._nodes[index], self._operands(weight)
        if not operands or len(shape := self._tensors[operands[0].name].shape) < 2 or 0 in shape:
            return
        operand = operands[0]
        if isinstance(node.op, ops.Embedding):
            use = Use(operand, index, Kind.EMBEDDING, 1, shape[-1])
        elif isinstance(node.op, ops.Conv):
            use = _convolution(operand, index, node.op, shape)
        else:
            rows, columns = shape[-2:] if len(shape) <= 3 else (shape[0], math.prod(shape[1:]))
            second = weight == node.inputs[1]
            inputs_first = (second and isinstance(node.op, ops.MatMul)) != operand.transposed
            width = node.shape[-1] if node.shape and second and not operand.bounds else None
            if rows != columns and width in (rows, columns):
                inputs_first = width == columns
            fans = (rows, columns) if inputs_first else (columns, rows)
            # An einsum may sum over any axis, and keep others as a batch of matrices.
            inner = node.op.inner if isinstance(node.op, ops.MatMul) and len(shape) > 2 else None
            if inner and inner != fans[0] and inner in shape[:2]:
                fans = inner, shape[shape[0] == inner]
            use = Use(operand, index, Kind.LINEAR, *fans, inputs_first)
        layer = self._add(use)
        self.fans[index] = (max(use.fan_in, 1), max(use.fan_out, 1))
        if operand.bounds:
            self.slices[layer].add(operand.bounds)

    def _recurrent(self, index: int, gates: int) -> None:
        inputs, widths, last = self._nodes[index].inputs, [1, 1], None
        for slot, weight in enumerate(inputs[1:3]):
            for name in dict.fromkeys(operand.name for operand in self._operands(weight)):
                shape = self._tensors[name].shape
                if len(shape) > 1 and 0 not in shape and not shape[-2] % gates:
                    widths[slot], units = shape[-1], shape[-2] // gates
                    last = self._add(Use(Operand(name), index, Kind.RECURRENT, shape[-1], units))
        self.fans[index] = (widths[0], widths[1])
        for bias in (operand.name for source in inputs[3:] for operand in self._operands(source)):
            if last is not None:
                self._bias(bias, index, last)

    def _bias(self, name: str, index: int, layer: int) -> None:
        if name not in self.vectors:
            self.vectors[name] = VectorPlace(VectorRole.BIAS, index)
            self.biases[layer].append(name)

    def _attention(self, index: int) -> None:
        self.attentions[index] = []
        for slot, operand in zip(ATTENTION_SLOTS, self._nodes[index].inputs, strict=True):
            behind = [
                self.layer_at[i] for i in self._topology.behind(operand) if i in self.layer_at
            ]
            projections = [i for i in behind[:2] if self.layers[i].kind is not Kind.EMBEDDING]
            # Beside an adapter, the base layer is the one with the larger fan-in.
            layer = max(projections, key=lambda i: self.layers[i].fan_in, default=None)
            self.attentions[index].append(layer)
            if layer is not None:
                self.slots[layer].add(slot)

    def _vector(self, index: int) -> None:
        node, static = self._nodes[index], self._topology.static
        signal, other = node.inputs
        if static[signal] and (not static[other] or other in self.layer_at):
            signal, other = other, signal
        if not static[other] or (static[signal] and signal not in self.layer_at):
            return
        operands = self._operands(other)
        if (
            len({operand.name for operand in operands}) != 1
            or not (tensor := self._tensors[operands[0].name]).size
        ):
            return
        name, layer = operands[0].name, self.layer_at.get(signal)
        adds = isinstance(node.op, ops.Add)
        after_norm = isinstance(self._nodes[signal].op, ops.Norm)
        if tensor.size > max(tensor.shape, default=1):
            if adds and tensor.trainable is not False and not after_norm:
                self._add(Use(Operand(name), other, Kind.EMBEDDING, 1, tensor.shape[-1]))
        elif not adds:
            role = VectorRole.GAIN if after_norm else VectorRole.SCALE
            self.vectors.setdefault(name, VectorPlace(role, index, operands[0].offset))
            if after_norm:
                self._gain_at[index] = name
        elif layer is not None and self.layers[layer].kind is not Kind.EMBEDDING:
            self._bias(name, index, layer)
            if self.layers[layer].node == signal:
                self.outputs[layer] = index
        elif after_norm or signal in self._gain_at:
            self.vectors.setdefault(name, VectorPlace(VectorRole.SHIFT, index))
            if gain := self._gain_at.get(signal):
                self.vectors[gain] = self.vectors[gain]._replace(partner=name)
