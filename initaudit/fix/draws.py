"""Random values for repairs. The same stream gives the same values, however they are read."""

from __future__ import annotations

import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from initaudit.lint.repairs import STEP_SIZES, Repair
from initaudit.model.dtypes import Array

#: Each block of a stream has its own generator, so any range can be drawn alone.
BLOCK = 1 << 16


class Stream(NamedTuple):
    """``step`` tells several repairs of one tensor apart."""

    seed: int
    tensor: str
    step: int

    def generator(self, block: int = 0) -> np.random.Generator:
        digest = hashlib.sha256(ascii((*self, block)).encode()).digest()
        return np.random.default_rng(int.from_bytes(digest))


def _block(repair: Repair, generator: np.random.Generator, count: int) -> Array:
    if repair.action == "uniform":
        return (2 * generator.random(count) - 1) * math.sqrt(3) * repair.value
    if repair.action == "step_sizes":
        low, high = map(math.log, STEP_SIZES)
        return np.asarray(np.log(np.expm1(np.exp(generator.uniform(low, high, count)))))
    values = generator.standard_normal(count)
    while repair.action == "truncated" and (outside := np.abs(values) > 2).any():
        values[outside] = generator.standard_normal(np.count_nonzero(outside))
    return values * repair.value


def independent(repair: Repair, stream: Stream, start: int, stop: int, size: int) -> Array:
    """Values ``start`` to ``stop`` of the ``size`` that the repair draws one by one."""
    numbers = range(start // BLOCK, (stop - 1) // BLOCK + 1)
    blocks = [_block(repair, stream.generator(n), min(BLOCK, size - n * BLOCK)) for n in numbers]
    return np.concatenate(blocks)[start % BLOCK :][: stop - start]


def _orthonormal(generator: np.random.Generator, rows: int, columns: int) -> Array:
    """Uniform over such matrices, which takes the signs of R's diagonal (Mezzadri 2007)."""
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return np.asarray(q if rows >= columns else q.T)


def isometric_spectrum(side: int, tau: float) -> Array:
    """Ones for the first quarter, then an exponential decay."""
    return np.exp(-np.maximum(np.arange(1, side + 1) - math.ceil(side / 4), 0) / tau)


@lru_cache(maxsize=4)
def matrix(repair: Repair, stream: Stream, shape: tuple[int, ...]) -> Array:
    """All values of a repair that shapes the whole matrix, flat."""
    generator = stream.generator()
    if repair.action == "delta":
        groups, taps = int(repair.parameter), math.prod(shape[2:])
        kernel = np.zeros((*shape[:2], taps))
        blocks = [_orthonormal(generator, shape[0] // groups, shape[1]) for _ in range(groups)]
        kernel[:, :, taps // 2] = np.concatenate(blocks)
        return repair.value * kernel.reshape(-1)
    rows = shape[1] if len(shape) > 2 and shape[0] == 1 and repair.region else shape[0]
    columns = math.prod(shape) // rows
    if repair.action == "orthogonal":
        return repair.value * _orthonormal(generator, rows, columns).reshape(-1)
    side = min(rows, columns)
    left = _orthonormal(generator, rows, side) * isometric_spectrum(side, repair.parameter)
    return np.asarray(repair.value * (left @ _orthonormal(generator, side, columns)).reshape(-1))
