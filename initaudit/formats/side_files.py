"""Files that a model names or keeps beside it: shards, external data, ``config.json``."""

import json
import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from initaudit.errors import ReadError
from initaudit.formats import limits
from initaudit.formats.source import InputFile, Span

LFS_POINTER = b"version https://git-lfs"


def open_input(path: str | Path) -> InputFile:
    """A file that should hold data: a ``ReadError`` if it is a Git LFS pointer in its place."""
    file = InputFile(path)
    if len(LFS_POINTER) <= file.size < 1024 and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
        raise file.error("is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return file


def stays_inside(path: Path, folder: Path) -> bool:
    """Whether a path, with its links followed, is in the folder or in its Hugging Face cache."""
    real, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    if real.is_relative_to(home):
        return True
    # <cache>/models--<name>/snapshots/<revision>/ links to the blobs of the model or the cache.
    return any(
        real.is_relative_to(store / "blobs")
        for above in home.parents
        if above.name == "snapshots" and "--" in above.parent.name
        for store in (above.parent, above.parent.parent)
    )


def side_file(owner: Path, name: object) -> InputFile:
    """The file that ``owner`` calls ``name``. It must exist, within the folder of ``owner``."""
    if not isinstance(name, str) or not name or not name.isprintable() or len(name) > 1024:
        raise ReadError(f"{owner} is corrupt: it names a file by something that is no file name.")
    windows = PureWindowsPath(name)  # knows both separators, and drives
    path = owner.parent / PurePosixPath(name)
    if windows.anchor or ".." in windows.parts or not stays_inside(path, owner.parent):
        raise ReadError(f"{owner} names the file {name!r}, which is outside its folder.")
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on names that are too long
        raise ReadError(f"{owner} needs the file {name!r}, which is missing.")
    return open_input(path)


def read_json(span: Span) -> dict[str, Any]:
    """A JSON object, in any encoding that JSON allows, with or without a byte order mark."""
    data = span.read_all(limits.HEADER_BYTES)
    limits.ENTRIES.check(sum(map(data.count, b",[{")), span.file.path)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise span.file.error(f"holds JSON that is not valid: {error}") from None
    if not isinstance(value, dict):
        raise span.file.error("holds JSON that is not an object")
    return value
