"""Distribution tests: whether a matrix is one of independent draws, and if not, how it differs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor
from initaudit.statistics.spectrum import Spectrum
from initaudit.statistics.summary import Lines, Matrix, Stats

#: Standard errors that a test allows; with thousands of tests per model, four is too few.
SIGMAS = 5.0
#: No weight comes near this; random bits pass it in almost a third of their values.
ABSURD = 1e15
#: Among 1e12 normal values the largest is 7 stds out.
OUTLIER_STDS = 12.0
#: The mean's singular value, over the largest that the random part gives.
DOMINANT_MEAN = 1.5
#: Squared norms of random lines of length n have a relative variance near 2/n. Under this over n,
#: they were made equal.
EQUAL_NORMS = 0.01
#: A random square matrix has a rank bound of half its side; a sinusoidal table has less than this.
TABLE_RANK = 0.4


class Distribution(StrEnum):
    """The first that fits, in this order."""

    NON_FINITE = "non-finite"
    GARBAGE = "garbage"
    CONSTANT = "constant"
    PATCHY = "patchy"
    #: Few distinct values, or rows of equal norm that are not random: tables, fixed kernels.
    STRUCTURED = "structured"
    REPEATED = "repeated"
    SHIFTED = "shifted"
    LOW_RANK = "low-rank"
    OUTLIERS = "outliers"
    ORTHOGONAL = "orthogonal"
    RANDOM = "random"
    #: None of the others, as training leaves a matrix.
    IRREGULAR = "irregular"


_PLAIN = (Distribution.RANDOM, Distribution.ORTHOGONAL)
_ODDEST_FIRST = (*(member for member in Distribution if member not in _PLAIN), *_PLAIN)


class Bulk(Tensor):
    """A tensor with zeros in place of its outliers."""

    def __init__(self, whole: Tensor, stats: Stats) -> None:
        super().__init__(whole.shape, whole.dtype, (whole.identity, Bulk))
        self._whole, self._limit = whole, OUTLIER_STDS * stats.sample.robust_std

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        for chunk in map(self._whole.to_host, self._whole.chunks(start, stop, size)):
            yield chunk * (abs(chunk) < self._limit)


def is_garbage(stats: Stats) -> bool:
    """Whether the values look like integers, pointers or other bytes read as floats."""
    sample = stats.sample
    if sample.distinct <= 3:
        return stats.peak > 0 and sample.denormal_share + sample.zero_share == 1 > sample.zero_share
    mixed = stats.peak > ABSURD and (
        sample.denormal_share > 0 or stats.peak > 1e6 * sample.robust_std
    )
    return mixed or (sample.denormal_share > 0 and sample.denormal_share + sample.zero_share > 0.95)


def _spread_excess(lines: Lines, length: int, kurtosis: float) -> float:
    """How far the norms vary beyond what independent draws give, in standard errors."""
    count = lines.total - lines.empty
    expected = max(kurtosis - 1, 0.5) / length
    if count < 3:
        return 0.0
    error = math.sqrt((2 + 12 / length) / count + 0.0004)
    return math.log(max(lines.spread / expected, 1e-9)) / error


def irregularity(stats: Stats) -> float:
    """The most that any test of independent draws is off, in standard errors."""
    matrix = stats.matrix
    if matrix is None or not matrix.rank_bound:
        return 0.0
    rows, columns = matrix.rows, matrix.columns
    n, m = rows.total - rows.empty, columns.total - columns.empty
    density = 1 - stats.sample.zero_share
    kurtosis = min(stats.sample.kurtosis, 3.2 / max(density, 0.01))
    expected = n * m / (n + m + kurtosis - 2)
    # The sketch's own noise, and that of the draw.
    error = math.sqrt(0.3 * min(n, m) / max(n, m) / expected + 2 / (n * m) + 1e-5)
    sums = [
        math.log(max(x.sum_power, 1e-9)) / math.sqrt(2 / x.total + 1e-4) for x in (rows, columns)
    ]
    norms = _spread_excess(rows, m, kurtosis), _spread_excess(columns, n, kurtosis)
    return max(math.log(expected / matrix.rank_bound) / error, *norms, *sums)


def mean_dominance(stats: Stats, matrix: Matrix) -> float:
    """The singular value that the mean adds, over the largest of a random matrix of that std."""
    n, m = matrix.rows.total, matrix.columns.total
    if abs(stats.mean) * math.sqrt(stats.size) < 2 * SIGMAS * stats.std:
        return 0.0
    # A few values may lie close together by chance. This is Student's t as a normal deviate.
    if (stats.size - 1) * 2 * math.log(stats.rms / (stats.std or 1e-300) or 1) < SIGMAS**2:
        return 0.0
    return (
        abs(stats.mean) * math.sqrt(n * m) / ((stats.std or 1e-300) * (math.sqrt(n) + math.sqrt(m)))
    )


def _is_repeated(lines: Lines, length: int) -> bool:
    return length >= 4 and lines.copies >= max(2, 0.2 * lines.total)


def _is_orthogonal(matrix: Matrix) -> bool:
    """All singular values are equal, and so are the norms along the shorter side."""
    spread = min(matrix.rows.spread, matrix.columns.spread)
    longer = max(matrix.rows.total, matrix.columns.total)
    return (
        matrix.side > 2 and spread < EQUAL_NORMS / longer and matrix.rank_bound > 0.95 * matrix.side
    )


def distribution(stats: Stats, spectrum: Spectrum | None = None) -> Distribution:
    """The test result for one matrix. ``LOW_RANK`` needs its spectrum."""
    matrix, sample = stats.matrix, stats.sample
    if is_garbage(stats):
        return Distribution.GARBAGE
    if not stats.finite:
        return Distribution.NON_FINITE
    if stats.constant and stats.size > 1:
        return Distribution.CONSTANT
    if matrix is None:
        return Distribution.RANDOM
    rows, columns = matrix.rows, matrix.columns
    if rows.jumps >= 3 and rows.spread > 1:
        return Distribution.PATCHY
    few_values = sample.distinct <= min(8, sample.size // 8) and sample.zero_share > 0.4
    equal_norms = rows.spread < EQUAL_NORMS / columns.total and not rows.copies
    if few_values or (equal_norms and matrix.rank_bound < TABLE_RANK * matrix.side):
        return Distribution.STRUCTURED
    if _is_repeated(rows, columns.total) or _is_repeated(columns, rows.total):
        return Distribution.REPEATED
    if mean_dominance(stats, matrix) > DOMINANT_MEAN:
        return Distribution.SHIFTED
    if spectrum and spectrum.numerical_rank <= matrix.side / 2:
        return Distribution.LOW_RANK
    if _is_orthogonal(matrix):
        return Distribution.ORTHOGONAL
    if stats.peak > OUTLIER_STDS * sample.robust_std > 0 and sample.size >= 256:
        return Distribution.OUTLIERS
    return Distribution.RANDOM if irregularity(stats) < SIGMAS else Distribution.IRREGULAR


def of_parts(parts: Sequence[Stats], spectra: Mapping[int, Spectrum]) -> Distribution:
    """The least ordinary result among a tensor's parts. Zeros in one say nothing of the rest."""
    if len(parts) == 1:
        return distribution(parts[0], spectra.get(0))
    found = {distribution(stats, spectra.get(index)) for index, stats in enumerate(parts)}
    return min(found - {Distribution.CONSTANT} or found, key=_ODDEST_FIRST.index)
