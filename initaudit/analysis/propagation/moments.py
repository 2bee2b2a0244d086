"""A signal in mean-field theory (Poole et al. 2016, Schoenholz et al. 2017), and its algebra."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from initaudit.analysis.activations import HUGE, Activation, Response


class Moments(NamedTuple):
    """A value is its mean, plus an offset of its unit, plus a part that depends on the input."""

    mean: float = 0.0
    #: Variance of the offsets.
    fixed: float = 0.0
    #: Variance of the part that depends on the input.
    signal: float = 0.0
    #: The share of the signal that all positions of one input have in common.
    shared: float = 0.0
    #: The share of the signal that pooling and padding have left. That loss does no harm.
    dilution: float = 1.0
    #: How much more a small perturbation has grown than the signal, in power.
    chaos: float = 1.0

    @property
    def steady(self) -> float:
        """Power of the part that is the same for every input."""
        return self.mean * self.mean + self.fixed

    @property
    def power(self) -> float:
        return self.steady + self.signal

    @property
    def rms(self) -> float:
        return math.sqrt(self.power)

    def scaled(self, factor: float) -> Moments:
        power = factor * factor
        return Moments(self.mean * factor, self.fixed * power, self.signal * power, *self[3:])

    def clipped(self) -> Moments:
        """Within a range where products cannot overflow; NaN counts as huge."""
        if abs(self.mean) < HUGE and self.fixed < HUGE**2 and self.signal < HUGE**2:
            return self
        mean = self.mean if abs(self.mean) < HUGE else HUGE
        return Moments(mean, min(HUGE**2, self.fixed), min(HUGE**2, self.signal), *self[3:])


UNIT = Moments(signal=1.0)


def _blend(mean: float, fixed: float, sources: Sequence[tuple[float, Moments]]) -> Moments:
    """A signal made of independent pieces, each given with its variance and its origin."""
    signal = sum([variance for variance, _ in sources])
    if not 0 < signal < math.inf:
        return Moments(mean, fixed, signal)
    shared = undiluted = chaos = 0.0
    for variance, origin in sources:
        if share := variance / signal:
            shared += share * origin.shared
            undiluted += share / max(origin.dilution, 1e-100)
            chaos += share * origin.chaos
    return Moments(mean, fixed, signal, shared, 1 / undiluted, chaos)


def add(a: Moments, b: Moments) -> Moments:
    return _blend(a.mean + b.mean, a.fixed + b.fixed, ((a.signal, a), (b.signal, b)))


def multiply(a: Moments, b: Moments) -> Moments:
    fixed = a.fixed * b.steady + b.fixed * a.mean * a.mean
    pieces = [(a.signal * b.steady, a)]
    if b.signal:
        both = a._replace(shared=a.shared * b.shared)
        pieces += (b.signal * a.steady, b), (a.signal * b.signal, both)
    return _blend(a.mean * b.mean, fixed, pieces)


def mix(parts: Sequence[Moments], sizes: Sequence[float]) -> Moments:
    """Values drawn from several signals, as in a concatenation."""
    total = sum(sizes)
    weighted = [(size / total, part) for size, part in zip(sizes, parts, strict=True)]
    mean = sum(share * part.mean for share, part in weighted)
    fixed = sum(share * (p.fixed + (p.mean - mean) * (p.mean - mean)) for share, p in weighted)
    return _blend(mean, fixed, [(share * part.signal, part) for share, part in weighted])


def contract(x: Moments, weight: Moments, fan_in: float) -> Moments:
    """A sum over ``fan_in`` independent products."""
    product = multiply(x, weight)
    return Moments(
        fan_in * product.mean, fan_in * product.fixed, fan_in * product.signal, *product[3:]
    )


def average(x: Moments, kept: float) -> Moments:
    """An average over positions, which keeps that share of the signal they do not share."""
    left = x.shared + (1 - x.shared) * kept
    return x._replace(signal=x.signal * left, shared=x.shared / left, dilution=x.dilution * left)


def _rounded(value: float) -> float:
    return float(f"{value:.2e}")


def activate(x: Moments, function: Activation) -> tuple[Moments, Response]:
    """Three digits are plenty, and let the repeated layers of a deep network share one result."""
    x = x.clipped()
    response = function.respond(_rounded(x.mean), _rounded(x.fixed), _rounded(x.signal))
    shared = x.shared * (response.linear_share + (1 - response.linear_share) * x.shared)
    chaos = x.chaos
    if function.bounded and response.signal > 0:
        chaos = min(chaos * max(response.slope_power * x.signal / response.signal, 1.0), HUGE)
    return Moments(*response[:3], shared, x.dilution, chaos), response
