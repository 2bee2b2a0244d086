"""Quantized and stacked weights, laid out as their libraries save them."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import initaudit
from initaudit import formats

ROWS, COLUMNS = 300, 200
NAMES = [
    ("weight", "weight_scale"),
    ("weight", "weight_scale_inv"),
    ("weight", "scale_weight"),
    ("_weight_qdata", "_weight_scale"),
]


def quantized(weight, dtype, sides):
    """The codes, their scales, and the values that those stand for."""
    bands = [band.split(sides[1], 1) for band in weight.split(sides[0])]
    scales = torch.tensor([[block.abs().max() / 127 for block in band] for band in bands])
    each = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)[
        : len(weight), : weight.shape[1]
    ]
    codes = (weight / each).round().to(dtype) if dtype is torch.int8 else (weight / each).to(dtype)
    return codes, scales, codes.float() * each


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("sides", [(ROWS, COLUMNS), (1, COLUMNS), (128, 128)])
def test_codes_are_read_through_their_scales(tmp_path, save, names, dtype, sides):
    codes, scales, values = quantized(torch.randn(ROWS, COLUMNS), dtype, sides)
    save({f"fc.{names[0]}": codes, f"fc.{names[1]}": scales}, tmp_path / "model.bin")
    model = formats.read(tmp_path / "model.bin")
    assert (list(model.tensors), model.unread) == (["fc.weight"], {})
    tensor = model.tensors["fc.weight"]
    read = np.concatenate([chunk.copy() for chunk in tensor.chunks(7, tensor.size, 999)])
    assert read == pytest.approx(values.flatten()[7:].numpy(), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize(("gain", "status"), [(2**0.5, 0), (1.0, 1)])
def test_a_quantized_model_has_the_verdict_of_its_floats_and_stays(
    cli, folder, dtype, gain, status
):
    state = {}
    for i in range(24):
        codes, scales, _ = quantized(torch.randn(64, 64) * gain / 8, dtype, (1, 64))
        state |= {f"layers.{i}.weight": codes, f"layers.{i}.weight_scale": scales}
    save_file(state, "q.safetensors")
    assert cli("q.safetensors", "--activation=relu", "--fresh=*", "--fix").status == status
    assert (folder / "q.fixed.safetensors").read_bytes() == (folder / "q.safetensors").read_bytes()
    assert cli("q.safetensors", "--activation=relu", "--reinit=*", "--dry-run").status == 2


def test_megatrons_stacked_layers_get_their_own_fans(tmp_path):
    shapes = {"self_attention.linear_qkv": (192, 64), "self_attention.linear_proj": (64, 64)}
    shapes |= {"mlp.linear_fc1": (256, 64), "mlp.linear_fc2": (64, 256)}
    state = {"embedding.word_embeddings.weight": 0.02 * torch.randn(100, 64)}
    state |= {f"decoder.layers.{k}.weight": 0.02 * torch.randn(6, *s) for k, s in shapes.items()}
    state |= {f"decoder.layers.{k}.layer_norm_weight": torch.ones(6, 64) for k in [*shapes][::2]}
    state |= {"decoder.final_layernorm.weight": torch.ones(64)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    report = initaudit.audit(tmp_path)
    layers = {layer.name: layer for layer in report.layers}
    down = layers["decoder.layers.5.mlp.linear_fc2.weight"]
    assert (report.ok, len(layers), down.fan_in, down.role) == (True, 25, 256, "branch_end")
    assert down.std == pytest.approx(
        state["decoder.layers.mlp.linear_fc2.weight"][5].std().item(), 1e-3
    )
    assert layers["decoder.layers.0.self_attention.linear_qkv.weight"].role == "qkv"


@pytest.mark.parametrize("form", ["mp_rank_0{}/model_optim_rng.pt", "mp_rank_0{}_model_states.pt"])
def test_one_rank_of_several_is_a_shard(cli, folder, form):
    statuses = []
    for rank in range(2):
        (folder / form.format(rank)).parent.mkdir(exist_ok=True)
        torch.save(torch.nn.Linear(64, 64).state_dict(), form.format(rank))
        statuses.append(cli(form.format(0)).status)
    assert statuses == [0, 2]
