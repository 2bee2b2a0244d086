"""Line charts and histograms as inline SVG. Their colours come from the page's style sheet."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from initaudit.lint.result import Detail
from initaudit.report.markup import Markup, tag
from initaudit.report.wording import figure

_LEFT, _RIGHT, _TOP, _BOTTOM = 56.0, 12.0, 10.0, 24.0
_MOST_TICKS = 5
_MOST_DOTS = 80
_COLORS = 8
_LONGEST_LABEL = 32
WIDE, SMALL = (520, 220), (300, 150)


class Mark(NamedTuple):
    """A band behind some x positions, which links to a place in the page."""

    positions: range
    severity: str
    label: str
    link: str


class _Axis:
    """The vertical scale. What it cannot hold (overflow, or zero on a log scale) gets an edge."""

    def __init__(self, values: list[float], log: bool, height: int) -> None:
        self._log, self._height = log, height
        scaled = [self._scaled(value) for value in values]
        finite = [value for value in scaled if math.isfinite(value)] or [0.0]
        low, high = (min(finite), max(finite)) if log else (min(0, *finite), max(0, *finite))
        rough = (high / _MOST_TICKS - low / _MOST_TICKS) or 1 / _MOST_TICKS
        if log:
            step = float(math.ceil(rough))
        else:
            unit = 10.0 ** max(-300, math.floor(math.log10(rough)))
            step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        ticks = [n * step for n in range(first, last + 1)]
        if log and step == 1 and last - first <= 2:  # too few decades to read a value from
            ticks += [tick + math.log10(times) for tick in ticks[:-1] for times in (2, 5)]
        self.ticks = {tick: self._label(tick) for tick in ticks}
        if -math.inf in scaled:
            self.ticks[(first - 1) * step] = "0" if log else "-inf"
        if math.inf in scaled:
            self.ticks[(last + 1) * step] = "inf"
        self._low, self._high = min(self.ticks), max(self.ticks)

    def _scaled(self, value: float) -> float:
        if math.isnan(value):
            return math.inf
        return (math.log10(value) if value > 0 else -math.inf) if self._log else value

    def _label(self, tick: float) -> str:
        if not self._log:
            return figure(tick)
        return f"{10**tick:g}" if abs(tick) < 4 else f"{10 ** (tick % 1):.0f}e{math.floor(tick)}"

    def tick_at(self, tick: float) -> float:
        share = (min(max(tick, self._low), self._high) - self._low) / (self._high - self._low)
        return _TOP + (1 - share) * (self._height - _TOP - _BOTTOM)

    def at(self, value: float) -> float:
        return self.tick_at(self._scaled(value))


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"


def _figure(
    caption: Sequence[str], size: tuple[int, int], axis: _Axis, ends: Sequence[str], *shapes: str
) -> Markup:
    (width, height), frame = size, []
    for tick, label in axis.ticks.items():
        y = axis.tick_at(tick)
        frame.append(tag("line", x1=_LEFT, x2=width - _RIGHT, y1=y, y2=y, class_="grid"))
        frame.append(tag("text", label, x=_LEFT - 6, y=y + 4, text_anchor="end"))
    frame.append(tag("text", _shortened(ends[0]), x=_LEFT, y=height - 6))
    frame.append(
        tag("text", _shortened(ends[-1]), x=width - _RIGHT, y=height - 6, text_anchor="end")
    )
    svg = tag("svg", *frame, *shapes, viewBox=f"0 0 {width} {height}", aria_label=caption[0])
    return tag("figure", tag("figcaption", *caption), svg)


def line_chart(
    title: str,
    labels: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    log: bool = True,
    marks: Sequence[Mark] = (),
    size: tuple[int, int] = WIDE,
    joined: bool = True,
    palette: Sequence[str] = (),
) -> Markup:
    """Each series has a value, or None, for each label. Empty if there is no value at all.

    Without ``joined``, many points are left as dots: a line through them would fill the chart.
    ``palette`` orders the colours, for charts that share their series, if there are enough.
    """
    known = {
        name: [(index, value) for index, value in enumerate(values) if value is not None]
        for name, values in series.items()
    }
    if not any(known.values()):
        return Markup()
    axis = _Axis([value for points in known.values() for _, value in points], log, size[1])
    slot = (size[0] - _LEFT - _RIGHT) / len(labels)

    shapes, keys = [], []
    colors = list(palette if 0 < len(palette) <= _COLORS else series)
    for mark in marks:
        width = max(len(mark.positions) * slot, 3.0)
        middle = mark.positions.start + len(mark.positions) / 2
        x, height = _LEFT + middle * slot - width / 2, size[1] - _TOP - _BOTTOM
        band = tag("rect", tag("title", mark.label), x=x, y=_TOP, width=width, height=height)
        shapes.append(tag("a", band, href=mark.link, class_=f"band {mark.severity}"))
    for name, points in known.items():
        if not points:
            continue
        color = f"series{colors.index(name) % _COLORS}"
        places = [(_LEFT + (index + 0.5) * slot, axis.at(value)) for index, value in points]
        spots = [f"{x:.1f},{y:.1f}" for x, y in places]
        parts = [tag("polyline", points=" ".join(spots))]
        if len(points) > _MOST_DOTS and not joined:
            parts = [tag("path", d="".join(f"M{spot}h0" for spot in spots))]
        elif len(points) <= _MOST_DOTS and size == WIDE:
            for (index, value), (x, y) in zip(points, places, strict=True):
                tip = tag("title", f"{labels[index]}: {name} {figure(value)}")
                parts.append(tag("circle", tip, cx=x, cy=y, r=2.5))
        shapes.append(tag("g", *parts, class_=color))
        keys += [tag("span", _shortened(name), class_=f"key {color}"), " "] if name else []
    if marks:
        keys.append(tag("span", "finding", class_=f"key shade {marks[0].severity}"))
    return _figure([title, tag("div", *keys)], size, axis, labels, *shapes)


def histogram(title: str, detail: Detail) -> Markup:
    """Empty if the layer has no finite value."""
    if not any(detail.histogram):
        return Markup()
    axis = _Axis(list(map(float, detail.histogram)), False, SMALL[1])
    slot = (SMALL[0] - _LEFT - _RIGHT) / len(detail.histogram)
    # A single outlier must show beside thousands of other values.
    heights = {i: max(axis.at(0) - axis.at(n), 2.0) for i, n in enumerate(detail.histogram) if n}
    bars = [
        tag("rect", x=_LEFT + i * slot, y=axis.at(0) - height, width=slot, height=height)
        for i, height in heights.items()
    ]
    ends = figure(detail.low), figure(detail.high)
    return _figure([title], SMALL, axis, ends, tag("g", *bars, class_="series0"))
