"""The few numbers that are kept of each tensor, condensed from the sums of ``sums``."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from initaudit.model.dtypes import FLOAT32, Array
from initaudit.statistics.sums import PRINTS, Partial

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
    fingerprint: Hashable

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
        matrix = matrix and matrix._replace(fingerprint=(matrix.fingerprint, factor))
        mean, std, low, high = (factor * x for x in (self.mean, self.std, self.low, self.high))
        return Stats(self.size, self.nans, self.infinities, mean, std, low, high, sample, matrix)


def _kurtoses(values: Array, counts: Array, low: Array, high: Array) -> Array:
    """Of sorted rows. Only so many values from ``low`` to ``high`` count, and the rest are NaN."""
    units = values - (low / 2 + high / 2)[:, None]
    units /= np.maximum(high / 2 - low / 2, np.finfo(values.dtype).smallest_subnormal)[:, None]
    missing = np.isnan(units) if counts.min() < values.shape[1] else np.s_[:0]
    units[missing] = 0
    units -= (units.sum(1) / counts).astype(units.dtype)[:, None]
    units[missing] = 0
    units *= units
    return np.asarray(counts * np.vecdot(units, units) / units.sum(1).astype(np.float64) ** 2)


def _counts_below(values: Array, limits: Array) -> Array:
    """For each limit, a binary search in all sorted rows at once."""
    size, each = values.shape[1], np.arange(len(values))
    counts = np.zeros((len(limits), len(values)), int)
    for power in reversed(range(size.bit_length())):
        tried = np.minimum(counts + (1 << power), size)
        counts = np.where(values[each, tried - 1] < limits[:, None], tried, counts)
    return counts


def samples_of(samples: Array) -> list[Sample]:
    """One for each row."""
    values = np.sort(samples)
    if not np.isfinite(values[:, [0, -1]]).all():
        values = np.sort(np.where(np.isfinite(values), values, np.nan))
    tiny, size = FLOAT32.smallest_normal, values.shape[1]
    limits = np.array([-tiny, 0, np.inf, 0, tiny], values.dtype)
    limits[3:] = np.nextafter(limits[3:], 1, dtype=values.dtype)
    below, negative, counts, positive, above = _counts_below(values, limits)
    zeros, each = positive - negative, np.arange(len(values))
    nonzero = counts - zeros
    cut = (nonzero * SHOULDER / 2).astype(int)
    # These are places among the nonzero values.
    places = np.array([nonzero // 4, 3 * nonzero // 4, cut, nonzero - 1 - cut])
    places = (places + zeros * (places >= negative)).clip(0, size - 1)
    first, third, bottom, top = values[each, places].astype(np.float64)
    low, high = values[:, 0], values[each, counts - 1]
    steps = np.bitwise_count(np.packbits(values[:, 1:] > values[:, :-1], 1)).sum(1)
    with np.errstate(all="ignore"):
        robust, kurtoses = (
            (third / 2 - first / 2) / NORMAL_MEDIAN,
            _kurtoses(values, counts, low, high),
        )
        shares = np.array([zeros, above - below - zeros]) / np.maximum(counts, 1)
        columns = (counts, kurtoses, robust, *shares, 1 + steps, top - bottom)
    found = map(Sample, *(column.tolist() for column in columns))
    return [x if x.distinct > 1 else Sample(x.size, zero_share=x.zero_share) for x in found]


def _copies(prints: Array) -> Array:
    """Along the last axis but one, how many lines equal the line before. NaN equals none."""
    tolerance = SAME_ROW * (np.abs(prints[..., 1:, :]) @ np.ones(PRINTS))
    gaps = np.abs(np.diff(prints, axis=-2))
    close = reduce(np.logical_and, (gaps[..., i] <= tolerance for i in range(PRINTS)))
    return np.asarray(close.sum(-1))


def _jumps(squares: Array) -> int:
    """The line between two stretches is left out, as it may hold some of each."""
    count = len(squares) - 2 * STRETCH
    if count < 1:
        return 0
    windows = np.stack([squares[i : i + count + STRETCH + 1] for i in range(STRETCH)])
    low, high = windows.min(0), windows.max(0) * SCALE_JUMP**2
    found = (low[:count] > high[-count:]) | (low[-count:] > high[:count])
    return int(found[0] + np.count_nonzero(found[1:] & ~found[:-1]))


def _lines(squares: Array, sums: Array, prints: Array) -> list[Lines]:
    """The first axis is over the matrices."""
    total = squares.shape[1]
    filled = squares > squares.mean(1, keepdims=True) * EMPTY_ROW**2
    counts = filled.sum(1)
    typical = np.vecdot(squares, filled) / counts
    relative, sums = (squares / typical[:, None] - 1) * filled, sums * filled
    spreads = np.vecdot(relative, relative) / np.maximum(counts - 1, 1)
    prints = prints if filled.all() else np.where(filled[..., None], prints, np.nan)
    order = prints[..., 0].argsort() + total * np.arange(len(squares))[:, None]
    copies = _copies(prints.reshape(-1, PRINTS).take(order, 0))
    uneven = squares.min(1) * SCALE_JUMP**2 < squares.max(1)
    columns = (counts, spreads, np.vecdot(sums, sums) / (typical * counts), copies, uneven)
    return [
        Lines(
            total,
            spread,
            sum_power,
            total - count,
            copied,
            int(_copies(prints[i, filled[i]])) if copied else 0,
            _jumps(squares[i]) if is_uneven else 0,
            int(filled[i].argmin()) if is_uneven else 0,
        )
        if count
        else Lines(total, 0.0, 0.0, total, 0, 0, 0)
        for i, (count, spread, sum_power, copied, is_uneven) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        )
    ]


def _matrices(partials: Sequence[Partial]) -> list[Matrix]:
    fields: Any = zip(*(partial.sketch or () for partial in partials), strict=True)
    row_squares, row_prints, column_squares, product, projected = map(np.array, fields)
    row_sums, probes = row_prints[..., 0], product[:, 1:]
    rows = _lines(row_squares, row_sums, row_prints[..., 1:])
    columns = _lines(column_squares, product[:, 0], probes[:, :PRINTS].mT)
    totals, fourths = row_squares.sum(1), np.vecdot(probes, probes).sum(1)
    # Dividing by the same probes' second power cancels most of their noise.
    bounds = np.where(fourths > 0, totals * np.maximum(projected, 0) / fourths, 0.0)
    bounds = np.minimum(bounds, min(rows[0].total, columns[0].total))
    scales = [partial.scale for partial in partials]
    prints = np.column_stack([totals, scales, probes[:, :PRINTS, 0], row_sums[:, [0, -1]]])
    return [*map(Matrix, rows, columns, bounds.tolist(), map(bytes, prints + 0.0))]


def condense(partials: Sequence[Partial]) -> list[Stats]:
    """The statistics of like parts, each from the merged sums over all of its rows."""
    with np.errstate(all="ignore"):
        samples = samples_of(np.array([partial.sample for partial in partials]))
        matrices = _matrices(partials) if partials[0].sketch else [None] * len(partials)
    found = []
    for partial, sample, matrix in zip(partials, samples, matrices, strict=True):
        finite, nans, infinities, low, high, mean, deviations, scale, values, _ = partial
        mean, std = mean * scale, math.sqrt(max(deviations, 0) / max(finite, 1)) * scale
        if low == high:
            mean, std, sample = low, 0.0, Sample(len(values), zero_share=float(low == 0))
        size = finite + nans + infinities
        found.append(Stats(size, nans, infinities, mean, std, low, high, sample, matrix))
    return found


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
