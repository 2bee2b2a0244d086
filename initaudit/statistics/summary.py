"""The few numbers that are kept of each tensor, condensed from the sums of ``sums``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from initaudit.model.dtypes import FLOAT32, Array
from initaudit.statistics.sums import PRINTS, Partial, Sketch

#: Rows count as equal if their projections agree to this share of their norm; float32 sums of
#: equal rows differ by about 1e-6.
SAME_ROW = 2e-5
#: A row this far below the typical norm holds nothing.
EMPTY_ROW = 1e-6
#: Neighbouring stretches of so many rows, with norms this factor apart, are not one draw.
STRETCH = 6
SCALE_JUMP = 10.0
#: The share of a sample that lies outside its core.
SHOULDER = 0.04
#: The median of |x| for a standard normal x.
NORMAL_MEDIAN = 0.6745


class Sample(NamedTuple):
    """The form of the distribution, from a sample."""

    size: int = 0
    kurtosis: float = 1.0
    #: The std that the middle half of the nonzero values implies, whatever the tails hold.
    robust_std: float = 0.0
    zero_share: float = 0.0
    denormal_share: float = 0.0
    distinct: int = 1
    #: The range of the nonzero values without the outer ``SHOULDER`` of them.
    core: float = 0.0


class Lines(NamedTuple):
    """The rows, or the columns, of a matrix."""

    total: int
    #: Variance of the squared norms over their squared mean, without the empty lines.
    spread: float
    #: Mean square of the lines' sums, over what independent values of mean zero would give.
    sum_power: float
    empty: int
    #: Nonempty lines that equal an earlier one.
    copies: int
    #: Nonempty lines that equal the line just before them.
    adjacent_copies: int
    #: Places where the norm jumps by ``SCALE_JUMP`` from one stretch of lines to the next.
    jumps: int
    first_empty: int = 0


class Matrix(NamedTuple):
    """What the sketch says of a matrix."""

    rows: Lines
    columns: Lines
    #: Estimates (sum of s^2)^2 / sum of s^4, a lower bound on the effective rank.
    rank_bound: float
    #: Equal for equal matrices, and almost surely for no others.
    fingerprint: tuple[float, ...]

    @property
    def side(self) -> int:
        """The smaller dimension. A kernel that uses only its centre counts as that matrix."""
        total, used = self.columns.total, self.columns.total - self.columns.empty
        centre_only = used > 0 and not total % used and total // used % 2 == 1
        return min(self.rows.total, used if centre_only else total)


class Stats(NamedTuple):
    """Of a tensor or one part of it. Moments and extremes cover the finite values."""

    size: int
    nans: int
    infinities: int
    mean: float
    std: float
    low: float
    high: float
    sample: Sample = Sample()
    matrix: Matrix | None = None

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infinities)

    @property
    def constant(self) -> bool:
        return self.low == self.high and self.finite

    @property
    def zero(self) -> bool:
        return self.constant and self.high == 0

    def times(self, factor: float) -> Stats:
        """Those of the values times a positive factor."""
        sample, matrix = self.sample, self.matrix
        sample = sample._replace(robust_std=factor * sample.robust_std, core=factor * sample.core)
        matrix = matrix and matrix._replace(fingerprint=(*matrix.fingerprint, factor))
        mean, std, low, high = (factor * x for x in (self.mean, self.std, self.low, self.high))
        return Stats(self.size, self.nans, self.infinities, mean, std, low, high, sample, matrix)


def _constant_sample(count: int, value: float) -> Sample:
    return Sample(count, zero_share=float(count > 0 and value == 0))


def sample_of(sample: Array) -> Sample:
    values = np.sort(sample[np.isfinite(sample)]).astype(np.float64)
    count = len(values)
    if not count or values[0] == values[-1]:
        return _constant_sample(count, values[0] if count else 0.0)
    tiny = FLOAT32.smallest_normal
    below, negative = values.searchsorted((-tiny, 0.0)).tolist()
    positive, above = values.searchsorted((0.0, tiny), "right").tolist()
    zeros = positive - negative
    nonzero = np.concatenate((values[:negative], values[positive:])) if zeros else values
    robust = (nonzero[3 * len(nonzero) // 4] / 2 - nonzero[len(nonzero) // 4] / 2) / NORMAL_MEDIAN
    cut = int(len(nonzero) * SHOULDER / 2)
    core = float(nonzero[-1 - cut]) - float(nonzero[cut])
    distinct = 1 + np.count_nonzero(values[1:] != values[:-1])
    values /= max(-values[0], values[-1])
    squares = np.square(values - values.sum() / count)
    kurtosis = count * (squares @ squares) / squares.sum() ** 2
    denormals = above - below - zeros
    return Sample(
        count, float(kurtosis), float(robust), zeros / count, denormals / count, int(distinct), core
    )


def _copies(prints: Array, tolerance: Array) -> int:
    close = np.abs(prints[1:] - prints[:-1]) <= tolerance[1:]
    return int(np.count_nonzero(close.all(1))) if np.count_nonzero(close) else 0


def _jumps(squares: Array) -> int:
    """The line between two stretches is left out, as it may hold some of each."""
    count = len(squares) - 2 * STRETCH
    if count < 1:
        return 0
    windows = np.stack([squares[i : i + count + STRETCH + 1] for i in range(STRETCH)])
    low, high = windows.min(0), windows.max(0) * SCALE_JUMP**2
    found = (low[:count] > high[-count:]) | (low[-count:] > high[:count])
    return int(found[0] + np.count_nonzero(found[1:] & ~found[:-1]))


def _lines(squares: Array, sums: Array, prints: Array) -> Lines:
    count = len(squares)
    typical = squares.sum() / count
    if not typical:
        return Lines(count, 0.0, 0.0, count, 0, 0, 0)
    jumps = empty = first_empty = 0
    if squares.min() * SCALE_JUMP**2 < squares.max():
        jumps = _jumps(squares)
        filled = squares > typical * EMPTY_ROW**2
        squares, sums, prints = squares[filled], sums[filled], prints[filled]
        empty, first_empty, typical = count - len(squares), int(filled.argmin()), squares.mean()
    relative = squares / typical - 1
    order = prints[:, 0].argsort()
    ordered = prints[order]
    tolerance = SAME_ROW * np.abs(prints).sum(1, keepdims=True)
    copies = _copies(ordered, tolerance[order])
    spread = float(relative @ relative) / max(len(squares) - 1, 1)
    sum_power = float(sums @ sums / (typical * len(squares)))
    adjacent = _copies(prints, tolerance) if copies else 0
    return Lines(count, spread, sum_power, empty, copies, adjacent, jumps, first_empty)


def _matrix(sketch: Sketch, scale: float) -> Matrix:
    row_sums, probes = sketch.row_prints[:, 0], sketch.product[1:]
    rows = _lines(sketch.row_squares, row_sums, sketch.row_prints[:, 1:])
    columns = _lines(sketch.column_squares, sketch.product[0], probes[:PRINTS].T)
    total = float(sketch.row_squares.sum())
    # Dividing by the same probes' second power cancels most of their noise.
    fourth = float(np.vdot(probes, probes))
    bound = (
        min(total * max(sketch.projected, 0) / fourth, rows.total, columns.total) if fourth else 0.0
    )
    fingerprint = (total, scale, *probes[:PRINTS, 0].tolist(), *row_sums[[0, -1]].tolist())
    return Matrix(rows, columns, bound, fingerprint)


def condense(partial: Partial) -> Stats:
    """The statistics of a part, from the merged sums over all of its rows."""
    size = partial.finite + partial.nans + partial.infinities
    mean = partial.mean * partial.scale
    std = math.sqrt(max(partial.deviations, 0) / max(partial.finite, 1)) * partial.scale
    constant = partial.low == partial.high
    if constant:
        mean, std = partial.low, 0.0
    with np.errstate(all="ignore"):
        sample = (
            _constant_sample(len(partial.sample), mean) if constant else sample_of(partial.sample)
        )
        matrix = None if partial.sketch is None else _matrix(partial.sketch, partial.scale)
    counts = (size, partial.nans, partial.infinities)
    return Stats(*counts, mean, std, partial.low, partial.high, sample, matrix)


def combine(parts: Sequence[Stats]) -> Stats:
    """The statistics of a tensor, from those of its parts. Only a single part keeps a matrix."""
    if len(parts) == 1:
        return parts[0]
    size = sum(part.size for part in parts)
    mean = sum(part.mean * (part.size / size) for part in parts)
    std = math.hypot(*(math.hypot(p.std, p.mean - mean) * math.sqrt(p.size / size) for p in parts))
    nans, infinities = sum(part.nans for part in parts), sum(part.infinities for part in parts)
    low, high = min(part.low for part in parts), max(part.high for part in parts)
    return Stats(size, nans, infinities, mean, std, low, high, parts[-1].sample)
