"""Finds stds that no scheme explains, but a known slip does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from initaudit.analysis.layers import Layer
from initaudit.analysis.schemes import COMMON_STDS, expected_std, near, suitable_stds
from initaudit.lint.findings import Finding
from initaudit.lint.remedies import rescale_to_health
from initaudit.lint.rule import WARNING, Audit, count, span

#: The std of a smaller sample is too noisy to tell a slip by.
SMALLEST = 256
#: Closer than this to a suitable std, a slip does no harm.
HARMLESS = 0.2
#: Schemes may give one std to two or three different fans, but not to more.
MANY_FANS = 4
#: In logarithm. Stds in neighbouring bins count as one.
BIN_WIDTH = 0.03


def _could_have_slipped(layer: Layer) -> bool:
    if layer.kind in ("embedding", "recurrent") or layer.ahead.cancelled or layer.standardized:
        return False
    std, size = layer.stats.std, layer.stats.size
    plain = (*COMMON_STDS, (3 * layer.fan_in) ** -0.5)
    return size >= SMALLEST and not (
        any(near(std, target, size, HARMLESS, 0) for target in suitable_stds(layer))
        or any(near(std, target, size, 0.005, 3) for target in plain)
    )


def _bin(layer: Layer) -> int:
    return round(math.log(layer.stats.std or 1e-300) / BIN_WIDTH)


def _fixed_stds(audit: Audit) -> set[int]:
    """The bins of stds that layers of many shapes share, so that no fan explains them."""
    bins: defaultdict[int, list[Layer]] = defaultdict(list)
    for layer in audit.layers():
        for step in (-1, 0, 1):
            bins[_bin(layer) + step].append(layer)
    return {
        key
        for key, layers in bins.items()
        if min(len({x.fan_in for x in layers}), len({x.fan_out for x in layers})) >= MANY_FANS
    }


def slipped(
    audit: Audit, slips: Callable[[Layer], Iterable[tuple[str, float]]]
) -> dict[str, list[Layer]]:
    """The layers of each slip. ``slips`` gives a description and the std that it would cause."""
    found: dict[str, list[Layer]] = {}
    for layer in audit.layers():
        matching = [
            slip
            for slip, std in slips(layer)
            if near(layer.stats.std, std, layer.stats.size, 0.005, 3.5)
        ]
        if matching and _could_have_slipped(layer) and _bin(layer) not in audit.once(_fixed_stds):
            found.setdefault(matching[0], []).append(layer)
    return found


def slip_finding(audit: Audit, slip: str, layers: list[Layer]) -> Finding:
    return audit.finding(
        WARNING,
        layers,
        f"The std is {span(x.stats.std for x in layers)} in {count(layers, 'layer')}, which "
        f"matches {slip}; {span(expected_std(x) for x in layers)} is expected. Each scales the "
        f"signal by {span(x.stats.std / expected_std(x) for x in layers)}, and no norm cancels "
        "that.",
        [rescale_to_health(audit.facts, layer) for layer in layers],
    )
