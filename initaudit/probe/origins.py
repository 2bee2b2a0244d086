"""Finds where NaN or infinity first arose, in a run that is watched op by op."""

import math
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from initaudit.model.measurements import Origin
from initaudit.probe.sandbox import Sandbox
from initaudit.probe.tensors import is_dense
from initaudit.probe.tracer import Invocation, Tracer, tensors_in


class Taint(NamedTuple):
    origin: Origin
    nan: bool
    #: The infinity is that of a mask, which no arithmetic on data made.
    masked: bool = False


def is_finite(tensor: torch.Tensor | None) -> bool:
    if tensor is None or not (tensor.is_floating_point() and is_dense(tensor)):
        return True
    values = tensor.detach()
    return bool((values if values.itemsize > 1 else values.float()).isfinite().all())


class Locator(Tracer):
    """``named`` holds the module's own tensors."""

    def __init__(self, sandbox: Sandbox, named: Mapping[str, torch.Tensor]) -> None:
        super().__init__(sandbox)
        self._names = {id(sandbox.stand_in(tensor)): name for name, tensor in named.items()}
        self._taints: dict[int, tuple[weakref.ref[torch.Tensor], Taint | None]] = {}
        self._makers: dict[Any, Origin] = {}

    def taint(self, tensor: torch.Tensor) -> Taint | None:
        reference, known = self._taints.get(id(tensor), (None, None))
        known = known if reference and reference() is tensor else None
        if not tensor.is_floating_point():
            return known
        if is_finite(tensor):
            return None
        if known or (tensor._base is not None and (known := self.taint(tensor._base))):
            return known
        nan, name = bool(tensor.isnan().any()), self._names.get(id(tensor), "")
        masked = not (nan or isinstance(tensor, torch.nn.Parameter))
        unnamed = not (name or self.value(tensor).varies)
        return Taint(Origin(name, "a constant" * unnamed, self.builder.module), nan, masked)

    def execute(self, call: Invocation) -> Any:
        inputs = call.tensors()
        taints = sorted(filter(None, map(self.taint, inputs)), key=lambda x: (not x.nan, x.masked))
        numbers = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, float)]
        fills = any(map(math.isinf, numbers)) or all(self.value(x).constant for x in inputs)
        result, here = call.run(), Origin("", call.name, self.builder.module)
        for output in inputs[:1] if call.in_place else tensors_in([result]):
            found: Taint | None = None
            if not output.is_floating_point():
                found = next((taint for taint in taints if taint.nan), None)
            elif not is_finite(output):
                nan = bool(output.isnan().any())
                found = Taint(here, nan, not nan and (fills or bool(taints)))
                if taints and not (taints[0].masked and nan):
                    found = taints[0]._replace(nan=nan)
            self._taints[id(output)] = weakref.ref(output), found
            self._makers.setdefault(output.grad_fn, here._replace(backward=True))
        return result

    def of_outputs(self, outputs: list[torch.Tensor]) -> Origin | None:
        """Logits may be masked, as long as some are left."""
        for output in outputs:
            taint = self.taint(output)
            if taint and not (taint.masked and output.max().isfinite()):
                return taint.origin
        return None

    def of_gradient(self, loss: torch.Tensor) -> Origin | None:
        """Runs the backward pass, and tells the first op in it that gave what is not finite."""
        found: list[Origin] = []

        def check(origin: Origin, given: Any, taken: Any) -> None:
            if not found and not all(map(is_finite, given)):
                found.append(origin)

        pending: list[tuple[Any, Origin]] = [(loss.grad_fn, Origin("", "the loss", "", True))]
        seen = {None}
        for node, origin in pending:
            if node not in seen:
                seen.add(node)
                # One op may make several nodes, which take the name of the last.
                origin = self._makers.get(node, origin)
                node.register_hook(partial(check, origin))
                pending += [(earlier, origin) for earlier, _ in node.next_functions]
        loss.backward(inputs=self.leaves)  # type: ignore[no-untyped-call]
        return next(iter(found), None)
