"""Record the ops that a module really runs, as a graph."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from initaudit.formats.aten.builder import Builder, Call, Value
from initaudit.formats.aten.moves import VIEWS
from initaudit.formats.aten.translate import FILLS, canonical, translate
from initaudit.model import ops
from initaudit.model.graph import Graph
from initaudit.probe.choices import Choices
from initaudit.probe.kernels import EMPTY, HANDOVERS, ZEROS, Kernels
from initaudit.probe.measuring import SAMPLE, thinning
from initaudit.probe.randomness import OwnGenerators, may_draw
from initaudit.probe.recurrent import is_stack, layer_by_layer
from initaudit.probe.sandbox import Sandbox
from initaudit.probe.tensors import is_dense, to_numpy

OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
#: Tensor properties that hold the tensor's values. The rest (shape, grad, ...) are no ops.
PROPERTIES = ("T", "mT", "data", "real", "imag")
#: These return a tensor, or look as if they wrote to one, and leave its values alone.
BOOKKEEPING = ("requires_grad", "share_memory", "pin_memory")
UPDATES_STATISTICS = ("batch_norm", "instance_norm")
#: The names of the ops that apply a layer start with one of these.
LAYERS = ("linear", "conv", "addmm", "matmul", "embedding", "lstm", "gru", "rnn")
LARGEST_FIRST_LAYER = 1 << 26
CUSTOM_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
#: These return a tensor, and do not look at the values of the one that they are given.
UNREADING = frozenset((*EMPTY, *ZEROS, *FILLS))


class Invocation(NamedTuple):
    """One call into torch, under its ATen name."""

    function: Callable[..., Any]
    name: str
    in_place: bool
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in([*self.args, *self.kwargs.values()])


def tensors_in(items: Sequence[Any]) -> list[torch.Tensor]:
    groups = (item if isinstance(item, (list, tuple)) else (item,) for item in items)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


@cache
def _opened(function: types.FunctionType) -> Callable[..., Any] | None:
    """A copy of one of torch's Python functions that runs its body under a tracer.

    The original hands itself to the tracer instead. Through the copy only ATen ops arrive, as in
    an exported program, and the layers inside multi-head attention can be measured.
    """
    if not any(check in function.__globals__ for check in OVERRIDE_CHECKS):
        return None
    scope = function.__globals__ | dict.fromkeys(OVERRIDE_CHECKS, lambda *_: False)
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _ScriptedOps(TorchDispatchMode):
    """Scripted code bypasses Python, so its ops are caught further down."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.intercept(func, args, kwargs or {})


class Tracer(TorchFunctionMode):
    """Builds the graph of whatever runs inside ``tracing``. It keeps no tensor alive."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.builder = Builder(knows_values=True)
        self.scripted = False
        self.sandbox = sandbox
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._samples: dict[int, torch.Tensor] = {}
        self._paths: list[str] = []
        self._opening: list[Any] = []
        self._busy = False
        self._generators = OwnGenerators(sandbox.generators)
        self._kernels = Kernels(self.builder, self.value)
        #: The ids of the tensors that ops have read.
        self.read: set[int] = set()
        #: The user's or the model's own loss, once the model has run.
        self.loss: torch.Tensor | None = None
        #: Where a backward pass has to stop, since the user's loss may reach their own tensors.
        self.leaves: list[torch.Tensor] | None = None
        #: The mean and std of what the first layer read, and the norm of its weight for one unit.
        self.entry: torch.Tensor | None = None
        self._entered = False
        self.choices = Choices()

    def _known(self, tensor: torch.Tensor) -> Value | None:
        known = self._values.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def value(self, tensor: torch.Tensor) -> Value:
        if known := self._known(tensor):
            return known
        value = self._new_value(tensor)
        self._values[id(tensor)] = (weakref.ref(tensor), value)
        return value

    def _new_value(self, tensor: torch.Tensor) -> Value:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        value = Value(
            shape, tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized
        )
        if (
            tensor.layout in (torch.sparse_coo, torch.sparse_csr)
            and tensor.ndim == 2
            and tensor.numel()
        ):
            entries = (tensor._values() if tensor.is_sparse else tensor.values()).detach()
            value.rows = len(entries) / len(tensor), float(entries.sum()) / len(tensor)
        value.describe = partial(self._describe, weakref.ref(tensor))
        return value

    def _describe(self, reference: weakref.ref[torch.Tensor], node: int) -> None:
        """A constant is summarized once the run is over, so that a GPU is not waited for now."""
        if (tensor := reference()) is not None and is_dense(tensor):
            flat = tensor.detach().reshape(-1)
            self._samples[node] = flat[thinning(len(flat), SAMPLE)].to(torch.float32, copy=True)

    def add_weight(self, tensor: torch.Tensor, names: Sequence[str]) -> None:
        value = self.value(tensor)
        value.names, value.learned = names, True

    @contextmanager
    def tracing(self, root: nn.Module) -> Iterator[None]:
        """Record ops, each with the path of its module. ``root`` is the sandbox's copy."""
        for path, module in root.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                self.scripted = True
            else:
                module.register_forward_pre_hook(partial(self._enter, path), prepend=True)
                module.register_forward_hook(self._leave, always_call=True)
        with ExitStack() as stack:
            if self.scripted:
                stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
                stack.enter_context(_ScriptedOps(self))
            stack.enter_context(self)
            yield

    def _enter(self, path: str, *_: Any) -> None:
        self._paths.append(self.builder.module)
        self.builder.module = path

    def _leave(self, *_: Any) -> None:
        self.builder.module = self._paths.pop() if self._paths else ""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        opened = _opened(func) if type(func) is types.FunctionType else None
        if not (self._busy or kwargs) and is_stack(func, args):
            with self:
                return layer_by_layer(func, args)
        if self._busy or opened is None or func in self._opening:
            return self.intercept(func, args, kwargs)
        self._opening.append(func)
        try:
            with self:
                return opened(*args, **kwargs)
        finally:
            self._opening.pop()

    def intercept(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            name = name if name in PROPERTIES else ""
        if self._busy or not name or name.strip("_") in BOOKKEEPING:
            return func(*args, **kwargs)
        self._busy = True
        try:
            return self.record(Invocation(func, *canonical(name), args, kwargs))
        finally:
            self._busy = False

    def execute(self, call: Invocation) -> Any:
        """Run one op. A probe watches from here."""
        return call.run()

    def recorded(self, call: Invocation, outputs: list[torch.Tensor], first_node: int) -> None:
        """Called once an op has its nodes, which start at ``first_node``."""

    def record(self, call: Invocation) -> Any:
        tensors, targets = call.tensors(), tensors_in([call.kwargs.get("out")])
        if call.in_place:
            targets = tensors_in(call.args[:1] or [next(iter(call.kwargs.values()))])
            self._reading([x for x in tensors if not any(x is target for target in targets)])
            self._kernels.before_write(targets)
            self._keep_constant(targets, call)
        for tensor in tensors if call.name in UPDATES_STATISTICS else targets:
            self.sandbox.before_write(tensor)
        if not self._entered and call.name.startswith(LAYERS):
            self._note_entry(tensors)
        own = call
        if self.choices.tables:
            varying = [x for x in tensors if not x.is_floating_point() and self.value(x).varies]
            own = call._replace(args=self.choices.checked(call.name, call.args, varying))
        if call.name == "pack_padded_sequence":
            # The lengths went to the device with the batch, but torch wants them on the CPU.
            own = call._replace(args=(call.args[0], call.args[1].cpu(), *call.args[2:]))
        with self._generators if may_draw(call.name) else nullcontext():
            result = self.execute(own)
        outputs = targets or tensors_in([result])
        is_custom = result is None and isinstance(call.function, CUSTOM_OPS)
        if call.name in HANDOVERS or (is_custom and not targets):
            self._kernels.handed(tensors)
        if not outputs or (not targets and any(result is tensor for tensor in tensors)):
            return result
        is_view = outputs[0]._base is not None and call.name in (*VIEWS, "getitem")
        if not (call.in_place or call.name in UNREADING):
            self._reading([x for x in tensors if not any(x is y for y in targets)], is_view)
        first_node = len(self.builder.nodes)
        args = [
            self._symbolic(arg, i == 1 and call.name == "getitem")
            for i, arg in enumerate(call.args)
        ]
        kwargs = {key: self._symbolic(arg) for key, arg in call.kwargs.items()}
        results = [self._new_value(output) for output in outputs]
        translate(Call(self.builder, call.name, args, kwargs, results))
        for output, value in zip(outputs, results, strict=True):
            if targets:
                self.builder.overwrite(self.value(output), value)
                continue
            self._values[id(output)] = (weakref.ref(output), value)
            if output._base is not None:
                self._link(value, output._base, call)
        if (
            tensors
            and not outputs[-1].is_floating_point()
            and results[-1].learned
            and results[-1].varies
        ):
            self.choices.picked(
                self.builder.module, call.name, tensors[0], outputs[-1], results[-1]
            )
        self._kernels.made(call.name, outputs, bool(targets))
        with torch._C._DisableAutocast():
            self.recorded(call, outputs, first_node)
        return result

    def _note_entry(self, operands: list[torch.Tensor]) -> None:
        known = [(x, self.value(x)) for x in operands]
        signal = next((x for x, value in known if value.varies), None)
        weight = next((x for x, value in known if not value.varies and x.ndim > 1), None)
        self._entered = signal is not None and weight is not None
        if signal is not None and weight is not None and signal.is_floating_point():
            x, w = signal.detach(), weight.detach()
            if is_dense(x) and is_dense(w) and x.numel() > 1 and w.numel() <= LARGEST_FIRST_LAYER:
                units = (
                    w.shape[-1] if w.ndim == 2 and len(w) == x.shape[-1] != w.shape[1] else len(w)
                )
                self.entry = torch.stack(
                    [x.float().mean(), x.float().std(), w.float().norm() / units**0.5]
                )

    def _reading(self, tensors: Sequence[torch.Tensor], only_viewed: bool = False) -> None:
        self.read.update(map(id, tensors))
        self.choices.read([x for x in map(self._known, tensors) if x and not x.floating])
        for tensor in tensors:
            if tensor._base is None and not (self._known(tensor) or self.sandbox.holds(tensor)):
                self._kernels.stranger(tensor)
        if not only_viewed:
            self._kernels.before_read(tensors)

    def _link(self, view: Value, base: torch.Tensor, call: Invocation) -> None:
        if any(base is tensor or base is tensor._base for tensor in call.tensors()):
            view.view_of(self.value(base))
        else:  # the op made the base too, so nothing else has seen it
            self._values[id(base)] = (weakref.ref(base), view)

    def _keep_constant(self, targets: list[torch.Tensor], call: Invocation) -> None:
        """Give a constant its node before an op mixes anything else into it."""
        if not all(self.value(tensor).constant for tensor in call.tensors()):
            for target in targets:
                value = self.value(target)
                owner = value.base or value
                if owner.constant and owner.floating:
                    self.builder.node(owner)
                    self.builder.node(value)

    def _symbolic(self, argument: Any, indexing: bool = False) -> Any:
        if isinstance(argument, torch.Tensor):
            one_place = indexing and not argument.ndim and argument.dtype == torch.int64
            return int(argument) if one_place else self.value(argument)
        if isinstance(argument, (list, tuple)):
            items = [self._symbolic(item, indexing) for item in argument]
            return tuple(items) if isinstance(argument, tuple) else items
        return argument

    def finish(self, outputs: Sequence[torch.Tensor]) -> Graph:
        self._reading(outputs)
        graph = self.builder.finish([self.value(tensor) for tensor in outputs])
        for node, sample in self._samples.items():
            self.builder.describe(node, ops.Constant.of(to_numpy(sample)))
        return graph
