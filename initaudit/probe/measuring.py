"""The probe's arithmetic, on NumPy arrays and torch tensors alike.

Every measure is reduced to a few numbers where the values lie, and ``Meter.finish`` fetches them
all at once, so that a GPU is never waited for in between.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from initaudit.model.dtypes import DTYPES, Array
from initaudit.model.functions import FLAT, FUNCTIONS, is_dead
from initaudit.model.measurements import Measured
from initaudit.model.ops import Function
from initaudit.model.tensor import ArrayTensor
from initaudit.statistics.spectrum import spectrum
from initaudit.statistics.sums import whole

#: Values summed at a time in float32, which keeps the rounding error below 1e-4.
BLOCK = 1 << 22
#: Values that an estimate of a share or a spread rests on: about 1% of sampling error.
SAMPLE = 1 << 15
#: A mean square in this range lost nothing to float32's underflow or overflow.
SAFE_SQUARES = (1e-24, 1e24)
#: The rank is taken at the inputs of this many last layers, on at most these rows and columns.
RANKED_LAYERS, RANK_ROWS, RANK_COLUMNS = 2, 128, 1024


def thinning(length: int, wanted: int) -> slice:
    """About ``wanted`` places, by a step that shares no factor with any axis folded into them."""
    step = max(math.ceil(length / max(wanted, 1)), 1)
    while length and math.gcd(step, length) > 1:
        step += 1
    return slice(None, None, step)


@cache
def _flat_ends(function: Function) -> tuple[float, float]:
    """The inputs below and above which an activation is saturated. A flat zero is dead instead."""
    grid = np.arange(-16, 16, 1 / 64)
    values = FUNCTIONS[function.name](grid, *function.params)
    steep = np.flatnonzero(np.abs(np.gradient(values, grid)) >= FLAT)
    if not len(steep) or function.name == "sin":
        return -math.inf, math.inf
    low = float(grid[steep[0]]) if steep[0] and abs(values[0]) > 10 * FLAT else -math.inf
    return low, float(grid[steep[-1]]) if steep[-1] < len(grid) - 1 else math.inf


def _rank(rows: Array) -> dict[str, Any]:
    rows = rows.astype(np.float64)
    if not np.isfinite(rows).all():
        return {}
    rows -= rows[0].copy()
    rows -= rows.mean(0)
    matrix = ArrayTensor(rows, DTYPES["float64"])
    rank = spectrum(matrix, whole(matrix, rows.shape[1]), np.abs(rows).max()).effective_rank
    return {"rank": rank, "rank_limit": min(len(rows) - 1, rows.shape[1])}


class Meter:
    """Collects measures of node outputs. ``xp`` is the module ``numpy`` or ``torch``.

    With ``on_device`` no value is looked at before ``finish``.
    """

    def __init__(self, xp: Any, *, on_device: bool = False) -> None:
        self._xp = xp
        self._on_device = on_device
        #: (node, field, scale, number): the field is their product.
        self._entries: list[tuple[int, str, Any, Any]] = []
        self._representations: deque[tuple[int, Any]] = deque(maxlen=RANKED_LAYERS)

    def _widened(self, x: Any) -> Any:
        return x if x.dtype == self._xp.float64 else self._xp.asarray(x, dtype=self._xp.float32)

    def _scale(self, x: Any) -> Any:
        peak = self._widened(self._xp.maximum(x.max(), -x.min()))
        return self._xp.where(peak > 0, peak, 1.0)

    def _sums(self, flat: Any, scale: Any, with_mean: bool) -> tuple[Any, Any]:
        total = squares = 0.0
        for start in range(0, len(flat), BLOCK):
            block = self._widened(flat[start : start + BLOCK])
            block = block if scale is None else block / scale
            squares = squares + block @ block
            total = total + block.sum() if with_mean else 0.0
        return total / len(flat), squares / len(flat)

    def _rms(self, node: int, field: str, x: Any, factor: float = 1.0) -> None:
        flat, with_mean = x.reshape(-1), field == "rms"
        with np.errstate(all="ignore"):
            scale = None
            if not self._on_device:
                mean, square = self._sums(flat, scale, with_mean)
            if self._on_device or not SAFE_SQUARES[0] < float(square) < SAFE_SQUARES[1]:
                scale = self._scale(flat)
                mean, square = self._sums(flat, scale, with_mean)
            self._entries.append((node, field, scale, square**0.5 * factor))
        if with_mean:
            self._entries.append((node, "mean", scale, mean))

    def values(self, node: int, x: Any) -> None:
        """The mean and RMS, over every value. A node is reported only if it has these."""
        self._rms(node, "rms", x)

    def gradient(self, node: int, gradient: Any) -> None:
        self._rms(node, "gradient", gradient)

    def signal(self, node: int, x: Any, batch: int, outer: int = 1) -> None:
        """The std across the batch, for values laid out as (outer, batch, anything)."""
        if batch < 2:
            return
        x = x.reshape(outer, batch, -1)
        x = x[:, :, thinning(x.shape[2], max(SAMPLE // (batch * outer), 64))]
        x = self._widened(x[thinning(outer, SAMPLE // (batch * x.shape[2]))])
        with np.errstate(all="ignore"):
            spread = x - x[:, :1]  # exact for close values, so a large common part costs nothing
            spread = spread - spread.mean(1)[:, None]
        self._rms(node, "signal", spread, math.sqrt(batch / (batch - 1)))

    def _extremes(self, x: Any, channels_first: bool) -> tuple[Any, Any]:
        """Each unit's lowest and highest value over the batch."""
        xp, spatial = self._xp, channels_first and x.ndim > 2
        rows = x.reshape(*x.shape[:2], -1) if spatial else x.reshape(-1, x.shape[-1], 1)
        low, high = xp.amin(xp.amin(rows, 0), 1), xp.amax(xp.amax(rows, 0), 1)
        return self._widened(low), self._widened(high)

    def dead(self, node: int, after: Any, before: Any = None, channels_first: bool = False) -> None:
        """The share of dead units. Without ``before``, their mean range stands in for it."""
        with np.errstate(all="ignore"):
            low, high = self._extremes(after, channels_first)
            driven = (high - low).mean()
            if before is not None:
                lowest, highest = self._extremes(before, channels_first)
                driven = highest - lowest
            dead = is_dead(self._xp.maximum(high, -low), driven)
        self._entries.append((node, "dead", None, self._widened(dead).mean()))

    def activation(
        self, node: int, function: Function, before: Any, after: Any, channels_first: bool
    ) -> None:
        """Dead units and saturated values, from the activation's input and output."""
        low, high = _flat_ends(function)
        if low == -math.inf and before.ndim > 1 and math.prod(before.shape):
            self.dead(node, after, before, channels_first)
        if low > -math.inf or high < math.inf:
            flat = before.reshape(-1)
            sample = flat[thinning(len(flat), SAMPLE)]
            share = self._widened((sample <= low) | (sample >= high)).mean()
            self._entries.append((node, "saturated", None, share))

    def logits(self, node: int, logits: Any) -> None:
        """The spread and entropy of a softmax over the last axis, masked places left out."""
        xp = self._xp
        rows = logits.reshape(-1, logits.shape[-1])
        rows = self._widened(rows[thinning(len(rows), max(SAMPLE // rows.shape[1], 64))])
        with np.errstate(all="ignore"):
            # Masks range from -100 to -inf; real logits lie about evenly around zero.
            kept = rows > -(50 + 8 * xp.abs(rows.max()))
            counts = self._widened(kept).sum(1)
            values = xp.where(kept, rows, 0.0)
            centred = xp.where(kept, values - values.sum() / counts.sum(), 0.0)
            scale = self._scale(centred)
            std = (((centred / scale) ** 2).sum() / counts.sum()) ** 0.5
            shifted = xp.where(kept, rows - xp.amax(rows, 1)[:, None], 0.0)
            weights = xp.where(kept, xp.exp(shifted), 0.0)
            totals = weights.sum(1).clip(min=1)
            entropy = (xp.log(totals) - (weights * shifted).sum(1) / totals).sum()
            uniform = xp.log(counts.clip(min=1)).sum()
            share = xp.where(uniform > 0, entropy / uniform, 1.0)
        self._entries += [(node, "logit_std", scale, std), (node, "entropy", None, share)]

    def representation(self, node: int, x: Any, channels_first: bool) -> None:
        """Offer a layer's input for its rank, which is taken if no more than one layer follows.

        ``x`` must not change before ``finish``.
        """
        if x.ndim > 1:
            self._representations.append((node, x.swapaxes(1, -1) if channels_first else x))

    def _ranks(self, to_host: Callable[[Any], Array]) -> dict[int, dict[str, Any]]:
        ranks = {}
        for node, x in self._representations:
            rows = x.reshape(-1, x.shape[-1])
            rows = rows[thinning(len(rows), RANK_ROWS), thinning(rows.shape[1], RANK_COLUMNS)]
            if len(rows) > 2:
                ranks[node] = _rank(to_host(self._widened(rows)))
        return ranks

    def fields(self, to_host: Callable[[Any], Array] = np.asarray) -> dict[int, dict[str, Any]]:
        """The fields of ``Measured`` that were taken, by node."""
        fields: dict[int, dict[str, Any]] = defaultdict(dict, self._ranks(to_host))
        parts = [part for entry in self._entries for part in entry[2:] if part is not None]
        numbers = iter(to_host(self._xp.stack(parts)).tolist() if parts else ())
        for node, field, scale, _ in self._entries:
            factor, number = 1.0 if scale is None else next(numbers), next(numbers)
            fields[node][field] = factor if math.isinf(factor) else factor * number
        return fields

    def finish(self, to_host: Callable[[Any], Array] = np.asarray) -> dict[int, Measured]:
        found = self.fields(to_host).items()
        return {node: Measured(**fields) for node, fields in found if "rms" in fields}
