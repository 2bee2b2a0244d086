"""The block of a tensor that one rank holds."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor
from initaudit.probe.tensors import stream_into, view

#: A (start, stop) for each axis.
Bounds = tuple[tuple[int, int], ...]


def all_of(shape: tuple[int, ...]) -> Bounds:
    return tuple((0, length) for length in shape)


def lengths(bounds: Bounds) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in bounds)


def overlap(a: Bounds, b: Bounds) -> Bounds | None:
    both = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return both if all(start < stop for start, stop in both) else None


def within(inner: Bounds, outer: Bounds) -> tuple[slice, ...]:
    """The index of one block in an array that holds another."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in pairs)


def rows_around(shape: tuple[int, ...], start: int, stop: int) -> tuple[Bounds, slice]:
    """The whole rows that cover a range of values, and that range within them."""
    width = math.prod(shape[1:])
    first, last = start // width, -(-stop // width)
    return ((first, last), *all_of(shape[1:])), slice(start - first * width, stop - first * width)


class Piece(Tensor):
    """A tensor as one rank sees it: values that it does not hold read as zeros."""

    def __init__(
        self,
        shape: tuple[int, ...],
        bounds: Bounds,
        values: torch.Tensor,
        trainable: bool | None = None,
    ) -> None:
        self.local = view(values if shape else values.reshape(1))
        super().__init__(shape, self.local.dtype, self.local.identity, trainable)
        self.chunk_size = self.local.chunk_size
        #: A scalar counts as a vector of one.
        self.axes, self.bounds = shape or (1,), bounds or ((0, 1),)
        self.whole_rows = self.bounds[1:] == all_of(self.axes[1:])
        self.width = math.prod(self.axes[1:])

    @classmethod
    def of(cls, tensor: Any, trainable: bool | None) -> Piece:
        """This rank's block of a ``DTensor``."""
        (chunk,) = tensor.__create_chunk_list__()
        bounds = tuple((a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True))
        local = tensor._local_tensor
        if not local.numel():
            local = local.new_empty(lengths(bounds))
        return cls(tuple(tensor.shape), bounds, local, trainable)

    def to_device(self, array: Array) -> Array:
        return self.local.to_device(array)

    def to_host(self, array: Array) -> Array:
        return self.local.to_host(array)

    def exact_arithmetic(self) -> AbstractContextManager[object]:
        return self.local.exact_arithmetic()

    def block(self, bounds: Bounds) -> torch.Tensor:
        """A view of a block that this rank holds."""
        return self.local.values[within(bounds, self.bounds)]

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        low, high = (row * self.width for row in self.bounds[0])
        if self.whole_rows and low <= start and stop <= high:
            yield from self.local.chunks(start - low, stop - low, size)
            return
        for first in range(start, stop, size):
            rows, wanted = rows_around(self.axes, first, min(first + size, stop))
            padded = np.zeros(lengths(rows), np.float64 if self.dtype.itemsize == 8 else np.float32)
            if held := overlap(rows, self.bounds):
                padded[within(held, rows)] = view(self.block(held)).read()
            yield self.to_device(padded.reshape(-1)[wanted])

    def checksum(self) -> int:
        crc = 0
        for chunk in self.local.chunks(0, self.local.size, self.chunk_size):
            crc = zlib.crc32(np.ascontiguousarray(self.to_host(chunk)).data, crc)
        return crc

    def overwrite(self, source: Tensor) -> None:
        """Take this block of the source, which may be computed from these values one by one."""
        step = max(source.chunk_size // max(self.width, 1), 1)
        for first in range(*self.bounds[0], step) if self.local.size else ():
            span = first, min(first + step, self.bounds[0][1])
            rows, held = (span, *all_of(self.axes[1:])), (span, *self.bounds[1:])
            values = self.local.values.new_empty(lengths(rows))
            stream_into(values, source, first * self.width)
            self.block(held).copy_(values[within(held, rows)])
