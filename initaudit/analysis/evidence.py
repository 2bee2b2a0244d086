"""The tests that tell training from a draw. ``benchmarks/state.py`` measures their false alarms.

Training moves every trainable tensor at once. So a matrix that fails the tests of a draw, and a
bias or gain beside it that has left its initial values, are two independent witnesses.
"""

import math
from enum import Enum, auto

from initaudit.analysis.layers import TESTABLE_SIZE, Kind, Weights
from initaudit.model.dtypes import BFLOAT16
from initaudit.statistics.distribution import SIGMAS, Distribution, irregularity, is_garbage
from initaudit.statistics.summary import SHOULDER, Stats

#: The kurtosis is 1.8 for a uniform draw, and 2.4 for a normal one that is cut at two stds.
NEARLY_UNIFORM = 2.2
#: With fewer distinct values, as in float8, an edge is as wide as a rounding step.
FINE_ENOUGH = 128
#: Rounding to bfloat16 makes a value at most this many times larger.
ROUNDED_UP = 1 + BFLOAT16.eps / 2
#: The chance that a default bias is taken for none, since all its values lie far inside the bound.
BIAS_ALPHA = 1e-4
#: The relative standard error of the RMS of n uniform values is this over the root of n.
UNIFORM_RMS_ERROR = math.sqrt(0.2)
#: With a larger share of NaN or infinity, the rest of a matrix cannot be tested.
FEW_LOST = 0.01
#: Eight bits hold no more values than this. A draw in bfloat16 has several times as many.
MOST_LEVELS = 256


class Evidence(Enum):
    """What a bias or a gain says about training."""

    #: It holds one value, or that and zeros, as an initializer leaves it.
    EXACT = auto()
    #: It is a bias as torch's layers draw it. Brief training may leave it looking so.
    DEFAULT = auto()
    #: It was trained, or drawn in another way.
    OTHER = auto()


def _default_bounds(layer: Weights) -> set[float]:
    """torch draws weights and biases from U(-b, b), where b is one over the root of the fan-in."""
    fans = {layer.fan_in, layer.tensor.size // layer.tensor.shape[0]}
    return {fan**-0.5 for fan in ({layer.fan_out} if layer.kind is Kind.RECURRENT else fans)}


def sharp_edge(layer: Weights) -> bool | None:
    """For a nearly uniform matrix, whether its edge is still sharp. Training soon blurs it."""
    stats = layer.part_stats[0]
    sample = stats.sample
    dense = sample.size * (1 - sample.zero_share)
    if stats.size < TESTABLE_SIZE or 2 * dense < sample.size or not stats.std:
        return None
    if sample.kurtosis > NEARLY_UNIFORM:
        return None
    if sample.distinct < FINE_ENOUGH:
        return True
    noise, bound = SIGMAS * math.sqrt(SHOULDER / dense), sample.core / (1 - SHOULDER) / 2
    # Where the bound is torch's own it is known exactly, and one value beyond it is enough.
    xavier = math.sqrt(6 / (layer.fan_in + layer.fan_out))
    fitting = {x for x in (*_default_bounds(layer), xavier) if abs(bound / x - 1) < noise / 2}
    if fitting - {xavier} and stats.peak > max(fitting) * ROUNDED_UP:
        return False
    return (stats.high - stats.low) / 2 * (1 - noise - BFLOAT16.eps) < bound


def is_continuous(layer: Weights) -> bool:
    """Whether it has as many distinct values as a draw, and so was not quantized."""
    sample = layer.stats.sample
    nonzero = sample.size * (1 - sample.zero_share)
    return layer.tensor.dtype.itemsize > 1 and sample.distinct > min(nonzero / 2, MOST_LEVELS)


def unlike_a_draw(layer: Weights) -> bool:
    """Whether it fails the test of independent values or of a sharp edge, for no known fault."""
    stats, first = layer.stats, layer.part_stats[0]
    if layer.distribution is Distribution.NON_FINITE:
        testable = stats.nans + stats.infinities < FEW_LOST * stats.size
        return testable and irregularity(first) > SIGMAS
    if layer.distribution is Distribution.OUTLIERS:
        return not layer.random_bulk
    irregular = (Distribution.IRREGULAR, Distribution.PATCHY)
    return layer.distribution in irregular or sharp_edge(layer) is False


def is_default_bias(stats: Stats, layer: Weights) -> bool:
    """Whether it fits the draw that torch's layers give their bias."""
    for bound in _default_bounds(layer):
        reach = stats.peak / bound
        if BIAS_ALPHA ** (1 / stats.size) <= reach <= ROUNDED_UP:
            error = abs(stats.rms * math.sqrt(3) / bound - 1) * math.sqrt(stats.size)
            if error < SIGMAS * UNIFORM_RMS_ERROR:
                return True
    return False


def read_vector(stats: Stats, layer: Weights | None) -> Evidence | None:
    """None for corrupt values, and for a lone number, which says nothing unless it is 0 or 1."""
    if not stats.finite or is_garbage(stats) or (stats.size == 1 and stats.high not in (0, 1)):
        return None
    if stats.constant or (stats.sample.distinct == 2 and stats.sample.zero_share):
        return Evidence.EXACT
    if layer and not unlike_a_draw(layer) and is_default_bias(stats, layer):
        return Evidence.DEFAULT
    return Evidence.OTHER
