"""Measures a model's weights during training, with the statistics that an audit uses."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from initaudit.analysis.partial import whole
from initaudit.analysis.ranks import BOUND_MARGIN, LOW_SHARE
from initaudit.analysis.scan import Request, Scanner
from initaudit.analysis.spectrum import spectrum
from initaudit.model.tensor import Tensor

#: A matrix with a smaller side, such as an adapter or a small head, has no rank to lose.
SMALLEST_SIDE = 16
#: Of the matrices that the cheap bound does not clear, the lowest get their exact rank.
EXACT_MATRICES = 2
#: A gain below this share of its layer's RMS suppresses its channel.
SUPPRESSED = 0.01


def weight_ranks(
    matrices: Mapping[str, Tensor], scanner: Scanner
) -> tuple[dict[str, float], frozenset[str]]:
    """Each matrix's rank as a share of its smaller side, and the names for which it is exact."""
    requests = {
        name: Request(tensor, (whole(tensor, tensor.size // tensor.shape[0]),))
        for name, tensor in matrices.items()
        if tensor.size and min(tensor.shape[0], tensor.size // tensor.shape[0]) >= SMALLEST_SIDE
    }
    scanned = dict(zip(requests, scanner(list(requests.values()), None), strict=True))
    shares, sides = {}, {}
    for name, (stats,) in scanned.items():
        if stats.nans or stats.infinities:
            shares[name] = math.nan
        elif stats.matrix and not stats.zero:
            sides[name] = stats.matrix.side
            shares[name] = BOUND_MARGIN * stats.matrix.rank_bound / sides[name]
    doubtful = sorted((name for name in sides if shares[name] < LOW_SHARE), key=shares.__getitem__)
    for name in doubtful[:EXACT_MATRICES]:
        tensor, (part,) = requests[name]
        shares[name] = spectrum(tensor, part, scanned[name][0].peak).effective_rank / sides[name]
    return shares, frozenset(doubtful[:EXACT_MATRICES])


def suppressed_channels(gains: Mapping[str, Tensor]) -> dict[str, float]:
    sizes = {name: np.abs(gain.read(), dtype=np.float64) for name, gain in gains.items()}
    return {
        name: float((size < SUPPRESSED * np.sqrt(np.square(size).mean())).mean())
        for name, size in sizes.items()
    }
