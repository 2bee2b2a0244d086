"""The network of ``mlp.onnx`` as a torch module, for ``--model examples.mlp:xavier``."""

from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(self, depth: int = 24, width: int = 48, classes: int = 10) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu()
        return self.head(x)


def xavier(depth: int = 24, width: int = 48) -> MLP:
    """Faulty: Xavier does not make up for the half of the variance that a ReLU removes."""
    model = MLP(depth, width)
    for weight in model.parameters():
        nn.init.xavier_normal_(weight)
    return model


def he(depth: int = 24, width: int = 48) -> MLP:
    """Healthy."""
    model = xavier(depth, width)
    for layer in model.layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return model
