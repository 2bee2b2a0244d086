"""Folders of ``torch.distributed.checkpoint``.

``.metadata`` pickles where each rank's chunk of each tensor lies. A chunk is a whole
``torch.save`` archive within a ``.distcp`` file.
"""

import re
from pathlib import Path
from typing import Any

from initaudit.formats import limits
from initaudit.formats.archive import LOCAL_MAGIC
from initaudit.formats.layout import Ints
from initaudit.formats.megatron import unstack_layers
from initaudit.formats.pytorch import load_object
from initaudit.formats.pytorch.checkpoint import STEP_KEYS, Checkpoint
from initaudit.formats.pytorch.containers import load_pickle
from initaudit.formats.pytorch.pickles import Instance, entries_of
from initaudit.formats.pytorch.tensors import is_tensor, tensor_of, unwrap_size
from initaudit.formats.search import DISTRIBUTED_METADATA
from initaudit.formats.side_files import open_input, side_file
from initaudit.formats.source import InputFile, Span, total_size
from initaudit.formats.stored import StoredTensor, checked_shape
from initaudit.formats.tiled import TiledTensor, tiles_exactly
from initaudit.model.network import Model, Shard

RANK = re.compile(r"__(\d{1,9})_")


def read(folder: Path) -> Model:
    reader = _Reader(open_input(folder / DISTRIBUTED_METADATA))
    model = Checkpoint(reader.state(), reader.file).model(str(folder), "dcp")
    for name, tensor in model.tensors.items():
        if isinstance(tensor, TiledTensor):
            model.shards[name] = [
                Shard(_rank(tile), tuple((i, i + n) for i, n in zip(at, tile.shape, strict=True)))
                for at, tile in zip(tensor.corners, tensor.parts, strict=True)
            ]
    unstack_layers(model)
    model.files = [str(file.path) for file in (reader.file, *reader.data_files.values())]
    return model


def _rank(tile: StoredTensor) -> int:
    found = RANK.match(tile.span.file.path.name)
    return int(found[1]) if found else 0


def _fields(value: Any) -> dict[Any, Any]:
    return value.fields if type(value) is Instance else {}


class _Reader:
    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.data_files: dict[str, InputFile] = {}
        self._metadata = _fields(load_pickle(file))
        if "state_dict_metadata" not in self._metadata:
            raise file.error("is corrupt: it lists no tensors")
        self._places = self._locate_chunks()

    def _ints(self, value: Any) -> Ints:
        return checked_shape(unwrap_size(value), self.file.path)

    def _locate_chunks(self) -> dict[str, dict[str, Span]]:
        """Each chunk's bytes, by its tensor's key and its corner (as text, which hashes safely)."""
        stored = entries_of(self._metadata.get("storage_data"))
        limits.TENSORS.check(len(stored), self.file.path)
        places: dict[str, dict[str, Span]] = {}
        for index, info in stored.items():
            match _fields(index), _fields(info):
                case _, {"transform_descriptors": [_, *_]}:
                    raise self.file.error("describes compressed chunks, which cannot be read")
                case (
                    {"fqn": str(key)},
                    {"relative_path": str(name), "offset": int(start), "length": int(size)},
                ) if len(key) + len(name) < 4096:
                    if name not in self.data_files:
                        self.data_files[name] = side_file(self.file.path, name)
                    corner = self._ints(index.fields.get("offset") or ())
                    chunk = self.data_files[name].part(start, size)
                    places.setdefault(key, {})[str(corner)] = chunk
                case _:
                    raise self.file.error("is corrupt: it does not say where a chunk lies")
        claimed = sum(chunk.size for chunks in places.values() for chunk in chunks.values())
        if claimed > total_size(self.data_files.values()):
            raise self.file.error("claims more data than its folder holds: its chunks overlap")
        return places

    def state(self) -> dict[str, Any]:
        """The saved dict, nested as it was before its keys were flattened."""
        paths = entries_of(self._metadata.get("planner_data"))
        entries = limits.Budget(limits.ENTRIES, self.file.path)
        state: dict[str, Any] = {}
        for key, described in entries_of(self._metadata["state_dict_metadata"]).items():
            if type(key) is not str:
                raise self.file.error("is corrupt: a tensor's key is not text")
            *parents, last = self._path(paths.get(key)) or [key]
            entries.spend(len(parents))
            place = state
            for parent in parents:
                if type(place.get(parent)) is not dict:
                    place[parent] = {}
                place = place[parent]
            if "chunks" in _fields(described):
                place[last] = self._tensor(key, described.fields, entries)
            elif last in STEP_KEYS:
                place[last] = load_object(self._chunk(key, ()))
        return state

    def _path(self, path: Any) -> list[str]:
        if type(path) is not tuple:
            return []
        limits.NESTING.check(len(path), self.file.path)
        if not all(type(k) is str or (type(k) is int and k.bit_length() < 64) for k in path):
            raise self.file.error("is corrupt: a tensor's key is not text")
        return [str(key)[:4096] for key in path]

    def _chunk(self, key: str, corner: Ints) -> Span:
        chunk = self._places.get(key, {}).pop(str(corner), None)
        if chunk is None:
            raise self.file.error(f"is corrupt: a chunk of {key[:200]!r} is in none of its files")
        if chunk.read(0, min(chunk.size, len(LOCAL_MAGIC))) != LOCAL_MAGIC:
            raise chunk.file.error("is corrupt, or holds chunks that torch.save did not write")
        return chunk

    def _tensor(self, key: str, fields: dict[Any, Any], entries: limits.Budget) -> Any:
        shape = self._ints(fields.get("size"))
        chunks = fields["chunks"] if type(fields["chunks"]) is list else []
        entries.spend(len(chunks))
        corners, tiles = [], []
        for chunk in map(_fields, chunks):
            corner, sizes = self._ints(chunk.get("offsets")), self._ints(chunk.get("sizes"))
            if 0 in sizes:  # a rank that was left without rows
                continue
            span = self._chunk(key, corner)
            saved = load_object(span)
            if not is_tensor(saved):
                raise span.file.error(f"is corrupt: a chunk of {key[:200]!r} is no tensor")
            tile = tensor_of(saved, span.file)
            if not isinstance(tile, StoredTensor):
                return saved  # counters and integer weights are taken as in any checkpoint
            if tile.shape != sizes:
                raise span.file.error(f"is corrupt: a chunk of {key[:200]!r} has the wrong shape")
            corners.append(corner)
            tiles.append(tile)
        if 0 in shape and not tiles:
            return None
        if not tiles_exactly(shape, corners, tiles, entries):
            raise self.file.error(f"is incomplete: the chunks of {key[:200]!r} do not make it up")
        limits.ELEMENTS.check(sum(tile.size for tile in tiles), self.file.path)
        return tiles[0] if len(tiles) == 1 else TiledTensor(shape, corners, tiles)
