"""Holds a planned repair to its result before anything is written."""

from collections.abc import Collection, Iterable

from initaudit.analysis.facts import Facts
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.suspects import GROSS
from initaudit.diagnosis.symptoms import Symptom, size
from initaudit.lint.engine import judge, unweighed
from initaudit.lint.findings import Finding, Severity, merge
from initaudit.lint.settings import Settings
from initaudit.lint.weighing import could_be_otherwise
from initaudit.model.guesses import Guess

#: Two runs of equally sound networks differ by less than this.
NOISE = 1.5


def _failing(settings: Settings, models: Iterable[Facts]) -> list[Finding]:
    found = (one for facts in models for one in judge(facts, settings).findings)
    return [one for one in found if one.severity >= min(settings.fail_on, Severity.WARNING)]


def _weight(findings: Iterable[Finding]) -> int:
    pairs = {(one.rule, name): one.severity for one in findings for name in one.tensors or [""]}
    return sum(severity + 1 for severity in pairs.values())


def _distance(facts: Facts) -> float:
    """How many times the signal is too small or too large."""
    symptoms = (Symptom.VANISHES, Symptom.EXPLODES) if facts.last_hidden else ()
    return max((size(facts, facts.flow, symptom)[0] for symptom in symptoms), default=1.0)


def _harmed_reading(before: Facts, after: Facts, settings: Settings) -> Guess | None:
    """A guess that, made the other way, gives a healthy model which the repair would ruin."""

    def fails(facts: Facts, guess: Guess) -> bool:
        other = analyse(facts.model, facts.hints, facts.memory, guess)
        return any(finding.severity > Severity.NOTE for finding in unweighed(other, settings))

    plausible = (guess for guess in before.guesses.made if could_be_otherwise(before, guess))
    return next((x for x in plausible if fails(after, x) and not fails(before, x)), None)


def objection(
    before: list[Facts], after: list[Facts], settings: Settings, redrawn: Collection[str]
) -> str:
    """Why the repair must not be made, or empty. A second entry of each list is from a run."""
    old, new = _failing(settings, before), _failing(settings, after)
    worst = {one.rule: one.severity for one in sorted(old, key=lambda one: one.severity)}
    appeared = [one for one in new if one.severity > worst.get(one.rule, -1)]
    # Whoever asks for a tensor to be drawn anew takes what follows from that.
    for finding in merge(one for one in appeared if not one.is_explained_by(redrawn)):
        return f"the result would have a new {finding.severity}, {finding.rule}: {finding.message}"
    if redrawn:
        return ""
    if old and _weight(new) >= _weight(old):
        return "the result would be no better"
    then, now = _distance(before[-1]), _distance(after[-1])
    if old and after[-1].measured and now > max(NOISE * then, GROSS):
        return f"in a run the signal would be {now:.1g} times off, where it is {then:.1g} times now"
    if guess := _harmed_reading(before[0], after[0], settings):
        return f"it would harm the model unless {guess.condition}"
    return ""
