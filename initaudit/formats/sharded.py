"""Model folders as Hugging Face lays them out: an index, its shards and ``config.json``."""

from pathlib import Path

from initaudit.errors import NotAModelError, ReadError
from initaudit.formats import limits
from initaudit.formats.side_files import open_input, read_json, side_file
from initaudit.formats.signatures import kind_of
from initaudit.formats.source import InputFile
from initaudit.formats.weights import Group, Leaf, assemble
from initaudit.model.network import Model

CONFIG = "config.json"


def weight_map(index: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    file = open_input(index)
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise NotAModelError(f"{index} is no index of a sharded model: it has no weight_map.")
    limits.TENSORS.check(len(shards), index)
    if not all(isinstance(name, str) for name in shards.values()):
        raise file.error("is corrupt: its weight_map holds something other than file names")
    return shards


def read(index: Path, path: Path) -> Model:
    """The model of an index. ``path`` is what the report calls it: the index or its folder."""
    shards = weight_map(index)
    names = dict.fromkeys(shards.values())
    files = {name: side_file(index, name) for name in names}
    contents: dict[Path, dict[str, Leaf]] = {}
    tensors = limits.Budget(limits.TENSORS, path)
    kinds = set()
    for file in files.values():
        if file.path not in contents:
            kind, contents[file.path] = _load_shard(file)
            kinds.add(kind)
            tensors.spend(len(contents[file.path]))
    leaves = {}
    for key, name in shards.items():
        if key not in contents[files[name].path]:
            raise files[name].error(f"lacks the tensor {key[:200]!r} that its index puts there")
        leaves[key] = contents[files[name].path][key]
    for held in contents.values():  # loaders take these too
        leaves.update({key: leaf for key, leaf in held.items() if key not in leaves})
    model = assemble(str(path), min(kinds), [Group(leaves=leaves)])
    model.files = [str(index), *map(str, contents)]
    add_config(model, index)
    return model


def _load_shard(file: InputFile) -> tuple[str, dict[str, Leaf]]:
    try:
        kind = kind_of(file)
    except NotAModelError:
        kind = "other"
    if kind == "other":
        raise file.error("is corrupt: it should be a shard, but is neither safetensors nor torch")
    if kind == "safetensors":
        from initaudit.formats.safetensors import load_leaves

        return kind, load_leaves(file)
    from initaudit.formats.pytorch import load_file
    from initaudit.formats.pytorch.checkpoint import Checkpoint

    groups = Checkpoint(load_file(file), file).groups
    return "torch", next((group.leaves for group in groups if not group.path), {})


def add_config(model: Model, owner: Path) -> None:
    """Read the ``config.json`` beside ``owner``. The weights can be audited without it."""
    if not (owner.parent / CONFIG).exists():
        return
    model.files.append(str(owner.parent / CONFIG))
    try:
        model.config = read_json(open_input(owner.parent / CONFIG))
    except ReadError as error:
        model.notes.append(f"The configuration was not used: {error}")
