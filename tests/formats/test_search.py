"""Folders are searched, and each part of a model leads to the whole, once."""

import shutil

import pytest
import torch

from initaudit import formats
from initaudit.errors import ReadError
from tests.formats.helpers import small_net, write_sharded


def test_a_folder_is_searched_by_suffix(tmp_path):
    wanted = ["a.pt", "b c.ONNX", "runs/1/best.pth.tar"]
    for name in [*wanted, "a.txt", "._a.pt", ".git/a.pt", "env/pyvenv.cfg", "env/lib/a.pth"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "runs" / "loop").symlink_to(tmp_path)
    found = formats.find_models([tmp_path, tmp_path / "runs" / ".." / "a.pt"])
    assert found == [tmp_path / name for name in wanted]


def test_paths_that_lead_nowhere_are_left_for_the_reader(tmp_path):
    paths = [tmp_path, tmp_path / "no" / "such.pt", tmp_path / "odd.name"]
    assert formats.find_models(paths) == paths


@pytest.mark.parametrize("form", ["sharded", "distributed"])
def test_the_parts_of_a_folder_lead_to_it(saved_form, form):
    folder = saved_form(form)
    assert formats.find_models([*sorted(folder.iterdir()), folder]) == [folder]


def test_each_index_of_a_folder_is_a_model(tmp_path):
    indexes = [write_sharded(tmp_path, small_net().state_dict(), s) for s in ("safetensors", "bin")]
    assert formats.find_models([tmp_path]) == indexes
    assert formats.find_models(tmp_path.glob("model-*.bin")) == indexes[1:]


def test_external_data_lead_to_their_graph(saved_form, tmp_path):
    graph = saved_form("dynamo_external.onnx")
    data = shutil.copy(graph.with_suffix(".onnx.data"), tmp_path)
    shutil.copy(graph, tmp_path / "renamed.onnx")
    assert formats.find_models([data, tmp_path]) == [tmp_path / "renamed.onnx"]


def test_a_folder_is_read_if_it_holds_one_model(tmp_path):
    torch.save({"lr": 0.1}, tmp_path / "args.bin")
    torch.save(small_net(), tmp_path / "first.pt")
    assert formats.read(tmp_path).path == str(tmp_path / "first.pt")
    torch.save(small_net(), tmp_path / "second.pt")
    with pytest.raises(ReadError, match="several models"):
        formats.read(tmp_path)
