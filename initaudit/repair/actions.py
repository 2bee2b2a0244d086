"""What a repair can do to a tensor. Each action gives its values, its code and its description."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from initaudit.analysis.schemes import RELU_GAIN
from initaudit.model.dtypes import Array
from initaudit.model.frozen import Frozen
from initaudit.model.graph import Shape

if TYPE_CHECKING:
    from numpy.random import Generator

    #: The generator for each numbered block of one repair's values.
    Stream = Callable[[int], Generator]

#: Each block has its own generator, so any range of values can be drawn alone.
BLOCK = 1 << 16
#: The range of a state-space layer's first step sizes (Gu and Dao 2023).
STEP_SIZES = (1e-3, 1e-1)


class Action(Frozen):
    #: The source of a function that ``code`` calls and torch lacks.
    helper: ClassVar[str] = ""

    def values(self, old: Array, span: range, shape: Shape, stream: Stream) -> Array:
        """The new values at the flat positions ``span``. Only a ``Rescale`` is given the old."""
        raise NotImplementedError

    def code(self, target: str, fan_in: int | None) -> str:
        """A Python statement. ``fan_in`` is given where torch reads the same off the shape."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def rms(self, shape: Shape) -> float:
        """The size of the values that it gives a tensor of this shape."""
        raise NotImplementedError


class Fill(Action):
    value: float = 0.0

    def values(self, old: Array, span: range, shape: Shape, stream: Stream) -> Array:
        return np.full(len(span), self.value)

    def code(self, target: str, fan_in: int | None) -> str:
        if self.value in (0, 1):
            return f"nn.init.{'ones' if self.value else 'zeros'}_({target})"
        return f"nn.init.constant_({target}, {self.value:.7g})"

    def describe(self) -> str:
        return f"set to {self.value:.4g}"

    def rms(self, shape: Shape) -> float:
        return abs(self.value)


class Rescale(Action):
    """Keeps the draw. In code, a known ``std`` is drawn instead, which holds for any seed."""

    factor: float
    std: float | None = None

    def values(self, old: Array, span: range, shape: Shape, stream: Stream) -> Array:
        return np.asarray(old * old.dtype.type(self.factor))

    def code(self, target: str, fan_in: int | None) -> str:
        if self.std:
            return Normal(self.std).code(target, fan_in)
        return f"{target}.data.mul_({self.factor:.4g})"

    def describe(self) -> str:
        return f"multiplied by {self.factor:.3g}"


class MeanOfRows(Action):
    """Gives rows that were added to a table the mean of the ``count`` rows before them."""

    count: int
    row: tuple[float, ...]

    def values(self, old: Array, span: range, shape: Shape, stream: Stream) -> Array:
        return np.array(self.row)[np.arange(span.start, span.stop) % len(self.row)]

    def code(self, target: str, fan_in: int | None) -> str:
        table = target.rpartition("[")[0]
        return f"{table}.data[{self.count}:] = {table}.data[:{self.count}].mean(0)"

    def describe(self) -> str:
        return "set to the mean of the trained rows"

    def rms(self, shape: Shape) -> float:
        return math.hypot(*self.row) / math.sqrt(len(self.row))


class Independent(Action):
    """Values that are drawn one by one."""

    def draw(self, generator: Generator, count: int) -> Array:
        raise NotImplementedError

    def values(self, old: Array, span: range, shape: Shape, stream: Stream) -> Array:
        numbers, size = range(span.start // BLOCK, span[-1] // BLOCK + 1), math.prod(shape)
        blocks = [self.draw(stream(n), min(BLOCK, size - n * BLOCK)) for n in numbers]
        return np.concatenate(blocks)[span.start % BLOCK :][: len(span)]


class Normal(Independent):
    std: float
    form: ClassVar[str] = "normal"

    def draw(self, generator: Generator, count: int) -> Array:
        return generator.standard_normal(count) * self.std

    def code(self, target: str, fan_in: int | None) -> str:
        for name, gain in (("relu", RELU_GAIN), ("linear", 1.0)):
            if fan_in and math.isclose(self.std * math.sqrt(fan_in), gain, rel_tol=2e-3):
                return f"nn.init.kaiming_{self.form}_({target}, nonlinearity={name!r})"
        return self._plain_code(target)

    def _plain_code(self, target: str) -> str:
        return f"nn.init.normal_({target}, std={self.std:.4g})"

    def describe(self) -> str:
        return f"drawn anew, {self.form} with std {self.std:.3g}"

    def rms(self, shape: Shape) -> float:
        return self.std


class Uniform(Normal):
    form = "uniform"

    def draw(self, generator: Generator, count: int) -> Array:
        return (2 * generator.random(count) - 1) * math.sqrt(3) * self.std

    def _plain_code(self, target: str) -> str:
        bound = self.std * math.sqrt(3)
        return f"nn.init.uniform_({target}, {-bound:.4g}, {bound:.4g})"


class Truncated(Normal):
    """A normal draw that is cut at two stds."""

    form = "truncated"

    def draw(self, generator: Generator, count: int) -> Array:
        values = generator.standard_normal(count)
        while (outside := np.abs(values) > 2).any():
            values[outside] = generator.standard_normal(np.count_nonzero(outside))
        return values * self.std

    def code(self, target: str, fan_in: int | None) -> str:
        bounds = f"a={-2 * self.std:.4g}, b={2 * self.std:.4g}"
        return f"nn.init.trunc_normal_({target}, std={self.std:.4g}, {bounds})"


class StepSizes(Independent):
    """The biases whose softplus is log-uniform over ``STEP_SIZES``."""

    _LOW, _HIGH = map(math.log, STEP_SIZES)

    def draw(self, generator: Generator, count: int) -> Array:
        return np.asarray(np.log(np.expm1(np.exp(generator.uniform(self._LOW, self._HIGH, count)))))

    def code(self, target: str, fan_in: int | None) -> str:
        return f"{target}.data.uniform_({self._LOW:.4g}, {self._HIGH:.4g}).exp_().expm1_().log_()"

    def describe(self) -> str:
        return f"drawn to give step sizes of {STEP_SIZES[0]} to {STEP_SIZES[1]}"

    def rms(self, shape: Shape) -> float:
        return -(self._LOW + self._HIGH) / 2


def _orthonormal(generator: Generator, rows: int, columns: int) -> Array:
    """Uniform over such matrices, which takes the signs of R's diagonal (Mezzadri 2007)."""
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return np.asarray(q if rows >= columns else q.T)


@lru_cache(maxsize=4)
def _whole(action: Orthogonal, shape: Shape, stream: Stream) -> Array:
    return action.gain * action.matrix(stream(0), shape).reshape(-1)


class Orthogonal(Action):
    """Shapes the matrix as a whole, with ``gain`` on its singular values."""

    gain: float
    form: ClassVar[str] = "orthogonal"

    def matrix(self, generator: Generator, shape: Shape) -> Array:
        return _orthonormal(generator, shape[0], math.prod(shape[1:]))

    def values(self, old: Array, span: range, shape: Shape, stream: Stream) -> Array:
        return _whole(self, shape, stream)[span.start : span.stop]

    def code(self, target: str, fan_in: int | None) -> str:
        return f"nn.init.orthogonal_({target}, gain={self.gain:.4g})"

    def describe(self) -> str:
        return f"drawn anew, {self.form} with gain {self.gain:.3g}"

    def rms(self, shape: Shape) -> float:
        return self.gain / math.sqrt(max(shape[0], math.prod(shape[1:])))


class DeltaOrthogonal(Orthogonal):
    groups: int
    form = "delta-orthogonal"
    helper = '''
def delta_orthogonal_(kernel, gain, groups):
    """An orthogonal matrix at the kernel's centre, for each group, and zeros around it."""
    centre = (..., *(length // 2 for length in kernel.shape[2:]))
    for block in kernel.zero_().chunk(groups):
        block[centre] = nn.init.orthogonal_(torch.empty(block.shape[:2]), gain)
'''

    def matrix(self, generator: Generator, shape: Shape) -> Array:
        kernel, rows = np.zeros((*shape[:2], math.prod(shape[2:]))), shape[0] // self.groups
        blocks = [_orthonormal(generator, rows, shape[1]) for _ in range(self.groups)]
        kernel[:, :, kernel.shape[2] // 2] = np.concatenate(blocks)
        return kernel

    def code(self, target: str, fan_in: int | None) -> str:
        return f"delta_orthogonal_({target}, gain={self.gain:.4g}, groups={self.groups})"


class Isometric(Orthogonal):
    tau: float
    form = "isometric"
    helper = '''
def isometric_(weight, gain, tau):
    """Singular values of one for the first quarter, then decaying."""
    left, values, right = torch.linalg.svd(torch.randn(weight.shape).flatten(1), False)
    beyond = torch.arange(1, len(values) + 1) + len(values) // -4
    weight.copy_((gain * left * torch.exp(-beyond.clamp(min=0) / tau) @ right).view(weight.shape))
'''

    def spectrum(self, side: int) -> Array:
        return np.exp(-np.maximum(np.arange(1, side + 1) - math.ceil(side / 4), 0) / self.tau)

    def matrix(self, generator: Generator, shape: Shape) -> Array:
        rows, columns = shape[0], math.prod(shape[1:])
        side = min(rows, columns)
        left = _orthonormal(generator, rows, side) * self.spectrum(side)
        return np.asarray(left @ _orthonormal(generator, side, columns))

    def code(self, target: str, fan_in: int | None) -> str:
        return f"isometric_({target}, gain={self.gain:.4g}, tau={self.tau:.4g})"

    def rms(self, shape: Shape) -> float:
        spectrum = self.spectrum(min(shape[0], math.prod(shape[1:])))
        return self.gain * float(np.linalg.norm(spectrum)) / math.sqrt(math.prod(shape))


class Region(NamedTuple):
    """A slice along one axis."""

    axis: int
    start: int
    stop: int


class Repair(NamedTuple):
    """New values for a tensor, or for a region of it. Several for one tensor apply in order."""

    #: A key of ``Facts.tensors``.
    tensor: str
    action: Action
    region: Region | None = None

    def describe(self) -> str:
        if self.region is None:
            return self.action.describe()
        axis, start, stop = self.region
        return f"{self.action.describe()} in {start}:{stop} of axis {axis}"


class Change(NamedTuple):
    """One repair of one stored tensor, as a report shows it. ``reason`` is a rule or an option."""

    tensor: str
    description: str
    reason: str
