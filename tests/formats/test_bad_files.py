"""Broken, foreign and hostile files end in one sentence that names the file and the cause."""

import json
import os
import pickle
import struct
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

from initaudit import formats
from initaudit.errors import NotAModelError, ReadError
from initaudit.formats import limits
from tests.formats.helpers import (
    assert_holds,
    members_of,
    save_and_read,
    small_net,
    write_sharded,
    write_zip,
)
from tests.formats.ranks import save_tiled

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def assert_refused(path, cause, kind=ReadError):
    with pytest.raises(ReadError, match=cause) as caught:
        formats.read(path)
    assert type(caught.value) is kind
    assert path.name in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "data", "cause", "kind"),
    [
        ("model.pt", b"", "is empty", ReadError),
        ("model.onnx", b"", "is empty", ReadError),
        ("model.bin", POINTER, "Git LFS pointer", ReadError),
        ("model.safetensors", b"some other data", "safetensors header", ReadError),
        ("model.onnx", b"<some other data>", "is corrupt", ReadError),
        ("model.onnx", b"\x08\x0a\x12\x01x", "truncated or corrupt", ReadError),
        ("paths.pth", b"/usr/lib/python3\n", "not", NotAModelError),
        ("firmware.bin", bytes(range(256)), "not", NotAModelError),
        ("model.bin", b"GGUF" + bytes(40), "GGUF", NotAModelError),
        ("table.pt", pickle.dumps([1, 2]), "plain pickle", NotAModelError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_models(tmp_path, name, data, cause, kind):
    (tmp_path / name).write_bytes(data)
    assert_refused(tmp_path / name, cause, kind)


def test_paths_that_are_no_files(tmp_path):
    assert_refused(tmp_path, "no model files", NotAModelError)
    assert_refused(tmp_path / "missing.pt", "does not exist")
    assert_refused(tmp_path / ("long" * 100), "cannot be read")
    os.mkfifo(tmp_path / "pipe.pt")
    assert_refused(tmp_path / "pipe.pt", "not a regular file")


def optimizer_state():
    net = small_net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(6)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "saved",
    [
        None,
        {"lr": 0.1},
        torch.ones(3, 3),
        (torch.ones(9, 3), torch.ones(9)),
        {"x": torch.ones(9, 3), "y": torch.ones(9)},
        {"tokens": torch.ones(9, 3).long(), "rng": torch.get_rng_state()},
        optimizer_state(),
        nn.ReLU(),
    ],
    ids=lambda saved: type(saved).__name__,
)
def test_an_intact_file_without_weights(tmp_path, saved):
    torch.save(saved, tmp_path / "data.pt")
    assert_refused(tmp_path / "data.pt", "holds no weights", NotAModelError)


def test_a_zip_of_other_things(tmp_path):
    assert_refused(write_zip(tmp_path / "a.bin", {"a.txt": "a"}), "zip archive", NotAModelError)


@pytest.mark.parametrize("form", ["state_dict.pt", "module_legacy.pth", "model.safetensors"])
def test_a_model_that_is_cut_anywhere_is_corrupt(saved_form, tmp_path, form):
    data = saved_form(form).read_bytes()
    for size in [*range(1, 40), *range(40, 9000, 997), len(data) // 2, len(data) - 1]:
        (tmp_path / form).write_bytes(data[:size])
        assert_refused(tmp_path / form, "truncated")


def test_a_model_whose_start_was_lost_is_corrupt(saved_form, tmp_path):
    (tmp_path / "model.pt").write_bytes(bytes(512) + saved_form("module.pt").read_bytes()[512:])
    assert_refused(tmp_path / "model.pt", "corrupt")


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickles_code_is_not_run(tmp_path, zipped):
    saved = {"model": small_net().state_dict(), "hook": Payload(str(tmp_path / "ran"))}
    model = save_and_read(saved, tmp_path, _use_new_zipfile_serialization=zipped)
    assert_holds(model, saved["model"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("steps", "cause", "kind"),
    [
        (b"Nr\xff\xff\xff\xff", "corrupt", ReadError),  # a memo of four billion entries
        (b"\x8e" + struct.pack("<Q", 1 << 60), "limit of .* bytes in a pickle", ReadError),
        (b"})" + b"2\x86" * 200 + b"Ns", "no weights", NotAModelError),  # a key of 2**200 parts
        (b"})" + b"\x85" * 100_000 + b"Ns", "no weights", NotAModelError),  # too deep to hash
        (b"]q\0h\0a", "no weights", NotAModelError),  # a list that holds itself
    ],
    ids=["memo", "length", "wide key", "deep key", "cycle"],
)
def test_pickle_bombs(tmp_path, steps, cause, kind):
    path = write_zip(tmp_path / "bomb.pt", {"a/data.pkl": b"\x80\2" + steps + b"."})
    assert_refused(path, cause, kind)


def test_containers_that_are_shared_or_cyclic_are_searched_once(tmp_path):
    saved = {"model": small_net().state_dict()}
    saved["again"] = saved
    for _ in range(60):
        saved = [saved, saved]
    assert_holds(save_and_read(saved, tmp_path), small_net().state_dict())


def test_nesting_and_module_counts_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MODULES", limits.MODULES._replace(most=1000))
    deep, wide, cyclic = small_net().state_dict(), small_net(), small_net()
    for _ in range(101):
        deep = [deep]
    for _ in range(40):
        wide = nn.Sequential(wide, wide)
    cyclic.append(cyclic)
    for saved, cause in ((deep, "nesting"), (cyclic, "nesting"), (wide, "1,000 modules")):
        torch.save(saved, tmp_path / "model.pt")
        assert_refused(tmp_path / "model.pt", cause)


@pytest.mark.parametrize(
    ("limit", "form"),
    [
        ("HEADER_BYTES", "state_dict.pt"),
        ("HEADER_BYTES", "model.safetensors"),
        ("PICKLE_BYTES", "deflated.pt"),
        ("PICKLE_BYTES", "state_dict_legacy.pth"),
        ("PICKLE_STEPS", "module.pt"),
        ("PICKLE_REFERENCES", "module.pt"),
        ("CONTAINERS", "timm_style.pth.tar"),
        ("CODE_BYTES", "torchscript_trace.pt"),
        ("ENTRIES", "sharded"),
        ("NAME_BYTES", "module.pt"),
        ("TENSORS", "model.safetensors"),
        ("TENSORS", "distributed"),
        ("PROTOBUF_FIELDS", "legacy.onnx"),
        ("TEXT_BYTES", "legacy.onnx"),
        ("GRAPH_STEPS", "legacy.onnx"),
    ],
)
def test_each_limit_is_enforced(saved_form, monkeypatch, limit, form):
    monkeypatch.setattr(limits, limit, lowered := getattr(limits, limit)._replace(most=30))
    assert_refused(saved_form(form), f"limit of 30 {lowered.what}")


def test_overlapping_views_cannot_claim_much_more_than_the_file_holds(tmp_path):
    flat = torch.zeros(1 << 18)
    for views in (
        {f"{i}.weight": flat[i:] for i in range(1000)},
        {"a.weight": flat.as_strided((100_000, 100_000), (1, 1))},
    ):
        torch.save(views, tmp_path / "model.pt")
        assert_refused(tmp_path / "model.pt", "claims more data than it holds")


def test_links_to_one_file_do_not_raise_what_a_model_may_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CLAIM_ALLOWANCE", 0)
    flat = torch.zeros(1 << 14)
    torch.save({f"{i}.weight": flat[i:] for i in range(40)}, tmp_path / "shard.bin")
    for i in range(40):
        (tmp_path / f"{i}.bin").symlink_to("shard.bin")
    index = tmp_path / "model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {f"{i}.weight": f"{i}.bin" for i in range(40)}}))
    assert_refused(index, "claims more data than it holds")


def test_decompression_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CLAIM_ALLOWANCE", 1 << 16)
    save_and_read({"a.weight": torch.zeros(512, 512)}, tmp_path)
    write_zip(tmp_path / "bomb.pt", members_of(tmp_path / "model.pt"), zipfile.ZIP_DEFLATED)
    assert_refused(tmp_path / "bomb.pt", "claims more data than it holds")


@pytest.mark.parametrize(("data", "cause"), [(b"1234", "claims more data"), (None, "missing")])
def test_a_short_or_missing_storage(tmp_path, data, cause):
    torch.save(small_net().state_dict(), tmp_path / "model.pt")
    members = members_of(tmp_path / "model.pt") | {"model/data/0": data}
    assert_refused(write_zip(tmp_path / "a.pt", {k: v for k, v in members.items() if v}), cause)


@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ([("F32", [2, 2], [0, 16]), ("F32", [2, 2], [8, 24])], 24),
        ([("F32", [2, 2], [4, 20])], 20),
        ([("F32", [2, 2], [0, 16])], 20),
        ([("F32", [2, 2], [0, 16])], 12),
        ([("F32", [2, 1], [0, 16])], 16),
        ([("F32", [-2, -2], [0, 16])], 16),
        ([("F32", [2.0, 2], [0, 16])], 16),
        ([("F32", [2, 2], [16, 0])], 16),
        ([("I32", [2, 1], [0, 16])], 16),
        ([("F32", [2, 2], [False, 16])], 16),
    ],
)
def test_what_safetensors_rejects_is_rejected(tmp_path, entries, size):
    header = {
        f"{i}.weight": {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        for i, (dtype, shape, offsets) in enumerate(entries)
    }
    text = json.dumps(header).encode()
    (path := tmp_path / "a.safetensors").write_bytes(
        struct.pack("<Q", len(text)) + text + bytes(size)
    )
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(path)
    assert_refused(path, "corrupt")


@pytest.mark.parametrize(
    "name", ["../outside", "{}/outside", "..\\outside", "C:x", "link", "up/outside"]
)
def test_a_shard_cannot_lie_outside_the_folder(tmp_path, name):
    safetensors.torch.save_file({"a.weight": torch.ones(2, 2)}, tmp_path / "outside")
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    index = {"weight_map": {"a.weight": name.format(tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, "outside its folder")


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path, store):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "0123" / "encoder"
    write_sharded(snapshot, small_net().state_dict())
    (tmp_path / store).mkdir(parents=True)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.symlink_to(os.path.relpath(path.rename(tmp_path / store / str(number)), snapshot))
    assert formats.find_models([tmp_path]) == [snapshot]
    formats.write_copy(formats.read(snapshot), {}, tmp_path / "copy")
    assert_holds(formats.read(tmp_path / "copy"), small_net().state_dict())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "is missing"),
        (POINTER, "LFS pointer"),
        (b"some other text", "corrupt"),
        (safetensors.torch.save({"other": torch.ones(1)}), "lacks the tensor '0.bias'"),
    ],
    ids=["missing", "pointer", "text", "swapped"],
)
def test_a_broken_shard_is_named(tmp_path, data, cause):
    write_sharded(tmp_path, small_net().state_dict(), "bin")
    shard = tmp_path / "model-00002-of-00004.bin"
    shard.write_bytes(data) if data else shard.unlink()
    assert_refused(tmp_path, f"{shard.name}.*{cause}")


@pytest.mark.parametrize("fault", ["lost chunk", "moved chunk", "lost file", "lost metadata"])
def test_an_incomplete_distributed_checkpoint(tmp_path, fault):
    save_tiled(small_net().state_dict(), tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    if fault == "lost chunk":
        metadata.state_dict_metadata["0.weight"].chunks.pop()
    elif fault == "moved chunk":
        metadata.state_dict_metadata["0.weight"].size = torch.Size([6, 8])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    if name := {"lost file": "__2_0.distcp", "lost metadata": ".metadata"}.get(fault):
        (tmp_path / name).unlink()
    assert_refused(tmp_path, "incomplete|missing|one rank's shard")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_distributed_checkpoint_with_safetensors_chunks(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(small_net().state_dict(), storage_writer=writer, no_dist=True)
    assert_refused(tmp_path, "chunks that torch.save did not write")


@pytest.mark.parametrize(
    ("op", "setting", "argument"),
    [
        ("conv2d", "stride", {"as_ints": ["x", 1]}),
        ("conv2d", "stride", {"as_ints": [0, 1]}),
        ("conv2d", "stride", {"as_ints": [1, 1, 1]}),
        ("layer_norm", "eps", {"as_tensor": {"name": "conv2d"}}),
    ],
    ids=str,
)
def test_an_exported_op_with_an_impossible_setting(tmp_path, op, setting, argument):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.LayerNorm(2))
    torch.export.save(torch.export.export(net, (torch.ones(1, 1, 4, 4),)), tmp_path / "a.pt2")
    members = members_of(tmp_path / "a.pt2")
    (name,) = (name for name in members if name.endswith("models/model.json"))
    program = json.loads(members[name])
    nodes = program["graph_module"]["graph"]["nodes"]
    node = next(node for node in nodes if op in node["target"])
    node["inputs"][2:] = [{"name": setting, "arg": argument, "kind": 2}]
    path = write_zip(tmp_path / "model.pt2", members | {name: json.dumps(program)})
    assert_refused(path, "does not follow the format")
