"""Keeps the graph whole across kernels that run outside torch, as Triton's and Liger's do.

Such a kernel is handed the memory of its operands, and of a blank tensor that it fills. The tracer
sees those handovers, but no op. So a blank tensor becomes the kernel's result when it is next read.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from initaudit.formats.aten.builder import Builder, Value
from initaudit.model import ops
from initaudit.model.functions import ACTIVATIONS
from initaudit.probe.measuring import thinning
from initaudit.probe.tensors import is_dense, to_numpy

KERNEL = ops.Opaque("a kernel outside torch")
HANDOVERS = ("data_ptr", "numpy", "array", "dlpack", "cuda_array_interface", "untyped_storage")
#: A kernel may also add to a tensor of zeros.
EMPTY = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
ZEROS = ("zeros", "zeros_like", "new_zeros")
#: The handovers that are remembered, and the values on which a kernel's function is recognized.
MOST_OPERANDS, SAMPLE = 12, 1024


def _function(x: torch.Tensor, y: torch.Tensor) -> ops.Function | None:
    """The known activation that gives ``y``, to within rounding."""
    if x.shape != y.shape or not (is_dense(x) and is_dense(y)):
        return None
    some = thinning(x.numel(), SAMPLE)
    before, after = (to_numpy(t.detach().reshape(-1)[some].double()) for t in (x, y))
    slack = max(4 * torch.finfo(y.dtype).eps, 1e-3) * np.abs(after).max()
    with np.errstate(all="ignore"):
        fits = (name for name, f in ACTIVATIONS.items() if np.abs(f(before) - after).max() < slack)
        return next(map(ops.Function, fits), None)


class Kernels:
    """Told of each handover and each op by a tracer, whose ``value`` it is given."""

    def __init__(self, builder: Builder, value: Callable[[torch.Tensor], Value]) -> None:
        self._builder, self._value = builder, value
        #: By id, the tensors that torch has not written to, and whether they are ``empty``.
        self._blank: dict[int, tuple[weakref.ref[torch.Tensor], bool]] = {}
        self._operands: deque[torch.Tensor] = deque(maxlen=MOST_OPERANDS)
        self._results: dict[int, torch.Tensor] = {}
        self._latest: Value | None = None

    def _blank_under(self, tensor: torch.Tensor) -> torch.Tensor | None:
        owner = tensor if tensor._base is None else tensor._base
        known = self._blank.get(id(owner))
        return owner if known and known[0]() is owner and self._value(owner).constant else None

    def made(self, name: str, outputs: Sequence[torch.Tensor], in_place: bool) -> None:
        for tensor in outputs:
            if in_place:
                self._blank.pop(id(tensor if tensor._base is None else tensor._base), None)
            elif name in EMPTY or name in ZEROS:
                self._blank[id(tensor)] = weakref.ref(tensor), name in EMPTY
            if (value := self._value(tensor)).varies and value.floating:
                self._latest = value

    def handed(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if (blank := self._blank_under(tensor)) is not None:
                self._results[id(blank)] = blank
            elif not self._value(tensor).constant:
                self._operands.append(tensor)

    def stranger(self, tensor: torch.Tensor) -> None:
        """A tensor that no op made is a constant, unless it is as large as a signal that left."""
        shapes = [tuple(x.shape) for x in self._operands if self._value(x).varies]
        shapes += [self._latest.shape] if self._latest else []
        if tensor.ndim > 1 and any(tensor.shape[:-1] == shape[:-1] for shape in shapes):
            self._blank[id(tensor)] = weakref.ref(tensor), True

    def before_read(self, tensors: Sequence[torch.Tensor]) -> None:
        """Give the results of the last kernel their nodes, if one of these is among them."""
        for blank in (self._blank_under(tensor) for tensor in tensors if self._blank):
            # An extension in C++ takes its operands unseen, so only the read shows that it ran.
            if blank is not None and (id(blank) in self._results or self._blank[id(blank)][1]):
                self._results[id(blank)] = blank
                self._settle()

    def before_write(self, tensors: Sequence[torch.Tensor]) -> None:
        """An op in place reads what a kernel has left there, but fills what is merely empty."""
        if self._results and any(id(self._blank_under(x)) in self._results for x in tensors):
            self._settle()

    def _settle(self) -> None:
        builder, results, operands = self._builder, [*self._results.values()], [*self._operands]
        self._results.clear()
        self._operands.clear()
        sources = list(dict.fromkeys(map(self._value, operands)))
        for source in sources:
            builder.refresh(source)
        if self._latest and not any(source.varies for source in sources):
            sources.append(self._latest)
        for tensor in results:
            self._blank.pop(id(tensor), None)
            if not sources or not tensor.is_floating_point():
                continue
            op = _function(operands[0], tensor) if len(sources) == 1 and operands else None
            result = Value(tuple(tensor.shape))
            result.node = builder.add(op or KERNEL, *map(builder.node, sources), shape=result.shape)
            result.varies = any(source.varies for source in sources)
            result.learned = any(source.learned for source in sources)
            builder.overwrite(self._value(tensor), result)
