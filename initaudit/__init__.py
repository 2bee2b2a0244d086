"""A linter for neural-network weight initialization."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from initaudit.errors import InitauditError
from initaudit.version import __version__

if TYPE_CHECKING:
    from initaudit.api import Report, audit, record, reinitialize
    from initaudit.training.monitor import Monitor

__all__ = ["InitauditError", "Monitor", "Report", "__version__", "audit", "record", "reinitialize"]

# Loaded on first use: the command must set up BLAS before anything imports NumPy.
_HOMES = {"Monitor": "training.monitor"} | dict.fromkeys(
    ("Report", "audit", "record", "reinitialize"), "api"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'initaudit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"initaudit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
