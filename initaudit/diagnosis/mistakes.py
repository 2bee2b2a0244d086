"""Finds stds that no scheme explains, but a known mistake in a scheme's formula does."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from initaudit.analysis.layers import Kind, Layer
from initaudit.analysis.schemes import COMMON_STDS, near, scheme_std, suitable_stds

#: The std of a smaller sample is too noisy to tell a mistake by.
SMALLEST = 256
#: Closer than this to a suitable std, in logarithm, a mistake does no harm.
HARMLESS = 0.2
#: A std matches a formula within the rounding of bfloat16 and so many standard errors, which
#: lets one true match in 2,000 go.
ROUNDING, MATCH_SIGMAS = 0.005, 3.5
#: Schemes may give one std to two or three different fans, but not to more.
MANY_FANS = 4
#: In logarithm. Stds in neighbouring bins count as one.
BIN_WIDTH = 0.03


def _could_be_mistaken(layer: Layer) -> bool:
    scale_counts = not (layer.ahead.cancelled or layer.standardized)
    if layer.kind in (Kind.EMBEDDING, Kind.RECURRENT) or not scale_counts:
        return False
    std, size = layer.stats.std, layer.stats.size
    plain = (*COMMON_STDS, scheme_std("pytorch_default", layer.fan_in, layer.fan_out))
    return size >= SMALLEST and not (
        any(near(std, target, size, HARMLESS, 0) for target in suitable_stds(layer))
        or any(near(std, target, size, ROUNDING, MATCH_SIGMAS) for target in plain)
    )


def _bin(layer: Layer) -> int:
    return round(math.log(layer.stats.std) / BIN_WIDTH)


def _fixed_stds(layers: Sequence[Layer]) -> set[int]:
    """The bins of stds that layers of many shapes share, so that no fan explains them."""
    bins: defaultdict[int, list[Layer]] = defaultdict(list)
    for layer in layers:
        for step in (-1, 0, 1) if layer.stats.std else ():
            bins[_bin(layer) + step].append(layer)
    fans = {key: ({x.fan_in for x in xs}, {x.fan_out for x in xs}) for key, xs in bins.items()}
    return {key for key, distinct in fans.items() if min(map(len, distinct)) >= MANY_FANS}


def mistaken(
    layers: Sequence[Layer], mistakes: Callable[[Layer], Iterable[tuple[str, float]]]
) -> dict[str, list[Layer]]:
    """The layers of each mistake. ``mistakes`` gives a description and the std that it causes."""
    found: dict[str, list[Layer]] = {}
    fixed = cache(lambda: _fixed_stds(layers))
    for layer in layers:
        std, size = layer.stats.std, layer.stats.size
        fitting = [
            x for x, caused in mistakes(layer) if near(std, caused, size, ROUNDING, MATCH_SIGMAS)
        ]
        if fitting and _could_be_mistaken(layer) and _bin(layer) not in fixed():
            found.setdefault(fitting[0], []).append(layer)
    return found
