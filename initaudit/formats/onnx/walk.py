"""Walks an ONNX graph, with its branches, loops and local functions, in dependency order."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from initaudit.formats import limits
from initaudit.formats.onnx import arithmetic, shapes, translate
from initaudit.formats.onnx.call import Call, Translation
from initaudit.formats.onnx.constants import Constants
from initaudit.formats.onnx.names import Origin
from initaudit.formats.onnx.rule import Rule
from initaudit.formats.onnx.schema import ATTRIBUTE_FIELDS, FLOAT_TYPES
from initaudit.formats.onnx.tensors import Storage
from initaudit.formats.onnx.values import Shape, Site, Value, known_shape, stand_in
from initaudit.formats.onnx.wire import Field, Message, Reader
from initaudit.model import ops
from initaudit.model.graph import Graph, InvalidOpError

_LISTS = ("input", "output", "attribute")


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
        self._steps = limits.Budget(limits.GRAPH_STEPS, reader.file.path)
        self._functions = {_function_id(f, "name"): f for f in model.get("functions", ())}
        opsets = {o.get("domain", ""): o.get("version", 1) for o in model.get("opset_import", ())}
        self.storage = Storage(reader)
        self.shared = Translation(Origin(reader, model), opsets.get("", opsets.get("ai.onnx", 1)))
        self._constants = Constants(self.storage, self.shared)
        self.stored = self._constants.stored
        scope = self._enter(model["graph"], Scope(ChainMap(), {}))
        #: The main graph's values, by their names in the file.
        self.values = scope.values.maps[0]
        for entry in model["graph"].get("input", ()):
            if entry.get("name", "") not in self.values:  # weights may be listed as inputs too
                self.values[entry.get("name", "")] = self._input(entry.get("type"))
        outputs = self._body(model["graph"], scope)
        returned = [value.node for value in outputs if value and value.node is not None]
        self.graph = Graph(self.shared.emitter.nodes, returned)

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
        node = self.shared.emitter.add(ops.Input(), shape=known_shape(shape))
        return Value(shape, node=node, integer=integer, dynamic=True)

    def _enter(self, graph: Message, outer: Scope) -> Scope:
        """A scope with the graph's initializers."""
        values = outer.values.new_child(self._constants.initializers(graph))
        entries = [*graph.get("value_info", ()), *graph.get("output", ())]
        declared = {entry.get("name", ""): entry["type"] for entry in entries if "type" in entry}
        self._steps.spend(len(entries) + len(values.maps[0]))
        self.shared.weights.taken.update(values.maps[0])
        return outer._replace(values=values, declared=declared, depth=outer.depth + 1)

    def _body(self, graph: Message, scope: Scope) -> list[Value | None]:
        limits.NESTING.check(scope.depth, self._reader.file.path)
        nodes = graph.get("node", ())
        self._steps.spend(len(nodes) + sum(len(n.get(key, ())) for n in nodes for key in _LISTS))
        self.shared.weights.taken.update(name for node in nodes for name in node.get("output", ()))
        values = scope.values if any(scope.values.maps[1:]) else scope.values.maps[0]
        for node in self._in_order(nodes, values):
            inputs = [values[name] if name else None for name in node.get("input", ())]
            names = node.get("output", ())
            try:
                outputs = self._node(node, inputs, scope)
            except shapes.FAILURES as error:
                cause = f": {error}" if type(error) in (ValueError, InvalidOpError) else ""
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
        attrs = _attributes(node["attribute"], scope.arguments or {}) if "attribute" in node else {}
        module = self.shared.origin.module(node) or scope.module
        call = Call(self.shared, node, attrs, inputs, module)
        domain = node.get("domain", "")
        rule = translate.RULES.get(domain, {}).get(call.op_type)
        if rule is None and (function := self._functions.get(_function_id(node, "op_type"))):
            return self._call(call, function, scope)
        if domain in translate.STANDARD_DOMAINS:
            if call.op_type == "Identity":
                return [_identity(call, scope)]
            if call.op_type == "Constant":
                return [self._constants.constant(call)]
            if call.op_type == "If":
                return self._branches(call, scope)
            if call.op_type in ("Loop", "Scan"):
                return self._loop(call, scope)
        elif domain == "com.microsoft.nchwc" and call.op_type == "Conv":
            for stored in filter(None, (value.stored for value in inputs if value)):
                self.shared.skip(stored, "reordered by onnxruntime for one kind of processor")
        graphs = [name for name, x in attrs.items() if isinstance(x, dict) and "node" in x]
        if rule is None and graphs:
            outputs = [self._holder(call, graphs, scope)]
        else:
            outputs = self._op(call, rule or translate.OPAQUE, scope)
        if call.op_type not in ("Shape", "Size", "CastLike"):
            call.finish()
        return list(outputs)

    def _op(self, call: Call, rule: Rule, scope: Scope) -> list[Value]:
        call.shape = translate.shape_of(call, rule)
        if call.shape is None:
            call.shape = self._declared(scope.declared.get(call.node.get("output", [""])[0]))[0]
        if call.op_type == "ConstantOfShape":
            return [self._constants.filled(call)]
        return translate.results(call, rule)

    def _holder(self, call: Call, graphs: list[str], scope: Scope) -> Value:
        """An unknown op with graphs of its own. ``BeamSearch`` holds a whole model that way."""
        start = arithmetic.opaque(call)
        ends = [start]
        for name in graphs:
            self._steps.spend(len(entries := call.attrs[name].get("input", ())))
            inputs: list[Value | None] = [
                Value(shape, node=start, integer=integer, dynamic=True)
                for shape, integer in (self._declared(entry.get("type")) for entry in entries)
            ]
            outputs = self._subgraph(call, name, scope, inputs)
            ends += [value.node for value in outputs if value and value.node is not None]
        return Value(node=call.emit(ops.Opaque(call.op_type), *ends), dynamic=True)

    def _call(self, call: Call, function: Message, scope: Scope) -> list[Value | None]:
        values: dict[str, Value | None] = dict.fromkeys(function.get("input", ()))
        pairs = zip(function.get("input", ()), call.inputs, strict=False)
        for slot, (name, value) in enumerate(pairs):
            if value is not None and value.stored is not None:
                # A body is shared by its calls, so the outermost call is what names the use.
                value = value.passed_on()
                value.site = value.site or Site(call.node, slot)
            values[name] = value
        self._steps.spend(len(values) + len(function.get("attribute_proto", ())))
        arguments = _attributes(function.get("attribute_proto", ()), {}) | call.attrs
        return self._body(function, Scope(ChainMap(values), {}, arguments, "", scope.depth + 1))

    def _subgraph(
        self, call: Call, name: str, scope: Scope, inputs: list[Value | None]
    ) -> list[Value | None]:
        if not isinstance(graph := call.attrs.get(name), dict):
            raise ValueError(f"it has no {name}")
        inner = self._enter(graph, scope)
        for entry, value in zip(graph.get("input", ()), inputs, strict=False):
            inner.values[entry.get("name", "")] = value
        return self._body(graph, inner)

    def _branches(self, call: Call, scope: Scope) -> list[Value | None]:
        pairs = zip(
            *(self._subgraph(call, f"{name}_branch", scope, []) for name in ("then", "else")),
            strict=True,
        )
        condition = call.array(0)
        results: list[Value | None] = []
        for pair in pairs:
            choice = Call(self.shared, call.node, {}, list(pair), call.module)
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
                ops.Index() if first.integer else ops.Select(), choice.data(0), choice.data(1)
            )
            dynamic = first.dynamic or second.dynamic
            results.append(Value(choice.shape, node=node, integer=first.integer, dynamic=dynamic))
        return results

    def _loop(self, call: Call, scope: Scope) -> list[Value | None]:
        """The body is followed once, which is enough to give each of its weights a role."""
        inputs = list(call.inputs)
        if call.op_type == "Loop":
            inputs[:2] = Value((), integer=True), Value((), integer=True)
        else:
            inputs = inputs[self.shared.opset < 9 :]
            offset = len(call.inputs) - len(inputs)
            for slot in range(len(inputs))[-call.integer("num_scan_inputs") :]:
                whole = call.value(slot + offset)
                node = call.add(ops.Slice(), call.data(slot + offset))
                inputs[slot] = Value(node=node, integer=whole.integer, dynamic=whole.dynamic)
        outputs = self._subgraph(call, "body", scope, inputs)[call.op_type == "Loop" :]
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


def _identity(call: Call, scope: Scope) -> Value:
    value = call.value(0)
    if value.stored is None or scope.arguments is not None:
        return value
    alias = value.passed_on()
    alias.alias = call.node
    return alias
