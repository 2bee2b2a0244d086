"""Branches of single rules that no page or corpus network reaches."""

import pytest
import torch
from torch import nn

import initaudit
from tests.probe.helpers import Lambda, mlp, rms
from tests.rules.test_small_networks import named

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("recipe", "init", "blamed"),
    [
        ({"scheme": "orthogonal"}, nn.init.orthogonal_, None),
        ({"scheme": "orthogonal"}, nn.init.xavier_normal_, ("0.weight",)),
        ({"std": 0.125}, nn.init.xavier_normal_, None),
        ({"constant": 0}, nn.init.zeros_, ("0.bias",)),
    ],
)
def test_a_recipe_for_a_module_means_its_matrix_unless_it_is_a_constant(recipe, init, blamed):
    model = mlp(1, 64)
    init(model[0].weight)
    found = named(model, recipe={"0": recipe}).get("recipe-mismatch")
    assert (found and found.tensors) == blamed


def test_a_large_bias_may_shut_a_gate_but_no_other_activation():
    def build(combine):
        torch.manual_seed(0)
        parts = {name: nn.Linear(64, 64) for name in ("value", "gate", "head")}
        nn.init.constant_(parts["gate"].bias, 8)
        return Lambda(lambda m, x: m.head(combine(m.value(x), m.gate(x).sigmoid())), **parts)

    assert initaudit.audit(build(torch.mul), (X,)).ok
    assert named(build(torch.add), example_inputs=(X,))["nonzero-bias"].severity == "warning"


def test_trained_attention_may_be_as_large_as_it_likes():
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    nn.init.normal_(layer.self_attn.in_proj_weight, std=0.6)
    assert "oversized-qkv" in named(layer, example_inputs=(X[None],))
    assert "oversized-qkv" not in named(layer, example_inputs=(X[None],), pretrained="*")


def test_torchs_default_is_named():
    assert {layer.scheme for layer in initaudit.audit(mlp(3, 64)).layers} == {"pytorch_default"}


def test_the_probes_gradients_are_the_ones_shown():
    """Mean-field theory does not see that these two layers undo each other."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    model[2].weight.data = model[1].weight.data.inverse()
    first = initaudit.audit(model, (X,), probe=True).layers[0]
    assert first.gradient == pytest.approx(1, rel=0.01)
    assert rms(model[2].weight) * rms(model[1].weight) * 64 > 2
