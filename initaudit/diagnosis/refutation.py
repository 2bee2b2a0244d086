"""Holds the prediction against a run."""

from initaudit.analysis.facts import Facts
from initaudit.diagnosis.suspects import GROSS
from initaudit.diagnosis.symptoms import Symptom, size


def is_refuted(facts: Facts) -> bool:
    """Whether the measured signal is far healthier than predicted. One draw is severalfold off."""
    symptoms = (Symptom.VANISHES, Symptom.EXPLODES) if facts.last_hidden else ()
    sizes = ([size(facts, flow, x)[0] for flow in (facts.predicted, facts.flow)] for x in symptoms)
    return any(predicted > GROSS * max(measured, 1) for predicted, measured in sizes)
