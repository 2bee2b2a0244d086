"""What the probe differentiates."""

import math
from typing import Any

import torch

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


def loss_of(graph: Graph, outputs: list[torch.Tensor]) -> tuple[Any, torch.Tensor | None]:
    """What to differentiate, and the cross-entropy on random labels if the model gives logits."""
    random = torch.Generator().manual_seed(0)
    pairs = zip(outputs, graph.outputs, strict=True)
    floats = [(x, node) for x, node in pairs if x.is_floating_point() and x.numel()]
    heads = [x for x, node in floats if reads_as_logits(graph, node)]
    if floats and not floats[0][0].ndim:  # the model computes a loss of its own
        return floats[0][0], _cross_entropy(heads[0].detach(), random) if heads else None
    if heads and heads[0] is outputs[0]:  # beside logits, hidden states are for information
        entropies = [_cross_entropy(logits, random) for logits in heads]
        return sum(entropies), entropies[0]
    return sum(_projection(x, random) if x.ndim else x for x, _ in floats), None
