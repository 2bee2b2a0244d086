"""The one pass over a tensor's values, in pieces that threads or ranks can merge.

The arithmetic uses only what NumPy arrays and torch tensors share, so it runs where the values are.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.tensor import ArrayTensor, Tensor

#: Values kept from the start of each part, for the shape of its distribution.
SAMPLE = 8192
#: Projections kept per row and per column. Three rarely agree by chance.
PRINTS = 3
#: With the peak inside this range, the sketch's fourth powers fit float32.
SAFE_PEAK = (1e-9, 1e9)
#: Beyond this ratio of squared mean to variance, float32 sums lose the variance.
SAFE_OFFSET = 100.0


class Part(NamedTuple):
    """A block of a tensor seen as rows of ``width`` values: a whole matrix, a gate, an expert.

    A width of one stands for plain values, which get moments but no matrix statistics.
    """

    width: int
    rows: range
    columns: range
    label: str = ""

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


def whole(tensor: Tensor, width: int = 1) -> Part:
    """All of a tensor, as rows of ``width``."""
    return Part(width, range(tensor.size // width), range(width))


class Sketch(NamedTuple):
    """What is kept of a matrix W, with Z a column of ones beside columns of random signs."""

    row_squares: Array  # (rows,)
    row_prints: Array  # (rows, 1 + PRINTS): the first columns of W Z
    column_squares: Array  # (columns,)
    product: Array  # (probes, columns): the column sums, then (W Z)' W
    projected: float  # the sum of squares of W Z, without the column of ones


class Partial(NamedTuple):
    """Sums over consecutive rows. All but the extremes and the sample are in units of ``scale``."""

    finite: int
    nans: int
    infinities: int
    low: float
    high: float
    mean: float
    deviations: float
    scale: float
    sample: Array
    sketch: Sketch | None


@lru_cache(maxsize=32)
def _signs(columns: int, probes: int) -> Array:
    """Seedless signs from the SplitMix64 mixer: alike on every machine, and free to import."""
    bits = np.arange(1, columns * probes + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    signs = 1 - 2 * (bits >> np.uint64(63)).astype(np.float32).reshape(columns, probes)
    # An orthogonal matrix gives the signs back, so the prints need sizes that differ too.
    sizes = 0.9 + 0.2 * (bits & np.uint64(0xFFFFFF)).reshape(columns, probes) / 0xFFFFFF
    signs[:, 1 : 1 + PRINTS] *= sizes[:, 1 : 1 + PRINTS]
    signs[:, 0] = 1
    return signs


def _extremes(blocks: Any) -> tuple[Array, Array]:
    least, most = (
        (blocks.min, blocks.max) if isinstance(blocks, np.ndarray) else (blocks.amin, blocks.amax)
    )
    return least((1, 2)), most((1, 2))


class _Accumulator:
    """Takes the blocks of one part, of several like tensors at once: (tensors, rows, columns).

    Nothing leaves the device before ``finish``. With a ``scale`` it takes one tensor, carefully.
    """

    def __init__(self, tensor: Tensor, part: Part, scale: float | None = None) -> None:
        self.tensor, self.part, self.scale = tensor, part, scale
        self.count = self.nans = self.infinities = 0
        self.extremes: list[Array] = []
        self.sums: list[tuple[int, Array, Array]] = []
        self.samples: list[Array] = []
        self.row_squares: list[Array] = []
        self.row_prints: list[Array] = []
        self.column_squares: Any = 0.0
        self.product: Any = 0.0
        if part.width > 1:
            # The estimate's error falls with the rank, so a large matrix needs fewer probes.
            signs = _signs(len(part.columns), 8 if part.size >= 1 << 18 else 16)
            wide = scale is not None or tensor.dtype.itemsize == 8
            signs = signs.astype(np.float64) if wide else signs
            self.signs = signs if scale is not None else tensor.to_device(signs)
            self.ones = self.signs[:, 0] * 1  # a contiguous copy, which BLAS reads faster

    def add(self, whole_rows: Array) -> None:
        blocks = whole_rows[..., self.part.columns.start : self.part.columns.stop]
        count, rows, columns = blocks.shape
        if self.count < SAMPLE:
            first = blocks[:, : -(-(SAMPLE - self.count) // columns)] * 1
            self.samples.append(first.reshape(count, -1))
        self.count += rows * columns
        if self.scale is None:
            self.extremes += _extremes(blocks)
        else:
            blocks = self._tame(blocks, self.scale)
        if self.part.width > 1:
            self._add_rows(blocks)
        elif self.scale is None:
            self.sums.append((rows, blocks.sum((1, 2)), (blocks.mT @ blocks)[:, 0, 0]))

    def _add_rows(self, blocks: Array) -> None:
        projected = blocks @ self.signs
        self.row_prints.append(projected[..., : 1 + PRINTS] * 1)
        projected[..., 0] = 1
        self.product = self.product + projected.mT @ blocks
        squares = blocks * blocks
        self.row_squares.append(squares @ self.ones)
        self.column_squares = self.column_squares + (projected[0, :, 0] * 1) @ squares

    def _tame(self, blocks: Array, scale: float) -> Array:
        """The careful path: float64, scaled, centred sums, and zeros for what is not finite."""
        values = self.tensor.to_host(blocks).astype(np.float64)
        finite = np.isfinite(values)
        kept = values[finite][None]
        nans = int(np.isnan(values).sum())
        self.nans += nans
        self.infinities += values.size - kept.size - nans
        if kept.size:
            self.extremes += (kept.min(1), kept.max(1))
            kept /= scale
            self.sums.append((kept.size, kept.sum(1), np.square(kept - kept.mean()).sum(1)))
        return np.where(finite, values / scale, 0)

    def _host(self, arrays: Sequence[Array], join: Any = np.hstack) -> Array:
        fetched = arrays if self.scale else [*map(self.tensor.to_host, arrays)]
        return np.asarray(join(fetched), np.float64)

    def _sketches(self) -> list[Any]:
        """The fields of a ``Sketch``, with a first axis over the tensors."""
        product = self._host([self.product])
        signs = _signs(*product.shape[:0:-1])
        projected = np.vecdot(product[:, 1:], signs.T[1:]).sum(1)
        lines = map(self._host, (self.row_squares, self.row_prints, [self.column_squares]))
        return [*lines, product, projected]

    def finish(self) -> list[Partial]:
        first, *more = map(self.tensor.to_host, self.samples)
        samples = (np.hstack([first, *more]) if more else first)[:, :SAMPLE]
        extremes = self._host(self.extremes, np.stack) if self.extremes else np.zeros((1, 1))
        pieces = [(n, self._host([total]), self._host([rest])) for n, total, rest in self.sums]
        sketches: Sequence[Sketch | None] = [None] * len(samples)
        if self.part.width > 1:
            row_squares, row_prints, *_ = fields = self._sketches()
            sketches = [*map(Sketch, *fields)]
            if self.scale is None:
                pieces = [(self.count, row_prints[..., 0].sum(1), row_squares.sum(1))]
        if self.scale is None:
            pieces = [(n, total, squares - total * total / n) for n, total, squares in pieces]
        finite, *pooled = _pool([(n, total / n, rest) for n, total, rest in pieces])
        figures = np.vstack([extremes.min(0), extremes.max(0), *pooled]).T.tolist()
        counts, scale = (finite, self.nans, self.infinities), self.scale or 1.0
        return [
            Partial(*counts, low, high, mean, deviations, scale, sample, sketch)
            for (low, high, mean, deviations), sample, sketch in zip(
                figures, samples, sketches, strict=True
            )
        ]


def _pool(pieces: Sequence[tuple[int, Any, Any]]) -> tuple[int, Any, Any]:
    """Combine (count, mean, sum of squared deviations), as in Chan et al. 1979."""
    if len(pieces) == 1:
        return pieces[0]
    count = sum(n for n, _, _ in pieces)
    mean = sum(n * centre for n, centre, _ in pieces) / max(count, 1)
    spread = sum(rest + n * (centre - mean) * (centre - mean) for n, centre, rest in pieces)
    return count, mean, spread


def _pass(
    tensor: Tensor, parts: Sequence[Part], rows: range, scale: float | None = None
) -> list[Partial]:
    width = parts[0].width
    accumulators = [_Accumulator(tensor, part, scale) for part in parts]
    size = max(tensor.chunk_size // width, 1) * width
    for chunk in tensor.chunks(rows.start * width, rows.stop * width, size):
        for accumulator in accumulators:
            accumulator.add(chunk.reshape(1, -1, width))
    return [accumulator.finish()[0] for accumulator in accumulators]


def _trustworthy(partial: Partial) -> bool:
    peak = max(-partial.low, partial.high)
    if partial.low == partial.high == 0:
        return True
    offset = partial.mean * partial.mean * partial.finite
    return SAFE_PEAK[0] < peak < SAFE_PEAK[1] and (
        offset <= SAFE_OFFSET * partial.deviations or partial.low == partial.high
    )


def _checked(partial: Partial, tensor: Tensor, part: Part, rows: range) -> Partial:
    """The sums as they are or, where float32 has lost them, taken again with care."""
    if _trustworthy(partial):
        return partial
    if not math.isfinite(partial.low) or not math.isfinite(partial.high):
        (partial,) = _pass(tensor, [part], rows, 1.0)
    return _pass(tensor, [part], rows, max(-partial.low, partial.high) or 1.0)[0]


def take(tensor: Tensor, parts: Sequence[Part], rows: range) -> list[Partial]:
    """Read the given rows, which must not be empty, for parts that lie side by side."""
    with np.errstate(all="ignore"), tensor.exact_arithmetic():
        pairs = zip(_pass(tensor, parts, rows), parts, strict=True)
        return [_checked(partial, tensor, part, rows) for partial, part in pairs]


def take_together(tensors: Sequence[Tensor], parts: Sequence[Part]) -> Iterator[list[Partial]]:
    """For each part, the sums of each of these small tensors, which have one ``batch_key``."""
    stack = tensors[0].stack(tensors).reshape(len(tensors), -1, parts[0].width)
    on_host = ArrayTensor(stack, tensors[0].dtype)
    for part in parts:
        with np.errstate(all="ignore"):
            accumulator = _Accumulator(on_host, part)
            accumulator.add(stack[:, part.rows.start : part.rows.stop])
            partials = accumulator.finish()
            for index, partial in enumerate(partials):
                if not _trustworthy(partial):
                    alone = ArrayTensor(stack[index], on_host.dtype)
                    partials[index] = _checked(partial, alone, part, part.rows)
        yield partials


def merge(partials: Sequence[Partial]) -> Partial:
    """Join the partials of one part, given in the order of their rows."""
    if len(partials) == 1:
        return partials[0]
    scale = max((p.scale for p in partials if p.low or p.high), default=1.0)
    scaled = [(p, min(p.scale / scale, 1.0)) for p in partials]
    finite, mean, deviations = _pool(
        [(p.finite, p.mean * f, p.deviations * f * f) for p, f in scaled]
    )
    sketches = [(p.sketch, f) for p, f in scaled if p.sketch is not None]
    sketch = None
    if sketches:
        powers = np.r_[1, np.full(len(sketches[0][0].product) - 1, 2)][:, None]
        sketch = Sketch(
            np.concatenate([s.row_squares * f * f for s, f in sketches]),
            np.concatenate([s.row_prints * f for s, f in sketches]),
            np.sum([s.column_squares * f * f for s, f in sketches], 0),
            np.sum([s.product * f**powers for s, f in sketches], 0),
            sum(s.projected * f * f for s, f in sketches),
        )
    filled = [p for p in partials if p.finite] or partials
    nans, infinities = sum(p.nans for p in partials), sum(p.infinities for p in partials)
    low, high = min(p.low for p in filled), max(p.high for p in filled)
    sample = np.concatenate([p.sample for p in partials])[:SAMPLE]
    return Partial(finite, nans, infinities, low, high, mean, deviations, scale, sample, sketch)
