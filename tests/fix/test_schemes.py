"""Each scheme against its definition, and against ``torch.nn.init`` where that has it."""

import copy
import math

import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn

import initaudit
from initaudit.fix.plan import make_plan
from initaudit.fix.schemes import SCHEMES
from initaudit.probe.live import read_module
from tests.corpus import networks, train


def after(scheme, spec, batch=8):
    net = networks.build(spec)
    initaudit.reinitialize(net, (networks.example_input(spec, batch),), scheme=scheme)
    return net


def gain(layer):
    return layer.weight.std().item() * math.sqrt(layer.weight[0].numel())


def singular_values(layer):
    return torch.linalg.svdvals(layer.weight.detach())


@pytest.mark.parametrize("family", ["mlp", "cnn"])
@pytest.mark.parametrize(
    ("scheme", "reference"),
    [
        ("xavier_normal", nn.init.xavier_normal_),
        ("xavier_uniform", nn.init.xavier_uniform_),
        ("he_normal", nn.init.kaiming_normal_),
        ("he_uniform", nn.init.kaiming_uniform_),
        ("he_normal_fan_out", lambda w: nn.init.kaiming_normal_(w, mode="fan_out")),
        ("he_uniform_fan_out", lambda w: nn.init.kaiming_uniform_(w, mode="fan_out")),
        ("lecun", lambda w: nn.init.kaiming_normal_(w, nonlinearity="linear")),
    ],
)
def test_draws_match_torchs(scheme, reference, family):
    torch.manual_seed(0)
    for layer in networks.weighted_layers(after(scheme, f"{family}-relu-plain-d2-w96:default"))[
        :-1
    ]:
        expected = reference(torch.empty_like(layer.weight))
        assert ks_2samp(layer.weight.detach().flatten(), expected.flatten()).pvalue > 1e-3
        assert not layer.bias.any()


def test_he_takes_the_gain_of_other_activations_from_their_power():
    layer = after("he_normal", "mlp-gelu-plain-d2-w256:default").body[0][0]
    x = torch.randn(4096, 256, generator=torch.Generator().manual_seed(0))
    assert nn.functional.gelu(layer(x)).square().mean().item() == pytest.approx(1, rel=0.04)


def test_orthogonal_and_delta_orthogonal():
    layer = after("orthogonal", "mlp-relu-plain-d2-w48:default").body[0][0]
    expected = nn.init.orthogonal_(torch.empty(48, 48), math.sqrt(2))
    assert singular_values(layer) == pytest.approx(torch.linalg.svdvals(expected), rel=1e-3)
    conv = after("orthogonal", "cnn-tanh-plain-d2-w16:default").body[0][0]
    x = torch.randn(2, 16, 5, 5)
    assert conv(x).norm().item() == pytest.approx(x.norm().item(), rel=1e-4)
    assert torch.count_nonzero(conv.weight) == 16 * 16


def test_transformer():
    net = after("transformer", "transformer-relu-pre-d4-w64:default")
    attention, feed = net.body[0].branch[1], net.body[1].branch
    found = [
        gain(x) for x in (attention.query, attention.value, feed[1], attention.output, feed[3])
    ]
    assert found == pytest.approx([1, 1, math.sqrt(2), 8**-0.5, 8**-0.5], rel=0.05)
    expected = nn.init.trunc_normal_(torch.empty(9999), std=0.02, a=-0.04, b=0.04)
    assert ks_2samp(net.stem.token.weight.detach().flatten(), expected).pvalue > 1e-3


def test_fixup():
    for block in after("fixup", "mlp-relu-res-d18-w64:default").body:
        assert gain(block.branch[0]) == pytest.approx(math.sqrt(2 / 9), rel=0.05)
        assert not block.branch[2].weight.any()


def test_lsuv_gives_unit_variance_on_the_batch():
    spec, stds = "cnn-gelu-plain-d4-w16:normal=1", []
    net = after("lsuv", spec, 32)
    for layer in networks.weighted_layers(net):
        layer.register_forward_hook(lambda _, __, out: stds.append(out.std().item()))
    net(networks.example_input(spec, 32))
    assert stds == pytest.approx([1] * 5, rel=0.03)


def test_isometric():
    layers = networks.weighted_layers(after("isometric", "mlp-relu-plain-d12-w64:default"))
    assert [gain(layer) for layer in layers[:12]] == pytest.approx([math.sqrt(2)] * 12, rel=0.05)
    values = singular_values(layers[10])
    expected = [1.0] * 16 + [math.exp(-i / 32) for i in range(1, 49)]
    assert (values / values[0]).tolist() == pytest.approx(expected, rel=1e-3)


def test_hybrid_and_that_it_needs_norms():
    layers = networks.weighted_layers(after("hybrid", "mlp-relu-ln-d8-w64:default"))
    assert [gain(x) for x in (*layers[:3], layers[-1])] == pytest.approx(
        [1, 1, 1, math.sqrt(2)], rel=0.08
    )
    assert singular_values(layers[4]) == pytest.approx(torch.full((64,), 0.1), rel=1e-3)
    assert not initaudit.reinitialize(
        networks.build("mlp-relu-plain-d12-w64:he"), scheme="hybrid"
    ).ok


def test_deliberate_values_survive_a_scheme():
    model = nn.Sequential(nn.Embedding(50, 32, padding_idx=3), nn.LSTM(32, 32, batch_first=True))
    initaudit.reinitialize(model, (torch.randint(50, (2, 5)),), scheme="orthogonal")
    assert not model[0].weight[3].any()
    assert (model[1].bias_ih_l0 + model[1].bias_hh_l0).tolist() == [0] * 32 + [1] * 32 + [0] * 64
    for gate in model[1].weight_hh_l0.detach().chunk(4):
        assert torch.allclose(gate @ gate.T, torch.eye(32), atol=1e-5)


@pytest.mark.parametrize("scheme", sorted(set(SCHEMES) - {"lsuv"}))
def test_the_exported_function_makes_the_same_repair(scheme):
    spec = "cnn-relu-bn-d12-w16:constant=0.1"
    net, example = networks.build(spec), (networks.example_input(spec),)
    twin, names = copy.deepcopy(net), {}
    exec(make_plan(read_module(net, example), scheme=scheme).to_source(), names)
    torch.manual_seed(0)
    names["initialize"](net)
    initaudit.reinitialize(twin, example, scheme=scheme)
    assert initaudit.audit(net, example).ok
    for a, b in zip(*map(networks.weighted_layers, (net, twin)), strict=True):
        assert gain(a) == pytest.approx(gain(b), rel=0.25)


def test_a_scheme_spares_a_table_that_training_hardly_moved():
    torch.manual_seed(0)
    net = networks.build("transformer-gelu-pre-d1-w64:default")
    train.train(net, "transformer", "adam", 1e-2, 60)
    net.stem.token = nn.Embedding(500, 64)
    table = net.stem.token.weight.clone()
    assert initaudit.audit(net).layers[0].state == "fresh"
    initaudit.reinitialize(net, scheme="he_normal")
    assert torch.equal(net.stem.token.weight, table)
