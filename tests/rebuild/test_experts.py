"""Like experts share one place in the graph, and each is still judged by its own values."""

import pytest
import torch
from safetensors.torch import save_file

import initaudit
from initaudit.rebuild import repeats

WIDTH, EXPERTS = 32, 40
ODD = "layers.1.mlp.experts.27"


def mixture(biased=False):
    torch.manual_seed(0)
    shapes = {"embed_tokens": (200, WIDTH), "lm_head": (200, WIDTH)}
    weights = {"norm.weight": torch.ones(WIDTH)}
    for block in ("layers.0", "layers.1"):
        shapes |= {f"{block}.self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
        shapes[f"{block}.mlp.gate"] = (EXPERTS, WIDTH)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{block}.{norm}.weight"] = torch.ones(WIDTH)
        for expert in (f"{block}.mlp.experts.{index}" for index in range(EXPERTS)):
            shapes |= {f"{expert}.{x}_proj": (2 * WIDTH, WIDTH) for x in ("gate", "up")}
            shapes[f"{expert}.down_proj"] = (WIDTH, 2 * WIDTH)
    weights |= {f"{name}.weight": 0.05 * torch.randn(shape) for name, shape in shapes.items()}
    return weights | {
        f"{x}.bias": torch.zeros(n) for x, (n, _) in shapes.items() if biased and "experts" in x
    }


FAULTS = {
    "none": lambda weights: None,
    "nan": lambda weights: weights[f"{ODD}.up_proj.weight"][3, 3].fill_(torch.nan),
    "huge": lambda weights: weights[f"{ODD}.down_proj.weight"].mul_(1e4),
    "tiny": lambda weights: weights[f"{ODD}.up_proj.weight"].mul_(1e-3),
    "shifted": lambda weights: weights[f"{ODD}.up_proj.weight"].add_(0.2),
    "zeros": lambda weights: [x.zero_() for name, x in weights.items() if name.startswith(ODD)],
    "cloned": lambda w: w[f"{ODD}.up_proj.weight"].copy_(
        w["layers.0.mlp.experts.9.up_proj.weight"]
    ),
    "zero ends": lambda weights: [x.zero_() for name, x in weights.items() if "down_" in name],
    "all zeros": lambda weights: [x.zero_() for name, x in weights.items() if "experts" in name],
    "all tiny": lambda weights: [x.mul_(1e-3) for name, x in weights.items() if "experts" in name],
    "all large": lambda weights: [x.mul_(300) for name, x in weights.items() if "experts" in name],
}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_folding_changes_no_finding(tmp_path, monkeypatch, fault, biased):
    FAULTS[fault](weights := mixture(biased))
    save_file(weights, path := tmp_path / "model.safetensors")
    folded = initaudit.audit(path)
    monkeypatch.setattr(repeats, "FEWEST", 10 * EXPERTS)
    whole = initaudit.audit(path)
    found, expected = ([(*x[:2], {*x.tensors}) for x in one.findings] for one in (folded, whole))
    assert found == expected
    assert folded.ok == (fault in ("none", "zero ends"))
    roles, expected = ({x.name: x[1:7] for x in one.layers} for one in (folded, whole))
    assert roles == expected
    assert folded.layers[-1].predicted_rms == pytest.approx(whole.layers[-1].predicted_rms, 0.05)


@pytest.mark.parametrize("fault", ["huge", "all large", "all tiny"])
def test_each_folded_expert_is_repaired(cli, folder, fault):
    FAULTS[fault](weights := mixture())
    save_file(weights, "experts.safetensors")
    assert cli("experts.safetensors", "--fix", "--activation", "silu").status == 0
