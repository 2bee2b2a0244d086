"""Runs a stack of recurrent layers one layer at a time, so that each can be measured."""

from collections.abc import Sequence
from typing import Any

import torch

from initaudit.formats.aten.layers import RECURRENT_STACKS

STACKS = frozenset(RECURRENT_STACKS.split())


def _dropout_position(args: Sequence[Any]) -> int:
    """The layer count comes just before it. A packed input brings its batch sizes, one more."""
    return 5 + isinstance(args[3], (list, tuple))


def is_stack(function: Any, args: Sequence[Any]) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    return name in STACKS and len(args) == 9 and args[_dropout_position(args) - 1] > 1


def layer_by_layer(function: Any, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    at = _dropout_position(args)
    state, weights, biased, layers, dropout, train = args[at - 4 : at + 2]
    x, sizes, count = args[0], args[1 : at - 4], len(weights) // layers
    paired = not isinstance(state, torch.Tensor)
    states = zip(*(part.chunk(layers) for part in (state if paired else [state])), strict=True)
    finals = []
    for layer, own in enumerate(states):
        x = torch.dropout(x, dropout, train) if layer else x
        held = weights[layer * count : (layer + 1) * count]
        first = own if paired else own[0]
        x, *final = function(x, *sizes, first, held, biased, 1, 0.0, train, *args[at + 2 :])
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))
