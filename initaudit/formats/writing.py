"""Repaired copies of every format but ONNX: the same bytes, with some tensors overwritten.

Nothing is serialized anew, so optimizer state, unknown classes and alignment stay as they are.
"""

import os
import shutil
import stat
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from initaudit.errors import InitauditError, UsageError
from initaudit.formats import limits
from initaudit.formats.file_copy import FileCopy
from initaudit.formats.output import copy_input, refuse_inputs, staged
from initaudit.formats.search import STANDARD_STEMS, Folder, is_index, stem_of
from initaudit.formats.side_files import stays_inside
from initaudit.formats.signatures import MODEL_SUFFIXES
from initaudit.formats.source import InputFile, total_size
from initaudit.formats.stored import FileTensor, StoredTensor, stored_parts
from initaudit.model.dtypes import encode
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor

#: A disk is saturated by then, and each thread holds a tensor's working memory.
MOST_THREADS = 4

Change = tuple[FileTensor, Tensor]


def write_copy(
    model: Model, replacements: Mapping[str, Tensor], destination: Path, folder: Path | None
) -> None:
    """``folder`` is the model's own, if it is saved as one."""
    changes = _changes(model, replacements)
    parts = stored_parts([*model.tensors.values(), *model.extras.values()])
    changed = stored_parts(old for old, _ in changes)
    sources = {part.span.file.path: part.span.file for part in parts}
    # An expanded tensor is audited by the few values it stores, but written value by value.
    written = sum(part.size * part.dtype.itemsize for part in changed)
    limits.check_claim(written, total_size(sources.values()), model.path)
    inputs = [model.path, *model.files]
    paths = [Path(model.path)]
    if folder:
        paths = _folder_files(model, folder)
        inputs += map(str, [folder, *paths])
        refuse_inputs([destination / path.relative_to(folder) for path in paths], inputs)
        _refuse_stale_weights(destination, {path.name for path in paths})

    by_file: dict[Path, list[StoredTensor]] = {}
    for part in changed:
        by_file.setdefault(part.span.file.path, []).append(part)
    with staged(destination, inputs) as top:
        copies = {}
        for path in paths:
            target = top / path.relative_to(folder) if folder else top
            target.parent.mkdir(parents=True, exist_ok=True)
            if path in by_file:
                copies[path] = FileCopy(sources[path], target, by_file[path])
            else:
                copy_input(sources.get(path) or InputFile(path), target)
        _overwrite(changes, copies)
        for copy in copies.values():
            copy.finish()
        _check_overlaps(model, changes, parts, copies)
        for path in paths:
            shutil.copymode(path, top / path.relative_to(folder) if folder else top)
        if folder:
            top.chmod(folder.stat().st_mode | stat.S_IRWXU)


def _is_loaded(name: str) -> bool:
    """Whether a library that is given the folder would take this file for its weights."""
    return is_index(name) or (stem_of(name) in STANDARD_STEMS and name.endswith(MODEL_SUFFIXES))


def _refuse_stale_weights(destination: Path, written: set[str]) -> None:
    for name in Folder(destination).names:
        if _is_loaded(name) and name not in written:
            raise UsageError(
                f"{destination / name} would be loaded in place of the repaired weights; remove "
                "it, or name another folder."
            )


def _changes(model: Model, replacements: Mapping[str, Tensor]) -> list[Change]:
    """Each tensor with its new values. Tied tensors are written once."""
    changes: dict[object, Change] = {}
    for name, new in replacements.items():
        old = model.tensors.get(name) or model.extras[name]
        if not isinstance(old, FileTensor):
            raise InitauditError(f"{name!r} is not stored in {model.path} as plain values.")
        if new.shape != old.shape:
            raise ValueError(f"{name} has the shape {old.shape}, not {new.shape}")
        if old.size:
            changes.setdefault(old.identity, (old, new))
    return list(changes.values())


def _folder_files(model: Model, path: Path) -> list[Path]:
    """The model's files, and those beside them: its tokenizer, say, but no other weights."""
    folder = Folder(path)
    beside = [
        path / name
        for name in folder.names
        if not (name.startswith(".") or name in folder.shards or _is_loaded(name))
    ]
    files = dict.fromkeys([*map(Path, model.files), *beside])
    return [file for file in files if file.is_file() and stays_inside(file, path)]


def _overwrite(changes: list[Change], copies: dict[Path, FileCopy]) -> None:
    stop = threading.Event()

    def write(change: Change) -> None:
        for part, values in change[0].divide(change[1]):
            copies[part.span.file.path].overwrite(part, values, stop)

    large = []
    for old, new in changes:
        # A strided view is written back with whatever lies between its values, so never at the
        # same time as another.
        if isinstance(old, StoredTensor) and old.contiguous and old.size > old.chunk_size:
            large.append((old, new))
        else:
            write((old, new))
    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
        try:
            list(pool.map(write, sorted(large, key=lambda change: -change[0].size)))
        finally:
            stop.set()


def _entangled(parts: Iterable[StoredTensor]) -> set[object]:
    """The identities of views that may share bytes with another view, or among their own values."""
    places = []
    for part in parts:
        # Deflated members are apart, whatever their inflated sizes.
        member, base = (part.span.offset, 0) if part.span.seek_cost else (-1, part.span.offset)
        places.append(((str(part.span.file.path), member), base + part.reach.start, part))
    found: set[object] = set()
    last_home, last_stop, last = None, 0, None
    for home, start, part in sorted(places, key=lambda place: place[:2]):
        if part.may_repeat:
            found.add(part.identity)
        if home == last_home and start < last_stop and part.size:
            found.update((part.identity, last))
        if home != last_home or start + len(part.reach) > last_stop:
            last_home, last_stop, last = home, start + len(part.reach), part.identity
    return found


def _check_overlaps(
    model: Model, changes: list[Change], parts: list[StoredTensor], copies: dict[Path, FileCopy]
) -> None:
    """Read back each view that may share bytes: it must hold what was meant for it."""
    suspects = _entangled(parts)
    wanted = {old.identity: new for old, new in changes}
    for name, tensor in (model.tensors | model.extras).items():
        if not isinstance(tensor, StoredTensor) or tensor.identity not in suspects:
            continue
        suspects.remove(tensor.identity)
        if (copy := copies.get(tensor.span.file.path)) is None:
            continue
        view = tensor if tensor.identity in wanted else tensor.unexpanded()
        if not _equal(copy.reread(view), wanted.get(tensor.identity, view)):
            raise InitauditError(
                f"{model.path} cannot be repaired as a file: {name!r} shares stored values with "
                "another tensor, or among its own elements. Save it again with cloned tensors."
            )


def _equal(stored: Tensor, values: Tensor) -> bool:
    streams = (t.chunks(0, stored.size, stored.chunk_size) for t in (stored, values))
    return all(
        np.array_equal(encode(found, stored.dtype), encode(values.to_host(meant), stored.dtype))
        for found, meant in zip(*streams, strict=True)
    )
