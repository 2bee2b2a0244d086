"""Megatron's checkpoints: distributed ones stack a block's layers, and older ones are shards."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from initaudit.formats import limits
from initaudit.formats.weights import shard_error
from initaudit.model.dtypes import Array
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor

_STACKED = re.compile(r"(.*\blayers)\.(?!\d)(.+)", re.DOTALL)
_RANK = re.compile(r"mp_rank_(\d\d(?:_\d{3})*)")
#: Transformer Engine keeps a norm inside the layer that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


class Slab(Tensor):
    """One entry along a tensor's first axis."""

    unwritable = "it is one layer of a stacked tensor, which cannot be written"

    def __init__(self, stack: Tensor, index: int) -> None:
        super().__init__(stack.shape[1:], stack.dtype, (stack.identity, index), stack.trainable)
        self._stack, self._start = stack, index * math.prod(stack.shape[1:])

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        return self._stack.chunks(self._start + start, self._start + stop, size)


def unstack_layers(model: Model) -> None:
    """Give each layer the key that it has in the module."""
    stacks = {key: found for key in model.tensors if (found := _STACKED.fullmatch(key))}
    if not any("linear_fc1" in key for key in stacks):
        return
    limits.TENSORS.check(
        sum(model.tensors[key].shape[:1][0] for key in stacks if model.tensors[key].shape),
        model.path,
    )
    tensors: dict[str, Tensor] = {}
    for key, tensor in model.tensors.items():
        if key not in stacks or len(tensor.shape) < 2:
            tensors[key] = tensor
            continue
        block, name = stacks[key].groups()
        for fused, own in _FUSED_NORMS.items():
            name = name.replace(fused, own)
        tensors |= {f"{block}.{i}.{name}": Slab(tensor, i) for i in range(tensor.shape[0])}
        model.shards.pop(key, None)
    model.tensors = tensors


def refuse_a_shard(path: Path) -> None:
    """A lone first rank is a whole model."""
    for part in (path, path.parent):
        if (rank := _RANK.match(part.name)) is not None:
            others = (_RANK.match(other.name) for other in part.parent.glob("mp_rank_*"))
            if rank[1].strip("0_") or any(other and other[1] != rank[1] for other in others):
                raise shard_error(path)
