"""Chooses the matrices whose exact spectrum is worth its cost, and computes it."""

from __future__ import annotations

from collections.abc import Sequence

from initaudit.analysis.layers import Layer
from initaudit.statistics.spectrum import cost, spectrum
from initaudit.statistics.threads import run_all

#: An effective rank below this share of the smaller dimension is low.
LOW_SHARE = 1 / 3
#: The sketch's estimate may overshoot a little.
BOUND_MARGIN = 0.9
#: Multiplications to spend by default: some 20 ms where low rank is only a note, and about a
#: minute where it is a fault.
TRAINED_BUDGET = 3e8
FRESH_BUDGET = 2e12


def rank_at_least(layer: Layer, index: int) -> float | None:
    """A lower bound on the effective rank of one part."""
    matrix = layer.part_stats[index].matrix
    if matrix is None:
        return None
    exact = layer.spectra.get(index)
    bound = BOUND_MARGIN * matrix.rank_bound
    return min(bound, exact.effective_rank) if exact else bound


def in_doubt(layer: Layer, share: float = LOW_SHARE) -> list[int]:
    """The parts that the bound does not clear and whose spectrum is still unknown."""
    return [
        index
        for index, stats in enumerate(layer.part_stats)
        if stats.matrix is not None
        and not (stats.nans or stats.infinities or index in layer.spectra)
        and BOUND_MARGIN * stats.matrix.rank_bound < share * stats.matrix.side
    ]


def compute_spectra(layers: Sequence[Layer], budget: float, share: float = LOW_SHARE) -> None:
    """Fill ``spectra`` for the parts in doubt, the cheapest first, within the budget."""
    twins: dict[object, list[tuple[Layer, int]]] = {}
    for layer in layers:
        for index in in_doubt(layer, share):
            twins.setdefault((layer.tensor.identity, layer.parts[index]), []).append((layer, index))
    chosen = []
    for uses in sorted(twins.values(), key=lambda uses: cost(uses[0][0].parts[uses[0][1]])):
        budget -= cost(uses[0][0].parts[uses[0][1]])
        if budget < 0:
            break
        chosen.append(uses)

    def work(uses: list[tuple[Layer, int]]) -> None:
        layer, index = uses[0]
        found = spectrum(layer.tensor, layer.parts[index], layer.part_stats[index].peak)
        for layer, index in uses:
            layer.spectra[index] = found

    run_all(work, chosen[::-1])
