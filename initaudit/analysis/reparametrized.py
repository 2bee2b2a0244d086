"""Folds weight norm, spectral norm and pruning into the weight that the layer really uses."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor

#: A training step runs one; a few more stand in for the first steps.
POWER_ITERATIONS = 3
#: Folding computes every value, also of a tensor that only repeats a few stored ones.
MOST_EXPANDED = 1 << 20

_DIRECTION = re.compile(
    r"(?P<owner>.*?)parametrizations\.(?P<name>\w+)\.original1?|(?P<stem>.+)_(?:v|orig)", re.S
)


class Reparametrized(Tensor):
    """A stored ``direction`` times a factor that other stored tensors decide."""

    def __init__(self, key: str, others: list[str], tensors: Mapping[str, Tensor]) -> None:
        self.key, self.others = key, others
        self.direction, self.partner = tensors[key], tensors[others[0]]
        identity = (self.direction.identity, self.partner.identity)
        super().__init__(
            self.direction.shape, self.direction.dtype, identity, self.direction.trainable
        )

    def _stored(self, start: int, stop: int, size: int) -> Iterator[tuple[int, Array]]:
        for index, chunk in enumerate(self.direction.chunks(start, stop, size)):
            yield start + index * size, self.direction.to_host(chunk)


class Pruned(Reparametrized):
    """``orig * mask``."""

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        masks = self.partner.chunks(start, stop, size)
        for _, chunk in self._stored(start, stop, size):
            yield chunk.copy() * self.partner.to_host(next(masks))


class WeightNormed(Reparametrized):
    """``g * v / |v|``, with one norm for each element of ``g``."""

    def _groups(self, start: int, count: int) -> Array:
        kept = [axis for axis, length in enumerate(self.partner.shape) if length > 1]
        inner = math.prod(self.shape[kept[0] + 1 :]) if kept else self.size
        return np.arange(start, start + count) // inner % self.partner.size

    @cached_property
    def _factors(self) -> Array:
        squares = np.zeros(self.partner.size)
        for start, chunk in self._stored(0, self.size, self.chunk_size):
            weights = np.square(chunk, dtype=np.float64)
            squares += np.bincount(self._groups(start, len(chunk)), weights, len(squares))
        return np.asarray(self.partner.read().reshape(-1) / np.sqrt(squares))

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        factors = self._factors
        for first, chunk in self._stored(start, stop, size):
            yield chunk * factors[self._groups(first, len(chunk))].astype(chunk.dtype)


class SpectralNormed(Reparametrized):
    """``orig`` over its largest singular value."""

    @cached_property
    def _norm(self) -> float:
        # The stored vectors of a fresh layer may be random, so the estimate starts anew from u.
        axis = 0 if self.partner.size == self.shape[0] else 1
        matrix = np.moveaxis(self.direction.read(), axis, 0).reshape(self.partner.size, -1)
        left = self.partner.read().reshape(-1)
        for _ in range(POWER_ITERATIONS):
            right = left @ matrix
            left = matrix @ (right / (np.linalg.norm(right) or 1))
        return float(np.linalg.norm(left)) or 1.0

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        norm = self._norm
        for _, chunk in self._stored(start, stop, size):
            yield chunk / norm


def _fits_norms(gain: Tensor, direction: Tensor) -> bool:
    if gain.size == 1:
        return True
    if len(gain.shape) != len(direction.shape):
        return False
    pairs = [pair for pair in zip(gain.shape, direction.shape, strict=True) if pair[0] != 1]
    return len(pairs) == 1 and pairs[0][0] == pairs[0][1]


def _recognize(key: str, stem: str | None, tensors: Mapping[str, Tensor]) -> Reparametrized | None:
    direction = tensors[key]
    if key.endswith(("_v", ".original1")):
        gain = f"{stem}_g" if stem else key[:-1] + "0"
        fits = gain in tensors and _fits_norms(tensors[gain], direction)
        return WeightNormed(key, [gain], tensors) if fits else None
    prefix = f"{stem}_" if stem else key.removesuffix("original") + "0."
    if (mask := f"{prefix}mask") in tensors and tensors[mask].shape == direction.shape:
        return Pruned(key, [mask], tensors)
    vectors = [prefix + name for name in (("u", "v") if stem else ("_u", "_v"))]
    if vectors[0] in tensors and tensors[vectors[0]].size in direction.shape[:2]:
        return SpectralNormed(key, [name for name in vectors if name in tensors], tensors)
    return None


def _too_large_to_expand(weight: Reparametrized) -> bool:
    return weight.size > MOST_EXPANDED and (weight.direction.expanded or weight.partner.expanded)


def fold(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors in their order, with the parts of each reparametrized one replaced by it."""
    folded: dict[str, tuple[str, Reparametrized]] = {}
    for key, tensor in tensors.items():
        if key.endswith(("_v", "_orig", ".original", ".original1")) and tensor.size:
            match = _DIRECTION.fullmatch(key)
            weight = match and _recognize(key, match["stem"], tensors)
            if match and weight and not _too_large_to_expand(weight):
                folded[key] = (match["stem"] or match["owner"] + match["name"], weight)
    absorbed = {key for name, weight in folded.values() for key in (name, *weight.others)}
    return dict(
        folded.get(key, (key, tensor)) for key, tensor in tensors.items() if key not in absorbed
    )
