"""The arguments that a module is run on: the user's own, or dummies that fit its first layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from initaudit.probe import inputs
from initaudit.probe.denoisers import denoiser_inputs
from initaudit.probe.inputs import ROWS, TOKENS, VECTOR_ROWS, InputSpec, as_arguments
from initaudit.probe.modules import config_of
from initaudit.probe.tensors import is_dense, type_name

#: A trace needs no statistics, but a batch norm needs two rows.
TRACE_ROWS = 2
SEQUENCE_LAYERS = ("RNN", "LSTM", "GRU", "MultiheadAttention")
CONVOLUTIONS = tuple(f"{kind}{axes}d" for kind in ("Conv", "ConvTranspose") for axes in (1, 2, 3))
#: Sides to try where a convolutional model does not state one, by its number of spatial axes.
SIDES = {1: (1024, 16000), 2: (64, 32, 28, 224), 3: (16, 32)}


def find_tensors(structure: Any) -> list[torch.Tensor]:
    """The tensors in nested lists, mappings, dataclasses and distributions, in order."""
    found, pending = [], [structure]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (Mapping, list, tuple)):
            pending += reversed(list(item.values() if isinstance(item, Mapping) else item))
        elif is_dataclass(item):
            pending += [getattr(item, field.name, None) for field in reversed(fields(item))]
        elif item is structure or isinstance(item, torch.distributions.Distribution):
            pending.append(getattr(item, "__dict__", ()))
    return found


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, (torch.Tensor, np.ndarray, InputSpec)):
        return function(item)
    if isinstance(item, nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the CPU
        return item._replace(data=function(item.data))
    if isinstance(item, Mapping):
        return {key: _mapped(function, value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return getattr(item, "_make", type(item))([_mapped(function, value) for value in item])
    return item


def _rotated(x: torch.Tensor, axis: int, length: int | None) -> torch.Tensor:
    fits = is_dense(x) and x.ndim > max(axis, 0) and length in (None, x.shape[axis])
    return x.roll(1, axis) if fits else x


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    axis: int = 0
    #: Its floats were made up, and are not the user's.
    dummy: bool = False

    def tensors(self) -> list[torch.Tensor]:
        return find_tensors([self.args, self.kwargs])

    @property
    def size(self) -> int:
        return next((x.shape[self.axis] for x in self.tensors() if x.ndim > self.axis), 1)

    def map(self, function: Callable[[Any], Any]) -> Batch:
        return self._replace(
            args=_mapped(function, self.args), kwargs=_mapped(function, self.kwargs)
        )

    def map_objects(self, function: Callable[[Any], Any]) -> Batch:
        """The same for each argument that is not a tensor."""

        def mapped(item: Any) -> Any:
            return (
                item
                if isinstance(item, (torch.Tensor, nn.utils.rnn.PackedSequence))
                else function(item)
            )

        kwargs = {name: mapped(item) for name, item in self.kwargs.items()}
        return self._replace(args=tuple(map(mapped, self.args)), kwargs=kwargs)

    def rotated(self) -> Batch | None:
        """Another input, whose rows or else columns have moved on by one. None if none differs."""
        for axis in (self.axis, -1):
            other = self.map(partial(_rotated, axis=axis, length=self.size if axis >= 0 else None))
            if not all(
                x is y or x.equal(y) for x, y in zip(self.tensors(), other.tensors(), strict=True)
            ):
                return other
        return None

    def halved(self) -> Batch:
        size, axis = self.size, self.axis
        return self.map(
            lambda x: x.narrow(axis, 0, size // 2) if x.shape[axis : axis + 1] == (size,) else x
        )

    def __str__(self) -> str:
        named = [("", x) for x in find_tensors(self.args)]
        named += [(name, x) for name, value in self.kwargs.items() for x in find_tensors(value)]
        return ", ".join(str(InputSpec(tuple(x.shape), type_name(x), name)) for name, x in named)


def _is(layer: nn.Module | None, *kinds: str) -> bool:
    """By name, since a scripted module keeps only that of its class."""
    names = [getattr(layer, "original_name", ""), *(kind.__name__ for kind in type(layer).__mro__)]
    return any(name in kinds for name in names)


def first_layer(module: nn.Module) -> Any:
    kinds = ("Linear", "Embedding", *SEQUENCE_LAYERS, *CONVOLUTIONS)
    return next((layer for layer in module.modules() if _is(layer, *kinds)), None)


def _is_time_first(layer: nn.Module | None) -> bool:
    return getattr(layer, "batch_first", True) is False


def _vocabulary(module: nn.Module) -> int:
    """The rows of the first embedding table, which is taken to be the one that reads the ids."""
    tables: Any = (layer for layer in module.modules() if _is(layer, "Embedding", "EmbeddingBag"))
    return next((len(table.weight) for table in tables), inputs.USUAL_VOCABULARY)


def prepare(module: nn.Module, example: Any, vocabulary: int | None = None) -> Batch:
    """``example_inputs`` as arguments, with a dummy tensor in place of each ``InputSpec``."""
    first = first_layer(module)
    floats = (p.dtype for p in module.parameters() if p.is_floating_point() and p.itemsize > 1)
    usual = next(floats, torch.float32)
    seeds, made_up = iter(range(1 << 30)), []

    def as_tensor(item: Any) -> Any:
        if not isinstance(item, InputSpec):
            return item if isinstance(item, torch.Tensor) else torch.tensor(item)
        reads_ids = _is(first, "Embedding") and len(item.shape) <= 2
        if (
            item.dtype is None
            and item.saved is None
            and (reads_ids or (item.name or "").endswith("_ids"))
        ):
            item = item._replace(dtype="int64")
        values = torch.tensor(item.sample(vocabulary or _vocabulary(module), next(seeds)))
        if item.dtype in inputs.INTEGERS:
            return values
        made_up.extend([item] * (item.saved is None))
        return values.to(getattr(torch, item.dtype) if item.dtype else usual)

    batch = Batch(*as_arguments(example)).map(as_tensor)
    sequences = any(x.ndim == 3 for x in batch.tensors()[:1])
    return batch._replace(axis=int(sequences and _is_time_first(first)), dummy=bool(made_up))


def _stated_sides(module: nn.Module, axes: int) -> Iterator[tuple[int, ...]]:
    owners = [getattr(module, "config", None), *module.modules()]
    stated = [getattr(owner, name, None) for owner in owners for name in ("img_size", "image_size")]
    for side in stated:
        if isinstance(side, int):
            yield (side,) * axes
        elif isinstance(side, (tuple, list)) and len(side) == axes:
            yield tuple(side)


def guess_inputs(module: nn.Module, *, probe: bool) -> list[tuple[InputSpec, ...]]:
    """Inputs that the first layer would take, the likeliest first."""
    layer = first_layer(module)
    rows = ROWS if probe else TRACE_ROWS
    forward = inspect.getattr_static(module, "forward")
    arguments = inspect.signature(forward).parameters if inspect.isfunction(forward) else ()
    if found := denoiser_inputs(arguments, config_of(module), rows):
        return found
    if _is(layer, "Embedding"):
        ids = InputSpec((rows, TOKENS), "int64")
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            return [(ids, ids._replace(name="decoder_input_ids"))]
        return [(ids,), (ids._replace(shape=(rows,)),)]
    weights = [] if layer is None else [p for p in layer.parameters() if p.ndim > 1]
    if not weights:
        return []
    # A weight-normed layer lists its lengths before its directions.
    shape = (weights[0] if _is(layer, *SEQUENCE_LAYERS) else max(weights, key=torch.numel)).shape
    shapes: list[tuple[int, ...]]
    if _is(layer, "Linear"):
        shapes = [(VECTOR_ROWS, shape[1]), (rows, TOKENS, shape[1])]
    elif _is(layer, *SEQUENCE_LAYERS):
        shapes = [(TOKENS, rows, shape[1]) if _is_time_first(layer) else (rows, TOKENS, shape[1])]
    else:
        axes, transposed = len(shape) - 2, _is(layer, *CONVOLUTIONS[3:])
        channels = shape[0] if transposed else shape[1] * getattr(layer, "groups", 1)
        usual = [(side,) * axes for side in ((1, 4) if transposed else SIDES[axes])]
        sides = dict.fromkeys([*_stated_sides(module, axes), *usual])
        shapes = [(rows, channels, *side) for side in sides]
    return [(InputSpec(shape),) for shape in shapes]
