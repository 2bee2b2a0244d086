"""The table of layers, folded so that a model of any depth fits on a screen."""

import math
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from initaudit.analysis.layers import GUESSED
from initaudit.analysis.schemes import ACCEPTED, near
from initaudit.lint.findings import Severity
from initaudit.lint.result import LayerSummary, Result
from initaudit.report.wording import STATES, figure, printable

MOST_ROWS = 30
_INDEX = re.compile(r"\d(?<![a-zA-Z\d]\d)\d*")

Group = list[LayerSummary]


def severities(result: Result) -> dict[str, Severity]:
    """The worst finding on each layer. One on a bias counts for the weight beside it."""
    names = {layer.name for layer in result.layers}
    worst: dict[str, Severity] = {}
    for finding in result.findings:
        for tensor in finding.tensors:
            name = layer_of(tensor, names)
            worst[name] = max(finding.severity, worst.get(name, finding.severity))
    return worst


def layer_of(tensor: str, layers: Container[str]) -> str:
    return tensor if tensor in layers else "weight".join(tensor.rsplit("bias", 1))


def _pattern(name: str) -> str:
    return _INDEX.sub("*", name)


def _span(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    if not known or any(map(math.isnan, known)):
        return "nan" if known else "-"
    low, high = min(known), max(known)
    # Draws of one scheme differ by a few percent, which is no range worth showing.
    return figure(known[0]) if high <= 1.1 * low else f"{figure(low)}..{figure(high)}"


def _words(values: Iterable[str | None]) -> str:
    distinct = list(dict.fromkeys(value or "-" for value in values))
    return distinct[0] if len(distinct) == 1 else "various"


def _name(group: Group) -> str:
    if len(group) == 1:
        return printable(group[0].name)
    return f"{printable(_pattern(group[0].name))} ({len(group):,})"


def _guessed(layer: LayerSummary) -> bool:
    return layer.activation != "none" and layer.activation_source in GUESSED


def _activation(layer: LayerSummary) -> str:
    return layer.activation + "?" * _guessed(layer)


def _rank(group: Group) -> str:
    ranks = [layer.effective_rank or layer.effective_rank_at_least for layer in group]
    known = [rank for rank in ranks if rank is not None and math.isfinite(rank)]
    exact = all(layer.effective_rank is not None for layer in group)
    if not known:
        return "-"
    return f"{known[0]:.0f}" if exact and len(group) == 1 else f"{math.floor(min(known))} or more"


def _is_as_expected(layer: LayerSummary) -> bool:
    return near(layer.std, layer.expected_std or 0, math.prod(layer.shape), ACCEPTED)


def _rms(layer: LayerSummary) -> float | None:
    return layer.predicted_rms if layer.measured_rms is None else layer.measured_rms


_COLUMNS: dict[str, Callable[[Group], str]] = {
    "layer": _name,
    "fan in": lambda group: _span(layer.fan_in for layer in group),
    "fan out": lambda group: _span(layer.fan_out for layer in group),
    "std": lambda group: _span(layer.std for layer in group),
    "expected": lambda group: _span(layer.expected_std for layer in group),
    "activation": lambda group: _words(map(_activation, group)),
    # A scheme says that the layer is fresh, so one column holds both.
    "scheme": lambda group: _words(
        layer.scheme
        if layer.scheme and layer.state == "fresh"
        else STATES.get(layer.state, layer.state)
        for layer in group
    ),
    "rank": _rank,
    "rms": lambda group: _span(map(_rms, group)),
}
HEADERS = (*_COLUMNS, "finding")


def rows_to_show(names: Sequence[str], worst: Mapping[str, Severity], most: int) -> list[int]:
    """The rows to keep if not all fit: the flagged first, then those nearest to either end."""
    order = sorted(
        range(len(names)), key=lambda i: (-worst.get(names[i], -1), min(i, len(names) - 1 - i))
    )
    return sorted(order[:most])


def cells(group: Group, flagged: bool) -> list[str]:
    """A std that no finding objects to is not shown beside an expected one that differs."""
    if not flagged and not all(map(_is_as_expected, group)):
        group = [layer._replace(expected_std=None) for layer in group]
    return [cell(group) for cell in _COLUMNS.values()]


def rows(result: Result, fold: bool = True) -> list[list[str]]:
    """Folding puts layers whose names differ only in an index on one row, flagged ones apart."""
    worst = severities(result)
    groups = [[layer] for layer in result.layers]
    if fold and len(groups) > MOST_ROWS // 2:
        alike: dict[object, Group] = {}
        for layer in result.layers:
            key = (_pattern(layer.name), layer.activation, layer.state, worst.get(layer.name))
            alike.setdefault(key, []).append(layer)
        groups = list(alike.values())
        groups = [
            groups[i] for i in rows_to_show([one[0].name for one in groups], worst, MOST_ROWS)
        ]
    return [
        [*cells(group, group[0].name in worst), str(worst.get(group[0].name, ""))]
        for group in groups
    ]


def legend(result: Result, omissions: str) -> str:
    """What a reader needs to know about the table."""
    guess = "? marks a guess, which --activation settles." * any(map(_guessed, result.layers))
    return f"{guess} {omissions}".strip()


def draw(result: Result, fold: bool = True) -> str:
    """The table as text, without the columns in which nothing is known."""
    from tabulate import tabulate  # slow to import, and a passing hook prints no table

    shown = rows(result, fold)
    used = [i for i in range(len(HEADERS)) if any(row[i].strip("-") for row in shown)]
    # As a plain row, the heading gets no padding, which would cost twenty columns.
    kept = [[row[i] for i in used] for row in (HEADERS, *shown)]
    table = tabulate(kept, tablefmt="plain", disable_numparse=True)
    folded = f"Rows are folded; --layers all lists all {len(result.layers):,} layers."
    return f"{table}\n{legend(result, folded * (len(shown) < len(result.layers)))}".rstrip()
