"""A tensor as it is after a repair, computed as it is read."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from initaudit.fix import draws
from initaudit.lint.repairs import WHOLE_MATRIX, Repair
from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor


class Repaired(Tensor):
    """``base`` with one repair applied. Its chunks are NumPy arrays, wherever ``base`` lives."""

    def __init__(self, base: Tensor, repair: Repair, stream: draws.Stream) -> None:
        super().__init__(base.shape, base.dtype, None, base.trainable)
        self._base, self._repair, self._stream = base, repair, stream
        self._float = np.float64 if base.dtype.itemsize == 8 else np.float32
        shape = list(base.shape)
        if region := repair.region:
            shape[region.axis] = region.stop - region.start
        elif repair.action == "rescale":
            self.multiple_of = base, repair.parameter
        self._region_shape = tuple(shape)

    def _drawn(self, start: int, stop: int) -> Array:
        """A range of the new values, counted within the region."""
        repair, shape = self._repair, self._region_shape
        if repair.action == "fill":
            return np.full(stop - start, repair.value)
        if repair.action in WHOLE_MATRIX:
            return draws.matrix(repair, self._stream, shape)[start:stop]
        return draws.independent(repair, self._stream, start, stop, math.prod(shape))

    def _within_region(self, old: Array, start: int) -> Array:
        assert self._repair.region is not None
        axis, first, last = self._repair.region
        inner = math.prod(self.shape[axis + 1 :])
        outer, offset = np.divmod(np.arange(start, start + len(old)), inner * self.shape[axis])
        inside = (first * inner <= offset) & (offset < last * inner)
        values = old.copy()
        if self._repair.action == "rescale":
            values[inside] *= self._repair.parameter
        elif inside.any():
            places = (outer * (last - first) * inner + offset - first * inner)[inside]
            values[inside] = self._drawn(int(places[0]), int(places[-1]) + 1)
        return values

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        repair = self._repair
        if repair.action != "rescale" and repair.region is None:
            for first in range(start, stop, size):
                yield self._drawn(first, min(first + size, stop)).astype(self._float)
            return
        for index, chunk in enumerate(self._base.chunks(start, stop, size)):
            old = self._base.to_host(chunk)
            if repair.region is None:
                yield old * self._float(repair.parameter)
            else:
                yield self._within_region(old, start + index * size)
