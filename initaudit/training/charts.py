"""A run's readings as charts."""

from collections.abc import Sequence

from initaudit.diagnosis.readings import MEASURES, Alert, Reading
from initaudit.report.outcome import Curves

#: A chart shows this many layers, the worst at the last reading.
CURVES = 6


def charts(readings: Sequence[Reading], alerts: Sequence[Alert]) -> list[Curves]:
    found = []
    for name, (title, worst, log) in MEASURES.items():
        rows: list[dict[str, float]] = [getattr(reading, name) for reading in readings]
        latest = {layer: value for row in rows for layer, value in row.items()}
        shown = sorted(latest, key=latest.__getitem__, reverse=worst is max)[:CURVES]
        series = {layer: [row.get(layer) for row in rows] for layer in latest if layer in shown}
        if series:
            kinds = name.replace("_", "-"), "non-finite"
            marks = {alert.step: alert.message for alert in alerts if alert.kind in kinds}
            found.append(Curves(title, [one.step for one in readings], series, log, marks))
    return found
