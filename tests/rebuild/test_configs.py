"""What a config implies, held against the library: a saved folder predicts as the live model."""

import pytest
import torch
import transformers

import initaudit
from initaudit.rebuild.implied import OFFSET_GAINS, SCALED_TOKENS

SIZE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 200}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "use_cache": False}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}


def build(kind, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZE | more)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", sorted(OFFSET_GAINS - {"gemma3"}))
def test_the_table_is_true_of_the_library(kind):
    with torch.device("meta"):
        model = build(kind)
    norm = type(
        next(x for x in model.modules() if type(x).__name__.endswith(("RMSNorm", "Norm1P")))
    )(64)
    torch.nn.init.zeros_(norm.weight)
    assert norm(torch.randn(9, 64)).std().item() == pytest.approx(1, abs=0.1)
    names = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
    assert bool(names & {"embed_scale", "normalizer"}) == (kind in SCALED_TOKENS)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gemma", {"head_dim": 32}),
        ("gemma", {"head_dim": 32, "initializer_range": 1.0}),
        ("granite", GRANITE | {"attention_multiplier": 0.01, "initializer_range": 0.4}),
        ("cohere", {"logit_scale": 0.0625}),
        ("cohere", {"logit_scale": 0.0625, "initializer_range": 0.2}),
    ],
)
def test_a_folder_gets_the_live_verdict(kind, more, tmp_path):
    (model := build(kind, **more)).save_pretrained(tmp_path)
    live, saved = initaudit.audit(model), initaudit.audit(tmp_path)
    failing = [{x.rule for x in one.findings if x.severity != "note"} for one in (live, saved)]
    assert failing[0] == failing[1]
    sizes = [
        {x.name: x.predicted_rms for x in one.layers if "down_proj" in x.name}
        for one in (live, saved)
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.3)
    exact = initaudit.audit(tmp_path / "config.json")
    assert {x.rule for x in exact.findings if x.severity != "note"} == failing[0]
