"""The three ways in which a signal goes wrong, each with its measure and its limits."""

import math
from enum import Enum
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Role
from initaudit.analysis.propagation import Flow

#: Squares of this overflow float32, even inside a norm.
OVERFLOW = 1e19
#: A power below this counts as this, so that a size stays finite.
NOTHING = 1e-200


class Symptom(Enum):
    """Its value is the rule that reports it."""

    EXPLODES = "exploding-signal"
    CHAOTIC = "exploding-gradient"
    VANISHES = "vanishing-signal"


class Vanishing(NamedTuple):
    """Limits on the signal at the last hidden layer, set by ``benchmarks/quality.py``.

    Twelve layers that each halve the power leave 0.004 and train; sixteen leave 0.001 and lag.
    """

    warning: float = 1e-4
    deep_warning: float = 1.5e-3
    deep_layers: float = 8
    error: float = 1e-9


class Exploding(NamedTuple):
    """Sound residual networks grow a few hundredfold, but through no layer ten times too large."""

    warning: float = 1e3
    gross_warning: float = 30.0
    error: float = 1e7


class Chaotic(NamedTuple):
    """Limits on how much more a small change grows than the signal does."""

    warning: float = 100.0
    error: float = 1000.0


class Limits(NamedTuple):
    vanishing: Vanishing = Vanishing()
    exploding: Exploding = Exploding()
    chaotic: Chaotic = Chaotic()

    def of(self, symptom: Symptom, layers: float = 0, gross: bool = False) -> tuple[float, float]:
        """The sizes for a warning and an error, where so many ``layers`` are suspected."""
        if symptom is Symptom.VANISHES:
            low, deep, many, error = self.vanishing
            return 1 / max(deep if layers >= many else low, NOTHING), 1 / max(error, NOTHING)
        if symptom is Symptom.CHAOTIC:
            return self.chaotic
        warning, sooner, error = self.exploding
        return sooner if gross else warning, error


def size(facts: Facts, flow: Flow, symptom: Symptom) -> tuple[float, int]:
    """How bad it is, growing from one, and at which node."""
    nodes = facts.last_hidden
    if symptom is Symptom.VANISHES:
        return max((max(flow[i].signal / flow[i].dilution, NOTHING) ** -0.5, i) for i in nodes)
    if symptom is Symptom.CHAOTIC:
        return max((math.sqrt(flow[i].chaos), i) for i in nodes)
    placed = {layer.output: layer.role for layer in facts.layers if layer.output is not None}
    outputs = [i for i, role in placed.items() if role is Role.HEAD or flow[i].rms > OVERFLOW]
    return max((flow[i].rms, i) for i in (*nodes, *outputs))
