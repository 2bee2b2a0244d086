"""Exact singular values, from the Gram matrix: about nine times cheaper than an SVD."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor
from initaudit.statistics.sums import Part

#: float32 leaves an error of about this share of the largest eigenvalue in all of them.
GRAM_NOISE = 1e-7
#: Where that error could move the sum of the singular values by more, float64 is used.
TOLERANCE = 1e-3
BLOCK = 1 << 22


class Spectrum(NamedTuple):
    """What is kept of a matrix's singular values."""

    #: exp of the entropy of the normalized singular values (Roy and Vetterli 2007).
    effective_rank: float
    #: How many stand above the rounding of the stored type.
    numerical_rank: int
    #: Largest first, thinned to at most 128.
    values: tuple[float, ...]


def cost(part: Part) -> int:
    """Multiplications needed, with the eigenvalue solver's slower ones weighted."""
    side = min(len(part.rows), len(part.columns))
    return side * part.size + 16 * side**3


def _blocks(tensor: Tensor, part: Part, scale: float) -> Iterator[Array]:
    size = max(BLOCK // part.width, 1) * part.width
    for chunk in tensor.chunks(part.rows.start * part.width, part.rows.stop * part.width, size):
        block = tensor.to_host(chunk).reshape(-1, part.width)
        yield block[:, part.columns.start : part.columns.stop] / block.dtype.type(scale)


def _eigenvalues(tensor: Tensor, part: Part, scale: float, dtype: Any) -> Array:
    blocks = (block.astype(dtype, copy=False) for block in _blocks(tensor, part, scale))
    if len(part.rows) >= len(part.columns):
        gram = reduce(np.add, ((block.T @ block).astype(np.float64) for block in blocks))
    else:
        first, *others = blocks
        matrix = np.concatenate([first, *others]) if others else first
        gram = matrix @ matrix.T
    return np.maximum(np.linalg.eigvalsh(gram)[::-1].astype(np.float64), 0)


def spectrum(tensor: Tensor, part: Part, peak: float) -> Spectrum:
    """Of a finite matrix whose largest magnitude is ``peak``."""
    if not peak:
        return Spectrum(0.0, 0, ())
    squares = _eigenvalues(tensor, part, peak, np.float32)
    values = np.sqrt(squares)
    if np.sqrt(squares + GRAM_NOISE * squares[0]).sum() > (1 + TOLERANCE) * values.sum():
        values = np.sqrt(_eigenvalues(tensor, part, peak, np.float64))
    shares = values[values > 0] / values.sum()
    rounding = max(tensor.dtype.eps / 2, 1e-5) * values[0]
    thinned = values[np.linspace(0, len(values) - 1, min(len(values), 128)).astype(int)]
    effective, numerical = np.exp(-shares @ np.log(shares)), np.count_nonzero(values > rounding)
    return Spectrum(float(effective), int(numerical), tuple(x * peak for x in thinned.tolist()))
