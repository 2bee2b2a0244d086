"""Enters each op of a build in the history of the memory that it writes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from initaudit.model.record import Provenance
from initaudit.probe.recording.calls import Call, CallMode, Effect
from initaudit.probe.recording.contents import content_after, content_of, replayed
from initaudit.probe.recording.history import (
    COMPUTED,
    FIRST_MEMORY,
    LOADED,
    UNWRITTEN,
    Content,
    History,
    Write,
    history_of,
    storage_of,
)
from initaudit.probe.recording.loads import watching_loads
from initaudit.probe.recording.regions import Region
from initaudit.probe.recording.sites import Site, current_site
from initaudit.probe.tracer import tensors_in

#: A temporary is a few ops away from the tensor that it was meant to be.
MOST_SOURCES = 8
_DERIVING = (Effect.COPIES, Effect.MOVES, Effect.POINTWISE, Effect.OTHER)


def mark_loaded(tensor: torch.Tensor) -> None:
    """Enter that a tensor now holds a checkpoint's values."""
    if storage_of(tensor) is not None:
        history = history_of(tensor) or History(tensor)
        history.add(Write(Site(), LOADED, history.region(tensor)))
        history.seal()


def _copied(call: Call, target: torch.Tensor) -> History | None:
    """The history of the storage that this op copies whole, element for element."""
    source = call.sources[0] if call.op.effect is Effect.COPIES and call.sources else None
    history = None if source is None else history_of(source)
    if source is None or history is None or history.region(source) is not None:
        return None
    whole = target.nbytes == target.untyped_storage().nbytes()
    return history if whole and source.stride() == target.stride() else None


def _is_garbage(call: Call, result: torch.Tensor) -> History | None:
    """The unwritten operand that all of a result depends on."""
    found = [(x, history_of(x)) for x in call.sources]
    blank = [(x, one) for x, one in found if one and one.holes and one.holes.everywhere]
    if call.op.effect is Effect.POINTWISE and call.op.name != "where":
        return next((one for x, one in blank if x.shape == result.shape), None)
    return blank[0][1] if blank and len(blank) == len(found) else None


def _scatter(call: Call, history: History, target: torch.Tensor) -> None:
    """Replay the op on the mask of written places."""
    filled = history.holes.mask() if history.holes else None
    if filled is not None and not call.argument("accumulate"):
        with suppress(RuntimeError):
            values = call.args[-1]

            def marks(x: torch.Tensor) -> torch.Tensor:
                if x is target:
                    return Region.of(target).within(filled)
                return (
                    torch.ones(x.shape, dtype=torch.bool, device="cpu") if x is values else x.cpu()
                )

            args = [*call.args[:-1], values if isinstance(values, torch.Tensor) else True]
            Call(call.function, call.op, args, call.kwargs).run_on(marks)
            return
    history.holes = None


class Recorder(CallMode):
    """It changes no value that any op writes, and draws no random number."""

    #: Whether to read from real values the distributions that no record gives.
    looks = False

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def execute(self, call: Call, content: Content) -> tuple[Any, bool]:
        """The op's result, and whether its values were left out."""
        return call.run(), False

    def handle(self, call: Call) -> Any:
        for tensor in call.tensors:
            if history := history_of(tensor):
                history.verify()
        effect = call.op.effect
        self._draws += effect is Effect.DRAWS
        plain = effect not in (Effect.ALLOCATES, Effect.WRAPS)
        content = content_after(call, self._draws, self.looks) if plain else UNWRITTEN
        result, hollow = self.execute(call, content)
        # A check of its bounds does not take a tensor's values anywhere.
        if not (isinstance(result, torch.Tensor) and result.dtype is torch.bool):
            for history in filter(None, map(history_of, call.sources)):
                history.read = True
        for tensor in call.targets or tensors_in([result]):
            if storage_of(tensor) is None:
                continue
            if call.targets:
                self._written(call, tensor, content, hollow)
            elif not history_of(tensor):
                self._made(call, tensor, content, hollow)
        return result

    def _made(self, call: Call, tensor: torch.Tensor, content: Content, hollow: bool) -> None:
        effect = call.op.effect
        if effect is Effect.WRAPS and tensor.dtype is torch.uint8:  # the bytes of a file
            return
        site = current_site()
        history = History(tensor, (site,))
        history.hollow = hollow
        if effect is Effect.ALLOCATES:
            # to_empty allocates, but the line that made the meta tensor says which one it is.
            like = history_of(call.tensors[0]) if call.tensors and call.tensors[0].is_meta else None
            history.born += like.born[-1:] if like else ()
            history.allocate()
            return
        operands = [x for x in map(history_of, call.sources) if x] if effect in _DERIVING else []
        sources = (source for operand in operands for source in (operand, *operand.sources))
        history.sources = () if site.duplicates else tuple(dict.fromkeys(sources))[:MOST_SOURCES]
        history.is_clone = call.op.name == "clone"
        if garbage := _is_garbage(call, tensor):
            history.born = garbage.born
            history.allocate()
            return
        if original := _copied(call, tensor):
            history.inherit(original)
        else:
            content = COMPUTED if effect is Effect.WRAPS else content
            history.writes = [*operands[0].writes] if operands and operands[0].size > 1 else []
            history.add(Write(site, content, None, not history.writes, in_place=False))
        history.seal()

    def _written(self, call: Call, tensor: torch.Tensor, content: Content, hollow: bool) -> None:
        known, effect = history_of(tensor), call.op.effect
        history, original = known or History(tensor), _copied(call, tensor)
        if original and not known and tensor.dtype is torch.uint8:  # a storage's deep copy
            history.itemsize, history.size = original.itemsize, original.size
            history.inherit(original)
            history.hollow = hollow
            history.seal()
            return
        history.hollow = history.hollow or hollow
        region, patches = history.region(tensor), []
        if effect is Effect.SCATTERS:
            _scatter(call, history, tensor)
            content = self._scattered(call, tensor)
        elif effect is Effect.POINTWISE and call.op.updates and region is None and history.patches:
            others = {id(x): content_of(x, self.looks) for x in call.sources}
            parts = [history.content, *(part for _, part in history.patches)]
            content, *parts = [replayed(call, others | {id(tensor): part}) for part in parts]
            patches = [(area, part) for (area, _), part in zip(history.patches, parts, strict=True)]
        elif effect is Effect.OTHER and call.op.updates:
            history.holes = None  # it may set any place, as triu_ does
        if content.provenance is Provenance.UNWRITTEN and effect is Effect.COPIES and not region:
            history.born = original.born if original else history.born
            history.allocate()
            return
        history.add(Write(current_site(), content, region, not call.op.updates))
        history.patches += [*original.patches] if original else patches
        if not call.op.updates or effect is Effect.SCATTERS:
            for source in history.sources:
                source.temporaries += [history] * (history not in source.temporaries[-1:])
        history.seal()

    def _scattered(self, call: Call, tensor: torch.Tensor) -> Content:
        """Setting a few places to a number leaves the rest as it was drawn."""
        before, values = content_of(tensor), call.args[-1]
        is_number = not isinstance(values, torch.Tensor) or values.numel() == 1
        drawn = is_number or content_of(values).provenance is Provenance.DRAWN
        if not (drawn and before.provenance is Provenance.DRAWN):
            return COMPUTED
        return before if self.looks else before._replace(sample=None)


def _registered(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    old = module._parameters.get(name, module._buffers.get(name))
    history = None if tensor is None else history_of(tensor)
    if history and not history.registered:
        history.registered = True
        history.writes = [x._replace(placeholder=not x.in_place) for x in history.writes]
    elif tensor is not None and not history and old is not None and history_of(old):
        mark_loaded(tensor)  # a loader assigns its tensors in place of those that were built
    if tensor is not None and (history := history_of(tensor)):
        FIRST_MEMORY.setdefault(tensor, history)


@contextmanager
def recording(recorder: Recorder | None = None) -> Iterator[None]:
    """Record what this thread does."""
    thread, hooks = threading.get_ident(), nn.modules.module

    def registered(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if threading.get_ident() == thread:
            with torch._C._DisableTorchDispatch():
                _registered(module, name, tensor)

    with (
        hooks.register_module_parameter_registration_hook(registered),
        hooks.register_module_buffer_registration_hook(registered),
        watching_loads(),
        recorder or Recorder(),
    ):
        yield
