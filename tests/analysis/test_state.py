"""Fresh, trained or unknown, and what each state allows."""

import copy

import pytest
import torch
from torch import nn

import initaudit
from tests.probe.helpers import mlp

X = torch.randn(32, 64, generator=torch.Generator().manual_seed(1))


def network(depth, std=(2 / 64) ** 0.5, bias=0.0):
    model = mlp(depth, 64, bias=bias is not None)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=std)
        if bias is not None:
            nn.init.normal_(layer.bias, std=bias)
    return model


def train(model, steps, rate=2e-3):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        x = torch.randn(64, 64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :5].argmax(1)).backward()
        optimizer.step()
    return model


def state(model, **settings):
    return initaudit.audit(model, (X,), **settings).to_dict()["state"]


def changed(model, **options):
    before = copy.deepcopy(model.state_dict())
    initaudit.reinitialize(model, (X,), **options)
    return [name for name, values in model.state_dict().items() if not values.equal(before[name])]


@pytest.mark.parametrize("bias", [0.001, 0.005, 0.03, 0.07, 0.3])
def test_odd_biases_do_not_excuse_a_dead_network(bias):
    model = network(20, 0.02, bias)
    assert state(model) != "trained"
    for subject in (model, model.state_dict()):
        assert not initaudit.audit(subject, activation="relu").ok


@pytest.mark.parametrize("steps", [1, 3, 30])
@pytest.mark.parametrize(("std", "probe"), [(0.02, False), (0.02, True), (1.0, True)])
def test_a_few_steps_do_not_excuse_a_dead_or_exploding_network(steps, std, probe):
    assert not initaudit.audit(train(network(20, std), steps, 1e-4), (X,), probe=probe).ok


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("probe", [False, True])
def test_a_trained_network_can_be_dead_or_explode(factor, probe):
    model = train(network(6), 300)
    assert initaudit.audit(model, (X,), probe=probe).ok
    for layer in model[:-1:2]:
        layer.weight.data *= factor
    report = initaudit.audit(model, (X,), probe=probe)
    assert report.to_dict()["state"] == "trained"
    assert report.findings[0].rule == ("vanishing" if factor < 1 else "exploding") + "-signal"
    assert not report.ok
    assert not changed(model)


def test_layers_that_line_up_show_training_where_nothing_else_does():
    model = train(network(2, bias=None), 200)
    assert state(network(2, bias=None)) == "fresh"
    assert state(model) == "trained"
    # New signs on the hidden units keep each matrix's own statistics, and undo the alignment.
    for layer in model[:-1:2]:
        layer.weight.data *= torch.randint(2, (64, 1)) * 2 - 1
    assert state(model) != "trained"


def test_unknown_weights_are_judged_but_repaired_only_once_declared_fresh():
    model = network(20, 0.02, 0.005)
    report = initaudit.audit(model, (X,))
    assert report.to_dict()["state"] == "unknown"
    assert "--fresh" in str(report)
    assert not changed(model)
    assert state(model, fresh="*") == "fresh"
    assert changed(model, fresh="*")
    assert initaudit.audit(model, (X,), fresh="*").ok


def test_pretrained_weights_are_never_repaired():
    model = network(24, 1 / 8)
    assert state(model, pretrained="*") == "trained"
    for scheme in ("auto", "he_normal"):
        assert not changed(model, pretrained="*", scheme=scheme)


def test_of_a_finding_on_both_kinds_only_the_fresh_tensors_are_repaired():
    model = network(4)
    for layer in model[:4:2]:
        layer.weight.data[3, 3] = torch.nan
    model[0].bias.data[0] = model[2].bias.data[0] = torch.nan
    assert changed(model, pretrained="0.bias").count("0.bias") == 1  # NaN never equals itself
    assert model[0].bias.isnan().any()
    assert not model[2].bias.isnan().any()


def test_the_narrower_glob_wins():
    report = initaudit.audit(network(3), (X,), pretrained="*", fresh="6.*")
    assert [layer.state for layer in report.layers] == ["trained"] * 3 + ["fresh"]
    assert report.to_dict()["state"] == "mixed"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fresh": "encoder.*"}, "matches no weight"),
        ({"pretrained": "encoder.*"}, "matches no weight"),
        ({"fresh": "0.*", "pretrained": "0"}, "both fresh and pretrained"),
    ],
)
def test_a_declaration_that_cannot_hold_is_an_error(settings, cause):
    with pytest.raises(initaudit.InitauditError, match=cause):
        state(network(2), **settings)


def test_a_head_that_is_tied_to_a_trained_table_is_trained():
    model = nn.Sequential(nn.Embedding(100, 64), *train(network(2), 300)[:-1], nn.Linear(64, 100))
    model[0].weight.data = torch.randn(100, 8) @ torch.randn(8, 64) / 30 + torch.randn(100, 64) / 20
    model[-1].weight = model[0].weight
    nn.init.zeros_(model[-1].bias)
    layers = initaudit.audit(model, (torch.randint(100, (8, 4)),)).layers
    assert layers[0].state == layers[-1].state == "trained"
