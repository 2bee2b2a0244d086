"""A sweep as a table, a chart and a few sentences."""

import math
import re

from tabulate import tabulate

from initaudit.lint.scaling import Series, Sweep
from initaudit.report.wording import figure, printable

_HEIGHT, _STEP = 9, 12
_PARAMETRIZATIONS = {
    "maximal update": "This is the maximal update parametrization (muP): hidden layers keep their "
    "size, and the outputs shrink with the root of the width.",
    "standard": "This is the standard parametrization: hidden layers and outputs keep their size. "
    "Under muP the outputs would shrink.",
    "zero head": "Hidden layers keep their size. With a head of zeros, muP and the standard "
    "parametrization start alike.",
    "neither": "This is neither muP nor the standard parametrization: the signal changes with the "
    "width, as it does under a fixed std.",
}


def title(sweep: Sweep) -> str:
    return printable(f"Signal by {sweep.argument}")


def shown(sweep: Sweep) -> list[Series]:
    """Of layers that differ only in a number, the first and the last."""
    kinds: dict[tuple[str, str], list[Series]] = {}
    for layer in sweep.layers:
        kinds.setdefault((re.sub(r"\d+", "", layer.name, count=1), layer.role), []).append(layer)
    kept = {layer.name for alike in kinds.values() for layer in (alike[0], alike[-1])}
    return [layer for layer in sweep.layers if layer.name in kept]


def table(sweep: Sweep) -> str:
    rows = [
        [
            printable(x.name),
            *map(figure, x.signals),
            "-" if x.exponent is None else f"{x.exponent:+z.2f}",
        ]
        for x in shown(sweep)
    ]
    headers = ["layer", *(f"{value:g}" for value in sweep.values), "exponent"]
    return tabulate(rows, headers, disable_numparse=True, colalign=["left"] * bool(rows))


def curves(sweep: Sweep) -> dict[str, list[float | None]]:
    """The hidden layer that changes most with the size, and the head."""
    hidden = [x for x in sweep.layers if x.role != "head" and x.exponent is not None]
    chosen = sorted(hidden, key=lambda x: abs(x.exponent or 0))[-1:]
    return {x.name: x.signals for x in chosen + [x for x in sweep.layers if x.role == "head"][-1:]}


def chart(sweep: Sweep) -> str:
    """On log scales. Empty if no layer has a signal."""
    marks = dict(zip("ab", curves(sweep).items(), strict=False))
    points = [
        (mark, column, math.log10(signal))
        for mark, (_, signals) in marks.items()
        for column, signal in enumerate(signals)
        if signal and 0 < signal < math.inf
    ]
    if not points:
        return ""
    low, high = (end(level for *_, level in points) for end in (min, max))
    spread = max(high - low, 1.0)
    low, step = (low + high - spread) / 2, spread / (_HEIGHT - 1)
    rows = [[" "] * _STEP * len(sweep.values) for _ in range(_HEIGHT)]
    for mark, column, level in points:
        row, place = rows[round((level - low) / step)], column * _STEP + 1
        row[place] = mark if row[place] == " " else "*"
    lines = [
        f"{10 ** (low + step * n):9.2g} |{''.join(row)}".rstrip() for n, row in enumerate(rows)
    ]
    axis = "".join(f"{value:<{_STEP}g}" for value in sweep.values).rstrip()
    legend = ", ".join(f"{mark} is {printable(name)}" for mark, (name, _) in marks.items())
    return "\n".join(
        [*reversed(lines), f"{'':10}+{'-' * (len(axis) + 1)}", f"{'':12}{axis}", f"{'':12}{legend}"]
    )


def conclusions(sweep: Sweep) -> list[str]:
    first = sweep.first_findings.items()
    lines = [f"{rule} first appears at {sweep.argument}={value:g}." for rule, value in first]
    kind = [_PARAMETRIZATIONS[sweep.parametrization]] if sweep.parametrization else []
    return kind + (lines or ["No size has a warning or an error."])
