"""Runs a ``.pt2`` program op by op.

``torch.export.load`` unpickles parts of the archive and evaluates text from it, so it is not used.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from initaudit.errors import UsageError
from initaudit.formats.pt2.program import ATEN, SCALAR_TYPES, Instruction, Interpreter, Program
from initaudit.model.network import Model
from initaudit.probe.batch import prepare
from initaudit.probe.inputs import InputSpec, vocabulary_of
from initaudit.probe.live import Device, Mode, run
from initaudit.probe.running import Specimen
from initaudit.probe.tensors import materialize

OPERATORS = "add sub mul floordiv truediv mod neg pos eq ne lt le gt ge and_ or_"
#: The arithmetic that a program may do on sizes.
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"_operator.{name}": getattr(operator, name) for name in OPERATORS.split()
} | {
    "_operator.pow": math.pow,
    "math.trunc": math.trunc,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_not": operator.not_,
    "torch.sym_int": int,
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
}
#: The ATen ops that reach outside the process's memory.
REFUSED = ("from_file", "save", "_print")
_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
MEMORY_FORMATS = {number: getattr(torch, name) for number, name in enumerate(_FORMATS, 1)}


def _call(function: Callable[..., Any], instruction: Instruction) -> Any:
    return function(*instruction.args, **instruction.kwargs)


class _Scope(nn.Module):
    """Lends its path to the op that is run through it."""

    forward = staticmethod(_call)


class _Executor(Interpreter):
    def __init__(self, owner: ExportedModule, device: torch.device) -> None:
        super().__init__(owner.program)
        self._scopes = dict(owner.named_children())
        self._device = device

    def literal(self, kind: str, value: Any) -> Any:
        if kind == "as_scalar_type":
            return getattr(torch, SCALAR_TYPES[value])
        if kind == "as_memory_format":
            return MEMORY_FORMATS[value]
        return {"as_device": self._device, "as_layout": torch.strided}.get(kind, value)

    def _function(self, instruction: Instruction) -> Callable[..., Any]:
        if instruction.target in SIZE_FUNCTIONS and all(
            type(x) in (int, float, bool) for x in instruction.args
        ):
            return SIZE_FUNCTIONS[instruction.target]
        name, _, overload = instruction.target.removeprefix(ATEN).partition(".")
        if instruction.target.startswith(ATEN) and name not in REFUSED:
            full = f"aten::{name}" + f".{overload}" * (overload != "default")
            well_formed = name.isidentifier() and overload.isidentifier()
            if well_formed and torch._C._dispatch_has_kernel(full):
                function: Callable[..., Any] = getattr(getattr(torch.ops.aten, name), overload)
                return function
        raise self.program.file.error(
            f"calls {instruction.target[:100]!r}, which the probe does not run from a file; "
            "use --model"
        )

    def apply(self, instruction: Instruction) -> Sequence[Any]:
        args, special = instruction.args, instruction.target.removeprefix("torch.ops.higher_order.")
        if special == "cond":
            return self.call(args[1] if args[0] else args[2], args[3])
        if special == "wrap_with_set_grad_enabled":
            with torch.set_grad_enabled(args[0]):
                return self.call(args[1], args[2:])
        if special == "wrap_with_autocast":
            with torch.autocast(self._device.type, *args[1:4]):
                return self.call(args[4], args[5:])
        path = next((path for path, _ in reversed(instruction.modules)), "")
        function = self._function(instruction)
        result = self._scopes.get(path, _call)(function, instruction)
        return result if isinstance(result, (tuple, list)) else [result]


def _load(program: Program, key: str) -> torch.Tensor:
    payload = program.constants.get(key) or program.weights[key]
    if payload.data is None:
        raise program.file.error(f"keeps {key!r} as a pickle, which is never loaded; use --model")
    raw = bytearray(payload.data.read(0, payload.data.size))
    dtype = getattr(torch, payload.dtype)
    flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
    return flat.as_strided(payload.shape, payload.strides, payload.offset)


class ExportedModule(nn.Module):
    """A program as a flat module, with the model's values for its weights."""

    def __init__(self, program: Program, model: Model) -> None:
        super().__init__()
        self.program = program
        self.input_names = [name for name, _, key in program.inputs() if key is None]
        self._modules.update({path: _Scope() for path in model.modules if path})
        tied: dict[Any, torch.Tensor] = {}
        for key, tensor in model.tensors.items():
            if tensor.identity not in tied:
                values = materialize(tensor)
                tied[tensor.identity] = nn.Parameter(values) if tensor.trainable else values
            self._hold(key, tied[tensor.identity])
        for key in program.weights | program.constants:
            if key not in model.tensors:
                self._hold(key, _load(program, key))

    def _hold(self, key: str, tensor: torch.Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self._parameters[key] = tensor
        else:
            self._buffers[key] = tensor

    @property
    def held(self) -> Mapping[str, Any]:
        return {**self._parameters, **self._buffers}

    def forward(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        unnamed = [name for name in self.input_names if name not in kwargs]
        if len(args) != len(unnamed) or not kwargs.keys() <= set(self.input_names):
            raise UsageError(f"{self.program.file.path} takes the inputs {self.input_names}")
        known, held = kwargs | dict(zip(unnamed, args, strict=True)), self.held
        known |= {name: held[key] for name, _, key in self.program.inputs() if key is not None}
        executor = _Executor(self, next(iter(known.values())).device)
        return executor.run(self.program.graph, known, self.program.outputs())


def _exported_inputs(program: Program, names: list[str]) -> tuple[InputSpec, ...]:
    metas = {name: program.graph["tensor_values"][name] for name in names}
    return tuple(
        InputSpec(program.shape_of(meta), SCALAR_TYPES[meta["dtype"]], name)
        for name, meta in metas.items()
    )


def probe_exported(model: Model, example_inputs: Any, device: Device) -> Model:
    program = Program(Path(model.files[0]))
    try:
        module = ExportedModule(program, model)
    except (RuntimeError, ValueError) as error:
        raise program.file.error("is corrupt: a tensor does not fit its data") from error
    if example_inputs is None:
        example_inputs = _exported_inputs(program, module.input_names)
    held = module.held
    specimen = Specimen(module, model.path, {key: held[key] for key in model.tensors}, {}, held)
    probed = replace(model, notes=[*model.notes])
    batch = prepare(module, example_inputs, vocabulary_of(model.graph))
    run(probed, specimen, batch, Mode(True, device))
    return probed
