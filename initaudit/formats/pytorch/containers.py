"""The two containers that ``torch.save`` writes, as in ``torch/serialization.py``."""

from collections.abc import Callable
from io import BufferedReader, BytesIO
from typing import Any

from initaudit.formats import limits
from initaudit.formats.archive import Archive
from initaudit.formats.pytorch.pickles import Unpickler
from initaudit.formats.pytorch.tensors import Storage
from initaudit.formats.source import InputFile, Span

LEGACY_PROTOCOL = 1001
LONGEST_STORAGE_KEY = 256


def load_pickle(span: Span, persistent_load: Callable[[Any], Any] = lambda _: None) -> Any:
    stream = BytesIO(span.read_all(limits.PICKLE_BYTES))
    return Unpickler(stream, span.file).load(persistent_load)


def _storage_key(key: Any) -> str:
    if type(key) is not str or len(key) > LONGEST_STORAGE_KEY:
        raise ValueError("not a storage's key")
    return key


def load_zip(archive: Archive, name: str = "data") -> Any:
    """The object in ``<name>.pkl``, whose storages are the members ``<name>/<key>``."""
    file = archive.span.file
    root = archive.root_of("data.pkl") or ""
    order = b"little"
    if f"{root}byteorder" in archive.members:
        record = archive[f"{root}byteorder"]
        order = record.read(0, min(record.size, 7))
    if order not in (b"little", b"big"):
        raise file.error("is corrupt: its byte order is neither little nor big")

    def load_storage(saved: Any) -> Storage:
        _, kind, key, _, count = saved
        storage = Storage(kind, count, file)
        storage.span = archive[f"{root}{name}/{_storage_key(key)}"]
        storage.span.require(0, storage.size)
        storage.big_endian = order == b"big"
        return storage

    return load_pickle(archive[f"{root}{name}.pkl"], load_storage)


def load_legacy(file: InputFile) -> Any:
    """The format before torch 1.6: five pickles, then each storage's count and values."""
    storages: dict[str, Storage] = {}
    views: list[tuple[Storage, Storage, int]] = []

    def load_storage(saved: Any) -> Any:
        if saved[0] == "module":
            return saved[1]
        _, kind, key, _, count, view = saved
        storage = storages.setdefault(_storage_key(key), Storage(kind, count, file))
        if view is None:
            return storage
        _, offset, count = view
        views.append((Storage(kind, count, file), storage, Storage(kind, offset, file).size))
        return views[-1][0]

    with file.stream() as raw:
        stream = BufferedReader(raw)
        pickles = Unpickler(stream, file)
        _, protocol, _ = (pickles.load() for _ in range(3))
        if protocol != LEGACY_PROTOCOL:
            raise file.error("is corrupt: it states a protocol that torch never wrote")
        saved = pickles.load(load_storage)
        keys = pickles.load()
        try:
            listed = [storages.pop(_storage_key(key)) for key in keys]
        except (KeyError, TypeError, ValueError):
            raise file.error("is corrupt: it lists a storage that no tensor uses") from None
        for storage in listed:
            storage.span = file.part(stream.tell() + 8, storage.size)
            if int.from_bytes(stream.read(8), "little") * storage.itemsize != storage.size:
                raise file.error("is corrupt: a storage is not of the size that its tensors state")
            stream.seek(storage.size, 1)
    for view, base, offset in views:
        view.span = base.span and base.span.part(offset, view.size)
    return saved
