"""Parts that did not load, keys that did not match, and rows that were added."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import initaudit
from tests.fine_tuning.models import TOKENS, bert, failing, gpt2
from tests.probe.helpers import chain


def without(*parts):
    trained = bert()
    model = transformers.BertModel(trained.config, add_pooling_layer=False)
    kept = {k: v for k, v in trained.state_dict().items() if not any(x in k for x in parts)}
    model.load_state_dict(kept, strict=False)
    return model


@pytest.mark.parametrize(
    "parts", [("layer.4.", "layer.5."), ("embeddings.",), ("LayerNorm",), ("encoder.",)]
)
def test_the_part_that_was_not_loaded_is_named(parts):
    model = without(*parts)
    for report in (initaudit.audit(model, (TOKENS,)), initaudit.audit(model.state_dict())):
        ((rule, names),) = failing(report).items()
        assert rule == "untrained-layer"
        assert all(any(part in name for part in parts) for name in names)
    assert initaudit.audit(model, (TOKENS,), fresh=[f"*{part}*" for part in parts]).ok


def test_the_account_adds_up():
    model = without("layer.4.", "layer.5.")
    report, lost = initaudit.audit(model), model.encoder.layer[4:]
    trained, fresh = report.to_dict()["account"]
    assert fresh["modules"] == ["encoder.layer.{4..5}"]
    assert fresh["parameters"] == sum(p.numel() for p in lost.parameters())
    assert trained["parameters"] + fresh["parameters"] == model.num_parameters()
    assert str(report).splitlines()[2].startswith("  Trained: ")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = bert()
        self.head = nn.Sequential(
            nn.LayerNorm(384), nn.Linear(384, 384), nn.GELU(), nn.Linear(384, 3)
        )

    def forward(self, ids):
        return self.head(self.body(ids)[0][:, 0])


def test_a_new_head_of_several_layers_passes_unless_it_is_declared_pretrained():
    assert initaudit.audit(Classifier(), (TOKENS,), pretrained="body").ok
    names = failing(initaudit.audit(Classifier(), (TOKENS,), pretrained="*"))["untrained-layer"]
    assert (
        {"head.1.weight", "head.3.weight"} <= set(names) <= {f"head.{i}.weight" for i in (0, 1, 3)}
    )


def renamed(state, old="2.", new="two."):
    return {key.replace(old, new): value for key, value in state.items()}


@pytest.mark.parametrize(("old", "fails"), [("2.", True), ("4.", True), ("6.", False)])
def test_a_missing_key_fails_unless_it_is_a_heads(cli, old, fails):
    state = renamed(chain(4, 2**0.5).state_dict(), old, f"{old}linear.")
    torch.save(state, "saved.pt")
    ran = cli("saved.pt", "--model", "tests.probe.helpers:chain(4, 1.41)")
    with initaudit.record():
        model = chain(4, 2**0.5)
        model.load_state_dict(state, strict=False)
    report = initaudit.audit(model)
    assert (ran.status, report.ok) == (fails, not fails)
    for text in (ran.out, str(report)):
        assert (f"{old}linear.weight for {old}weight" in " ".join(text.split())) == fails
    assert initaudit.audit(model, fresh=f"{old}*").ok
    assert nn.Module.load_state_dict.__code__.co_name == "load_state_dict"


def test_a_comparison_pairs_keys_too():
    earlier = renamed(bert().state_dict(), "layer.3.attention", "layer.3.attn")
    report = initaudit.audit(without("layer.3.attention"), compare=earlier)
    assert "layer.3.attn.self.query.weight for" in report.findings[0].message


@pytest.mark.parametrize("std", [0.02, 1.0])
def test_added_rows_are_found_and_only_they_are_set(cli, std):
    model = gpt2()
    before = model(TOKENS, labels=TOKENS).loss.item()
    model.resize_token_embeddings(50257 + 70, mean_resizing=False)
    model.lm_head.weight.data[50257:].normal_(0, std)
    assert model(TOKENS, labels=TOKENS).loss > 2 * before
    assert set(failing(initaudit.audit(model, (TOKENS,)))) == {"untrained-rows"}
    model.save_pretrained("resized")
    assert [cli("resized", *options).status for options in ([], ["--fix"])] == [1, 0]
    old, new = (
        load_file(file)
        for file in (
            "resized/model.safetensors",
            *Path().glob("resized*fixed*/*.safetensors"),
            *Path().glob("resized/*fixed*"),
        )
    )
    assert all(old[key][:50257].equal(new[key][:50257]) for key in old)
    model.load_state_dict(new, strict=False)
    assert model(TOKENS, labels=TOKENS).loss.item() == pytest.approx(before, abs=0.05)


def test_added_rows_that_take_nothing_pass():
    model = gpt2()
    model.resize_token_embeddings(50257 + 70)
    assert initaudit.audit(model, (TOKENS,)).ok
    assert initaudit.audit(model.state_dict()).ok
