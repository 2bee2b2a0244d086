"""What the probe's tests share."""

import torch
from torch import nn


class Lambda(nn.Module):
    """A forward function of (self, *inputs), with the given parameters and submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def of_kind(graph, op):
    return [node for node in graph.nodes if type(node.op) is op]


def ancestors(graph):
    """The ids of the nodes that the outputs depend on."""
    reached = set(graph.outputs)
    for node in reversed(range(len(graph.nodes))):
        if node in reached:
            reached.update(graph.nodes[node].inputs)
    return reached


def by_module(model):
    """The last thing that was measured in each module."""
    nodes = sorted(model.measurements.nodes.items())
    return {model.graph.nodes[node].module: measured for node, measured in nodes}


def sizes(measured):
    """The RMS, signal and gradient, with zero for what was not measured."""
    return [measured.rms, measured.signal or 0, measured.gradient or 0]


def rms(tensor):
    return tensor.detach().double().square().mean().sqrt().item()


def mlp(depth=3, width=16, activation=nn.ReLU, **linear):
    torch.manual_seed(0)
    hidden = [m for _ in range(depth) for m in (nn.Linear(width, width, **linear), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, 5, **linear))


def chain(depth, gain, width=48):
    """A ReLU network with normal weights of this gain, zero biases and ten outputs."""
    layers = [nn.Linear(width, width if index < depth - 1 else 10) for index in range(depth)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=gain / width**0.5)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]
