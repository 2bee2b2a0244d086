"""Takes the statistics of many tensors: each value is read once, on all cores."""

import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from initaudit.model.tensor import Tensor
from initaudit.statistics.summary import Stats, combine, condense
from initaudit.statistics.sums import Part, Partial, merge, take, whole
from initaudit.statistics.threads import run_all

Progress = Callable[[int, int], None]

#: Chunks per job, so that several cores share one large tensor.
JOB_CHUNKS = 16
#: Smaller tensors are mostly work for the interpreter, so one thread takes them all.
THREADED_SIZE = 1 << 15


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
        self.stats, self._merged = [condense(partial) for partial in self._merged], []


def _repeated(stats: Stats, times: int, part: Part) -> Stats:
    size = part.size
    nans, infinities = (min(count * times, size) for count in (stats.nans, stats.infinities))
    return stats._replace(size=size, nans=nans, infinities=infinities)


def scan(requests: Sequence[Request], progress: Progress | None = None) -> list[list[Stats]]:
    """The default ``Scanner``. An expanded tensor is read once, and gets moments only."""
    bands: list[list[_Band]] = []
    for tensor, parts in requests:
        if tensor.expanded:
            tensor = tensor.unexpanded()
            parts = (whole(tensor),)
        bands.append([_Band(tensor, list(row)) for _, row in groupby(parts, lambda p: p.rows)])
    jobs = [(band, rows) for own in bands for band in own for rows in band.jobs]
    total = sum(len(rows) * band.parts[0].width for band, rows in jobs)
    done = 0
    lock = threading.Lock()

    def work(job: tuple[_Band, range]) -> None:
        nonlocal done
        band, rows = job
        partials = take(band.tensor, band.parts, rows)
        with lock:
            last = band.add(rows, partials)
            done += len(rows) * band.parts[0].width
            if progress is not None:
                progress(done, total)
        if last:
            band.finish()

    def work_through(batch: list[tuple[_Band, range]]) -> None:
        for job in batch:
            work(job)

    small = [job for job in jobs if job[0].tensor.size < THREADED_SIZE]
    large = [[job] for job in jobs if job[0].tensor.size >= THREADED_SIZE]
    large.sort(key=lambda batch: -batch[0][0].tensor.size)
    run_all(work_through, [small, *large] if small else large)

    results = []
    for (tensor, parts), own in zip(requests, bands, strict=True):
        stats = [stats for band in own for stats in band.stats]
        if own[0].tensor.size != tensor.size:
            times = tensor.size // own[0].tensor.size
            stats = [_repeated(combine(stats), times, part) for part in parts]
        results.append(stats)
    return results
