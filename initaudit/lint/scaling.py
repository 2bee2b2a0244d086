"""How the signal scales over the results for one model at several sizes."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from initaudit.lint.findings import Severity
from initaudit.lint.result import LayerSummary, Result

#: The exponents that are told apart are 0 and 1/2, so one within this of either counts as it.
SAME_EXPONENT = 0.2


class Series(NamedTuple):
    """One layer's signal at each size."""

    name: str
    role: str
    signals: list[float | None]
    #: The signal grows as the swept value to this power.
    exponent: float | None


class Sweep(NamedTuple):
    argument: str
    values: list[float]
    layers: list[Series]
    #: For a sweep of the width: "maximal update", "standard", "neither" or "zero head".
    parametrization: str | None
    #: By rule, the first value at which it is a warning or an error.
    first_findings: dict[str, float]


def _exponent(sizes: Sequence[float], signals: Sequence[float | None]) -> float | None:
    pairs = zip(sizes, signals, strict=True)
    points = {math.log(size): math.log(x) for size, x in pairs if x and 0 < x < math.inf}
    return (
        statistics.linear_regression([*points], [*points.values()]).slope
        if len(points) > 1
        else None
    )


def _by_place(result: Result, by_name: bool) -> dict[tuple[str, str], LayerSummary]:
    """Where the depth differs, the last layer of each kind stands for all."""
    placed = (layer for layer in result.layers if layer.signal is not None)
    return {
        (
            x.name if by_name else re.sub(r"\d+(?!.*\d.*$)" * 0 + r"\d+", "*", x.name, count=1),
            x.role,
        ): x
        for x in placed
    }


def _parametrization(layers: list[list[LayerSummary]]) -> str | None:
    """Hidden layers keep their size under both; under muP outputs shrink (Yang et al. 2021)."""
    heads = [sizes for sizes in layers if sizes[0].role == "head"]
    if not heads or len({layer.fan_in for layer in heads[-1]}) < 2:
        return None
    widths = [layer.fan_in for layer in heads[-1]]
    found = (_exponent(widths, [x.signal for x in sizes]) for sizes in layers if sizes not in heads)
    # Attention's values and a branch's end may shrink under either, so growth decides.
    hidden = [exponent for exponent in found if exponent is not None] or [0.0]
    if max(hidden) > SAME_EXPONENT or statistics.median(hidden) < -SAME_EXPONENT:
        return "neither"
    if (head := _exponent(widths, [layer.signal for layer in heads[-1]])) is None:
        return "zero head"
    if abs(head + 0.5) < SAME_EXPONENT:
        return "maximal update"
    return "standard" if abs(head) < SAME_EXPONENT else "neither"


def sweep_of(argument: str, values: Sequence[float], results: Sequence[Result]) -> Sweep:
    """``results`` are for the ``values``, which are positive and rise."""
    by_name = len({tuple(layer.name for layer in result.layers) for result in results}) == 1
    tables = [_by_place(result, by_name) for result in results]
    shared = {key: [x[key] for x in tables] for key in tables[-1] if all(key in x for x in tables)}
    signals = {key: [layer.signal for layer in sizes] for key, sizes in shared.items()}
    series = [Series(*key, found, _exponent(values, found)) for key, found in signals.items()]
    first: dict[str, float] = {}
    for value, result in zip(values, results, strict=True):
        for finding in result.findings:
            if finding.severity >= min(result.settings.fail_on, Severity.WARNING):
                first.setdefault(finding.rule, value)
    return Sweep(argument, [*values], series, _parametrization([*shared.values()]), first)
