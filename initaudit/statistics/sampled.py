"""A tensor that is known only by the distribution of its values, and the statistics that follow."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from initaudit.model.dtypes import Array, DType
from initaudit.model.tensor import Tensor
from initaudit.statistics.summary import Lines, Matrix, Sample, Stats, samples_of
from initaudit.statistics.sums import SAMPLE, Part, whole


class Population(NamedTuple):
    """Each value of a block is an independent choice from ``values``."""

    values: Array
    #: Equal for blocks that hold the same draw.
    draw: Hashable
    orthogonal: bool = False
    zero_rows: int = 0


@lru_cache(maxsize=256)
def _moments(data: bytes) -> Stats:
    values = np.frombuffer(data, np.float32).astype(np.float64)
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    lost = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    low, high = float(finite.min()), float(finite.max())
    mean, std = (low, 0.0) if low == high else (float(finite.mean()), float(finite.std()))
    with np.errstate(all="ignore"):
        return Stats(len(values), *lost, mean, std, low, high, samples_of(values[None])[0])


def _lines(count: int, length: int, stats: Stats, equal_norms: bool, empty: int) -> Lines:
    spread = 0.0 if equal_norms else (stats.sample.kurtosis - 1) / length
    sum_power = (stats.std**2 + length * stats.mean**2) / stats.rms**2
    return Lines(count, spread, sum_power, empty, 0, 0, 0)


def _matrix(n: int, m: int, stats: Stats, population: Population) -> Matrix:
    """What the sketch of such a matrix gives on average."""
    _, draw, orthogonal, zero_rows = population
    rows = _lines(n, m, stats, orthogonal and n <= m, zero_rows)
    columns = _lines(m, n, stats, orthogonal and m <= n, 0)
    # The mean adds one singular value, whose square is n m mean^2.
    shifted = (stats.mean / stats.rms) ** 2
    fourth = (1 - shifted) ** 2 * (n + m + stats.sample.kurtosis - 2) / (n * m) + shifted**2
    bound = min(n, m) if orthogonal else min(1 / fourth, n, m)
    return Matrix(rows, columns, bound, (n, m, stats.std, hash(draw)))


class Sampled(Tensor):
    """``population`` describes any block of it. Reading it gives values of that distribution."""

    #: It stands for a tensor that has no memory.
    hollow = True

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        population: Callable[[Part], Population],
        identity: Hashable | None = None,
        trainable: bool | None = None,
    ) -> None:
        super().__init__(shape, dtype, identity, trainable)
        self.population = population

    def stats(self, part: Part) -> Stats:
        population = self.population(part)
        stats = _moments(np.sort(population.values).astype(np.float32).tobytes())
        nans, infinities = (count * part.size // stats.size for count in stats[1:3])
        sample: Sample = stats.sample._replace(size=min(part.size, SAMPLE))
        stats = stats._replace(size=part.size, nans=nans, infinities=infinities, sample=sample)
        if part.width == 1 or not (stats.std and math.isfinite(stats.rms**2)):
            return stats
        # Ties are told by their extremes, which no two real draws share.
        high = stats.high + stats.std * (hash(population.draw) % 1_000_003) * 1e-12
        matrix = _matrix(len(part.rows), len(part.columns), stats, population)
        return stats._replace(high=high, matrix=matrix)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        values, draw, *_ = self.population(whole(self))
        for first in range(start, stop, size):
            random = np.random.default_rng([abs(hash(draw)), first])
            yield random.choice(values.astype(np.float32), min(size, stop - first))
