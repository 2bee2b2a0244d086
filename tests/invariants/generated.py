"""Seeded networks, and faults to put into them."""

import math
import random

import torch
from torch import nn

from initaudit.lint.findings import Severity

WIDTH = 48
#: Each with the gain that keeps a signal level.
ACTIVATIONS = [
    (nn.ReLU, 2**0.5),
    (nn.Tanh, 1.0),
    (lambda: nn.LeakyReLU(0.3), 1.35),
    (lambda: nn.PReLU(init=0.9), 1.05),
]


class Skip(nn.Module):
    def __init__(self, *branch):
        super().__init__()
        self.branch = nn.Sequential(*branch)

    def forward(self, x):
        return x + self.branch(x)


def network(seed, skips=True):
    """A healthy MLP or CNN, with or without norms and skips, and a batch for it."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    (activation, gain), convolves = choose.choice(ACTIVATIONS), choose.random() < 0.3
    normed, skipped = choose.random() < 0.25, skips and choose.random() < 0.3

    def layer(gain):
        made = nn.Conv1d(WIDTH, WIDTH, 1) if convolves else nn.Linear(WIDTH, WIDTH)
        nn.init.normal_(made.weight, std=gain / math.sqrt(WIDTH))
        nn.init.zeros_(made.bias)
        return made

    model = nn.Sequential()
    for _ in range(choose.choice((3, 8, 14, 24))):
        norm = [nn.GroupNorm(1, WIDTH) if convolves else nn.LayerNorm(WIDTH)] * normed
        parts = [layer(gain), *norm, activation()]
        model.extend([Skip(*parts, layer(0.2))] if skipped else parts)
    model.append(nn.Conv1d(WIDTH, 10, 1) if convolves else nn.Linear(WIDTH, 10))
    return model, torch.randn(16, WIDTH, 4) if convolves else torch.randn(16, WIDTH)


def hidden(model):
    return [x for x in model.modules() if isinstance(x, nn.Linear | nn.Conv1d)][:-1]


def _low_rank(weight):
    product = torch.randn(WIDTH, 4) @ torch.randn(4, WIDTH) / 2
    weight.copy_(product.view_as(weight) * weight.std())


#: Each changes one layer.
FAULTS = {
    "small": lambda layer: layer.weight.mul_(0.3),
    "large": lambda layer: layer.weight.mul_(4),
    "bias": lambda layer: layer.bias.normal_(std=3),
    "low rank": lambda layer: _low_rank(layer.weight),
    "repeated": lambda layer: layer.weight.copy_(layer.weight[torch.arange(WIDTH) % 4]),
    "shifted": lambda layer: layer.weight.add_(3 * layer.weight.std()),
    "constant": lambda layer: layer.weight.fill_(0.1),
    "nan": lambda layer: layer.weight.view(-1)[7:8].fill_(torch.nan),
}


@torch.no_grad()
def spoil(model, choose, faults=FAULTS):
    """Put one fault into one layer, a few, or all. Returns its name."""
    name, layers = choose.choice(sorted(faults)), hidden(model)
    for layer in choose.sample(layers, min(choose.choice((1, 3, 99)), len(layers))):
        FAULTS[name](layer)
    return name


def faulty(seed, **options):
    """A network with up to two faults, its batch, and the generator for further choices."""
    (model, batch), choose = network(seed, **options), random.Random(-seed)
    for _ in range(choose.choice((0, 1, 1, 2))):
        spoil(model, choose)
    return model, batch, choose


def worst(report):
    return max((Severity[one.severity.upper()] for one in report.findings), default=Severity.NOTE)


def verdict(report):
    """The rules that fail, with their severities."""
    return {(one.rule, one.severity) for one in report.findings if one.severity != "note"}
