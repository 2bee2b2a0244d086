"""Notes which keys ``load_state_dict`` missed, which its caller is free to overlook."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from initaudit.model.record import Provenance, Unmatched
from initaudit.probe.recording.history import history_of
from initaudit.probe.recording.sites import current_site
from initaudit.probe.recording.summary import local, own_tensors

_LOAD = nn.Module.load_state_dict
#: How many recordings each thread is in.
_RECORDING = Counter[int]()
_LOCK = threading.Lock()


@wraps(_LOAD)
def _watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = _LOAD(module, *args, **kwargs)
    if _RECORDING[threading.get_ident()]:
        load = Unmatched((), tuple(result.unexpected_keys), current_site().locations)
        tensors, missing = own_tensors(module), set(result.missing_keys)
        # A tied tensor is filled if any of its names is.
        for key in sorted(tensors, key=lambda key: key not in missing):
            if history := history_of(local(tensors[key])):
                history.missed = load if key in missing else None
    return result


@contextmanager
def watching_loads() -> Iterator[None]:
    """torch has no hook for the loads of all modules."""
    thread, base = threading.get_ident(), nn.Module
    with _LOCK:
        _RECORDING[thread] += 1
        base.load_state_dict = _watched  # type: ignore[assignment]
    try:
        yield
    finally:
        with _LOCK:
            _RECORDING[thread] -= 1
            if not _RECORDING.total():
                base.load_state_dict = _LOAD  # type: ignore[method-assign]


def unmatched_of(tensors: dict[str, torch.Tensor]) -> list[Unmatched]:
    """Each load with the tensors that it missed, and that nothing has loaded since."""
    found: dict[Unmatched, list[str]] = {}
    for key, tensor in tensors.items():
        history = history_of(local(tensor))
        if history and history.missed and not history.tampered:
            fresh = history.content.provenance is not Provenance.LOADED
            found.setdefault(history.missed, []).extend([key] * fresh)
    return [load._replace(missing=keys) for load, keys in found.items() if keys]
