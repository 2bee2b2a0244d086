"""From a path to its model: picking the reader, and the checks that hold for every format."""

import os
import re
from contextlib import suppress
from pathlib import Path

from initaudit.errors import NotAModelError, ReadError
from initaudit.formats import limits, search, sharded
from initaudit.formats.archive import Archive
from initaudit.formats.search import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
    DISTRIBUTED_METADATA,
    STANDARD_STEMS,
    Folder,
    is_index,
    stem_of,
)
from initaudit.formats.side_files import open_input, read_json
from initaudit.formats.signatures import MODEL_SUFFIXES, kind_of
from initaudit.formats.source import InputFile
from initaudit.formats.stored import check_claims
from initaudit.formats.weights import shard_error
from initaudit.model.network import Model

SHARD_NAME = re.compile(r"-\d+-of-\d+\.")


def read(path: str | Path) -> Model:
    """The model in a file, in a folder or behind an index. None of its code is run."""
    path = Path(path)
    model = _read_folder(path) if os.path.isdir(path) else _read_file(path)  # noqa: PTH112
    if not model.tensors and not model.unread:
        raise NotAModelError(f"{path} holds no weights.")
    tensors = [*model.tensors.values(), *model.extras.values(), *model.held.values()]
    limits.TENSORS.check(len(tensors), path)
    check_claims(tensors, path)
    return model


def _read_folder(path: Path) -> Model:
    folder = Folder(path)
    if not os.access(path, os.R_OK | os.X_OK):
        raise ReadError(f"{path} cannot be read: Permission denied.")
    if DISTRIBUTED_METADATA in folder.names:
        from initaudit.formats import distributed

        return distributed.read(path)
    if folder.indexes:
        return sharded.read(folder.indexes[0], path)
    for stem in STANDARD_STEMS:
        for name in (f"{stem}.safetensors", f"{stem}.bin"):
            if name in folder.names:
                return _read_file(path / name)
    models = []
    for found in dict.fromkeys(search.search(path)):
        with suppress(NotAModelError):
            models.append(read(found))
        if len(models) > 1:
            names = " and ".join(model.path for model in models)
            raise ReadError(f"{path} holds several models, such as {names}: name one of them.")
    if not models:
        raise NotAModelError(f"{path} holds no model files.")
    return models[0]


def _read_file(path: Path) -> Model:
    if is_index(path.name):
        return sharded.read(path, path)
    file = open_input(path)
    if path.name == DISTRIBUTED_METADATA:
        return _read_folder(path.parent)
    if path.suffix == search.DISTRIBUTED_SUFFIX:
        raise shard_error(path)
    if "mp_rank_" in path.name + path.parent.name:
        from initaudit.formats.megatron import refuse_a_shard

        refuse_a_shard(path)
    folder = Folder(path.parent)
    is_shard = SHARD_NAME.search(path.name)
    if is_shard and (index := folder.shards.get(path.name)):
        return sharded.read(index, folder.sharded_model(index))
    model = _read_by_content(file)
    if str(path) not in model.files:
        model.files.insert(0, str(path))
    if is_shard:
        model.notes.append("By its name this is one shard, but no index beside it lists it.")
    if stem_of(path.name) == ADAPTER_STEM and ADAPTER_CONFIG in folder.names:
        model.files.append(str(path.with_name(ADAPTER_CONFIG)))
        model.adapter_config = read_json(open_input(path.with_name(ADAPTER_CONFIG)))
    elif model.graph is None and not model.config and _owns_config(path, folder):
        sharded.add_config(model, path)
    return model


def _owns_config(path: Path, folder: Folder) -> bool:
    """Whether the folder's ``config.json`` describes this file, and not some other model."""
    if not (folder.path / sharded.CONFIG).exists():
        return False
    if stem_of(path.name) in STANDARD_STEMS:
        return True
    stems = {stem_of(name) for name in folder.names if name.endswith(MODEL_SUFFIXES)}
    return stems <= {stem_of(path.name)}


def _read_by_content(file: InputFile) -> Model:
    # Each reader is imported when it is needed: start-up time is most of a small model's audit.
    kind = kind_of(file)
    if kind == "safetensors":
        from initaudit.formats import safetensors

        return safetensors.read(file)
    if kind == "other":
        from initaudit.formats import onnx

        return onnx.read(file.path)
    archive = Archive(file) if kind == "zip" else None
    if archive and "serialized_exported_program.json" in archive.members:
        raise file.error("is an early form of .pt2: export it again with torch 2.9 or later")
    if archive and archive.root_of("archive_format") is not None:
        from initaudit.formats import pt2

        return pt2.read(file.path)
    if archive and archive.root_of("data.pkl") is None:
        if archive.root_of("data/0") is not None:
            raise file.error("is corrupt: it has tensors, but not the data.pkl that describes them")
        raise NotAModelError(f"{file.path} is a zip archive, but not one that holds a model.")
    from initaudit.formats import pytorch

    return pytorch.read(file, archive)
