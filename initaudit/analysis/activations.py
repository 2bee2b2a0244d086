"""An activation as a function: which known one it is, and what it does to a Gaussian."""

import math
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.functions import ACTIVATIONS, FLAT, FUNCTIONS, is_dead
from initaudit.model.ops import Op, Source

Function = Callable[[Array], Array]

#: Where functions are compared. The far points tell ReLU6 from ReLU.
POINTS = np.r_[-9.0, np.linspace(-4, 4, 32), 9.0]
#: GELU's tanh and sigmoid approximations stay this close to it.
SAME_FUNCTION = 0.022
#: Results are clipped to this, so that their squares stay finite.
HUGE = 1e60

_NODES = np.linspace(-4.6, 4.6, 24)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_NODES /= math.sqrt(_WEIGHTS @ _NODES**2)
#: The nodes within three stds, which is about as far as a batch reaches.
_BATCH = slice(4, -4)
_WIDE = np.linspace(-6, 6, 49)


class Response(NamedTuple):
    """The output for an input with a mean, a fixed offset per unit, and a signal."""

    mean: float
    fixed: float
    signal: float
    #: The share of the output's signal that is linear in the input's.
    linear_share: float
    #: Mean squared slope: the factor on a gradient's or a perturbation's power.
    slope_power: float
    dead: float
    saturated: float


class Activation:
    """An elementwise function. ``slope`` is set if it is affine, and its name is then "none"."""

    def __init__(self, name: str, function: Function, slope: float | None = None) -> None:
        self.name, self._function, self.slope = name, function, slope
        self.respond = lru_cache(maxsize=256)(self._respond)

    def __call__(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(self._function(x), np.float64)
        return np.where(np.isnan(values), 0, np.minimum(np.maximum(values, -HUGE), HUGE))

    @cached_property
    def at_zero(self) -> float:
        return float(self(np.zeros(1))[0])

    @cached_property
    def slope_at_zero(self) -> float:
        """From the left, which is the side that torch takes at a ReLU's corner."""
        return (self.at_zero - float(self(np.array([-1e-6]))[0])) / 1e-6

    @cached_property
    def _slopes(self) -> Array:
        return np.asarray(np.abs(self(POINTS + 1e-4) - self(POINTS)) / 1e-4)

    @cached_property
    def bounded(self) -> bool:
        """Whether it squashes, like tanh, rather than rectifies."""
        far = np.abs(self(np.array([-1e3, -31.0, 31.0, 1e3])))
        return self.name != "relu6" and bool(far.max() <= 1.5 * np.abs(self(POINTS)).max())

    @cached_property
    def unit_power(self) -> float:
        """The mean square of its output for a standard normal input."""
        return float(_WEIGHTS @ self(_NODES) ** 2)

    @cached_property
    def gain(self) -> float:
        """The weights' std, times the root of the fan-in, that keeps a chain's signal steady."""
        if self.slope is not None:
            return 1.0
        if self.bounded:
            centred = abs(self.at_zero) < 1e-6 and self.slope_at_zero != 0
            return round(1 / abs(self.slope_at_zero), 4) if centred else 1.0
        gain = 1.0
        for _ in range(12):
            power = float(_WEIGHTS @ self(gain * _NODES) ** 2)
            gain = min(max(gain / (power or 1) ** 0.4, 1e-3), 1e3)
        return round(gain, 4)

    def _respond(self, mean: float, fixed: float, signal: float) -> Response:
        """By Gaussian quadrature, over units (rows) and over inputs (columns)."""
        offsets = mean + math.sqrt(fixed) * _NODES
        # A signal far below the offsets would drown in rounding; it is linear there anyway.
        spread = max(math.sqrt(signal), 1e-7 * (abs(mean) + math.sqrt(fixed)), 1e-150)
        values = self(offsets[:, None] + spread * _NODES)
        units = values @ _WEIGHTS
        centred = values - units[:, None]
        varying = float(_WEIGHTS @ np.square(centred) @ _WEIGHTS)
        linear = float(_WEIGHTS @ np.square(centred @ (_WEIGHTS * _NODES)))
        centre = float(_WEIGHTS @ units)

        # Slopes need a grid that also resolves the bend, however wide the input is.
        std = max(math.sqrt(fixed + signal), spread)
        bend = (POINTS - mean) / std
        z = np.sort(np.concatenate((_WIDE, bend[np.abs(bend) < 6])))
        steps = np.diff(z)
        masses = steps * np.exp(-np.square(z[1:] - steps / 2) / 2)
        masses /= masses.sum()
        curve = self(mean + std * z)
        slopes = np.minimum(np.abs(np.diff(curve)) / np.maximum(std * steps, 1e-300), HUGE)
        slope_power = float(masses @ np.square(slopes))
        flat = slopes < FLAT * self._slopes.max()
        dead = is_dead(np.abs(values[:, _BATCH]).max(1), spread * np.ptp(_NODES[_BATCH]))
        rounded_away = varying < 1e-24 * float(_WEIGHTS @ np.square(units))
        return Response(
            centre,
            float(_WEIGHTS @ np.square(units - centre)),
            slope_power * signal if rounded_away else varying * signal / spread**2,
            min(linear / varying, 1.0) if varying else 1.0,
            slope_power,
            0.0 if self.bounded else float(_WEIGHTS @ dead),
            float(masses @ flat) if self.bounded else 0.0,
        )


class Elementwise(Op):
    """(x) In a lowered graph, a whole chain of elementwise ops on one tensor."""

    activation: Activation
    source: Source = Source.GRAPH


LINEAR = Activation("none", lambda x: x, 1.0)


@lru_cache(maxsize=256)
def named(name: str, params: tuple[float, ...] = ()) -> Activation:
    """A function of ``FUNCTIONS``, or "none"."""
    if name == "none":
        return LINEAR
    return Activation(name, lambda x: FUNCTIONS[name](x, *params))


@cache
def _known() -> dict[str, Array]:
    return {name: function(POINTS) for name, function in ACTIVATIONS.items()}


def recognize(function: Function, values: Array, fallback: str) -> Activation:
    """Name a function by its ``values`` at ``POINTS``, up to a factor on its output."""
    size = float(np.abs(values).max())
    if not math.isfinite(size):
        return Activation(fallback, function)
    slopes = np.diff(values) / np.diff(POINTS)
    if np.ptp(slopes) <= 1e-9 * size:
        return Activation("none", function, float(slopes[0]))
    errors = {}
    for name, known in _known().items():
        factor = float(values @ known / (known @ known))
        if factor > 0:
            errors[name] = float(np.abs(values / factor - known).max())
    best = min(errors, key=errors.__getitem__, default=fallback)
    return Activation(best if errors.get(best, 1) < SAME_FUNCTION else fallback, function)
