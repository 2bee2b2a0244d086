"""Tells from a run's readings whether it is collapsing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from initaudit.analysis.ranks import LOW_SHARE
from initaudit.training.readings import Reading

#: A rank keeps falling if it lost this share at each of so many readings in a row. A batch's
#: rank varies by a few percent from one batch to the next; a weight's has no such noise.
FALLS, WEIGHT_FALL, REPRESENTATION_FALL = 2, 0.02, 0.1
#: A rank that was sound and is down to this share has no room left to keep falling.
FLOOR = LOW_SHARE / 4
#: The signal is gone once it is this share of what it was.
SIGNAL_LEFT = 1e-3
ALL_DEAD = 0.99


class Alert(NamedTuple):
    step: int
    #: "non-finite", "weight-rank", "representation-rank", "dead-units" or "signal".
    kind: str
    layers: tuple[str, ...]
    message: str


def _collapses(shares: Sequence[float], fall: float, was_sound: bool) -> bool:
    recent = shares[-FALLS - 1 :]
    falling = len(recent) > FALLS and all(b < (1 - fall) * a for a, b in pairwise(recent))
    return (shares[-1] < LOW_SHARE and falling) or (shares[-1] < FLOOR and was_sound)


def _symptoms(readings: Sequence[Reading]) -> Iterator[tuple[str, str, str]]:
    """(kind, layer, what was seen)."""
    now = readings[-1]

    def past(measure: str, layer: str) -> list[float]:
        return [getattr(r, measure)[layer] for r in readings if layer in getattr(r, measure)]

    for layer, share in now.weight_rank.items():
        exact = [r.weight_rank[layer] for r in readings[-FALLS - 1 :] if layer in r.exact]
        sound = max(past("weight_rank", layer)) >= LOW_SHARE
        if math.isnan(share):
            yield "non-finite", layer, "the weight holds NaN or infinity"
        elif layer in now.exact and _collapses(exact, WEIGHT_FALL, sound):
            yield (
                "weight-rank",
                layer,
                f"the effective rank has fallen to {share:.0%} of the dimension",
            )
    for layer, share in now.representation_rank.items():
        shares = past("representation_rank", layer)
        if _collapses(shares, REPRESENTATION_FALL, max(shares) >= LOW_SHARE):
            seen = f"the input's effective rank has fallen to {share:.0%} of what the outputs need"
            yield "representation-rank", layer, seen
    for layer, share in now.dead_units.items():
        if share >= ALL_DEAD > min(past("dead_units", layer)):
            yield "dead-units", layer, f"{share:.0%} of the input's units are dead"
    for layer, share in list(now.signal.items())[-1:]:
        if math.isnan(share):
            yield "non-finite", layer, "the input holds NaN or infinity"
        elif share < SIGNAL_LEFT * max(past("signal", layer)):
            yield "signal", layer, "the last layer's input no longer depends on the model's"


def new_alerts(readings: Sequence[Reading], earlier: Sequence[Alert]) -> list[Alert]:
    """One alert for each kind of symptom that the last reading shows for the first time."""
    step, known = readings[-1].step, {alert.kind for alert in earlier}
    symptoms: dict[str, dict[str, str]] = {}
    for kind, layer, seen in _symptoms(readings):
        if kind not in known:
            symptoms.setdefault(kind, {})[layer] = seen
    alerts = []
    for kind, layers in symptoms.items():
        first, seen = next(iter(layers.items()))
        others = f" (and in {len(layers) - 1} more)" if len(layers) > 1 else ""
        alerts.append(Alert(step, kind, tuple(layers), f"Step {step}: in {first}{others}, {seen}."))
    return alerts
