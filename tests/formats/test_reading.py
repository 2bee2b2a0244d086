"""Readers against what torch and safetensors load from the same files."""

import argparse
import copy
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

from initaudit import formats
from initaudit.errors import NotAModelError, ReadError
from initaudit.formats import tiled
from initaudit.model.dtypes import DTYPES
from tests.corpus.save_forms import FORMS
from tests.formats.helpers import (
    assert_holds,
    load_state,
    members_of,
    save_and_read,
    small_net,
    write_sharded,
    write_zip,
)
from tests.formats.ranks import save_tiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")


@pytest.mark.parametrize("form", [name for name in FORMS if not name.endswith(".onnx")])
def test_each_form_reads_as_its_library_loads_it(saved_form, form):
    model, state = formats.read(saved_form(form)), load_state(saved_form(form))
    assert_holds(model, state)
    assert not model.unread


def test_reading_imports_no_heavy_library(saved_form):
    forms = ["module.pt", "bfloat16.pt", "torchscript_trace.pt", "sharded", "distributed"]
    code = (
        "import sys; from initaudit import formats\n"
        "[t.read() for path in sys.argv[1:] for t in formats.read(path).tensors.values()]\n"
        "print({'torch', 'safetensors', 'onnx', 'ml_dtypes'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, *map(saved_form, forms)]
    assert subprocess.check_output(command, text=True).strip() == "set()"


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_type_in_every_container(tmp_path, protocol, zipped):
    state = {f"{name}.weight": torch.randn(3, 5).to(getattr(torch, name)) for name in DTYPES}
    state |= {"empty.weight": torch.ones(0, 4), "scale": torch.tensor(2.0)}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    assert_holds(save_and_read(state, tmp_path, **options), state)
    safetensors.torch.save_file(state, tmp_path / "weights")
    assert_holds(formats.read(tmp_path / "weights"), state)


def test_only_equal_views_are_tied(tmp_path):
    base = torch.randn(6, 6)
    views = {"a": base, "b": base.view(6, 6), "t": base.T, "top": base[:3], "twin": base.clone()}
    views |= {"repeated": base[0].expand(4, 6), "diagonal": base.diagonal()}
    model = save_and_read(views, tmp_path)
    assert_holds(model, views)
    assert model.tensors["a"].identity == model.tensors["b"].identity
    assert len({tensor.identity for tensor in model.tensors.values()}) == len(views) - 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_big_endian_file(tmp_path, dtype):
    state = small_net().to(dtype).state_dict()
    torch.save(state, tmp_path / "model.pt")
    members = members_of(tmp_path / "model.pt") | {"model/byteorder": b"big"}
    for name in [name for name in members if "/data/" in name]:
        members[name] = np.frombuffer(members[name], f"u{dtype.itemsize}").byteswap().tobytes()
    path = write_zip(tmp_path / "big.pt", members)
    assert torch.equal(torch.load(path)["0.weight"], state["0.weight"])
    assert_holds(formats.read(path), state)


def test_zip64_fields_and_a_comment(tmp_path, monkeypatch):
    torch.save(small_net().state_dict(), tmp_path / "model.pt")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 40)
    path = write_zip(tmp_path / "wide.pt", members_of(tmp_path / "model.pt"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"c" * 5000
    assert b"PK\6\6" in path.read_bytes()
    assert_holds(formats.read(path), small_net().state_dict())


class Marked(torch.Tensor):
    pass


def test_parameters_and_subclasses_with_attributes(tmp_path):
    state = {"a.weight": nn.Parameter(torch.randn(3, 3)), "b.weight": torch.randn(3, 3)}
    state["c.weight"] = torch.randn(3, 3).as_subclass(Marked)
    for tensor in state.values():
        tensor.tag = "kept"
    model = save_and_read(state, tmp_path)
    assert_holds(model, state)
    assert [tensor.trainable for tensor in model.tensors.values()] == [True, None, None]


def layered():
    net = nn.Sequential(
        nn.ConvTranspose2d(4, 8, 3, stride=2, groups=2),
        nn.BatchNorm2d(8),
        nn.LeakyReLU(1e-5),
        nn.Conv2d(8, 8, 3, groups=8, padding="same"),
        nn.LeakyReLU(0.2, inplace=True),
        nn.GroupNorm(2, 8),
    )
    net[3].bias.requires_grad = False
    return net.eval()


@pytest.mark.parametrize("how", ["pickled", "protocol 1", "scripted", "traced", "fx"])
def test_modules_keep_their_classes_and_settings(tmp_path, how):
    net, path = layered(), tmp_path / "model.pt"
    if how in ("pickled", "fx"):
        torch.save(torch.fx.symbolic_trace(net) if how == "fx" else net, path)
    elif how == "protocol 1":
        torch.save(net, path, pickle_protocol=1)
    elif how == "scripted":
        script(net).save(path)
    else:
        trace(net, torch.ones(1, 4, 5, 5)).save(path)
    model = formats.read(path)
    assert_holds(model, net.state_dict())
    settings = ["groups", "stride", "transposed", "negative_slope", "num_groups"]
    for name, layer in net.named_children():
        kind, attrs = model.modules[name]
        assert kind == type(layer).__name__
        for setting in settings:
            assert attrs.get(setting, False) == getattr(layer, setting, False), (name, setting)
    trainable = {name for name, tensor in model.tensors.items() if tensor.trainable}
    assert trainable == {name for name, p in net.named_parameters() if p.requires_grad}
    assert model.tensors["1.running_var"].trainable is False


def test_shared_compiled_and_transient_parts_of_a_module(tmp_path):
    shared = nn.Linear(8, 8)
    block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
    net = nn.Sequential(shared, block, shared, torch.compile(nn.Linear(8, 2), backend="eager"))
    net.register_buffer("cache", torch.ones(3, 3), persistent=False)
    net.squash, net.config = torch.tanh, argparse.Namespace(hidden_act="silu")
    model = save_and_read(net, tmp_path)
    assert_holds(model, net.state_dict())
    assert model.modules["1"].attrs["activation"] == "gelu"
    assert model.modules[""].attrs["squash"] == "tanh"
    assert model.config == {"hidden_act": "silu"}


def test_a_state_dict_names_its_modules(tmp_path):
    modules = save_and_read(layered().state_dict(), tmp_path).modules
    assert list(modules) == ["", "0", "1", "2", "3", "4", "5"]
    assert modules["1"] == ("", {"version": 2})


def trained(steps):
    net = small_net()
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(steps):
        net(torch.ones(6)).sum().backward()
        optimizer.step()
    return net, optimizer


@pytest.mark.parametrize("key", ["optimizer", "optimizerG", "adam"])
def test_a_training_checkpoint_is_taken_apart(tmp_path, key):
    net, optimizer = trained(3)
    saved = {
        "modelEMA": copy.deepcopy(net).state_dict(),
        key: optimizer.state_dict(),
        "net": net.state_dict(),
        "best_loss": torch.tensor(float("inf")),
        "fixed_noise": torch.randn(4, 6),
        "settings": {"steps": 10_000},
    }
    model = save_and_read(saved, tmp_path)
    assert_holds(model, net.state_dict())
    assert model.steps == 3
    assert len(model.extras) == 4 + 12 + 2
    assert {"modelEMA.0.weight", f"{key}.state.0.exp_avg_sq"} <= set(model.extras)


@pytest.mark.parametrize("step", [70, 70.0, torch.tensor(70), torch.tensor(70.0)])
def test_a_trainers_step(tmp_path, step):
    assert save_and_read({"model": small_net(), "global_step": step}, tmp_path).steps == 70


def test_several_models_get_prefixes(tmp_path):
    nets = nn.ModuleDict({"generator": small_net(), "critic": small_net()})
    saved = {"nets": {name: net.state_dict() for name, net in nets.items()}}
    model = save_and_read(saved, tmp_path)
    assert_holds(model, nets.state_dict())
    assert {"generator", "critic.1"} <= set(model.modules)


def test_a_copy_within_the_state_dict_is_an_extra_but_a_layer_of_that_name_is_not(tmp_path):
    twins = nn.ModuleDict({"model": small_net(), "model_ema": small_net()})
    model = save_and_read(twins.state_dict(), tmp_path)
    assert {key.partition(".")[0] for key in model.extras} == {"model_ema"}
    assert len(model.tensors) == 4
    net = nn.ModuleDict({"body": small_net(), "ema": nn.Linear(2, 2)})
    assert_holds(save_and_read(net.state_dict(), tmp_path), net.state_dict())


def test_weights_without_conventional_names(tmp_path):
    state = {"W1": torch.randn(4, 4), "b1": torch.zeros(4)}
    assert_holds(save_and_read(state, tmp_path), state)
    assert list(save_and_read(list(small_net().parameters()), tmp_path).tensors) == list("0123")


def test_weights_that_cannot_be_judged_are_named(tmp_path):
    weight = torch.randn(4, 4)
    state = {
        "plain.weight": weight,
        "quantized.weight": torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8),
        "coo.weight": weight.to_sparse(),
        "csr.weight": weight.to_sparse_csr(),
        "meta.weight": weight.to("meta"),
        "lazy.weight": nn.LazyLinear(2).weight,
        "gptq.qweight": weight.int(),
        "gptq.bias": weight[0].int(),
        "complex.weight": weight.cfloat(),
        "negated.weight": weight.cfloat().conj().imag,
        "fp8.weight": weight.to(torch.float8_e4m3fn),
    }
    unjudged = set(state) - {"plain.weight", "fp8.weight"}
    state |= {"fp8.weight_scale": torch.ones(1), "norm.num_batches_tracked": torch.tensor(0)}
    state |= {"position_ids": weight.long(), "attn.bias": weight.bool()}
    model = save_and_read(state, tmp_path)
    assert set(model.unread) == unjudged
    assert set(model.tensors) == {"plain.weight", "fp8.weight"}


def test_an_exported_programs_integer_weights_are_named(tmp_path):
    class Packed(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, self.order]) @ self.qweight.float()

    net = Packed(4, 4)
    net.register_buffer("qweight", torch.ones(4, 4, dtype=torch.int8))
    net.register_buffer("order", torch.arange(4))
    torch.export.save(torch.export.export(net, (torch.ones(2, 4),)), tmp_path / "model.pt2")
    assert formats.read(tmp_path / "model.pt2").unread == {"qweight": "stored as integers"}


@pytest.mark.parametrize("how", ["state", "module", "script"])
def test_layers_that_pack_their_quantized_weights(tmp_path, how):
    net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4)))
    if how == "script":
        trace(net, torch.ones(1, 1, 4)).save(tmp_path / "model.pt")
    else:
        torch.save(net.state_dict() if how == "state" else net, tmp_path / "model.pt")
    unread = formats.read(tmp_path / "model.pt").unread
    assert [(key[0], reason) for key, reason in unread.items()] == [
        ("0", "quantized"),
        ("1", "quantized"),
    ]


def test_frozen_torchscript_is_not_taken_for_a_file_without_weights(tmp_path):
    freeze(script(small_net().eval())).save(tmp_path / "model.pt")
    assert sum("frozen" in why for why in formats.read(tmp_path / "model.pt").unread.values()) == 4


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_sharded_model_by_its_folder_its_index_or_a_shard(tmp_path, suffix):
    state = small_net().state_dict()
    index = write_sharded(tmp_path, state, suffix)
    for path in (tmp_path, index, next(tmp_path.glob("model-00002*"))):
        model = formats.read(path)
        assert_holds(model, state)
        assert sorted(model.files) == sorted(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_belongs_to_the_folders_own_weights(tmp_path, encoding):
    config = {"hidden_act": "gelu", "name": "é"}
    (tmp_path / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    for name in ("model.safetensors", "other.safetensors"):
        safetensors.torch.save_file(small_net().state_dict(), tmp_path / name)
    assert formats.read(tmp_path).config == config
    assert formats.read(tmp_path / "other.safetensors").config == {}


def test_a_config_may_be_a_link_as_the_weights_may(tmp_path):
    (tmp_path / "stored").write_text('{"hidden_act": "gelu"}')
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").symlink_to(tmp_path / "stored")
    assert save_and_read(small_net().state_dict(), folder).config == {"hidden_act": "gelu"}


def test_a_broken_config_is_named_and_left_out(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_act": "gelu",}')
    (note,) = save_and_read(small_net().state_dict(), tmp_path).notes
    assert "config.json holds JSON that is not valid" in note


def test_chunks_of_several_ranks_are_put_together(tmp_path, monkeypatch):
    monkeypatch.setattr(tiled, "SLAB", 50)
    state = layered().bfloat16().state_dict()
    save_tiled(state, tmp_path)
    model = formats.read(tmp_path)
    assert_holds(model, state)
    weight, values = model.tensors["0.weight"], state["0.weight"].float().flatten()
    assert [v for chunk in weight.chunks(17, 131, 7) for v in chunk] == values[17:131].tolist()
    assert {shard.rank for shard in model.shards["0.weight"]} == {0, 1, 2}
    assert model.shards["0.bias"] == [(0, ((0, 2),)), (1, ((2, 4),)), (2, ((4, 8),))]
    with pytest.raises(ReadError, match="one rank's shard"):
        formats.read(tmp_path / "__1_0.distcp")


def test_a_distributed_checkpoint_with_an_optimizer(tmp_path):
    net, optimizer = trained(2)
    saved = {"app": {"model": net.state_dict(), "optim": optimizer.state_dict()}}
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    model = formats.read(tmp_path)
    assert_holds(model, net.state_dict())
    assert (model.steps, len(model.extras)) == (2, 12)


def test_one_ranks_dtensors_are_a_shard_unless_they_are_whole(tmp_path):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    weight = torch.randn(4, 4)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = DeviceMesh("cpu", [0, 1])
        whole = {"fc.weight": DTensor.from_local(weight, mesh, [Replicate()])}
        assert_holds(save_and_read(whole, tmp_path), {"fc.weight": weight})
        with pytest.raises(ReadError, match="one rank's shard") as caught:
            save_and_read({"fc.weight": DTensor.from_local(weight, mesh, [Shard(0)])}, tmp_path)
    finally:
        dist.destroy_process_group()
    assert not isinstance(caught.value, NotAModelError)
