"""The four fixed rules on networks too shallow to suffer, and what a guess may raise."""

from itertools import pairwise

import pytest
import torch
from torch import nn

import initaudit
from initaudit import formats
from initaudit.fix.plan import make_plan
from tests.corpus import networks


def mlp(depth=3, init=nn.init.kaiming_normal_, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64) for _ in range(depth)]
    for layer in layers:
        init(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(part for layer in layers for part in (layer, activation())))[:-1]


def named(subject, **options):
    return {f.rule: f for f in reversed(initaudit.audit(subject, **options).findings)}


@pytest.mark.parametrize("as_state_dict", [False, True])
@pytest.mark.parametrize(
    ("rule", "defect"),
    [
        ("scheme-mismatch", lambda m: nn.init.xavier_uniform_(m[0].weight)),
        ("nonzero-bias", lambda m: nn.init.constant_(m[0].bias, 0.1)),
        ("nonzero-bias", lambda m: [nn.init.normal_(layer.bias, std=0.1) for layer in m[::2]]),
        ("low-rank", lambda m: m[2].weight.data.copy_(torch.randn(64, 3) @ torch.randn(3, 64) / 9)),
        (
            "low-rank",
            lambda m: m[2].weight.data.mul_(0.01).add_(torch.randn(64, 2) @ torch.randn(2, 64) / 8),
        ),
    ],
)
def test_defect_is_named_and_its_suggestion_removes_it(rule, defect, as_state_dict):
    model = mlp()
    subject = model.state_dict if as_state_dict else lambda: model
    assert not named(subject())
    defect(model)
    exec(named(subject())[rule].suggestion, {"model": model, "nn": nn, "torch": torch})
    assert not named(subject())


def test_xavier_suits_tanh_and_he_does_not():
    assert not named(mlp(3, nn.init.xavier_normal_, nn.Tanh))
    assert "scheme-mismatch" in named(mlp(3, nn.init.kaiming_normal_, nn.Tanh))


def test_a_guessed_activation_gives_a_condition_and_no_error():
    model = mlp(70, nn.init.xavier_normal_)
    assert str(named(model)["scheme-mismatch"].severity) == "error"
    guessed = named(model.state_dict())["scheme-mismatch"]
    assert str(guessed.severity) == "warning"
    assert "--activation" in guessed.message
    assert not named(model.state_dict(), activation="tanh")


def test_an_unknown_op_is_named_and_caps_the_severity():
    class Odd(nn.Module):
        def forward(self, x):
            return torch.special.i0e(x)

    report = initaudit.audit(nn.Sequential(*mlp(70, nn.init.xavier_normal_).insert(1, Odd())))
    assert any("i0e" in note for note in report.to_dict()["notes"])
    assert {str(f.severity) for f in report.findings} - {"note"} == {"warning"}


def test_a_mask_may_hold_infinity():
    model = mlp()
    model.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1))
    assert not named(model)
    assert not named(model.state_dict())


def test_selecting_a_rule_does_not_change_what_it_finds():
    model = mlp(30)
    model[2].weight.data.zero_()
    assert "scheme-mismatch" not in named(model)
    assert not named(model, select=["scheme-mismatch"])


@pytest.mark.parametrize("factor", [1e-5, 300])
def test_one_layer_that_is_far_off_is_blamed_alone(factor):
    model = mlp(6, nn.init.xavier_normal_)
    model[4].weight.data.mul_(factor)
    failing = [f for f in initaudit.audit(model).findings if f.severity != "note"]
    assert [f.tensors for f in failing] == [("4.weight",)]


def test_a_suggestion_loops_over_layers_with_a_gap():
    model = mlp(40, nn.init.xavier_normal_)
    nn.init.kaiming_normal_(model[20].weight)
    first = initaudit.audit(model).findings[0].suggestion
    assert len(first.splitlines()) == 1
    kept = model[20].weight.clone()
    exec(first, {"model": model, "nn": nn})
    assert torch.equal(kept, model[20].weight)
    assert not named(model)


def test_a_batch_that_happens_to_see_no_signal_raises_no_error():
    spec = "mlp-relu-plain-d3-w128:he+biasconst=-1"
    found = named(networks.build(spec), example_inputs=(networks.example_input(spec),), probe=True)
    assert found["nonzero-bias"].severity == "warning"


@pytest.mark.parametrize(("block", "severity"), [("res", "warning"), ("bn", "note")])
def test_large_random_biases_matter_unless_a_batch_norm_removes_them(block, severity):
    found = named(networks.build(f"mlp-tanh-{block}-d6-w48:he+bias=3"))
    assert found["nonzero-bias"].severity == severity


def test_a_default_lstm_stack_passes():
    torch.manual_seed(0)
    assert initaudit.audit(nn.LSTM(9, 24, 3, proj_size=12), (torch.randn(5, 4, 9),)).ok


def test_a_std_that_all_layers_share_is_no_slip():
    torch.manual_seed(0)
    widths = [48, 64, 96, 128, 160, 10]
    layers = [nn.Linear(a, b, bias=False) for a, b in pairwise(widths)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=2 / 64)
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    assert "wrong-fan" not in named(model)
    for layer in layers[:1] + layers[2:]:
        nn.init.kaiming_normal_(layer.weight)
    assert named(model)["wrong-fan"].tensors == ("2.weight",)


def test_a_vast_repeated_tensor_is_neither_folded_nor_drawn(tmp_path):
    vast = torch.full((1, 1), 0.02).expand(1 << 20, 1 << 20)
    torch.save({"a.weight": vast, "b.weight_v": vast, "b.weight_g": torch.ones(1)}, tmp_path / "m")
    plan = make_plan(formats.read(tmp_path / "m"))
    assert not plan.changes
    assert "repeats a few stored values" in plan.left[0].unfixable
