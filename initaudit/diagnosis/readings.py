"""What the monitor measures at one step of training, and what it concludes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

#: The rule that reports alerts.
COLLAPSE = "training-collapse"


class Reading(NamedTuple):
    """One step's measures, each by layer in the order of depth. Ranks are shares of the most."""

    step: int
    #: Of the few matrices that may be the lowest, and NaN for any that is not finite.
    weight_rank: dict[str, float]
    weight_rank_at_least: dict[str, float]
    suppressed_channels: dict[str, float]
    #: These three describe a layer's input.
    representation_rank: dict[str, float]
    dead_units: dict[str, float]
    signal: dict[str, float]
    #: RMS of the weight's gradient.
    gradient: dict[str, float]

    @property
    def gradient_first_to_last(self) -> float | None:
        gradients = list(self.gradient.values())
        return gradients[0] / gradients[-1] if len(gradients) > 1 and gradients[-1] else None

    def scalars(self) -> dict[str, float]:
        """The worst layer's value of each measure, for a logger."""
        taken = {name: values for name in MEASURES if (values := getattr(self, name).values())}
        found = {f"initaudit/{name}": MEASURES[name].worst(taken[name]) for name in taken}
        if self.gradient_first_to_last is not None:
            found["initaudit/gradient_first_to_last"] = self.gradient_first_to_last
        return found


class Alert(NamedTuple):
    step: int
    #: "non-finite", "weight-rank", "representation-rank", "dead-units", "signal" or "gradient".
    kind: str
    layers: tuple[str, ...]
    message: str


class Measure(NamedTuple):
    title: str
    worst: Callable[[Iterable[float]], float]
    log: bool = False


MEASURES = {
    "weight_rank": Measure("Effective rank of the lowest weights (share of the dimension)", min),
    "representation_rank": Measure("Effective rank of layer inputs (share of the most)", min),
    "signal": Measure("Varying part of layer inputs (share of their RMS)", min, log=True),
    "dead_units": Measure("Dead units in layer inputs (share)", max),
    "suppressed_channels": Measure("Suppressed norm channels (share)", max),
    "gradient": Measure("Weight gradients (RMS)", min, log=True),
}
