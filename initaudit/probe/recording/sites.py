"""Finds the line of source that is responsible for the running op."""

import os
import sys
import sysconfig
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from initaudit import errors
from initaudit.model.record import Location

_TORCH, _OURS = (f"{Path(str(module.__file__)).parent}{os.sep}" for module in (torch, errors))
_LAYERS = tuple(_TORCH + os.path.join("nn", part) for part in ("modules", "utils"))  # noqa: PTH118
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class _Code(Enum):
    PLUMBING = auto()
    #: torch's own layers, whose writes are defaults.
    LAYER = auto()
    LIBRARY = auto()
    USER = auto()
    OURS = auto()


class Site(NamedTuple):
    """The responsible line and, if that is a library's, the user's line that led there."""

    locations: tuple[Location, ...] = ()
    #: One of torch's layers did it, as it does by default.
    default: bool = False
    #: It is part of a deep copy, which is a model of its own and no temporary.
    duplicates: bool = False

    @property
    def line(self) -> tuple[Location, ...]:
        return self.locations[:1]


def _is_thin_helper(code: CodeType, frame: FrameType) -> bool:
    """Whether it is handed a tensor to fill, like the functions of ``torch.nn.init``."""
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return isinstance(first, torch.Tensor)


def _classify(code: CodeType, frame: FrameType) -> _Code:
    path = code.co_filename
    if path.startswith(_OURS):
        return _Code.OURS
    if path.startswith(_TORCH):
        makes = path.startswith(_LAYERS) and ("reset" in code.co_name or code.co_name == "__init__")
        return _Code.LAYER if makes else _Code.PLUMBING
    installed = Location(path, 1).is_installed
    if not installed and path.startswith((_STANDARD, "<frozen")):
        return _Code.PLUMBING
    # A user's own helper may hold the guilty number, unless its name marks it as one of that kind.
    if (installed or code.co_name.endswith("_")) and _is_thin_helper(code, frame):
        return _Code.PLUMBING
    return _Code.LIBRARY if installed else _Code.USER


#: By id, which is quicker to hash. The code is kept, so that its id stays its own.
_KINDS: dict[int, tuple[_Code, CodeType]] = {}
_absolute = cache(lambda path: path if path.startswith("<") else os.path.abspath(path))  # noqa: PTH100


@lru_cache(maxsize=4096)
def _location(code: CodeType, path: str, instruction: int) -> Location:
    line, last, column, end = next(islice(code.co_positions(), instruction // 2, None))
    span = None if last is None or column is None or end is None else (column, last, end)
    return Location(path, line or code.co_firstlineno, span)


def current_site() -> Site:
    frame: FrameType | None = sys._getframe(1)
    found: list[Location] = []
    default = duplicates = False
    while frame:
        code = frame.f_code
        kind, _ = _KINDS.get(id(code)) or _KINDS.setdefault(
            id(code), (_classify(code, frame), code)
        )
        default = default or (kind is _Code.LAYER and not found)
        duplicates = duplicates or code.co_name == "__deepcopy__"
        if kind is _Code.USER or (kind is _Code.LIBRARY and not found):
            found.append(_location(code, _absolute(code.co_filename), frame.f_lasti))
        # Beyond this package lies only whoever asked for the audit.
        if kind is _Code.USER or (kind is _Code.OURS and found):
            break
        frame = frame.f_back
    return Site(tuple(found), default, duplicates)
