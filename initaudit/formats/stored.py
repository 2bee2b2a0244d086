"""Tensors whose values stay in a file: streaming them out, and overwriting them in a copy."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from initaudit.errors import ReadError
from initaudit.formats import limits
from initaudit.formats.layout import Ints, Layout, boxes, position, row_major, simplified, windows
from initaudit.formats.source import Span, read_exactly, total_size
from initaudit.model.dtypes import COMPLEX_PARTS, Array, DType, decode, decoder, encode
from initaudit.model.tensor import Tensor

#: Bytes of a strided tensor that are put in order at a time. A transposed matrix needs one read
#: per column for each slab, so a slab is much larger than a chunk.
SLAB = 16 * limits.MIB
WINDOW = limits.MIB // 4
#: Reading this many unwanted bytes costs about as much as another call.
GAP = 8192


def checked_shape(shape: Any, path: object) -> tuple[int, ...]:
    """A shape or strides as a file states them, or a ``ReadError``."""
    if not isinstance(shape, (tuple, list)):
        raise ReadError(f"{path} is corrupt: a tensor's shape is not a list.")
    limits.AXES.check(len(shape), path)
    for n in shape:
        if type(n) is not int or not 0 <= n < 1 << 63:
            raise ReadError(f"{path} is corrupt: a tensor's sizes or offsets are not valid counts.")
    return tuple(shape)


class FileTensor(Tensor):
    """A tensor that lies in one or more files."""

    @property
    @abstractmethod
    def parts(self) -> Sequence[StoredTensor]:
        """The views that hold its values."""

    @abstractmethod
    def divide(self, values: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
        """Pair the views that hold its values with their shares of these new ones, in order.

        A share is valid until the next one.
        """


class StoredTensor(FileTensor):
    """A view of a span. ``offset`` and ``strides`` count values; the default is row-major.

    The arguments may come straight from a file: a view that leaves the span is a ``ReadError``.
    """

    def __init__(
        self,
        span: Span,
        shape: Sequence[int],
        dtype: DType,
        offset: int = 0,
        strides: Sequence[int] | None = None,
        *,
        big_endian: bool = False,
        trainable: bool | None = None,
    ) -> None:
        path = span.file.path
        shape = checked_shape(shape, path)
        limits.ELEMENTS.check(math.prod(filter(None, shape)), path)
        strides = row_major(shape) if strides is None else checked_shape(strides, path)
        if len(strides) != len(shape) or type(offset) is not int:
            raise span.file.error("is corrupt: a tensor's offset or strides do not fit its shape")
        self.span = span
        self.layout = Layout(offset, shape, strides)
        self.big_endian = big_endian
        extent, *merged = simplified(shape, strides)
        self._flat = Layout(offset if extent else 0, *merged)
        start = self._flat.offset * dtype.itemsize
        span.require(start, extent * dtype.itemsize)
        #: The bytes of the span from its first value to the end of its last.
        self.reach = range(start, start + extent * dtype.itemsize)
        identity = (str(path), span.offset, dtype.name, shape, self._flat) if extent else None
        super().__init__(shape, dtype, identity, trainable)

    @property
    def parts(self) -> Sequence[StoredTensor]:
        return (self,)

    def divide(self, values: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
        yield self, values

    @property
    def contiguous(self) -> bool:
        return self._flat.strides == (1,)

    @property
    def may_repeat(self) -> bool:
        """Whether two of its elements may be one stored value."""
        extent = 1
        for stride, length in sorted(zip(self._flat.strides, self._flat.shape, strict=True)):
            if stride < extent:
                return True
            extent += (length - 1) * stride
        return False

    def box(self, corner: Ints, shape: Ints, span: Span | None = None) -> StoredTensor:
        """The values from ``corner`` on, in this span or in another that is laid out alike."""
        offset, _, strides = self.layout
        offset += position(corner, strides)
        return StoredTensor(
            span or self.span, shape, self.dtype, offset, strides, big_endian=self.big_endian
        )

    def unexpanded(self) -> StoredTensor:
        _, shape, strides = self.layout
        if 0 not in self._flat.strides:
            return self
        once = tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))
        return self.box((0,) * len(shape), once)

    @property
    def cost(self) -> int:
        """About how many bytes it takes to read each stored value once."""
        reach, seek_cost = self.reach, self.span.seek_cost
        if self.contiguous and not seek_cost:
            return len(reach)
        size = self.unexpanded().size
        crossed = len(reach) if seek_cost else min(len(reach), size * GAP)
        return max(size * self.dtype.itemsize, crossed) + min(reach.start, seek_cost)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        if start >= stop:
            return
        itemsize = self.dtype.itemsize
        size = min(size, stop - start)
        decode = decoder(self.dtype, size)
        contiguous = self.contiguous
        step = size if contiguous else size * max(1, SLAB // itemsize // size)
        buffer = np.empty(min(step, stop - start) * itemsize, np.uint8)
        with self.span.open() as read_into:
            for first in range(start, stop, step):
                raw = buffer[: (stop - first) * itemsize]
                if contiguous:
                    read_into(raw, (self._flat.offset + first) * itemsize)
                else:
                    for piece, runs, stored in self._pieces(raw, first):
                        for at, run in runs:
                            read_into(run, at)
                        piece[...] = stored
                self._swap(raw)
                for at in range(0, len(raw), size * itemsize):
                    yield decode(raw[at : at + size * itemsize])

    @property
    def _lies_whole(self) -> bool:
        """Whether its bytes are one run of the file's own."""
        return self.contiguous and not (self.span.seek_cost or self.big_endian)

    @property
    def batch_key(self) -> Hashable:
        return (self.size, self.dtype, self.span.file) if self._lies_whole else super().batch_key

    def stack(self, tensors: Sequence[Any]) -> Array:
        if not self._lies_whole:
            return super().stack(tensors)
        starts, size = [x.span.offset + x.reach.start for x in tensors], len(self.reach)
        raw = np.empty((len(tensors), size), np.uint8)
        with self.span.file.stream() as stream:
            for row, start in zip(raw, starts, strict=True):
                read_exactly(stream, row, start)
        return decode(raw.reshape(-1), self.dtype).reshape(len(tensors), -1)

    def overwrite(self, copy: BinaryIO, values: Tensor, offset: int | None = None) -> None:
        """Put new values in this tensor's place, in a copy of its file that is open as "r+b".

        ``offset`` is where the span starts in the copy, if it was moved or inflated.
        """
        base = self.span.offset if offset is None else offset
        itemsize = self.dtype.itemsize
        contiguous = self.contiguous
        size = values.chunk_size if contiguous else SLAB // max(2, itemsize)
        for number, chunk in enumerate(values.chunks(0, self.size, size)):
            raw = encode(values.to_host(chunk), self.dtype)
            if self.big_endian:
                self._swap(raw := raw.copy())
            if contiguous:
                copy.seek(base + (self._flat.offset + number * size) * itemsize)
                copy.write(raw.data)
                continue
            for piece, runs, stored in self._pieces(raw, number * size):
                if len(runs) * len(runs[0][1]) != piece.nbytes or self.may_repeat:
                    for start, run in runs:  # other values lie between its own
                        read_exactly(copy, run, base + start)
                stored[...] = piece
                for start, run in runs:
                    copy.seek(base + start)
                    copy.write(run.data)

    def _swap(self, raw: Array) -> None:
        if self.big_endian:
            raw.view(f"u{self.dtype.itemsize}").byteswap(inplace=True)

    def _pieces(
        self, raw: Array, first: int
    ) -> Iterator[tuple[Array, list[tuple[int, Array]], Array]]:
        """Pair each piece of ``raw`` (values from ``first`` on) with its place in the span.

        Yields the piece, a position and an empty buffer for each run of bytes that it lies in,
        and the view of those buffers that matches the piece.
        """
        itemsize = self.dtype.itemsize
        values = raw.view(f"u{itemsize}")
        offset, shape, strides = self._flat
        for start, corner, box in boxes(shape, first, first + len(values)):
            target = values[start - first :][: math.prod(box)].reshape(box)
            layout = Layout(offset + position(corner, strides), box, strides)
            for window in windows(layout, WINDOW // itemsize, GAP // itemsize):
                runs = np.empty((len(window.starts), window.length * itemsize), np.uint8)
                placed = [(at * itemsize, run) for at, run in zip(window.starts, runs, strict=True)]
                piece = target[window.place]
                steps = [stride * itemsize for stride in window.strides]
                yield piece, placed, np.ndarray(piece.shape, piece.dtype, runs, 0, steps)


def complex_pairs(
    span: Span,
    name: str,
    shape: Any,
    offset: Any = 0,
    strides: Any = None,
    big_endian: bool = False,
) -> tuple[StoredTensor, ...]:
    """A complex tensor as floats, with a last axis of two. Empty for a type that is not complex."""
    if name not in COMPLEX_PARTS or type(offset) is not int:
        return ()
    shape = checked_shape(shape, span.file.path)
    strides = row_major(shape) if strides is None else checked_shape(strides, span.file.path)
    layout = (2 * offset, (*(2 * step for step in strides), 1))
    return (StoredTensor(span, (*shape, 2), COMPLEX_PARTS[name], *layout, big_endian=big_endian),)


def stored_parts(tensors: Iterable[Tensor]) -> list[StoredTensor]:
    """The distinct views of files that these tensors are made of."""
    parts = (part for tensor in tensors if isinstance(tensor, FileTensor) for part in tensor.parts)
    return list({part.identity: part for part in parts}.values())


def check_claims(tensors: Iterable[Tensor], path: object) -> None:
    """Refuse tensors that, by overlap or compression, stand for far more than their files hold."""
    parts = stored_parts(tensors)
    held = total_size(part.span.file for part in parts)
    limits.check_claim(sum(part.cost for part in parts), held, path)
