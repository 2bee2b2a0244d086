"""Tells from a run's readings whether it is collapsing."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from initaudit.analysis.ranks import LOW_SHARE
from initaudit.diagnosis.readings import Alert, Reading

#: A rank keeps falling if it lost this share at each of so many readings in a row. A batch's
#: rank varies by a few percent from one batch to the next; a weight's has no such noise.
FALLS, WEIGHT_FALL, REPRESENTATION_FALL = 2, 0.02, 0.1
#: A rank that was sound and stays below this share has no room left to keep falling. A healthy
#: LSTM's representations sit at 7% for a while, when it has learned only the tokens' frequencies.
WEIGHT_FLOOR, REPRESENTATION_FLOOR = LOW_SHARE / 4, 0.02
#: The signal or the gradient is gone once it is this share of what it was.
SIGNAL_LEFT = 1e-3
ALL_DEAD = 0.99


def _past(readings: Sequence[Reading], measure: str, layer: str) -> list[float]:
    return [getattr(one, measure)[layer] for one in readings if layer in getattr(one, measure)]


def _keeps_falling(shares: Sequence[float], fall: float) -> bool:
    return shares[-1] < LOW_SHARE and all(b < (1 - fall) * a for a, b in pairwise(shares))


def _collapses(shares: Sequence[float], fall: float, floor: float, was_sound: bool) -> bool:
    """``shares`` leaves out the first step: a language model's rank dips after it, and recovers."""
    if len(shares) < FALLS:
        return False
    falling = len(shares) > FALLS and _keeps_falling(shares[-FALLS - 1 :], fall)
    stuck = max(shares[-FALLS:]) < floor and shares[-1] <= (1 + fall) * shares[-2]
    return falling or (stuck and was_sound)


def suspects(readings: Sequence[Reading]) -> set[str]:
    """The weights whose rank is low and has not been seen to settle, so must be read again."""
    layers = readings[-1].weight_rank if readings else ()
    ranks = {layer: _past(readings[-2:], "weight_rank", layer) for layer in layers}
    return {layer for layer, shares in ranks.items() if _keeps_falling(shares, WEIGHT_FALL)}


def _gradient_is_lost(readings: Sequence[Reading]) -> bool:
    """Dropout's noise can hide a lost signal, but then no gradient comes back either."""
    ratios = [ratio for one in readings if (ratio := one.gradient_first_to_last) is not None]
    earlier = [ratio for ratio in ratios[:-FALLS] if math.isfinite(ratio)]
    # A ratio that starts far above one falls in a healthy run too.
    return (
        all(x < SIGNAL_LEFT * min(1, max(earlier)) for x in ratios[-FALLS:]) if earlier else False
    )


def _symptoms(readings: Sequence[Reading]) -> Iterator[tuple[str, str, str]]:
    """(kind, layer, what was seen)."""
    now, past, later = readings[-1], partial(_past, readings), partial(_past, readings[1:])
    for layer, share in now.weight_rank.items():
        sound = max(past("weight_rank", layer) + past("weight_rank_at_least", layer)) >= LOW_SHARE
        if math.isnan(share):
            yield "non-finite", layer, "the weight holds NaN or infinity"
        elif _collapses(later("weight_rank", layer), WEIGHT_FALL, WEIGHT_FLOOR, sound):
            seen = f"the effective rank has fallen to {share:.0%} of the dimension"
            yield "weight-rank", layer, seen
    for layer, share in now.representation_rank.items():
        sound = max(past("representation_rank", layer)) >= LOW_SHARE
        shares = later("representation_rank", layer)
        if _collapses(shares, REPRESENTATION_FALL, REPRESENTATION_FLOOR, sound):
            seen = f"the input's effective rank has fallen to {share:.0%} of what the outputs need"
            yield "representation-rank", layer, seen
    for layer, share in now.dead_units.items():
        if share >= ALL_DEAD > min(past("dead_units", layer)):
            yield "dead-units", layer, f"{share:.0%} of the input's units are dead"
    for layer, share in list(now.signal.items())[-1:]:
        if math.isnan(share):
            yield "non-finite", layer, "the input holds NaN or infinity"
        elif share < SIGNAL_LEFT * max(past("signal", layer)):
            yield "signal", layer, "the input no longer depends on the model's input"
    if (ratio := now.gradient_first_to_last) is not None and _gradient_is_lost(readings):
        seen = f"the gradient has fallen to {ratio:.1g} of the last layer's"
        yield "gradient", next(iter(now.gradient)), seen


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
        others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
        alerts.append(Alert(step, kind, tuple(layers), f"Step {step}: in {first}{others}, {seen}."))
    return alerts
