"""``.pt2`` archives of ``torch.export``: the weights, and the exact graph."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from initaudit.formats.aten.builder import Builder, Call, Value
from initaudit.formats.aten.moves import VIEWS
from initaudit.formats.aten.translate import canonical, translate
from initaudit.formats.pt2.program import ATEN, SCALAR_TYPES, Instruction, Interpreter, Program
from initaudit.formats.weights import Unread, is_weight, stored_as
from initaudit.model import ops
from initaudit.model.graph import Graph
from initaudit.model.network import META, Model, Module

#: Values of a constant that its mean and std are taken from.
CONSTANT_SAMPLE = 1 << 16
#: How export names a tensor that the code spells out, such as the fill of a mask.
LITERAL = "lifted_tensor"


def _is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


class _Translator(Interpreter):
    def __init__(self, program: Program, model: Model) -> None:
        super().__init__(program)
        self._model = model
        self._builder = Builder(knows_values=False)

    def _value(self, meta: Any) -> Value:
        return Value(self.program.shape_of(meta), _is_float(SCALAR_TYPES[meta["dtype"]]))

    def build(self) -> Graph:
        program, builder, tensors = self.program, self._builder, self._model.tensors
        tied: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            tied[tensor.identity].append(name)
        known = {}
        for name, _, key in program.inputs():
            value = known[name] = self._value(program.graph["tensor_values"][name])
            if key is None:
                builder.add_input(value)
            elif key in tensors:
                value.shape, value.learned = tensors[key].shape, True
                value.names = tied[tensors[key].identity]
            elif key in program.constants:
                value.describe = partial(self._describe, key)
        returned = self.run(program.graph, known, program.outputs())
        outputs = [value for value in returned if isinstance(value, Value)]
        return builder.finish([value for value in outputs if value.floating] or outputs)

    def _describe(self, key: str, node: int) -> None:
        payload = self.program.constants[key]
        tensor = payload.tensor() if payload.data and payload.data.size else None
        if tensor is not None and tensor.size:
            self._builder.describe(node, ops.Constant.of(tensor.first(CONSTANT_SAMPLE)))

    def apply(self, instruction: Instruction) -> Sequence[Any]:
        if stack := instruction.modules:
            self._builder.module = stack[-1][0]
            for path, kind in stack:
                self._model.modules.setdefault(path, Module(kind, {}))
        if ".higher_order.wrap_with_" in instruction.target:
            at = next(i for i, arg in enumerate(instruction.args) if isinstance(arg, dict))
            return self.call(instruction.args[at], instruction.args[at + 1 :])
        if instruction.target.endswith(".higher_order.cond"):
            branches = [self.call(graph, instruction.args[3]) for graph in instruction.args[1:3]]
            return [self._either(*pair) for pair in zip(*branches, strict=True)]
        if not any(meta for _, meta in instruction.results):
            return ()  # a size: its value in the example is looked up where it is used
        values = [
            self._value(meta) if meta else Value((), False) for _, meta in instruction.results
        ]
        name, in_place = instruction.target.removeprefix("torch.ops."), False
        if instruction.target.startswith(ATEN):
            name, in_place = canonical(name.split(".")[1])
        translate(Call(self._builder, name, instruction.args, instruction.kwargs, values))
        if in_place and isinstance(instruction.args[0], Value):
            self._builder.overwrite(instruction.args[0], values[0])
            return instruction.args[:1]
        for value in values if name in VIEWS else ():
            value.view_of(instruction.args[0])
        return values

    def _either(self, first: Any, second: Any) -> Any:
        if not (isinstance(first, Value) and first.floating):
            return first
        result, builder = Value(first.shape), self._builder
        nodes = builder.node(first), builder.node(second)
        result.node = builder.add(ops.Select(), *nodes, shape=first.shape)
        result.varies, result.learned = (
            first.varies or second.varies,
            first.learned or second.learned,
        )
        return result


def read(path: Path) -> Model:
    program = Program(path)
    model = Model(str(path), "pt2", {}, files=[str(path)])
    with program.checked():
        for key, payload in program.weights.items():
            if payload.data is None:
                model.unread[key] = "a tensor subclass, such as a quantized weight"
            elif all(payload.shape) and not payload.data.size:
                model.unread[key] = META
            elif tensor := payload.tensor():
                model.tensors[key] = tensor
            elif is_weight(key, unread := Unread(stored_as(payload.dtype), len(payload.shape))):
                model.unread[key] = unread.reason
                model.hold(key, payload.floats())
        for key, payload in program.constants.items():
            model.hold(key, payload.floats())
            if not payload.shape and key.rpartition(".")[2].startswith(LITERAL):
                model.bounds.add(key)
        model.graph = _Translator(program, model).build()
    return model
