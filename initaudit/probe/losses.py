"""What the probe differentiates."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from initaudit.errors import UsageError
from initaudit.model.graph import Graph
from initaudit.probe.layout import reads_as_logits


def _cross_entropy(logits: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    rows = logits.flatten(0, -2)
    labels = torch.randint(rows.shape[1], rows.shape[:1], generator=random, device="cpu")
    wide = rows if rows.itemsize > 2 else rows.float()
    return torch.nn.functional.cross_entropy(wide, labels.to(rows.device))


def _projection(output: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """On noise, scaled to send back a gradient about as large as logits get."""
    noise = torch.randn(output.shape, generator=random, device="cpu").to(output.device)
    masked = output.isneginf()
    return (output.masked_fill(masked, 0) * noise).sum() * (
        math.sqrt(output.shape[-1]) / output.numel()
    )


def stated_loss(returned: Any, given: Callable[[Any], Any] | None) -> torch.Tensor | None:
    """The user's loss, or else the one that the model returns under that name."""
    if given is None:
        own = (
            returned.get("loss")
            if isinstance(returned, Mapping)
            else getattr(returned, "loss", None)
        )
        return own.mean() if isinstance(own, torch.Tensor) and own.is_floating_point() else None
    loss = given(returned)
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        raise UsageError("loss has to return a tensor with one value")
    return loss.reshape(())


def loss_of(
    graph: Graph, outputs: list[torch.Tensor], stated: torch.Tensor | None
) -> tuple[Any, torch.Tensor | None]:
    """What to differentiate, and the first loss if there is one."""
    if stated is not None:
        return stated, stated
    random = torch.Generator().manual_seed(0)
    pairs = zip(outputs, graph.outputs, strict=True)
    floats = [(x, node) for x, node in pairs if x.is_floating_point() and x.numel()]
    heads = [x for x, node in floats if reads_as_logits(graph, node)]
    if floats and not floats[0][0].ndim:  # the model computes a loss of its own
        return floats[0][0], floats[0][0]
    if heads and heads[0] is outputs[0]:  # beside logits, hidden states are for information
        entropies = [_cross_entropy(logits, random) for logits in heads]
        return sum(entropies), entropies[0]
    return sum(_projection(x, random) if x.ndim else x for x, _ in floats), None
