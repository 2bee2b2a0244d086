"""Emits the nodes of single modules, and keeps track of the signal that flows between them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from initaudit.model.graph import Graph, Op
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.rebuild import names
from initaudit.rebuild.flow import Flow, Function
from initaudit.rebuild.tree import Job, Stored, Unit

#: By the number of gates.
CELLS = {4: ("lstm", "ifgo"), 3: ("gru", "rzn"), 1: ("tanh", "h")}


def setting(sources: list[Mapping[str, Any]], keys: tuple[str, ...], kind: type) -> Any:
    """The first value of this type that attributes or a config give under one of the keys."""
    values = (source.get(key) for source in sources for key in keys)
    return next((v for v in values if type(v) is kind and (kind is bool or _sane(v))), None)


def _sane(value: Any) -> bool:
    return isinstance(value, str) or 0 < value < 1 << 40


def stated(unit: Unit) -> Function | None:
    """The activation that a module's class or name says it is."""
    if unit.job is not Job.ACTIVATION or not (name := names.activation(unit.kind or unit.name)):
        return None
    values = [unit.attrs.get(key) for key in names.ACTIVATION_PARAMS.get(name, ())]
    params = tuple(float(v) for v in values if isinstance(v, int | float) and abs(v) < 1e9)
    return Function(name, _source(unit), params if len(params) == len(values) else ())


def configured(source: Mapping[str, Any], origin: str) -> Function | None:
    """The activation that a config or a module's attributes name."""
    said = setting([source], names.ACTIVATION_KEYS, str)
    name = said and names.activation(said)
    return Function(name, origin) if name else None


def _source(unit: Unit) -> str:
    return "module" if unit.kind else "name"


class Builder:
    """The graph so far."""

    def __init__(self, model: Model, hints: Hints) -> None:
        self.graph = Graph()
        self.model = model
        self.config: Mapping[str, Any] = model.config
        #: For layers whose activation nothing nearer tells.
        self.habit = Function("relu", "assumed")
        if hints.activation:
            self.habit = Function(hints.activation, "user")
        #: The node of the layer that ``apply`` emitted last.
        self.last_layer: int | None = None
        self._tensors: dict[str, int] = {}

    def add(self, op: Op, *inputs: int, unit: Unit | None = None, **attrs: Any) -> int:
        given = {name: value for name, value in attrs.items() if value is not None}
        return self.graph.add(op, *inputs, module=unit.path if unit else "", **given)

    def tensor(self, stored: Stored) -> int:
        if stored.key not in self._tensors:
            self._tensors[stored.key] = self.graph.add(
                Op.TENSOR, shape=stored.shape, name=stored.key
            )
        return self._tensors[stored.key]

    def scaled(self, node: int, factor: float) -> int:
        return self.add(Op.MULTIPLY, node, self.add(Op.CONSTANT, value=factor))

    def start(self, width: int, integer: bool = False) -> Flow:
        """A new input. All but the first are guesses: the signal may well come from a layer."""
        guessed = bool(self.graph.nodes) and not integer
        return Flow(self.add(Op.INPUT, integer=integer or None, guessed=guessed or None), width)

    def end(self, flow: Flow | None) -> None:
        if flow is not None:
            self.graph.outputs.append(flow.node)

    def function(self, node: int, function: Function, unit: Unit | None = None) -> int:
        name, source, params = function
        if name == "none":
            return node
        return self.add(
            Op.FUNCTION, node, unit=unit, name=name, source=source, params=params or None
        )

    def activate(self, flow: Flow) -> Flow:
        """Apply the activation that is due, if any."""
        if flow.due is None:
            return flow
        if flow.due.name == "none" and flow.layer is not None:
            self.graph.nodes[flow.layer].attrs["source"] = flow.due.source
        return Flow(self.function(flow.node, flow.due, flow.last), flow.width, grid=flow.grid)

    def apply(self, unit: Unit, node: int, width: int = 0) -> int:
        """A linear layer or a convolution with its bias and adapters, on ``width`` channels."""
        out = node
        if unit.weight is not None:
            out = self.last_layer = self._product(unit, node, width)
            if unit.job is Job.CONV and (gain := unit.tensors.get(names.STANDARDIZED_GAIN)):
                out = self.add(Op.MULTIPLY, out, self.tensor(gain), unit=unit)
            if unit.bias is not None:
                out = self.add(Op.ADD, out, self.tensor(unit.bias), unit=unit)
        for pair in unit.adapters:
            update = node
            for factor in pair:
                op = Op.LINEAR if len(factor.shape) == 2 else Op.CONV
                update = self.add(op, update, self.tensor(factor), unit=unit, source="name")
            out = self.add(Op.ADD, out, update, unit=unit)
        return out

    def _product(self, unit: Unit, node: int, width: int) -> int:
        assert unit.weight is not None
        weight, shape = self.tensor(unit.weight), unit.weight.shape
        source = _source(unit)
        kind, has_gain = names.word(unit.kind), names.STANDARDIZED_GAIN in unit.tensors
        if kind in names.STANDARDIZED_CLASS or (has_gain and unit.job is Job.CONV):
            weight = self.add(Op.NORM, weight, unit=unit, kind="layer", eps=1e-8)
            if has_gain or kind in names.SCALED_CLASS:
                scale = setting([unit.attrs], ("scale",), float)
                weight = self.scaled(weight, scale or math.prod(shape[1:]) ** -0.5)
        if unit.job is Job.LINEAR:
            op = Op.MATMUL if unit.inputs_first else Op.LINEAR
            return self.add(op, node, weight, unit=unit, source=source)
        groups = setting([unit.attrs], ("groups",), int) or max(width // unit.width_in, 1)
        stride = unit.attrs.get("stride")
        if not (isinstance(stride, tuple) and all(type(n) is int and _sane(n) for n in stride)):
            # Nearly every transposed convolution doubles the size.
            stride = tuple(2 if unit.inputs_first and n > 1 else 1 for n in shape[2:])
        return self.add(
            Op.CONV,
            node,
            weight,
            unit=unit,
            groups=1 if shape[0] % groups else groups,
            stride=stride,
            transposed=unit.inputs_first or None,
            source=source,
        )

    def norm(self, unit: Unit, node: int) -> int:
        sources = [unit.attrs, self.config]
        kind, eps = unit.norm_kind, setting(sources, names.EPS_KEYS, float)
        node = self.add(Op.NORM, node, unit=unit, kind=kind, eps=eps)
        if unit.weight is not None:
            gain = self.tensor(unit.weight)
            offset = setting(sources, names.OFFSET_NORM_KEYS, bool) or unit.attrs.get("offset") == 1
            if offset or names.word(unit.kind) in names.OFFSET_NORM_CLASS:
                gain = self.add(Op.ADD, gain, self.add(Op.CONSTANT, value=1.0))
            node = self.add(Op.MULTIPLY, node, gain, unit=unit)
        return (
            node if unit.bias is None else self.add(Op.ADD, node, self.tensor(unit.bias), unit=unit)
        )

    def lookup(self, unit: Unit, ids: int) -> int:
        assert unit.weight is not None
        padding = unit.attrs.get("padding_idx")
        valid = type(padding) is int and 0 <= padding < unit.weight.shape[0]
        source = _source(unit)
        table = self.tensor(unit.weight)
        return self.add(
            Op.EMBEDDING,
            ids,
            table,
            unit=unit,
            padding_idx=padding if valid else None,
            source=source,
        )

    def recurrent(self, unit: Unit, node: int) -> int:
        """Every layer and direction of ``nn.LSTM``, ``nn.GRU``, ``nn.RNN`` or a cell."""
        suffixes = (
            [""] if "weight_ih" in unit.tensors else [f"_l{n}" for n in range(len(unit.tensors))]
        )
        for suffix in suffixes:
            found = [self._direction(unit, node, suffix + way) for way in ("", "_reverse")]
            ways = [way for way in found if way is not None]
            if not ways:
                break
            node = ways[0] if len(ways) == 1 else self.add(Op.CONCAT, *ways, unit=unit)
        return node

    def _direction(self, unit: Unit, node: int, suffix: str) -> int | None:
        inputs, hidden, projection, *biases = (
            unit.tensors.get(name + suffix)
            for name in ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
        )
        if inputs is None or hidden is None or len(hidden.shape) != 2:
            return None
        units = ((projection or hidden).shape or (1,))[-1]
        cell, gates = CELLS.get(hidden.shape[0] // units, CELLS[1])
        if unit.attrs.get("nonlinearity") == "relu":
            cell = "relu"
        operands = [self.tensor(tensor) for tensor in (inputs, hidden, *biases) if tensor]
        source = _source(unit)
        node = self.add(
            Op.RECURRENT, node, *operands, unit=unit, cell=cell, gates=gates, source=source
        )
        if projection is not None:
            node = self.add(Op.LINEAR, node, self.tensor(projection), unit=unit, source=source)
        return node
