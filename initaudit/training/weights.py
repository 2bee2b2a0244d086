"""Measures a model's weights during training, with the statistics that an audit uses."""

import math
from collections.abc import Container, Mapping

import numpy as np

from initaudit.analysis.ranks import rank_at_least
from initaudit.model.tensor import Tensor
from initaudit.probe.distributed.ranks import Ranks
from initaudit.statistics.lanczos import estimated_rank
from initaudit.statistics.scan import Request, scan
from initaudit.statistics.spectrum import spectrum
from initaudit.statistics.sums import whole

#: A matrix with a smaller side, such as an adapter or a small head, has no rank to lose.
SMALLEST_SIDE = 16
#: Each reading takes the rank of so many matrices, which is most of what it costs.
EXACT_MATRICES = 2
#: Above this an estimate is cheaper than a decomposition, and stays on the device.
LARGEST_EXACT_SIDE = 512
#: A gain below this share of its layer's RMS suppresses its channel.
SUPPRESSED = 0.01


def weight_ranks(
    matrices: Mapping[str, Tensor], ranks: Ranks | None, suspects: Container[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """The ranks of the ``suspects`` or else the lowest, and a lower bound for every matrix.

    Both are shares of the smaller side. Training loosens the bound until it says little by itself.
    """
    requests = {
        name: Request(tensor, (whole(tensor, tensor.size // tensor.shape[0]),))
        for name, tensor in matrices.items()
        if tensor.size and min(tensor.shape[0], tensor.size // tensor.shape[0]) >= SMALLEST_SIDE
    }
    scanner = ranks.scan if ranks else scan
    scanned = dict(zip(requests, scanner(list(requests.values()), None), strict=True))
    exact, bounds, sides = {}, {}, {}
    for name, (stats,) in scanned.items():
        if not stats.finite:
            exact[name] = math.nan
        elif stats.matrix and not stats.zero:
            sides[name] = stats.matrix.side
            bounds[name] = rank_at_least(stats.matrix) / sides[name]
    for name in sorted(bounds, key=lambda n: (n not in suspects, bounds[n]))[:EXACT_MATRICES]:
        tensor, (part,) = requests[name]
        tensor, peak = ranks.nearby(tensor) if ranks else tensor, scanned[name][0].peak
        if sides[name] <= LARGEST_EXACT_SIDE:
            exact[name] = spectrum(tensor, part, peak).effective_rank / sides[name]
        else:
            exact[name] = min(estimated_rank(tensor, part.width, peak) / sides[name], 1.0)
    return {name: exact[name] for name in requests if name in exact}, bounds


def suppressed_channels(gains: Mapping[str, Tensor]) -> dict[str, float]:
    sizes = {name: np.abs(gain.read(), dtype=np.float64) for name, gain in gains.items()}
    return {
        name: float((size < SUPPRESSED * np.sqrt(np.square(size).mean())).mean())
        for name, size in sizes.items()
    }
