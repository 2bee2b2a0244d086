"""Each op means the same in a trace, a ``.pt2`` and an ONNX file, and what torch computes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from initaudit.analysis.pipeline import analyse
from initaudit.model import ops
from initaudit.model.functions import ACTIVATIONS
from tests import forms
from tests.probe.helpers import Lambda, rms

WIDTH = 128
ROWS, TOKENS, IMAGES = (256, WIDTH), (16, 16, WIDTH), (8, 32, 12, 12)


def linear(gain, bias=0.0, outputs=WIDTH):
    layer = nn.Linear(WIDTH, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(WIDTH))
    nn.init.constant_(layer.bias, bias)
    return layer


def after(function, gain=2.0, bias=0.0, shape=ROWS, **parts):
    """A function of (module, h), where h is a layer's output."""
    return Lambda(lambda m, x: function(m, m.a(x)), a=linear(gain, bias), **parts), shape


def layer(module, **options):
    return after(lambda m, h: m.op(h), op=module, **options)


def pair(function):
    """A function of two independent signals, the second of which is positive."""
    return Lambda(lambda m, x: function(m.a(x), m.b(x)), a=linear(2), b=linear(0.2, 3)), ROWS


def image(module, gain=1.0):
    first = nn.Conv2d(32, 64, 1, bias=False)
    nn.init.normal_(first.weight, std=gain / math.sqrt(32))
    return nn.Sequential(first, module), IMAGES


def attention(scale):
    def forward(m, x):
        heads = (part(x).view(16, 16, 4, 32).transpose(1, 2) for part in (m.q, m.k, m.v))
        return F.scaled_dot_product_attention(*heads, scale=scale)

    return Lambda(forward, q=linear(3), k=linear(3), v=linear(1)), TOKENS


def recurrent(kind, **options):
    return after(lambda m, h: m.op(h)[0], 1, shape=TOKENS, op=kind(WIDTH, WIDTH, **options))


FUNCTIONS = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": lambda: nn.LeakyReLU(0.7),
    "prelu": lambda: nn.PReLU(WIDTH, init=0.9),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "elu": lambda: nn.ELU(3.0),
    "celu": lambda: nn.CELU(3.0),
    "selu": nn.SELU,
    "softplus": lambda: nn.Softplus(0.3),
    "softsign": nn.Softsign,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "logsigmoid": nn.LogSigmoid,
    "hardtanh": lambda: nn.Hardtanh(-0.5, 3.0),
    "hardsigmoid": nn.Hardsigmoid,
    "hardswish": nn.Hardswish,
    "sin": lambda: Lambda(lambda _, x: x.sin()),
}
#: By the op that its trace must hold, and a label: a function that builds the case.
CASES = {
    (ops.Input, ""): lambda: (linear(2), ROWS),
    (ops.Stored, ""): lambda: after(lambda m, h: h * m.scale, scale=torch.full((WIDTH,), 3.0)),
    (ops.Constant, ""): lambda: after(lambda _, h: 5 * h + 7),
    (ops.Index, ""): lambda: after(lambda m, h: m.op(h.argmax(-1)), op=nn.Embedding(WIDTH, 64)),
    (ops.Linear, ""): lambda: (linear(3, 2, 512), ROWS),
    (ops.MatMul, ""): lambda: after(lambda m, h: h @ m.w, w=torch.randn(WIDTH, 512)),
    (ops.Conv, "padded"): lambda: image(nn.Conv2d(64, 64, 5, padding=2)),
    (ops.Conv, "grouped"): lambda: image(nn.Conv2d(64, 128, 3, groups=8, stride=2)),
    (ops.Conv, "transposed"): lambda: image(nn.ConvTranspose2d(64, 32, 4, 2, 1)),
    (ops.Embedding, ""): lambda: (nn.Sequential(nn.Embedding(500, WIDTH), linear(2)), None),
    (ops.Recurrent, "lstm"): lambda: recurrent(nn.LSTM),
    (ops.Recurrent, "gru"): lambda: recurrent(nn.GRU),
    (ops.Recurrent, "relu"): lambda: recurrent(nn.RNN, nonlinearity="relu"),
    (ops.Attention, "default"): lambda: attention(None),
    (ops.Attention, "scaled"): lambda: attention(1.0),
    (ops.Norm, "layer"): lambda: layer(nn.LayerNorm(WIDTH, eps=12.0), bias=5),
    (ops.Norm, "batch"): lambda: layer(nn.BatchNorm1d(WIDTH), bias=5),
    (ops.Norm, "group"): lambda: image(nn.GroupNorm(4, 64), 3),
    (ops.Norm, "instance"): lambda: image(nn.InstanceNorm2d(64), 3),
    (ops.Power, "rms"): lambda: after(lambda _, h: h * h.pow(2).mean(-1, True).add(12).rsqrt()),
    (ops.Reduce, "l2"): lambda: after(lambda _, h: F.normalize(h)),
    (ops.PRelu, ""): lambda: layer(nn.PReLU(init=0.9)),
    (ops.Add, ""): lambda: pair(lambda a, b: a + b),
    (ops.Subtract, ""): lambda: pair(lambda a, b: a + b - 2 * b.flip(1)),
    (ops.Multiply, ""): lambda: pair(lambda a, b: a * b),
    (ops.Divide, ""): lambda: pair(lambda a, b: a / b),
    (ops.Power, ""): lambda: after(lambda _, h: h**3, 1),
    (ops.Maximum, ""): lambda: after(lambda _, h: torch.maximum(h, 0.5 * h)),
    (ops.Minimum, ""): lambda: after(lambda _, h: torch.minimum(h, 0.1 * h)),
    (ops.Reduce, "mean"): lambda: after(lambda _, h: h.mean(1), shape=TOKENS),
    (ops.Reduce, "sum"): lambda: after(lambda _, h: h.sum(1), shape=TOKENS),
    (ops.Reduce, "max"): lambda: after(lambda _, h: h.amax(1), shape=TOKENS),
    (ops.Pool, "mean"): lambda: image(nn.AvgPool2d(3)),
    (ops.Pool, "global"): lambda: image(nn.AdaptiveAvgPool2d(1)),
    (ops.Pool, "max"): lambda: image(nn.MaxPool2d(3)),
    (ops.Softmax, ""): lambda: layer(nn.Softmax(-1), gain=6),
    (ops.Softmax, "log"): lambda: layer(nn.LogSoftmax(-1), gain=1),
    (ops.Dropout, ""): lambda: layer(nn.Dropout(0.75)),
    (ops.Move, ""): lambda: after(lambda _, h: h.reshape(-1, 4).repeat(1, 2)),
    (ops.PixelShuffle, ""): lambda: image(nn.PixelShuffle(2), 3),
    (ops.Transpose, ""): lambda: after(lambda m, h: h @ m.w.T, w=torch.randn(512, WIDTH)),
    (ops.Slice, ""): lambda: after(lambda _, h: h[:, :32]),
    (ops.Concat, ""): lambda: pair(lambda a, b: torch.cat([a[:, :16] / 9, b], 1)),
    (ops.Select, ""): lambda: pair(lambda a, b: torch.where(b > 3, a, a.flip(1))),
    (ops.Opaque, ""): lambda: after(lambda _, h: h.round(), 9),
}
CASES |= {
    (ops.PRelu if name == "prelu" else ops.Function, name): lambda make=make: layer(make())
    for name, make in FUNCTIONS.items()
}


def kinds(base):
    return {kind for own in base.__subclasses__() for kind in (own, *kinds(own))}


def test_every_op_and_activation_has_a_case():
    abstract = {ops.Product, ops.Binary}
    written = {kind for kind in kinds(ops.Op) if kind.__module__ == ops.__name__}
    assert {op for op, _ in CASES} == written - abstract
    assert FUNCTIONS.keys() == ACTIVATIONS.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def test_every_form_predicts_what_torch_computes(case, tmp_path):
    torch.manual_seed(0)
    module, shape = CASES[case]()
    x = torch.randn(shape) if shape else torch.randint(500, (16, 16))
    found = forms.models(module, (x,), tmp_path)
    assert any(type(node.op) is case[0] for node in found["trace"].graph.nodes)
    predicted, norms = {}, {}
    for form, model in found.items():
        facts = analyse(model)
        predicted[form] = facts.predicted[facts.topology.outputs[0]].rms
        norms[form] = [x.op.kind for x in facts.topology.nodes if isinstance(x.op, ops.Norm)]
    assert predicted == pytest.approx(dict.fromkeys(found, predicted["trace"]), rel=0.01)
    assert norms == dict.fromkeys(found, norms["trace"])
    assert predicted["trace"] == pytest.approx(rms(module(x)), rel=0.2)


def test_the_gradient_follows_the_fan_out():
    torch.manual_seed(0)
    module = nn.Sequential(linear(1, outputs=64), nn.Linear(64, 1024), nn.Tanh())
    module.extend([nn.Linear(1024, 16), nn.Linear(16, 256)])
    outputs = [torch.randn(ROWS)]
    for part in module:
        outputs.append(part(outputs[-1]))
    real = torch.autograd.grad(outputs[-1], outputs[1:], torch.randn_like(outputs[-1]))
    facts = analyse(forms.read_module(module, (outputs[0],)))
    predicted = [facts.flow.gradients[layer.output] for layer in facts.layers]
    assert predicted == pytest.approx([rms(real[i]) for i in (0, 1, 3, 4)], rel=0.15)
