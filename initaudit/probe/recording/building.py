"""Calls the code that builds a model, under a recording, and without memory if it is too large."""

import gc
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from initaudit.errors import InitauditError, UsageError
from initaudit.model.record import Provenance
from initaudit.probe.randomness import OwnGenerators, private_draws
from initaudit.probe.recording.calls import Call, Effect
from initaudit.probe.recording.history import Content, history_of
from initaudit.probe.recording.hollow import HollowRecorder, makes_bytes
from initaudit.probe.recording.recorder import Recorder, recording
from initaudit.probe.recording.summary import own_tensors
from initaudit.probe.running import blame

#: A build that takes more bytes than this is stopped, and done again without memory.
TRIAL_BYTES = 1 << 30
#: If it then proves smaller than this, which takes some 20 s to draw, it is given memory after all.
AFFORDABLE_BYTES = 8 << 30


class _TooLarge(BaseException):
    """It has to pass the ``except Exception`` of the model's own code."""


class _Trial(Recorder):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._bytes, self._limit = 0, limit

    def execute(self, call: Call, content: Content) -> tuple[Any, bool]:
        if call.op.effect in (Effect.ALLOCATES, Effect.FILLS, Effect.DRAWS) and not call.targets:
            self._bytes += makes_bytes(call)
        if self._bytes > self._limit:
            raise _TooLarge
        return super().execute(call, content)


def _under(recorder: Recorder, build: Callable[[], Any], name: str) -> nn.Module:
    try:
        with private_draws(set()) as seeds, recording(recorder), OwnGenerators(seeds):
            built = build()
    except InitauditError:
        raise
    except (Exception, SystemExit) as error:
        raise blame(error, name) from error
    if not isinstance(built, nn.Module):
        raise UsageError(f"{name} gave a {type(built).__name__}, not a torch module")
    return built


def build_hollow(build: Callable[[], Any], name: str) -> nn.Module:
    return _under(HollowRecorder(), build, name)


def build_real(build: Callable[[], Any], name: str) -> nn.Module:
    """The draws are the same in every process, and the caller's generators stay as they were."""
    return _under(Recorder(), build, name)


def bytes_of(module: nn.Module) -> int:
    tensors = own_tensors(module).values()
    return sum(
        x.nbytes for x in {id(x): x for x in tensors if not nn.parameter.is_lazy(x)}.values()
    )


def _is_loaded(tensor: torch.Tensor) -> bool:
    history = history_of(tensor)
    return not history or history.content.provenance is Provenance.LOADED


def build_fitting(build: Callable[[], Any], name: str) -> nn.Module:
    """Real if it can be afforded, else hollow."""
    with suppress(_TooLarge):
        return _under(_Trial(TRIAL_BYTES), build, name)
    gc.collect()
    if not hasattr(os, "sysconf"):  # Windows gives no addresses without memory
        return build_real(build, name)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        module = build_hollow(build, name)
    except InitauditError:
        with suppress(_TooLarge):
            return _under(_Trial(memory), build, name)
        raise
    loads = any(map(_is_loaded, module.parameters()))
    room = memory // 2 if loads else min(memory // 2, AFFORDABLE_BYTES)
    return module if bytes_of(module) > room else build_real(build, name)
