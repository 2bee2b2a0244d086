"""Weights that are stored as float8 or int8 codes, read through their scales."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from initaudit.model.dtypes import BFLOAT16, Array
from initaudit.model.tensor import Tensor

#: For a key that ends in the first of each, the endings of its scale and of its zero point. They
#: are those of compressed-tensors, DeepSeek (twice), ComfyUI and torchao's flattened form.
_ENDINGS = (
    ("weight", "weight_scale", "weight_zero_point"),
    ("weight", "weight_scale_inv", None),
    ("weight", "scale", None),
    ("weight", "scale_weight", None),
    ("_weight_qdata", "_weight_scale", "_weight_zero_point"),
)
#: Scales are held in memory. One for each block of 32 values of a vast matrix is below this.
MOST_SCALES = 1 << 24


def _block(length: int, count: int) -> int | None:
    """The side of a block, if so many cover a length. Only the last may be short."""
    side = 1 << (-(-length // count) - 1).bit_length()
    if -(-length // side) == count:
        return side
    return None if length % count else length // count


class Scaled(Tensor):
    """``(codes - zero_points) * scales``, with a scale for the whole, each row or each block."""

    unwritable = "it is quantized; repair the float weights that it was made from"

    def __init__(
        self, codes: Tensor, scales: Tensor, zero_points: Tensor | None, sides: tuple[int, int]
    ) -> None:
        super().__init__(codes.shape, BFLOAT16, (codes.identity, scales.identity), codes.trainable)
        self.codes, self._scales, self._zero_points, self._sides = codes, scales, zero_points, sides

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        scales = self._scales.read().reshape(-(-self.shape[0] // self._sides[0]), -1)
        zeros = self._zero_points.read().reshape(scales.shape) if self._zero_points else 0 * scales
        return scales.astype(np.float32), zeros.astype(np.float32)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        width = self.size // self.shape[0]
        columns = np.arange(width) // self._sides[1]
        for first, chunk in zip(
            range(start, stop, size), self.codes.chunks(start, stop, size), strict=True
        ):
            rows = (
                np.arange(first // width, (first + len(chunk) - 1) // width + 1) // self._sides[0]
            )
            scales, zeros = (
                table[rows][:, columns].reshape(-1)[first % width :][: len(chunk)]
                for table in self._tables
            )
            yield (chunk - zeros) * scales


def scaled(codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Scaled | None:
    """None if the shapes do not fit."""
    sized = codes.size and 0 < scales.size <= MOST_SCALES and len(codes.shape) > 1
    if not sized or codes.expanded or (zero_points and zero_points.size != scales.size):
        return None
    rows, width = codes.shape[0], codes.size // codes.shape[0]
    count = scales.shape[0] if scales.shape else 1
    by_rows = scales.size == count in (1, rows)
    if not (by_rows or len(codes.shape) == len(scales.shape) == 2):
        return None
    height, breadth = _block(rows, count), _block(width, scales.size // count)
    return Scaled(codes, scales, zero_points, (height, breadth)) if height and breadth else None


def partners(key: str) -> Iterator[tuple[str, str, str | None]]:
    """For the key of some codes: the weight's name, and keys that its scale and zero may have."""
    stem, _, last = key.rpartition(".")
    stem += "." * bool(stem)
    for codes, scale, zero in _ENDINGS:
        if last == codes:
            yield f"{stem}weight", stem + scale, zero and stem + zero
