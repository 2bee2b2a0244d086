"""A tensor that is stored as several boxes, each written by another rank."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from initaudit.formats import limits
from initaudit.formats.layout import Ints, boxes
from initaudit.formats.stored import FileTensor, StoredTensor
from initaudit.model.dtypes import Array
from initaudit.model.tensor import ArrayTensor, Tensor

#: Values that are gathered from the tiles at a time.
SLAB = 1 << 20


def tiles_exactly(
    shape: Ints, corners: list[Ints], tiles: list[StoredTensor], work: limits.Budget
) -> bool:
    """Whether tiles of one type cover every element of the shape exactly once.

    A box is the signed sum of the orthants at its vertices, so they do if the signs of all
    vertices cancel against those of the whole.
    """
    if len({tile.dtype for tile in tiles}) != 1:
        return False
    placed = [(at, tile.shape, 1) for at, tile in zip(corners, tiles, strict=True)]
    if any(len(at) != len(shape) or len(sizes) != len(shape) for at, sizes, _ in placed):
        return False
    axes = [i for i, n in enumerate(shape) if any(at[i] or s[i] != n for at, s, _ in placed)]
    work.spend(len(placed) << len(axes))
    signs: Counter[str] = Counter()
    for at, sizes, sign in (*placed, ((0,) * len(shape), shape, -1)):
        for far in itertools.product((0, 1), repeat=len(axes)):
            vertex = [at[axis] + end * sizes[axis] for axis, end in zip(axes, far, strict=True)]
            signs[str(vertex)] += sign * (-1) ** sum(far)
    return not any(signs.values())


class TiledTensor(FileTensor):
    """Tiles that cover the shape exactly, each from its corner on."""

    def __init__(self, shape: Ints, corners: list[Ints], tiles: list[StoredTensor]) -> None:
        super().__init__(shape, tiles[0].dtype)
        self.corners = corners
        self._tiles = tiles
        self._starts = np.array(corners)
        self._stops = self._starts + [tile.shape for tile in tiles]

    @property
    def parts(self) -> Sequence[StoredTensor]:
        return self._tiles

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        step = size * max(1, SLAB // size)
        kind = np.float64 if self.dtype.itemsize == 8 else np.float32
        buffer = np.empty(max(0, min(step, stop - start)), kind)
        for first in range(start, stop, step):
            slab = buffer[: stop - first]
            for stored, share in self._shares(slab, first):
                share[...] = stored.read()
            for at in range(0, len(slab), size):
                yield slab[at : at + size]

    def divide(self, values: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
        for number, slab in enumerate(values.chunks(0, self.size, SLAB)):
            for stored, share in self._shares(values.to_host(slab), number * SLAB):
                yield stored, ArrayTensor(share, self.dtype)

    def _shares(self, slab: Array, first: int) -> Iterator[tuple[StoredTensor, Array]]:
        """Pair views of the tiles with the views of ``slab`` (values from ``first``) they match."""
        for start, corner, box in boxes(self.shape, first, first + len(slab)):
            values = slab[start - first :][: math.prod(box)].reshape(box)
            lows = np.maximum(self._starts, corner)
            highs = np.minimum(self._stops, np.add(corner, box))
            for i in np.flatnonzero((lows < highs).all(axis=1)):
                within, sizes = (lows[i] - self._starts[i]).tolist(), (highs[i] - lows[i]).tolist()
                place = tuple(map(slice, lows[i] - corner, highs[i] - corner))
                yield self._tiles[i].box(tuple(within), tuple(sizes)), values[place]
