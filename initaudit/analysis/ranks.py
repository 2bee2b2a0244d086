"""Chooses the matrices whose exact spectrum is worth its cost."""

from collections.abc import Iterable

from initaudit.analysis.layers import Weights
from initaudit.statistics.memory import Memory
from initaudit.statistics.spectrum import Spectrum
from initaudit.statistics.summary import Matrix

#: An effective rank below this share of the smaller dimension is low.
LOW_SHARE = 1 / 3
#: The sketch's estimate may overshoot a little.
BOUND_MARGIN = 0.9
#: Multiplications to spend by default: some 20 ms where low rank is only a note, and about a
#: minute where it is a fault.
TRAINED_BUDGET = 3e8
FRESH_BUDGET = 2e12


def rank_at_least(matrix: Matrix) -> float:
    """A lower bound on the effective rank."""
    return BOUND_MARGIN * matrix.rank_bound


def in_doubt(layer: Weights, share: float = LOW_SHARE) -> list[int]:
    """The parts that the bound does not clear."""
    return [
        index
        for index, x in enumerate(layer.part_stats)
        if x.matrix and rank_at_least(x.matrix) < share * x.matrix.side and x.finite
    ]


def spectra(
    layers: Iterable[Weights], memory: Memory, budget: float, share: float = LOW_SHARE
) -> dict[Weights, dict[int, Spectrum]]:
    """By layer and part, the spectra of the parts in doubt that the budget covers."""
    wanted = [(layer, index) for layer in layers for index in in_doubt(layer, share)]
    blocks = [(x.tensor, x.parts[index], x.part_stats[index].peak) for x, index in wanted]
    found: dict[Weights, dict[int, Spectrum]] = {}
    for (layer, index), spectrum in zip(wanted, memory.spectra(blocks, budget), strict=True):
        if spectrum:
            found.setdefault(layer, {})[index] = spectrum
    return found
