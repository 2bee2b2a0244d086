"""Finding the models among paths: searching folders, and leading a part to its whole."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from initaudit.errors import ReadError
from initaudit.formats import limits
from initaudit.formats.sharded import CONFIG, weight_map
from initaudit.formats.signatures import MODEL_SUFFIXES
from initaudit.formats.source import InputFile

DISTRIBUTED_METADATA, DISTRIBUTED_SUFFIX = ".metadata", ".distcp"
#: What Hugging Face's libraries call a folder's weights, up to the first dot.
STANDARD_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
ADAPTER_STEM, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
SKIPPED_FOLDERS = {"node_modules", "__pycache__", "site-packages"}


def is_index(name: str) -> bool:
    """``model.safetensors.index.json``, or a variant such as ``....index.fp16.json``."""
    return name.endswith(".json") and ".index." in name and name[0] != "."


def stem_of(name: str) -> str:
    return name.partition(".")[0]


class Folder:
    """What lies directly in one folder. It is listed once, however many of its files are named."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.path) if not entry.is_dir())
        except (OSError, ValueError):
            return []

    @cached_property
    def indexes(self) -> list[Path]:
        """Those of safetensors first, as loaders prefer them."""
        names = sorted(
            filter(is_index, self.names), key=lambda n: (".safetensors" not in n, len(n))
        )
        return [self.path / name for name in names]

    @cached_property
    def is_distributed(self) -> bool:
        return DISTRIBUTED_METADATA in self.names and any(
            name.endswith(DISTRIBUTED_SUFFIX) for name in self.names
        )

    @cached_property
    def shards(self) -> dict[str, Path]:
        """The index of each shard. A broken index is reported when it is read."""
        owners: dict[str, Path] = {}
        for index in reversed(self.indexes):
            with suppress(ReadError):
                owners |= {
                    os.path.normpath(name): index for name in set(weight_map(index).values())
                }
        return owners

    @cached_property
    def external_data(self) -> dict[str, Path]:
        """The ONNX file that names each file of external data."""
        owners: dict[str, Path] = {}
        for name in reversed(self.names):
            if name.endswith(".onnx"):
                with suppress(ReadError):
                    owners |= dict.fromkeys(_locations(self.path / name), self.path / name)
        return owners

    def model_of(self, name: str) -> Path:
        """The model that a file belongs to, which is mostly the file itself."""
        if name.endswith((DISTRIBUTED_SUFFIX, DISTRIBUTED_METADATA)) and self.is_distributed:
            return self.path
        if name == CONFIG and self.indexes:
            return self.sharded_model(self.indexes[0])
        if name == ADAPTER_CONFIG:
            return self.path / max(
                (n for n in self.names if stem_of(n) == ADAPTER_STEM), default=name
            )
        if name in self.shards:
            return self.sharded_model(self.shards[name])
        if name.endswith(".bin") or not name.endswith((*MODEL_SUFFIXES, ".json")):
            return self.external_data.get(name, self.path / name)
        return self.path / name

    def sharded_model(self, index: Path) -> Path:
        """A folder stands for its model if it has only one."""
        return self.path if self.indexes == [index] and not self.is_distributed else index

    def models(self) -> Iterator[Path]:
        yield from map(self.sharded_model, self.indexes)
        for name in self.names:
            if name.lower().endswith((*MODEL_SUFFIXES, DISTRIBUTED_SUFFIX)) and name[0] != ".":
                yield self.model_of(name)


def _locations(model: Path) -> set[str]:
    """The files that an ONNX model names, found in its bytes so that onnx need not be imported."""
    data = InputFile(model).read_all(limits.HEADER_BYTES)
    # A key-value pair: the key "location", then the value's tag and its length.
    _, *rests = data.split(b"\n\x08location\x12")
    return {os.path.normpath(os.fsdecode(r[1 : 1 + r[0]])) for r in rests if r and r[0] < 128}


def search(top: Path) -> Iterator[Path]:
    """The models under a folder and its links, apart from hidden folders and installed packages."""
    unreadable: list[OSError] = []
    # A link to a folder above would lead the search out of this one.
    seen = set(map(str, Path(os.path.realpath(top)).parents))
    for here, below, names in os.walk(top, onerror=unreadable.append, followlinks=True):
        real = os.path.realpath(here)
        # A submodule that holds initaudit itself has an example that is faulty on purpose.
        is_tool = "pyvenv.cfg" in names or ("initaudit" in below and "action.yml" in names)
        if real in seen or (is_tool and Path(here) != top):
            below.clear()
            continue
        seen.add(real)
        below[:] = sorted(n for n in below if n[0] != "." and n not in SKIPPED_FOLDERS)
        yield from Folder(Path(here)).models()
    yield from (Path(error.filename) for error in unreadable)


def find_models(paths: Iterable[str | Path]) -> list[Path]:
    """Each model that the paths name or hold, once. A path that leads to none stays as it is."""
    folders: dict[Path, Folder] = {}
    found: dict[tuple[str, str], Path] = {}

    def folder_at(path: Path) -> Folder:
        return folders.setdefault(path, Folder(path))

    for path in map(Path, paths):
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where it may not look
            models = list(search(path)) or [path]
        else:
            models = [folder_at(path.parent).model_of(path.name)]
        for model in models:
            whole = folder_at(model.parent).sharded_model(model) if is_index(model.name) else model
            # Not the file's own link: in a cache, two models' equal files are one blob.
            place = Path(os.path.abspath(whole))  # noqa: PTH100
            found.setdefault((os.path.realpath(place.parent), place.name), model)
    return list(found.values())
