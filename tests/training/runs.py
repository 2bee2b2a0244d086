"""A small classifier and its data, which train well or collapse as the optimizer has it."""

import torch
from torch import nn

WIDTH, CLASSES = 48, 10


def classifier(depth=4, dropout=0.0, norm=False):
    torch.manual_seed(0)
    layers = []
    for _ in range(depth):
        layers += [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH) if norm else nn.Identity()]
        layers += [nn.ReLU(), nn.Dropout(dropout)]
        nn.init.kaiming_normal_(layers[-4].weight)
    return nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES))


def data(count=2048):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, WIDTH, generator=generator)
    return x, (x @ torch.randn(WIDTH, CLASSES, generator=generator)).argmax(1)


def train(model, optimizer, steps, monitor=None):
    """The loss at each step."""
    (x, y), losses = data(), []
    for _ in range(steps):
        rows = torch.randint(len(x), (64,))
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if monitor:
            monitor.step()
    return losses
