"""Elementwise functions of one tensor, named and parametrized as in ``torch.nn.functional``."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from initaudit.model.dtypes import Array

#: A slope below this passes next to no gradient. It is twice that of the usual leaky ReLU.
FLAT = 0.02
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def is_dead(output_peak: Any, input_range: Any) -> Any:
    """Whether a unit's output stays near zero over all its inputs. It takes arrays or tensors."""
    return output_peak <= FLAT * input_range.clip(max=1)


def _erfc(x: Array) -> Array:
    """Numerical Recipes' Chebyshev fit; the relative error stays below 1.2e-7 in the tails too."""
    t = 1 / (1 + 0.5 * np.abs(x))
    series = 0.17087277 * t
    for c in (-0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418):
        series = (series + c) * t
    tail = t * np.exp(-x * x - 1.26551223 + t * (1.00002368 + t * (0.37409196 + series)))
    return np.asarray(np.where(x >= 0, tail, 2 - tail))


def _softplus(x: Array, beta: float = 1.0) -> Array:
    return np.asarray(np.logaddexp(0, beta * x) / beta)


def _sigmoid(x: Array) -> Array:
    return np.exp(-_softplus(-x))


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _hardsigmoid(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


#: Activations, by the names that reports use. Extra arguments are a node's ``params``.
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, slope * x),
    "prelu": lambda x, slope=0.25: np.where(x > 0, x, slope * x),
    "gelu": lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "hardswish": lambda x: x * _hardsigmoid(x),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: alpha * _elu(x / alpha),
    "selu": lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
    "softplus": _softplus,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "hardsigmoid": _hardsigmoid,
    "hardtanh": lambda x, low=-1.0, high=1.0: np.clip(x, low, high),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "logsigmoid": lambda x: -_softplus(-x),
    "sin": np.sin,
}

#: Activations, and the pieces that others are spelled with. A clamp is a ``hardtanh``.
FUNCTIONS: dict[str, Callable[..., Array]] = ACTIVATIONS | {
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("reciprocal", "sign", "sqrt", "square")},
    "erf": lambda x: 1 - _erfc(x),
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
