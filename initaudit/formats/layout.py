"""Index arithmetic for strided tensors: cutting a range of values into few, bounded reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

Ints = tuple[int, ...]


def row_major(shape: Sequence[int]) -> Ints:
    """The strides of a contiguous tensor."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


class Layout(NamedTuple):
    """Where a tensor's values lie in a flat storage, counted in values."""

    offset: int
    shape: Ints
    strides: Ints

    @property
    def extent(self) -> int:
        """The distance from the first value to the end of the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def merged(self) -> Layout:
        """The same values in the same order on the fewest axes. Contiguous means strides (1,)."""
        shape: list[int] = []
        strides: list[int] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if shape and strides[-1] == length * stride:
                shape[-1] *= length
                strides[-1] = stride
            elif length != 1:
                shape.append(length)
                strides.append(stride)
        return Layout(self.offset, tuple(shape) or (1,), tuple(strides) or (1,))


@lru_cache(maxsize=1024)  # a model has few distinct shapes
def simplified(shape: Ints, strides: Ints) -> tuple[int, Ints, Ints]:
    """A view's extent, and its shape and strides on the fewest axes."""
    layout = Layout(0, shape, strides)
    return (layout.extent, *layout.merged()[1:]) if layout.extent else (0, (0,), (1,))


def boxes(shape: Ints, start: int, stop: int) -> Iterator[tuple[int, Ints, Ints]]:
    """Cut a row-major range into boxes: each one's first position, its corner and its shape."""
    inner = row_major(shape)
    while start < stop:
        corner = tuple(start // step % length for step, length in zip(inner, shape, strict=True))
        axis = next(i for i, step in enumerate(inner) if start % step == 0 and step <= stop - start)
        count = min(shape[axis] - corner[axis], (stop - start) // inner[axis])
        yield start, corner, (*(1,) * axis, count, *shape[axis + 1 :])
        start += count * inner[axis]


class Window(NamedTuple):
    """Equally long runs of a storage that, laid end to end, hold one piece of a box."""

    starts: range
    length: int
    #: The piece's place in the box, and its strides within the joined runs.
    place: tuple[slice, ...]
    strides: Ints


def windows(box: Layout, most: int, gap: int) -> Iterator[Window]:
    """Cover a box with windows of ``most`` values, reading across gaps up to ``gap`` only."""
    steps = [1] * len(box.shape)
    strides = list(box.strides)
    length, apart = 1, None
    for axis in sorted(range(len(steps)), key=box.strides.__getitem__):
        count, stride = box.shape[axis], box.strides[axis]
        if count > 1 and stride - length > gap:
            steps[axis], strides[axis], apart = min(count, most // length), length, axis
            break
        steps[axis] = min(count, 1 + (most - length) // stride) if stride else count
        length += (steps[axis] - 1) * stride
        if steps[axis] < count:
            break
    firsts = (range(0, count, step) for count, step in zip(box.shape, steps, strict=True))
    for corner in itertools.product(*firsts):
        shape = [min(step, n - i) for step, n, i in zip(steps, box.shape, corner, strict=True)]
        place = tuple(slice(i, i + n) for i, n in zip(corner, shape, strict=True))
        start = box.offset + position(corner, box.strides)
        runs, pitch = 1, 1
        if apart is not None:
            runs, pitch, shape[apart] = shape[apart], box.strides[apart], 1
        run = Layout(0, tuple(shape), box.strides).extent
        joined = tuple(run if axis == apart else stride for axis, stride in enumerate(strides))
        yield Window(range(start, start + runs * pitch, pitch), run, place, joined)


def position(corner: Ints, strides: Ints) -> int:
    return sum(i * stride for i, stride in zip(corner, strides, strict=True))
