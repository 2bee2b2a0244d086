"""Signal and gradient by depth, drawn in plain characters on a log scale."""

import math
from collections.abc import Sequence

from initaudit.lint.result import Result
from initaudit.report.wording import printable

_MOST_COLUMNS = 64
_MOST_STEPS = 6
_FEWEST_LAYERS = 3


def _decades(value: float) -> float:
    """Zero lies infinitely far down, and overflow infinitely far up."""
    return -math.inf if value <= 0 else math.inf if math.isnan(value) else math.log10(value)


def _columns(values: Sequence[float | None], width: int) -> list[float | None]:
    """Where layers share a column, it shows the one farthest from 1."""
    found = []
    for column in range(width):
        start = column * len(values) // width
        shared = values[start : max(start + 1, (column + 1) * len(values) // width)]
        found.append(max((_decades(v) for v in shared if v is not None), key=abs, default=None))
    return found


def source(result: Result) -> str:
    return "measured" if result.device else "predicted"


def draw(result: Result) -> list[str]:
    """The picture's lines; none if too little is known to show a trend."""
    layers = {
        x.name: at for x, at in zip(result.layers, result.stream, strict=True) if at != (None, None)
    }
    if len(layers) < _FEWEST_LAYERS:
        return []
    width = min(_MOST_COLUMNS, len(layers) * min(8, max(1, _MOST_COLUMNS // len(layers))))
    signal, gradient = (_columns(values, width) for values in zip(*layers.values(), strict=True))
    known = [value for value in signal + gradient if value is not None]
    finite = [0.0, *filter(math.isfinite, known)]
    step = max(1, math.ceil((max(finite) - min(finite)) / _MOST_STEPS))

    def level(value: float | None) -> float | None:
        return round(value / step) * step if value and math.isfinite(value) else value

    top, bottom = max(1, round(max(finite) / step)), min(-1, round(min(finite) / step))
    labels: dict[float, str] = {math.inf: "inf"} if math.inf in known else {}
    labels |= {n * step: f"1e{n * step}" if n else "1" for n in range(top, bottom - 1, -1)}
    labels |= {-math.inf: "0"} if -math.inf in known else {}

    lines = [f"Signal (s) and gradient (g) by depth, {source(result)}; * is both"]
    for height, label in labels.items():
        marks = (
            " sg*"[(level(s) == height) + 2 * (level(g) == height)]
            for s, g in zip(signal, gradient, strict=True)
        )
        lines.append(f"{label:>7} |{''.join(marks)}".rstrip())
    first, last = printable(next(iter(layers))), printable(next(reversed(layers)))
    ends = f"{'':9}{first}  {last:>{max(0, width - len(first) - 2)}}"
    return [*lines, f"{'':7} +{'-' * width}", ends]
