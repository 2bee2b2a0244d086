"""Reads each tensor once, however often a model is analysed."""

from collections.abc import Sequence

from initaudit.model.tensor import Tensor
from initaudit.statistics.sampled import Sampled
from initaudit.statistics.scan import Progress, Request, Scanner, scan
from initaudit.statistics.spectrum import Spectrum, cost, spectrum
from initaudit.statistics.summary import Stats
from initaudit.statistics.sums import Part
from initaudit.statistics.threads import run_all


class Memory:
    """Keeps statistics and spectra by the identity of their tensor."""

    def __init__(self, scanner: Scanner = scan, progress: Progress | None = None) -> None:
        self._scanner, self._progress = scanner, progress
        self._stats: dict[object, list[Stats]] = {}
        self._spectra: dict[object, Spectrum] = {}

    def stats(self, requests: Sequence[Request]) -> list[list[Stats]]:
        """For each request, the statistics of each of its parts."""
        keys, new = [(tensor.identity, parts) for tensor, parts in requests], {}
        for key, request in zip(keys, requests, strict=True):
            base, factor = request.tensor.multiple_of or (None, 1.0)
            if base is not None and (known := self._stats.get((base.identity, request.parts))):
                self._stats.setdefault(key, [stats.times(factor) for stats in known])
            elif isinstance(request.tensor, Sampled) and key not in self._stats:
                self._stats[key] = [request.tensor.stats(part) for part in request.parts]
            if key not in self._stats:
                new[key] = request
        if new:
            self._stats |= zip(new, self._scanner([*new.values()], self._progress), strict=True)
        return [self._stats[key] for key in keys]

    def spectra(
        self, blocks: Sequence[tuple[Tensor, Part, float]], budget: float
    ) -> list[Spectrum | None]:
        """For each (tensor, part, peak) that the budget covers, the cheapest first.

        Known spectra count against it too, so that the answer does not depend on earlier calls.
        """
        distinct = {(block[0].identity, block[1]): block for block in blocks}
        distinct = {key: x for key, x in distinct.items() if not isinstance(x[0], Sampled)}
        chosen = set()
        for key in sorted(distinct, key=lambda key: cost(key[1])):
            if (budget := budget - cost(key[1])) >= 0:
                chosen.add(key)

        def work(key: tuple[object, Part]) -> None:
            self._spectra[key] = spectrum(*distinct[key])

        if new := chosen - self._spectra.keys():
            run_all(work, sorted(new, key=lambda key: -cost(key[1])))
        keys = ((tensor.identity, part) for tensor, part, _ in blocks)
        return [self._spectra[key] if key in chosen else None for key in keys]
