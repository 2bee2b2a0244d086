"""Hooks that look at one training step. They only read, and are gone after it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from initaudit.probe.batch import first_layer
from initaudit.probe.measuring import RANK_ROWS, Meter, thinning
from initaudit.probe.tensors import is_dense, is_sharded, to_numpy

#: With fewer rows, a sound unit is too often flat by chance.
FEWEST_ROWS = 8


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return local.detach()


def _compiled(model: nn.Module) -> Iterator[nn.Module]:
    """The modules in which a hook would see nothing, and cost one more compilation."""
    for module in model.modules():
        wraps = "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)
        if wraps or module._compiled_call_impl:
            yield from module.modules()


class _InputHook:
    """A copy or pickle of the model, made during the step, gets a hook that does nothing."""

    def __init__(self, watch: Watch | None = None, name: str = "") -> None:
        self._watch = watch
        self._name = name

    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling() and self._watch and layer.training and args:
            self._watch.see_input(self._name, layer, args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _InputHook, ()


class Watch:
    """Measures the inputs and weight gradients of some layers, given in the order of depth."""

    def __init__(self, model: nn.Module, layers: Mapping[str, Any]) -> None:
        unhooked = {first_layer(model), *_compiled(model)}  # the first reads the data itself
        self._names = list(layers)
        self._inputs: dict[str, Meter] = {}
        self._gradients: dict[str, Meter] = {}
        hooked = {name: layer for name, layer in layers.items() if layer not in unhooked}
        self._handles = [
            x.register_forward_pre_hook(_InputHook(self, n)) for n, x in hooked.items()
        ]
        self._weights = {name: layer.weight for name, layer in layers.items()}
        # Until an optimizer steps, the gradients may carry the factor of a ``GradScaler``.
        self._handles.append(register_optimizer_step_pre_hook(self._before_step))

    def see_input(self, name: str, layer: nn.Module, given: Any) -> None:
        if name in self._inputs or not (isinstance(given, torch.Tensor) and given.ndim > 1):
            return
        x = _local(given)
        if not (x.is_floating_point() and is_dense(x)):
            return
        x = x.movedim(1, -1) if isinstance(layer, nn.modules.conv._ConvNd) else x
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) < FEWEST_ROWS:
            return
        with torch._C._DisableAutocast():
            sample = rows[thinning(len(rows), RANK_ROWS)].clone()
            meter = Meter(torch, on_device=not x.is_cpu)
            meter.values(0, sample)
            meter.signal(0, sample, len(sample))
            meter.representation(0, sample, channels_first=False)
            meter.dead(0, rows)
            self._inputs[name] = meter

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A closure has yet to make the gradients, so those are read when the step is over.
        if not (torch.compiler.is_compiling() or any(map(callable, (*args[1:], *kwargs.values())))):
            held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            # A fused optimizer is handed the factor, and divides by it in its kernel.
            self._see_gradients(held, getattr(optimizer, "grad_scale", None))

    def _see_gradients(self, wanted: Container[int], scale: torch.Tensor | None = None) -> None:
        for name, weight in self._weights.items():
            is_due = id(weight) in wanted and name not in self._gradients
            if is_due and weight.grad is not None and is_dense(gradient := _local(weight.grad)):
                self._gradients[name] = meter = Meter(torch, on_device=not gradient.is_cpu)
                with torch._C._DisableAutocast():
                    meter.values(0, gradient if scale is None else gradient.float() / scale)

    def close(self) -> None:
        self._see_gradients({*map(id, self._weights.values())})
        for handle in self._handles:
            handle.remove()

    def measures(self, outputs: int) -> dict[str, dict[str, float]]:
        """The fields of a ``Reading``, for a model with so many outputs.

        A sound classifier narrows its representations to about one direction per class, so their
        rank is held against the outputs where those are fewer than the units.
        """
        rank, dead, signal, gradient = {}, {}, {}, {}
        for name in self._names:
            if name in self._gradients:
                gradient[name] = self._gradients[name].finish(to_numpy)[0].rms
            if name not in self._inputs:
                continue
            found = self._inputs[name].finish(to_numpy)[0]
            dead[name] = found.dead or 0.0
            finite = math.isfinite(found.rms)
            signal[name] = (found.signal or 0.0) / (found.rms or 1.0) if finite else math.nan
            if found.rank is not None and found.rank_limit:
                rank[name] = min(found.rank / min(found.rank_limit, outputs), 1.0)
        of_inputs = {"representation_rank": rank, "dead_units": dead, "signal": signal}
        return of_inputs | {"gradient": gradient}
