"""Takes the statistics of many tensors: each value is read once, on all cores."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from initaudit.model.tensor import Tensor
from initaudit.statistics.summary import Stats, combine, condense
from initaudit.statistics.sums import Part, Partial, merge, take, take_together, whole
from initaudit.statistics.threads import run_all

Progress = Callable[[int, int], None]

#: Chunks per job, so that several cores share one large tensor.
JOB_CHUNKS = 16
#: Alone, a smaller tensor is mostly work for the interpreter, so like ones are read together.
BATCHED_SIZE = 1 << 17
#: A matrix's sketch takes about as much room as so many of its rows.
SKETCH_ROWS = 32


class Request(NamedTuple):
    """A tensor, and the parts that tile it."""

    tensor: Tensor
    parts: tuple[Part, ...]


#: For each request, the statistics of each of its parts.
Scanner = Callable[[Sequence[Request], Progress | None], list[list[Stats]]]


class _Band:
    """Parts that share their rows. Their sums are merged in order, and condensed at the end."""

    def __init__(self, tensor: Tensor, parts: list[Part]) -> None:
        self.tensor, self.parts = tensor, parts
        rows = parts[0].rows
        step = max(JOB_CHUNKS * tensor.chunk_size // parts[0].width, 1)
        self.jobs = [rows[start : start + step] for start in range(0, len(rows), step)]
        self.stats = [Stats(0, 0, 0, 0.0, 0.0, 0.0, 0.0)] * len(parts)
        self._early: dict[int, list[Partial]] = {}
        self._merged: list[Partial] = []
        self._next_row = rows.start

    def add(self, rows: range, partials: list[Partial]) -> bool:
        """Whether all rows are now in."""
        self._early[rows.start] = partials
        while later := self._early.pop(self._next_row, None):
            pairs = zip(self._merged, later, strict=False)
            self._merged = [merge(pair) for pair in pairs] or later
            self._next_row += len(self.jobs[0])
        return self._next_row >= self.jobs[-1].stop

    def finish(self) -> None:
        self.stats, self._merged = [condense([x])[0] for x in self._merged], []


def _repeated(stats: Stats, times: int, part: Part) -> Stats:
    size = part.size
    nans, infinities = (min(count * times, size) for count in (stats.nans, stats.infinities))
    return stats._replace(size=size, nans=nans, infinities=infinities)


class _Scan:
    """Its methods are the jobs. Each reads its values before it changes anything."""

    def __init__(self, requests: Sequence[Request], progress: Progress | None) -> None:
        self._requests, self._progress = requests, progress
        self._done, self._total = 0, sum(request.tensor.size for request in requests)
        self._lock = threading.Lock()
        self.results: list[list[Stats]] = [[] for _ in requests]

    def _count(self, values: int) -> None:
        with self._lock:
            self._done += values
            if self._progress is not None:
                self._progress(self._done, self._total)

    def read_rows(self, band: _Band, rows: range) -> None:
        partials = take(band.tensor, band.parts, rows)
        with self._lock:
            last = band.add(rows, partials)
        if last:
            band.finish()
        self._count(len(rows) * band.parts[0].width)

    def read_together(self, indices: list[int]) -> None:
        tensors = [self._requests[index].tensor for index in indices]
        for partials in take_together(tensors, self._requests[indices[0]].parts):
            for index, stats in zip(indices, condense(partials), strict=True):
                self.results[index].append(stats)
        self._count(len(tensors) * tensors[0].size)


def _scan(requests: Sequence[Request], progress: Progress | None) -> list[list[Stats]]:
    alike: dict[object, list[int]] = {}
    bands: dict[int, list[_Band]] = {}
    for index, (tensor, parts) in enumerate(requests):
        if 0 < tensor.size < BATCHED_SIZE:
            alike.setdefault((tensor.batch_key, parts), []).append(index)
        else:
            bands[index] = [_Band(tensor, [*row]) for _, row in groupby(parts, lambda p: p.rows)]
    work = _Scan(requests, progress)
    by_size = sorted((x for own in bands.values() for x in own), key=lambda x: -x.tensor.size)
    jobs = [partial(work.read_rows, band, rows) for band in by_size for rows in band.jobs]
    for indices in alike.values():
        tensor, (part, *_) = requests[indices[0]]
        count = max(Tensor.chunk_size // (tensor.size + SKETCH_ROWS * part.width), 1)
        batches = (indices[start : start + count] for start in range(0, len(indices), count))
        jobs += (partial(work.read_together, batch) for batch in batches)
    run_all(lambda job: job(), jobs)
    for index, own in bands.items():
        work.results[index] = [stats for band in own for stats in band.stats]
    return work.results


def scan(requests: Sequence[Request], progress: Progress | None = None) -> list[list[Stats]]:
    """The default ``Scanner``. An expanded tensor is read once, and gets moments only."""
    stored = {i: x.unexpanded() for i, (x, _) in enumerate(requests) if x.expanded}
    once = {index: Request(tensor, (whole(tensor),)) for index, tensor in stored.items()}
    results = _scan([once.get(i, request) for i, request in enumerate(requests)], progress)
    for index, tensor in stored.items():
        stats, times = combine(results[index]), requests[index].tensor.size // tensor.size
        results[index] = [_repeated(stats, times, part) for part in requests[index].parts]
    return results
