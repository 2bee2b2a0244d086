"""A tensor as it is after a repair, computed as it is read."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor
from initaudit.repair.actions import Normal, Orthogonal, Repair, Rescale
from initaudit.statistics.sampled import Population, Sampled
from initaudit.statistics.sums import SAMPLE, Part


class Seed(NamedTuple):
    """Gives the same values however they are read. ``step`` tells a tensor's repairs apart."""

    seed: int
    tensor: str
    step: int

    def generator(self, block: int) -> np.random.Generator:
        digest = hashlib.sha256(ascii((*self, block)).encode()).digest()
        return np.random.default_rng(int.from_bytes(digest))


class Repaired(Tensor):
    """``base`` with one repair applied. Its chunks are NumPy arrays, wherever ``base`` lives."""

    def __init__(self, base: Tensor, repair: Repair, seed: Seed) -> None:
        super().__init__(base.shape, base.dtype, None, base.trainable)
        self._base, self._action, self._region, self._stream = base, *repair[1:], seed.generator
        shape = list(base.shape)
        if region := repair.region:
            shape[region.axis] = region.stop - region.start
            # One matrix of a stack is shaped as that matrix.
            shape = shape[len(shape) > 2 and shape[0] == 1 :]
        elif isinstance(repair.action, Rescale):
            self.multiple_of = base, repair.action.factor
        self._region_shape = tuple(shape)

    def _new(self, old: Array, span: range) -> Array:
        values = self._action.values(old, span, self._region_shape, self._stream)
        return values.astype(np.float64 if self.dtype.itemsize == 8 else np.float32, copy=False)

    def _within_region(self, old: Array, start: int) -> Array:
        assert self._region is not None
        axis, first, last = self._region
        inner = math.prod(self.shape[axis + 1 :])
        outer, offset = np.divmod(np.arange(start, start + len(old)), inner * self.shape[axis])
        inside = (first * inner <= offset) & (offset < last * inner)
        values = old.copy()
        if inside.any():
            places = (outer * (last - first) * inner + offset - first * inner)[inside]
            values[inside] = self._new(old[inside], range(places[0], places[-1] + 1))
        return values

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        spans = (range(first, min(first + size, stop)) for first in range(start, stop, size))
        if not (self._region or self.multiple_of):
            yield from (self._new(np.empty(0), span) for span in spans)
            return
        for span, chunk in zip(spans, self._base.chunks(start, stop, size), strict=True):
            old = self._base.to_host(chunk)
            yield self._within_region(old, span.start) if self._region else self._new(old, span)


def repaired(base: Tensor, repair: Repair, seed: Seed) -> Tensor:
    """A tensor without memory stays so: the repair is made on the sample."""
    if not isinstance(base, Sampled) or not base.hollow:
        return Repaired(base, repair, seed)
    action, region = repair[1:]
    if isinstance(action, Orthogonal):
        action = Normal(action.rms(base.shape[-2:] if region else base.shape))

    def population(part: Part) -> Population:
        old = base.population(part)
        if region:
            inner = math.prod(base.shape[region.axis + 1 :])
            corners = (part.rows[end] * part.width + part.columns[end] for end in (0, -1))
            places = (corner // inner % base.shape[region.axis] for corner in corners)
            if not all(region.start <= place < region.stop for place in places):
                return old
        values = np.resize(old.values, SAMPLE)
        values = action.values(values, range(SAMPLE), (SAMPLE,), seed.generator)
        if isinstance(action, Rescale):
            return old._replace(values=values)
        return Population(values, (seed, part), isinstance(repair.action, Orthogonal))

    return Sampled(base.shape, base.dtype, population, None, base.trainable)
