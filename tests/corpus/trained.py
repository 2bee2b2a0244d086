"""Small classifiers of digits that are really trained, in ways that leave few traces."""

import copy
import random
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

#: An untrained classifier of ten digits scores up to this by luck, and has nothing to lose.
CHANCE = 0.2


@cache
def digits():
    from sklearn.datasets import load_digits

    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    return ((pixels - pixels.mean()) / pixels.std()).float(), labels


@torch.no_grad()
def accuracy(model):
    x, labels = digits()
    return (model.eval()(x).argmax(1) == labels).float().mean().item()


class Classifier(nn.Module):
    """A plain list of layers, so a file does not show whether it has skip connections."""

    def __init__(self, depth, width, bias, activation, skips):
        super().__init__()
        sizes = [64, *[width] * (depth - 1)]
        self.layers = nn.ModuleList(nn.Linear(n, width, bias=bias) for n in sizes)
        self.head = nn.Linear(width, 10, bias=bias)
        self.activation, self.skips = activation, skips

    def features(self, x):
        x, function = self.layers[0](x), getattr(torch, self.activation)
        for layer in self.layers[1:]:
            x = x + layer(function(x)) if self.skips else layer(function(x))
        return function(x)

    def forward(self, x):
        return self.head(self.features(x))


class Adapted(nn.Module):
    def __init__(self, base, rank, principal):
        super().__init__()
        self.base_layer = base.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)
        if principal:  # PiSSA moves the top of the spectrum into the adapter
            u, s, v = (part[..., :rank] for part in torch.svd(base.weight.data))
            self.lora_A.weight.data = (v * s.sqrt()).T.contiguous()
            self.lora_B.weight.data = u * s.sqrt()
            base.weight.data -= self.lora_B.weight.data @ self.lora_A.weight.data

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


def train(model, steps=150, rate=2e-3, optimizer=torch.optim.Adam, teacher=None):
    (x, labels), moving = digits(), [p for p in model.parameters() if p.requires_grad]
    targets = teacher(x).softmax(1).detach() if teacher else labels
    stepper = optimizer(moving, rate)
    for rows in torch.randint(len(x), (steps, 64)):
        stepper.zero_grad()
        F.cross_entropy(model(x[rows]), targets[rows]).backward()
        stepper.step()
    return model


def _only(model, ending, **options):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(ending(name))
    return train(model, **options) if any(p.requires_grad for p in model.parameters()) else model


def _fitted_head(model):
    x, labels = digits()
    features = model.features(x).detach().double()
    fitted = torch.linalg.lstsq(features, 8 * F.one_hot(labels).double(), rcond=1e-4).solution
    model.head.weight.data = fitted.T.float().contiguous()


def _adapters(model, rank, principal, base_steps):
    train(model, base_steps).requires_grad_(False)
    for index, layer in enumerate(model.layers):
        model.layers[index] = Adapted(layer, rank, principal)
    train(model, 100)


def _compressed(change):
    def treat(model):
        for layer in train(model).layers:
            layer.weight.data = change(layer.weight.data)

    return treat


def _truncated(weight):
    u, s, v = (part[..., :12] for part in torch.svd(weight))
    return u * s @ v.T


def _rounded(weight, levels):
    step = weight.abs().max() / levels
    return (weight / step).round() * step


def _distilled(model):
    train(model, teacher=train(Classifier(2, 64, True, "relu", False)))


TREATMENTS = {
    "few steps": lambda model: train(model, 8),
    "some steps": lambda model: train(model, 40),
    "tiny rate": lambda model: train(model, 200, 3e-5),
    "sgd": lambda model: train(model, 100, 0.02, torch.optim.SGD),
    "head only": lambda model: _only(model, lambda name: name.startswith("head"), rate=0.02),
    "frozen head": lambda model: _only(model, lambda name: not name.startswith("head")),
    "frozen biases": lambda model: _only(model, lambda name: name.endswith("weight")),
    "biases only": lambda model: _only(model, lambda name: name.endswith("bias"), rate=0.02),
    "first layer only": lambda model: _only(model, lambda name: ".0." in name, rate=0.01),
    "fitted head": _fitted_head,
    "lora of rank 1": lambda model: _adapters(model, 1, False, 60),
    "lora on a fresh base": lambda model: _adapters(model, 2, False, 0),
    "pissa": lambda model: _adapters(model, 4, True, 60),
    "pruned": _compressed(lambda w: w * (w.abs() > w.abs().median())),
    "factorized": _compressed(_truncated),
    "int8": _compressed(lambda w: _rounded(w, 127)),
    "ternary": _compressed(lambda w: w.sign() * (w.abs() > 0.7 * w.std()) * 1.3 * w.std()),
    "binarized": _compressed(lambda w: w.sign() * w.abs().mean()),
    "distilled": _distilled,
}


def build(seed):
    """A description and a trained model. Many start badly, so that the gate fails them."""
    choose, treatment = random.Random(seed), list(TREATMENTS)[seed % len(TREATMENTS)]
    torch.manual_seed(seed)
    shape = choose.choice((3, 6, 12, 20)), choose.choice((48, 96)), choose.random() < 0.6
    options = (*shape, choose.choice(("relu", "relu", "tanh")), choose.random() < 0.3)
    model, gain = Classifier(*options), choose.choice((None, 0.3, 0.7, 1.0, 1.41, 2.0))
    for layer in (*model.layers, model.head) if gain else ():
        nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    TREATMENTS[treatment](model)
    return f"{treatment}, {options}, gain {gain}", model.requires_grad_()


def repaired(model, route, folder, scheme="auto"):
    """A copy after the repair, which is given every option that would not declare it fresh."""
    import initaudit
    from initaudit.cli.command import run

    model, x = copy.deepcopy(model), digits()[0][:64]
    if route == "live":
        initaudit.reinitialize(model, (x,), scheme)
        return model
    source, target = folder / "model.pt", folder / "fixed.pt"
    torch.save(model.state_dict(), source)
    options = ["--activation", model.activation, "--scheme", scheme, "--fix-output", str(target)]
    run([str(source), *options, "--output-file", str(folder / "report.txt")])
    model.load_state_dict(torch.load(target))
    return model
