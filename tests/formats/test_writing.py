"""Copies load in their own libraries, differ only where asked, and appear whole or not at all."""

import errno
import os
import zipfile
from pathlib import Path

import pytest
import torch

from initaudit import formats
from initaudit.errors import InitauditError, ReadError, UsageError
from initaudit.formats import tiled
from initaudit.formats.archive import Archive
from initaudit.formats.source import InputFile
from initaudit.model.network import Model
from initaudit.model.tensor import ArrayTensor
from tests.corpus.save_forms import FORMS
from tests.formats.helpers import (
    load_state,
    members_of,
    new_values,
    save_and_read,
    small_net,
    snapshot,
    write_sharded,
    write_zip,
)
from tests.formats.ranks import save_tiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_rewrites(path, destination, names=None):
    model = formats.read(path)
    replacements = new_values(model, names or list(model.tensors)[1::3])
    formats.write_copy(model, replacements, destination)
    before, after = load_state(path), load_state(destination)
    assert set(before) == set(after)
    for key, old in before.items():
        new = torch.from_numpy(replacements[key].read()) if key in replacements else old
        assert after[key].dtype == old.dtype
        assert torch.equal(after[key].double(), new.to(old.dtype).double()), key
    return after


@pytest.mark.parametrize("form", [name for name in FORMS if not name.endswith(".onnx")])
def test_each_form_is_rewritten(saved_form, tmp_path, form):
    copy = tmp_path / form
    state = assert_rewrites(saved_form(form), copy)
    if not zipfile.is_zipfile(copy):
        return
    with zipfile.ZipFile(copy) as archive:
        assert archive.testzip() is None
    data = copy.read_bytes()
    for member in Archive(InputFile(copy)).members.values():  # streaming readers use these
        stored = member.data.packed if member.data.seek_cost else member.data
        at = stored.offset + stored.size + 4 if member.flags & 8 else member.header + 14
        assert data[at : at + 4] == member.crc.to_bytes(4, "little")
        assert stored.offset % 64 == 0
    mapped = load_state(copy, mmap=True)
    assert all(torch.equal(mapped[key].float(), state[key].float()) for key in state)


@pytest.mark.parametrize("form", ["timm_style.pth.tar", "module_legacy.pth", "flat_views.pt"])
def test_writing_the_same_values_gives_the_same_bytes(saved_form, tmp_path, form):
    model = formats.read(saved_form(form))
    formats.write_copy(model, model.tensors, tmp_path / form)
    assert (tmp_path / form).read_bytes() == saved_form(form).read_bytes()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_rezipped_file_of_views(saved_form, tmp_path, compression):
    path = write_zip(tmp_path / "in.pt", members_of(saved_form("flat_views.pt")), compression)
    assert_rewrites(path, tmp_path / "out.pt")
    assert len(members_of(tmp_path / "out.pt")) == len(members_of(path))


def test_chunks_of_several_ranks_are_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(tiled, "SLAB", 13)
    save_tiled(small_net().state_dict(), tmp_path / "in")
    assert_rewrites(tmp_path / "in", tmp_path / "out", ["0.weight", "2.bias"])
    for tile in formats.read(tmp_path / "out").tensors["0.weight"].parts:
        chunk = tile.span.archive
        (tmp_path / "chunk").write_bytes(chunk.read(0, chunk.size))
        assert members_of(tmp_path / "chunk")  # which checks each checksum


def test_large_tensors_are_written_side_by_side(tmp_path):
    save_and_read({f"{i}.weight": torch.randn(400, 400).half() for i in range(4)}, tmp_path)
    assert_rewrites(
        tmp_path / "model.pt", tmp_path / "out.pt", ["0.weight", "1.weight", "3.weight"]
    )
    assert members_of(tmp_path / "out.pt")  # which checks each checksum


def test_a_tie_is_kept(tmp_path):
    table = torch.randn(5, 4)
    model = save_and_read({"embed.weight": table, "head.weight": table}, tmp_path)
    replacements = new_values(model, model.tensors)
    formats.write_copy(model, replacements, tmp_path / "out.pt")
    embed, head = torch.load(tmp_path / "out.pt").values()
    assert embed.data_ptr() == head.data_ptr()
    assert head.tolist() == replacements["embed.weight"].read().tolist()


def test_interleaved_views_are_changed_apart(tmp_path):
    fused = torch.randn(6, 9)
    save_and_read(
        dict(zip(["q.weight", "k.weight", "v.weight"], fused.chunk(3, 1), strict=True)), tmp_path
    )
    assert_rewrites(tmp_path / "model.pt", tmp_path / "out.pt", ["q.weight", "v.weight"])


@pytest.mark.parametrize("other", [lambda w: w.T, lambda w: w[2:], lambda w: w[:, 1]])
def test_an_overlapping_tensor_is_never_changed_silently(tmp_path, other):
    weight = torch.randn(4, 4)
    model = save_and_read({"a.weight": weight, "b.weight": other(weight)}, tmp_path)
    with pytest.raises(InitauditError, match=r"'b\.weight' shares stored values"):
        formats.write_copy(model, new_values(model, ["a.weight"]), tmp_path / "out.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
    doubled = {name: ArrayTensor(2 * tensor.read()) for name, tensor in model.tensors.items()}
    formats.write_copy(model, doubled, tmp_path / "out.pt")
    assert torch.equal(torch.load(tmp_path / "out.pt")["b.weight"], other(2 * weight))


def test_an_expanded_tensor_cannot_take_distinct_values(tmp_path):
    model = save_and_read({"a.weight": torch.ones(1).expand(4, 4)}, tmp_path)
    with pytest.raises(InitauditError, match="among its own elements"):
        formats.write_copy(model, new_values(model, ["a.weight"]), tmp_path / "out.pt")


def test_a_huge_expanded_tensor_is_refused_before_it_is_written(tmp_path):
    model = save_and_read({"a.weight": torch.ones(1).expand(1 << 20, 1 << 20)}, tmp_path)
    with pytest.raises(ReadError, match="claims more data than it holds"):
        formats.write_copy(model, model.tensors, tmp_path / "out.pt")


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_folder_is_copied_with_its_side_files_and_spares_strangers(tmp_path, suffix):
    source, copy = tmp_path / "in", tmp_path / "out"
    write_sharded(source, small_net().state_dict(), suffix)
    for name in ("config.json", "tokenizer.json"):
        (source / name).write_text("{}")
    (tmp_path / "secret").write_text("private")
    names = {path.name for path in source.iterdir()}
    (source / "link").symlink_to(tmp_path / "secret")
    (source / "model.onnx").write_text("weights that would not be repaired")
    copy.mkdir()
    (copy / "notes.txt").write_text("mine")
    (copy / "config.json").write_text("old")
    assert_rewrites(source, copy)
    assert {path.name for path in copy.iterdir()} == names | {"notes.txt"}
    assert (copy / "config.json").read_text() == "{}"


def test_no_input_is_written_to_under_any_name(tmp_path):
    model = save_and_read(small_net().state_dict(), tmp_path)
    index = write_sharded(tmp_path / "folder", small_net().state_dict())
    (tmp_path / "soft.pt").symlink_to("model.pt")
    (tmp_path / "alias").symlink_to("folder")
    (tmp_path / "mirror").mkdir()
    os.link(tmp_path / "model.pt", tmp_path / "hard.pt")
    os.link(index, tmp_path / "mirror" / index.name)
    before = snapshot(tmp_path)
    for source, names in (
        (model, ["model.pt", "soft.pt", "hard.pt", "folder/../model.pt"]),
        (formats.read(index), ["folder", "alias", "mirror", f"folder/{index.name}"]),
    ):
        for name in names:
            with pytest.raises(UsageError, match="part of the input"):
                formats.write_copy(source, new_values(source, ["0.weight"]), tmp_path / name)
    assert snapshot(tmp_path) == before


def test_a_file_does_not_replace_a_folder(tmp_path):
    model = save_and_read(small_net().state_dict(), tmp_path)
    (tmp_path / "out").mkdir()
    with pytest.raises(UsageError, match="not a regular file"):
        formats.write_copy(model, {}, tmp_path / "out")


class Failing(ArrayTensor):
    def chunks(self, start, stop, size):
        raise self.error


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space"), InitauditError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_everything_as_it_was(tmp_path, error, raised):
    model = save_and_read(small_net().state_dict(), tmp_path)
    (tmp_path / "out.pt").write_text("earlier")
    before = snapshot(tmp_path)
    model.tensors["2.weight"].chunk_size = 4  # large enough for another thread
    failing = Failing(model.tensors["2.weight"].read())
    failing.error = error
    with pytest.raises(raised):
        formats.write_copy(model, {"2.weight": failing}, tmp_path / "out.pt")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("interrupted", range(7))
def test_an_interrupt_between_the_files_of_a_folder_is_undone(tmp_path, monkeypatch, interrupted):
    model = formats.read(write_sharded(tmp_path / "in", small_net().state_dict()))
    formats.write_copy(model, {}, tmp_path / "out")
    next((tmp_path / "out").glob("model-00002*")).unlink()
    before, replace, calls = snapshot(tmp_path), Path.replace, iter(range(100))

    def interrupting(source, target):
        if next(calls) == interrupted:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupting)
    with pytest.raises(KeyboardInterrupt):
        formats.write_copy(model, new_values(model, model.tensors), tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_an_input_that_changed_since_it_was_read_is_not_copied(tmp_path):
    model = save_and_read(small_net().state_dict(), tmp_path)
    torch.save(small_net().double().state_dict(), tmp_path / "model.pt")
    with pytest.raises(ReadError, match="changed while"):
        formats.write_copy(model, new_values(model, ["0.weight"]), tmp_path / "out.pt")


@pytest.mark.parametrize(
    ("path", "destination"),
    [
        ("model.pt", "model.fixed.pt"),
        ("run.v1.2.ckpt", "run.v1.2.fixed.ckpt"),
        ("best.pth.tar", "best.fixed.pth.tar"),
        ("run.3.tar", "run.3.fixed.tar"),
        ("weights", "weights.fixed"),
        ("llama-3.2", "llama-3.2.fixed"),
        ("llama-3.2/model.safetensors.index.json", "llama-3.2.fixed"),
    ],
)
def test_default_destination(tmp_path, path, destination):
    (tmp_path / "llama-3.2").mkdir()
    model = Model(str(tmp_path / path), "torch", {})
    assert formats.default_destination(model) == tmp_path / destination
