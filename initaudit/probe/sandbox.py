"""Lend a module for one run, and give it back exactly as it was."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from initaudit.model.tensor import Tensor
from initaudit.probe.modules import unsaved_tensors
from initaudit.probe.tensors import is_sharded, materialize, why_unreadable

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class RunOptions(NamedTuple):
    """How a run holds the weights. None leaves them as they are."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    gradients: bool = False

    def move(self, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        dtype = self.dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device=self.device, dtype=dtype, copy=copy)


@contextmanager
def kept_random_state(devices: set[torch.device]) -> Iterator[None]:
    """Put back the generators of Python, NumPy and torch afterwards."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    others = (device for device in devices if device.type not in ("cpu", "meta"))
    accelerators = {one: torch.get_device_module(one).get_rng_state(one) for one in others}
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def fixed_seed() -> Iterator[None]:
    """The same draws on the CPU in every run, so that a verdict can be reproduced."""
    with kept_random_state(set()):
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        yield


def _members(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]


def _refill(container: Any, saved: Any) -> None:
    """An unchanged container is left alone, as it may be one that refuses to be filled."""
    if _members(container) == _members(saved):
        return
    container.clear()
    (container.extend if isinstance(container, (list, deque)) else container.update)(saved)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    plain = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return (
        tensor.untyped_storage() if plain and type(tensor) in (torch.Tensor, nn.Parameter) else None
    )


def _dummy_for(sharded: torch.Tensor) -> nn.Parameter:
    """Varied values of the full shape, in the memory of one row and one column."""
    line = torch.randn(sum(sharded.shape) + 1, generator=torch.Generator(), device="cpu") / 50
    line = line.to(sharded.device, sharded.dtype)
    return nn.Parameter(line.as_strided(sharded.shape, [1] * sharded.ndim), requires_grad=False)


def _run_alone(module: nn.Module) -> None:
    """Bypass whatever would talk to other devices or ranks."""
    if isinstance(module, PARALLEL_WRAPPERS):
        vars(module)["forward"] = module.module
    elif isinstance(module, nn.SyncBatchNorm):
        vars(module)["forward"] = partial(nn.BatchNorm1d.forward, module)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if (getattr(hook, "func", hook).__module__ or "").startswith("torch.distributed"):
                del hooks[key]


class Sandbox(ExitStack):
    """While open, the module holds stand-ins for its weights and may be changed at will.

    A parameter's stand-in shares its memory, so a run costs no copy of the weights; whoever writes
    to a tensor calls ``before_write`` first. Buffers are copied, since kernels update them unseen.
    """

    def __init__(
        self, root: nn.Module, options: RunOptions, replacements: Mapping[int, Tensor]
    ) -> None:
        """``replacements`` are keyed by the id of the tensor whose values they stand in for."""
        super().__init__()
        self._root = root
        self._options = options
        self._replacements = replacements
        #: By the id of the module's own tensor.
        self.stand_ins: dict[int, torch.Tensor] = {}
        self._shared: set[int] = set()
        self._given: set[int] = set()

    def open(self) -> None:
        """Swap the stand-ins in. Call it inside ``with``, which undoes even half of it."""
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and it is slow to import
            self.enter_context(torch.compiler.set_stance("force_eager"))
        devices = {tensor.device for tensor in self._root.parameters()}
        self.enter_context(
            kept_random_state(devices | {self._options.device or torch.device("cpu")})
        )
        for module in list(self._root.modules()):
            self._remember(module)
            self._swap_tensors(module)
            _run_alone(module)
        self._given = set(
            map(id, [*self.stand_ins.values(), *unsaved_tensors(self._root).values()])
        )

    def _remember(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):  # its state is held in C++
            self.callback(setattr, module, "training", module.training)
            tensors: Any
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    self.callback(tensors.__setitem__, name, tensor)
        attributes = vars(module)
        for container in (attributes, *attributes.values()):
            if isinstance(container, dict):
                self.callback(_refill, container, dict(container))
            elif isinstance(container, (list, set, deque)):
                self.callback(_refill, container, list(container))

    def _swap_tensors(self, module: nn.Module) -> None:
        plain = {name: x for name, x in vars(module).items() if type(x) is torch.Tensor}
        for name, tensor in plain.items():
            self._share(tensor)
            vars(module)[name] = self.stand_ins[id(tensor)] = self._options.move(tensor)
        tensors: Any
        for tensors, trains in ((module._parameters, True), (module._buffers, False)):
            for name, tensor in list(tensors.items()):
                if tensor is not None:
                    if id(tensor) not in self.stand_ins:
                        self.stand_ins[id(tensor)] = self._stand_in(tensor, trains)
                    tensors[name] = self.stand_ins[id(tensor)]

    def _stand_in(self, tensor: torch.Tensor, trains: bool) -> torch.Tensor:
        if id(tensor) in self._replacements:
            values = materialize(self._replacements[id(tensor)]).to(tensor.device)
        elif is_sharded(tensor):
            return _dummy_for(tensor)
        elif trains and why_unreadable(tensor):
            return tensor
        else:
            values = tensor.data
            self._share(values)
        values = self._options.move(values, copy=not trains or tensor.is_inference())
        if trains:
            values = nn.Parameter(values, self._options.gradients)
            vars(values).update(vars(tensor))
        return values

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the run uses in place of one of the module's own tensors."""
        return self.stand_ins.get(id(tensor), tensor)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor was there before the run."""
        return id(tensor) in self._given

    def _share(self, tensor: torch.Tensor) -> None:
        if storage := _storage_of(tensor):
            self._shared.add(storage.data_ptr())

    def before_write(self, tensor: torch.Tensor) -> None:
        """Save the memory under a tensor if it is the module's own."""
        storage = _storage_of(tensor)
        if storage and storage.data_ptr() in self._shared:
            self._shared.remove(storage.data_ptr())
            self.callback(storage.copy_, storage.clone())  # type: ignore[no-untyped-call]
