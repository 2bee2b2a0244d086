"""How the values of two tensors relate, from all of them, read side by side a block at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor

#: The correlation of two independent draws of n values has a std of 1 / sqrt(n).
CHANCE_SIGMAS = 5.0
#: Above this correlation the old values are mostly still there, however few they are.
MOSTLY_KEPT = 0.9
#: With fewer values, being a multiple of the old ones may be chance.
FEWEST_FOR_A_FACTOR = 4
#: Two float64 copies of this many values stay in the cache.
_CHUNK = 1 << 15


class Relation(NamedTuple):
    #: "reshaped", "unchanged", "rescaled", "updated", or "unrelated" as far as chance can tell.
    kind: str
    correlation: float
    factor: float | None = None


def _side_by_side(old: Tensor, new: Tensor) -> Iterator[tuple[Array, Array]]:
    size = min(old.chunk_size, new.chunk_size)
    for a, b in zip(old.chunks(0, old.size, size), new.chunks(0, new.size, size), strict=True):
        a, b = old.to_host(a), new.to_host(b)
        for start in range(0, len(a), _CHUNK):
            yield a[start : start + _CHUNK], b[start : start + _CHUNK]


def _is_multiple(old: Tensor, new: Tensor, factor: float, roundings: float) -> bool:
    """Whether each new value is the old one times the factor, to within so many roundings."""
    relative = roundings * max(old.dtype.eps, new.dtype.eps)
    floor = roundings * max(old.dtype.smallest * abs(factor), new.dtype.smallest)
    return all(
        np.array_equal(factor * a, b) or np.allclose(factor * a, b, relative, floor, equal_nan=True)
        for a, b in _side_by_side(old, new)
    )


def _fit(old: Tensor, new: Tensor) -> tuple[float, float]:
    """The least-squares factor from old to new, and their correlation; NaN if a value is."""
    sums = np.zeros(5)
    for narrow_a, narrow_b in _side_by_side(old, new):
        a, b = narrow_a.astype(np.float64), narrow_b.astype(np.float64)
        sums += a.sum(), b.sum(), a @ a, b @ b, a @ b
    a, b, aa, bb, ab = sums / old.size
    spread = np.sqrt(np.maximum(aa - a * a, 0)) * np.sqrt(np.maximum(bb - b * b, 0))
    return float(ab / aa), float((ab - a * b) / spread) if spread else 0.0


def relate(old: Tensor, new: Tensor) -> Relation:
    if old.shape != new.shape:
        return Relation("reshaped", 0.0)
    if old.unexpanded().shape == new.unexpanded().shape:
        old, new = old.unexpanded(), new.unexpanded()
    with np.errstate(all="ignore"):
        # A cast to another type rounds once; within one type, unchanged means equal.
        if _is_multiple(old, new, 1.0, roundings=old.dtype != new.dtype):
            return Relation("unchanged", 1.0)
        factor, correlation = _fit(old, new)
        # Weight decay rounds at each step, so float32 gets more room than one rescaling needs.
        roundings = 2 if min(old.dtype.itemsize, new.dtype.itemsize) < 4 else 64
        could_be = old.size >= FEWEST_FOR_A_FACTOR and 0 < abs(factor) < math.inf
        # A few steps move half-precision values by less than their rounding, too.
        could_be &= roundings > 2 or abs(factor - 1) > max(old.dtype.eps, new.dtype.eps)
        if could_be and _is_multiple(old, new, factor, roundings):
            return Relation("rescaled", 1.0, factor)
    chance = min(MOSTLY_KEPT, CHANCE_SIGMAS / math.sqrt(old.size))
    return Relation("unrelated" if correlation < chance else "updated", correlation)
