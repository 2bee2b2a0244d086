"""Loading files with their own libraries, as the answer to compare with, and forging others."""

import json
import warnings
import zipfile

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.jit._serialization import load as load_script

from initaudit import formats
from initaudit.model.tensor import ArrayTensor


def load_distributed(path):
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in described.items()
        if hasattr(entry, "size")
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=path, no_dist=True)
    return {key.removeprefix("model."): tensor for key, tensor in state.items()}


def load_state(path, **options):
    if (path / ".metadata").exists():
        return load_distributed(path)
    if path.is_dir():
        shards = [*path.glob("*.safetensors"), *path.glob("*.bin")]
        return {key: t for shard in shards for key, t in load_state(shard).items()}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix == ".pt2":
        return torch.export.load(path).state_dict
    if "torchscript" in path.name:
        return load_script(path).state_dict()
    saved = torch.load(path, weights_only=False, **options)
    if isinstance(saved, dict):
        saved = saved.get("state_dict") or saved.get("ema") or saved
    return saved.state_dict() if isinstance(saved, torch.nn.Module) else saved


def assert_holds(model, state):
    """The model's tensors are exactly the floating-point ones of the state dict."""
    floats = {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
    assert set(model.tensors) == set(floats)
    for key, tensor in floats.items():
        assert f"torch.{model.tensors[key].dtype.name}" == str(tensor.dtype)
        assert model.tensors[key].shape == tensor.shape
        np.testing.assert_array_equal(model.tensors[key].read(), tensor.detach().double().numpy())


def save_and_read(saved, folder, **options):
    torch.save(saved, folder / "model.pt", **options)
    return formats.read(folder / "model.pt")


def new_values(model, names):
    rng = np.random.default_rng(0)
    return {
        name: ArrayTensor(rng.standard_normal(model.tensors[name].shape, np.float32))
        for name in names
    }


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write_sharded(folder, state, suffix="safetensors"):
    """One shard for each tensor. Returns the index."""
    folder.mkdir(parents=True, exist_ok=True)
    save = safetensors.torch.save_file if suffix == "safetensors" else torch.save
    names = {key: f"model-{i:05d}-of-{len(state):05d}.{suffix}" for i, key in enumerate(state, 1)}
    for key, name in names.items():
        save({key: state[key]}, folder / name)
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": names}))
    return index


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def small_net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
