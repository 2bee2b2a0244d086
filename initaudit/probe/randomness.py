"""Random numbers for a run that come from generators of its own.

Saving and restoring the global generators would rewind whatever another thread drew meanwhile.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_RANDOM = torch.Tag.nondeterministic_seeded
#: A run sets functions, warning filters and the compiler's stance, which the whole process shares.
ONE_AT_A_TIME = threading.RLock()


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


class Generators:
    """One for each device, all with one seed."""

    def __init__(self) -> None:
        self._seed, self._made = 0, dict[torch.device, torch.Generator]()

    def on(self, device: torch.device) -> torch.Generator:
        if device.index is None and device.type != "cpu":  # else "cuda" would repeat "cuda:0"
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if device not in self._made:
            self._made[device] = torch.Generator(device).manual_seed(self._seed)
        return self._made[device]

    def manual_seed(self, seed: int) -> torch.Generator:
        self._seed, self._made = int(seed), {}
        return self.on(torch.device("cpu"))


class PlainMode(TorchDispatchMode):
    """A dispatch mode whose first op does not import the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


@cache
def may_draw(name: str) -> bool:
    """Whether the ATen op of this canonical name takes random numbers."""
    packets: Any = (getattr(torch.ops.aten, x, None) for x in (name, f"{name}_", f"_{name}"))
    packets = (packet for packet in packets if isinstance(packet, torch._ops.OpOverloadPacket))
    return any(_RANDOM in getattr(x, form).tags for x in packets for form in x.overloads())


@cache
def _with_generator(op: Any) -> tuple[Any, int] | None:
    """The overload that takes the same arguments and a generator, and that argument's position."""
    names = [argument.name for argument in op._schema.arguments if argument.name != "generator"]
    for other in (op, *(getattr(op.overloadpacket, x) for x in op.overloadpacket.overloads())):
        own = [argument.name for argument in other._schema.arguments]
        if "generator" in own and [name for name in own if name != "generator"] == names:
            return other, own.index("generator")
    return None


@contextmanager
def in_place_of_default(own: torch.Generator, device: torch.device) -> Iterator[None]:
    """For an accelerator's fused dropout and attention, which take no generator."""
    module = torch.get_device_module(device)
    theirs = module.get_rng_state(device)
    module.set_rng_state(own.get_state(), device)
    try:
        yield
    finally:
        own.set_state(module.get_rng_state(device))
        module.set_rng_state(theirs, device)


class OwnGenerators(PlainMode):
    """Hands each random op a seeded generator, unless the model gave it one."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self._generator = generators.on

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _RANDOM not in func.tags:
            return func(*args, **kwargs)
        held = (x.device for x in args if isinstance(x, torch.Tensor))
        device = torch.device(kwargs.get("device") or next(held, "cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if found := _with_generator(func):
            op, position = found
            if kwargs.get("generator") is None and (
                len(args) <= position or args[position] is None
            ):
                args, kwargs = args[:position], kwargs | {"generator": self._generator(device)}
            return op(*args, **kwargs)
        if device.type == "cpu":
            return func(*args, **kwargs)
        with in_place_of_default(self._generator(device), device):
            return func(*args, **kwargs)


def _divert(module: ModuleType, own: object, stack: ExitStack) -> None:
    """For this thread, a module's functions become the methods of a generator of ours."""
    threads = {threading.get_ident()}
    stack.callback(threads.clear)

    def diverted(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *a, **k: (ours if threading.get_ident() in threads else theirs)(*a, **k)

    for name in module.__all__:
        if callable(ours := getattr(own, name, None)):
            stack.callback(setattr, module, name, theirs := getattr(module, name))
            setattr(module, name, diverted(theirs, ours))


@contextmanager
def private_draws(devices: set[torch.device]) -> Iterator[Generators]:
    """Diverts Python's and NumPy's draws. torch's have to be sent through ``OwnGenerators``."""
    with ONE_AT_A_TIME, ExitStack() as stack:
        if threading.active_count() == 1:  # then even a model that sets the seed can be undone
            stack.enter_context(kept_random_state(devices))
        _divert(torch, generators := Generators(), stack)
        _divert(random, random.Random(0), stack)
        _divert(np.random, np.random.RandomState(0), stack)
        yield generators
