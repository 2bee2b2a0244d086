"""Walks an ONNX graph, with its branches, loops and local functions, in dependency order."""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from initaudit.formats import limits
from initaudit.formats.onnx import fused, ops, shapes
from initaudit.formats.onnx.folding import fold
from initaudit.formats.onnx.names import Origin
from initaudit.formats.onnx.schema import ATTRIBUTE_FIELDS, FLOAT_TYPES
from initaudit.formats.onnx.step import Step, Translation
from initaudit.formats.onnx.tensors import Storage, Stored
from initaudit.formats.onnx.values import MAX_FOLDED, Shape, Site, Value, known_size, stand_in
from initaudit.formats.onnx.wire import Field, Message, Reader
from initaudit.model.graph import Op
from initaudit.model.tensor import ArrayTensor

#: Functions that call each other can stand for far more than the file holds.
STEPS = limits.Limit(1_500_000, "operands and nodes in a graph, with its functions inlined")

_STANDARD = ("", "ai.onnx")
_DOMAINS = {"": ops.RULES, "ai.onnx": ops.RULES, "com.microsoft": fused.RULES}
_OPAQUE = ops.Rule(ops.opaque, None)
_YIELD_INTEGERS = frozenset(
    [
        "And",
        "ArgMax",
        "ArgMin",
        "Equal",
        "Greater",
        "GreaterOrEqual",
        "IsInf",
        "IsNaN",
        "Less",
        "LessOrEqual",
        "NonZero",
        "Not",
        "NonMaxSuppression",
        "Or",
        "SequenceLength",
        "Shape",
        "Size",
        "Xor",
    ]
)
#: These compute on the integers that stand for floats in a quantized model.
_QUANTIZED = ("Quantize", "quantize", "Integer", "QLinear")


class Scope(NamedTuple):
    """The names that a graph or a function's body can see."""

    values: ChainMap[str, Value | None]
    declared: dict[str, Field]
    #: In a function: the attributes and the module of the call.
    arguments: dict[str, Any] | None = None
    module: str = ""
    depth: int = 0


class Walk:
    """Translates one model."""

    def __init__(self, reader: Reader, model: Message) -> None:
        self._reader = reader
        self._steps = 0
        self._constants: dict[int, Value] = {}
        self._functions = {_function_id(f, "name"): f for f in model.get("functions", ())}
        opsets = {o.get("domain", ""): o.get("version", 1) for o in model.get("opset_import", ())}
        self.storage = Storage(reader)
        self.shared = Translation(Origin(reader, model), opsets.get("", opsets.get("ai.onnx", 1)))
        self.stored: list[Stored] = []
        scope = self._enter(model["graph"], Scope(ChainMap(), {}))
        #: The main graph's values, by their names in the file.
        self.values = scope.values.maps[0]
        for entry in model["graph"].get("input", ()):
            if entry.get("name", "") not in self.values:  # weights may be listed as inputs too
                self.values[entry.get("name", "")] = self._input(entry.get("type"))
        outputs = self._body(model["graph"], scope)
        self.shared.graph.outputs = [v.node for v in outputs if v and v.node is not None]

    def _declared(self, place: Field | None) -> tuple[Shape | None, bool]:
        """The shape of a ``TypeProto``, and whether it is of integers."""
        tensor = self._reader.decode("TypeProto", place).get("tensor_type") if place else None
        if tensor is None:
            return None, False
        integer = tensor.get("elem_type", 1) not in FLOAT_TYPES
        if "shape" not in tensor or len(tensor["shape"].get("dim", ())) > limits.AXES.most:
            return None, integer
        return tuple(
            dim["dim_value"]
            if dim.get("dim_value", 0) > 0
            else stand_in(dim.get("dim_param") or axis)
            for axis, dim in enumerate(tensor["shape"].get("dim", ()))
        ), integer

    def _input(self, place: Field | None) -> Value:
        shape, integer = self._declared(place)
        real = shape if known_size(shape) is not None else None
        attrs: dict[str, Any] = {"integer": True} if integer else {}
        node = self.shared.graph.add(Op.INPUT, shape=real, **attrs)
        return Value(shape, node=node, integer=integer, dynamic=True)

    def _keep(self, stored: Stored, node: Message | None = None) -> Value:
        stored.node = node
        self.stored.append(stored)
        limits.TENSORS.check(len(self.stored), self._reader.file.path)
        if stored.unreadable:
            self.shared.unread[stored.name] = stored.unreadable
        integer = stored.tensor is None and not stored.unreadable
        return Value(stored.shape, integer=integer, array=stored.array, stored=stored)

    def _sparse(self, name: str, proto: Message, node: Message | None = None) -> Value:
        for part in ("values", "indices"):
            if part in proto:
                self.storage.load(name, proto[part])
        stored = Stored(name, tuple(proto.get("dims", ())))
        stored.unreadable = "sparse"
        return self._keep(stored, node)

    def _enter(self, graph: Message, outer: Scope) -> Scope:
        """A scope with the graph's initializers."""
        values = outer.values.new_child()
        for proto in graph.get("initializer", ()):
            name = proto.get("name", "")
            values[name] = self._keep(self.storage.load(name, proto))
        for proto in graph.get("sparse_initializer", ()):
            name = proto.get("values", {}).get("name", "")
            values[name] = self._sparse(name, proto)
        entries = [*graph.get("value_info", ()), *graph.get("output", ())]
        declared = {entry.get("name", ""): entry["type"] for entry in entries if "type" in entry}
        self._count(len(entries) + len(values.maps[0]))
        self.shared.weights.taken.update(values.maps[0])
        return outer._replace(values=values, declared=declared, depth=outer.depth + 1)

    def _count(self, steps: int) -> None:
        self._steps += steps
        STEPS.check(self._steps, self._reader.file.path)

    def _body(self, graph: Message, scope: Scope) -> list[Value | None]:
        limits.NESTING.check(scope.depth, self._reader.file.path)
        nodes = graph.get("node", ())
        self.shared.weights.taken.update(name for node in nodes for name in node.get("output", ()))
        values = scope.values if any(scope.values.maps[1:]) else scope.values.maps[0]
        for node in self._in_order(nodes, values):
            inputs = [values[name] if name else None for name in node.get("input", ())]
            names = node.get("output", ())
            self._count(1 + len(inputs) + len(names) + len(node.get("attribute", ())))
            try:
                outputs = self._node(node, inputs, scope)
            except shapes.FAILURES as error:
                cause = f": {error}" if type(error) is ValueError else ""
                what = f"{node.get('op_type', '')[:80]!r} node {node.get('name', '')[:200]!r}"
                raise self._reader.file.error(f"has an invalid {what}{cause}") from None
            for slot, name in enumerate(names):
                values[name] = outputs[min(slot, len(outputs) - 1)] if outputs else None
        wanted = [o if isinstance(o, str) else o.get("name", "") for o in graph.get("output", ())]
        return [values.get(name) for name in wanted]

    def _in_order(self, nodes: list[Message], values: Any) -> Iterator[Message]:
        """The format demands sorted nodes, but onnxruntime runs, and its tools write, others."""
        waiting: dict[str, list[tuple[Message, int]]] = defaultdict(list)
        for first in nodes:
            ready = [(first, 0)]
            while ready:
                node, checked = ready.pop()
                names = node.get("input", ())
                for slot in range(checked, len(names)):
                    if names[slot] and names[slot] not in values:
                        waiting[names[slot]].append((node, slot))
                        break
                else:
                    yield node
                    for name in node.get("output", ()) if waiting else ():
                        ready += reversed(waiting.pop(name, ()))
        if waiting:
            name = next(iter(waiting))[:200]
            raise self._reader.file.error(
                f"is not a valid graph: nothing yields the value {name!r}"
            )

    def _node(self, node: Message, inputs: list[Value | None], scope: Scope) -> list[Value | None]:
        attrs = _attributes(node.get("attribute", ()), scope.arguments or {})
        module = self.shared.origin.module(node) or scope.module
        step = Step(self.shared, node, attrs, inputs, module)
        domain = node.get("domain", "")
        rule = _DOMAINS.get(domain, {}).get(step.op_type)
        if rule is None and (function := self._functions.get(_function_id(node, "op_type"))):
            return self._call(step, function, scope)
        if domain in _STANDARD:
            if step.op_type == "Identity":
                return [_identity(step, scope)]
            if step.op_type == "Constant":
                return [self._constant(step)]
            if step.op_type == "If":
                return self._branches(step, scope)
            if step.op_type in ("Loop", "Scan"):
                return self._loop(step, scope)
        elif domain == "com.microsoft.nchwc" and step.op_type == "Conv":
            self._refuse(step, "reordered by onnxruntime for one kind of processor")
        outputs = self._op(step, rule or _OPAQUE, scope)
        if step.op_type not in ("Shape", "Size", "CastLike"):
            step.finish()
        return list(outputs)

    def _refuse(self, step: Step, reason: str) -> None:
        for value in step.inputs:
            if value is not None and value.stored is not None:
                value.stored.tensor, value.stored.unreadable = None, reason
                self.shared.unread[value.stored.name] = reason

    def _op(self, step: Step, rule: ops.Rule, scope: Scope) -> list[Value]:
        names, op_type = step.node.get("output", [""]), step.op_type
        find_shape = shapes.RULES.get(op_type, rule.shape)
        step.shape = _valid(ops.attempt(find_shape, step)) if find_shape else None
        if step.shape is None:
            step.shape = self._declared(scope.declared.get(names[0]))[0]
        given = [value for value in step.inputs if value is not None]
        integer = _yields_integers(step, given)
        if op_type == "ConstantOfShape":
            return [self._filled(step)]
        if (array := ops.attempt(fold, step)) is not None:
            return [Value(array.shape, integer=integer, array=array)]
        dynamic = op_type not in ("Shape", "Size") and any(value.dynamic for value in given)
        pieces = ops.attempt(shapes.split_shapes, step) if op_type == "Split" else None
        if integer or op_type == "Range":
            node = _index(step, given) if dynamic else None
            found = pieces or [step.shape]
            return [Value(_valid(s), node=node, integer=integer, dynamic=dynamic) for s in found]
        nodes = rule.translate(step)
        if isinstance(nodes, list):
            found = pieces if pieces and len(pieces) == len(nodes) else [step.shape] * len(nodes)
            return [
                Value(_valid(s), node=n, dynamic=dynamic) for n, s in zip(nodes, found, strict=True)
            ]
        first = Value(step.shape, node=nodes, dynamic=dynamic)
        if len(names) == 1:
            return [first]
        if op_type in ("TopK", "MaxPool", "Dropout"):
            index = step.emit(Op.INDEX, nodes)
            return [first, Value(step.shape, node=index, integer=True, dynamic=dynamic)]
        state = step.shape[1:] if op_type in ("LSTM", "GRU", "RNN") and step.shape else None
        return [first, Value(state, node=nodes, dynamic=dynamic)]

    def _constant(self, step: Step) -> Value:
        name, ((kind, content),) = step.node["output"][0], step.attrs.items()
        if kind in ("value", "sparse_value") and not isinstance(content, dict):
            raise ValueError("its value is no tensor")
        if kind == "value":
            # Each call of a function meets the same constant again.
            if (first := content["place"].first) not in self._constants:
                self._constants[first] = self._keep(self.storage.load(name, content), step.node)
            return self._constants[first]
        if kind == "sparse_value":
            return self._sparse(name, content, step.node)
        if kind.startswith("value_string"):
            return Value(integer=True)
        array = np.array(content, np.float64)
        return Value(array.shape, integer=kind.startswith("value_int"), array=array)

    def _filled(self, step: Step) -> Value:
        """``ConstantOfShape``, which is never expanded."""
        name, proto = step.node["output"][0], step.attrs.get("value")
        if proto is not None and not isinstance(proto, dict):
            raise ValueError("its value is no tensor")
        fill = self.storage.load(name, proto) if proto else None
        tensor = fill.tensor if fill else ArrayTensor(np.zeros(1, np.float32))
        if fill is not None and math.prod(fill.shape) != 1:
            raise ValueError("its value is not one number")
        array = tensor.read() if tensor else fill.array if fill else None
        size = known_size(step.shape)
        if array is None:
            return Value(step.shape)
        if size is None or step.shape is None or (tensor is None and size > MAX_FOLDED):
            return Value(step.shape, integer=tensor is None, array=array.reshape(1, 1, -1))
        limits.ELEMENTS.check(math.prod(filter(None, step.shape)), self._reader.file.path)
        stored, values = Stored(name, step.shape), np.broadcast_to(array.reshape(()), step.shape)
        if tensor is None:
            stored.array = values
        else:
            stored.tensor = ArrayTensor(values, tensor.dtype)
        return self._keep(stored, step.node)

    def _call(self, step: Step, function: Message, scope: Scope) -> list[Value | None]:
        values: dict[str, Value | None] = dict.fromkeys(function.get("input", ()))
        pairs = zip(function.get("input", ()), step.inputs, strict=False)
        for slot, (name, value) in enumerate(pairs):
            if value is not None and value.stored is not None:
                # A body is shared by its calls, so the outermost call is what names the use.
                value = value.passed_on()
                value.site = value.site or Site(step.node, slot)
            values[name] = value
        self._count(len(values) + len(function.get("attribute_proto", ())))
        arguments = _attributes(function.get("attribute_proto", ()), {}) | step.attrs
        return self._body(function, Scope(ChainMap(values), {}, arguments, "", scope.depth + 1))

    def _subgraph(
        self, step: Step, name: str, scope: Scope, inputs: list[Value | None]
    ) -> list[Value | None]:
        if not isinstance(graph := step.attrs.get(name), dict):
            raise ValueError(f"it has no {name}")
        inner = self._enter(graph, scope)
        for entry, value in zip(graph.get("input", ()), inputs, strict=False):
            inner.values[entry.get("name", "")] = value
        return self._body(graph, inner)

    def _branches(self, step: Step, scope: Scope) -> list[Value | None]:
        pairs = zip(
            *(self._subgraph(step, f"{name}_branch", scope, []) for name in ("then", "else")),
            strict=True,
        )
        condition = step.array(0)
        results: list[Value | None] = []
        for pair in pairs:
            choice = Step(self.shared, step.node, {}, list(pair), step.module)
            first, second = choice.value(0), choice.value(1)
            if condition is not None:
                results.append(first if condition.any() else second)
                continue
            choice.shape = first.shape if first.shape == second.shape else None
            for slot, value in enumerate(pair):
                if value is not None and value.stored is not None:
                    choice.inputs[slot] = value = value.passed_on()
                    value.site = Site({}, slot)
            node = choice.emit(
                Op.INDEX if first.integer else Op.SELECT, choice.data(0), choice.data(1)
            )
            dynamic = first.dynamic or second.dynamic
            results.append(Value(choice.shape, node=node, integer=first.integer, dynamic=dynamic))
        return results

    def _loop(self, step: Step, scope: Scope) -> list[Value | None]:
        """The body is followed once, which is enough to give each of its weights a role."""
        inputs = list(step.inputs)
        if step.op_type == "Loop":
            inputs[:2] = Value((), integer=True), Value((), integer=True)
        else:
            inputs = inputs[self.shared.opset < 9 :]
            offset = len(step.inputs) - len(inputs)
            for slot in range(len(inputs))[-step.integer("num_scan_inputs") :]:
                whole = step.value(slot + offset)
                node = step.side(Op.SLICE, step.data(slot + offset))
                inputs[slot] = Value(node=node, integer=whole.integer, dynamic=whole.dynamic)
        outputs = self._subgraph(step, "body", scope, inputs)[step.op_type == "Loop" :]
        return [v and Value(node=v.node, integer=v.integer, dynamic=v.dynamic) for v in outputs]


def _function_id(message: Message, name: str) -> tuple[str, str, str]:
    return message.get("domain", ""), message.get(name, ""), message.get("overload", "")


def _attributes(protos: list[Message], arguments: dict[str, Any]) -> dict[str, Any]:
    attrs = {}
    for proto in protos:
        if reference := proto.get("ref_attr_name"):
            value = arguments.get(reference)
        elif (kind := proto.get("type")) in ATTRIBUTE_FIELDS:
            value = proto.get(*ATTRIBUTE_FIELDS[kind])
        else:  # the first version of the format had no type
            value = next((proto[f] for f, _ in ATTRIBUTE_FIELDS.values() if f in proto), None)
        if value is not None:
            attrs[proto.get("name", "")] = value
    return attrs


def _valid(shape: Shape | None) -> Shape | None:
    if shape is None or len(shape) > limits.AXES.most:
        return None
    return shape if all(0 <= length < 1 << 256 for length in shape) else None


def _identity(step: Step, scope: Scope) -> Value:
    value = step.value(0)
    if value.stored is None or scope.arguments is not None:
        return value
    alias = value.passed_on()
    alias.alias = step.node
    return alias


def _yields_integers(step: Step, given: list[Value]) -> bool:
    if step.op_type in _YIELD_INTEGERS:
        return True
    if step.op_type == "Cast":
        return step.integer("to") not in FLOAT_TYPES
    if step.op_type in ("CastLike", "Where", "OneHot"):
        return given[-1].integer
    if not given or not given[0].integer or any(part in step.op_type for part in _QUANTIZED):
        return False
    return all(value.integer for value in given)


def _index(step: Step, given: list[Value]) -> int:
    sources = {value.node: value for value in given if value.dynamic and value.node is not None}
    if len(sources) == 1 and (only := next(iter(sources.items())))[1].integer:
        return only[0]
    return step.emit(Op.INDEX, *sources)
