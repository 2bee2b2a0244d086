"""Fans, activations and predictions against torch, and fresh against trained by real training."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import initaudit
from initaudit.analysis.reparametrized import fold
from initaudit.model.functions import ACTIVATIONS
from initaudit.probe.live import read_state_dict
from tests.corpus import networks, train


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def layers(model, example, **options):
    return initaudit.audit(model, example_inputs=(example,), **options).to_dict()["layers"]


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"prelu"}))
def test_activations_equal_torchs(name):
    x = torch.linspace(-9, 9, 101, dtype=torch.float64)
    expected = getattr(F, name, torch.sin)(x)
    assert ACTIVATIONS[name](x.numpy()) == pytest.approx(expected.numpy(), rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
        ("gelu", lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3)))),
        ("gelu", lambda x: x * torch.sigmoid(1.702 * x)),
        ("silu", lambda x: x / (1 + torch.exp(-x))),
        ("mish", lambda x: x * torch.tanh(F.softplus(x))),
        ("hardswish", lambda x: x * F.relu6(x + 3) / 6),
        ("relu6", lambda x: x.clamp(0, 6)),
        ("relu", lambda x: F.relu(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))),
        (
            "tanh",
            lambda x: ((x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()).tanh(),
        ),
        ("none", lambda x: 2 * x + 1),
    ],
)
def test_a_spelled_activation_is_recognized_and_predicted(name, function):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), Apply(function), nn.Linear(128, 64, bias=False))
    first, second = layers(model, torch.randn(256, 64), probe=True)
    assert first["activation"] == name
    assert second["predicted_rms"] == pytest.approx(second["measured_rms"], rel=0.15)


@pytest.mark.parametrize(
    ("layer", "fans"),
    [
        (nn.Conv2d(8, 16, 3), (72, 144)),
        (nn.Conv2d(8, 16, 3, groups=4), (18, 36)),
        (nn.Conv2d(8, 8, 5, groups=8), (25, 25)),
        (nn.ConvTranspose2d(8, 16, 4, stride=2), (32, 256)),
        (nn.Linear(32, 5), (32, 5)),
    ],
)
def test_true_fans_give_the_variance_that_torch_measures(layer, fans):
    torch.manual_seed(0)
    nn.init.normal_(layer.weight)
    example = torch.randn(4, 8, 32, 32)
    (found,) = layers(nn.Sequential(layer), example)
    assert (found["fan_in"], found["fan_out"]) == fans
    assert layer(example).var().item() == pytest.approx(fans[0], rel=0.25)


@pytest.mark.parametrize(
    "spec",
    [
        "mlp-tanh-plain-d20-w128:xavier+bias=0.3",
        "mlp-gelu-resln-d8-w128:he",
        "cnn-relu-resbn-d8-w32:default",
        "cnn-silu-dwbn-d8-w32:xavier",
        "transformer-gelu-pre-d3-w64:normal=0.02",
        "transformer-relu-post-d3-w64:xavier+qk=2",
    ],
)
def test_prediction_is_close_to_the_probe(spec):
    for layer in layers(networks.build(spec), networks.example_input(spec, 32), probe=True):
        if layer["measured_rms"]:
            assert 0.55 < layer["predicted_rms"] / layer["measured_rms"] < 1.8, layer["name"]


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        lambda m: parametrizations.weight_norm(m, dim=1),
        lambda m: nn.utils.weight_norm(m, dim=None),
        parametrizations.spectral_norm,
        lambda m: prune.l1_unstructured(m, "weight", 0.3),
    ],
)
def test_the_folded_weight_is_the_one_torch_uses(wrap):
    torch.manual_seed(0)
    layer = wrap(nn.Conv2d(6, 8, 3))
    tensors = fold(read_state_dict(layer.state_dict()).tensors)
    assert set(tensors) == {"weight", "bias"}
    assert tensors["weight"].read() == pytest.approx(layer.weight.detach().numpy(), rel=0.02)


@pytest.mark.parametrize(
    "spec",
    [
        "mlp-relu-plain-d2-w64:he",
        "mlp-relu-plain-d3-w128:default",
        "mlp-tanh-plain-d3-w64:xavier",
        "mlp-relu-bn-d3-w64:he",
    ],
)
@pytest.mark.parametrize(("optimiser", "lr"), [("sgd", 0.01), ("adam", 1e-3)])
def test_brief_training_is_seen_and_nothing_is_repaired(spec, optimiser, lr):
    net = networks.build(spec)
    assert initaudit.audit(net.state_dict()).to_dict()["state"] == "fresh"
    assert train.train(net, "mlp", optimiser, lr, 200) > 0.7
    report = initaudit.audit(net.state_dict())
    assert (report.to_dict()["state"], report.ok) == ("trained", True)
    before = {key: value.clone() for key, value in net.state_dict().items()}
    initaudit.reinitialize(net, scheme="he_normal")
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())


def test_a_new_head_on_a_trained_body_is_normal():
    net = networks.build("mlp-relu-plain-d3-w128:he")
    train.train(net, "mlp", "adam", 1e-2, 100)
    net.head = nn.Linear(128, 40)
    report = initaudit.audit(net)
    assert [layer["state"] for layer in report.to_dict()["layers"]] == ["trained"] * 3 + ["fresh"]
    assert report.ok


@pytest.mark.parametrize(
    "spec", ["transformer-gelu-pre-d3-w64:default", "cnn-relu-resbn-d8-w32:default"]
)
def test_a_few_steps_leave_no_layer_looking_untrained(spec):
    net = networks.build(spec)
    train.train(net, networks.Spec.parse(spec).family, "adam", 1e-3, 4)
    report = initaudit.audit(net)
    assert {layer.state for layer in report.layers[:-1]} == {"trained"}
    assert report.ok
