"""Runs the rules on a model's facts, each by itself, and applies the settings to what they find."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.readings import COLLAPSE, Alert
from initaudit.lint.findings import Finding, Skipped
from initaudit.lint.registry import all_rules
from initaudit.lint.rule import Audit, Case, History
from initaudit.lint.settings import Settings
from initaudit.lint.weighing import weigh
from initaudit.model.guesses import Guess
from initaudit.model.hints import matches
from initaudit.model.network import Model


class Judgement(NamedTuple):
    """The findings are not merged yet, so that a baseline can still hide each by itself."""

    facts: Facts
    findings: list[Finding]
    skipped: list[Skipped]


def _run(case: Case, names: Collection[str]) -> tuple[list[Finding], list[Skipped]]:
    rules = (rule for rule in all_rules().values() if rule.name in names)
    outcomes = [outcome for rule in rules for outcome in rule.check(Audit(case, rule))]
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    return findings, [outcome for outcome in outcomes if isinstance(outcome, Skipped)]


def _with_settings(findings: Iterable[Finding], settings: Settings) -> Iterator[Finding]:
    """The findings at the user's severities, and without their ignored tensors."""
    for finding in findings:
        globs = [glob for glob, rules in settings.layer_ignores if finding.rule in rules]
        ignored = {name for name in finding.tensors for glob in globs if matches(name, glob)}
        if not (ignored and ignored == set(finding.tensors)):
            yield finding._replace(
                severity=settings.severities.get(finding.rule, finding.severity),
                tensors=tuple(name for name in finding.tensors if name not in ignored),
                repairs=tuple(r for r in finding.repairs if r.tensor not in ignored),
            )


def _unread(model: Model) -> Iterator[Skipped]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in model.unread.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, (name, *others) in by_reason.items():
        more = f" and {len(others)} more" if others else ""
        yield Skipped("all", f"{name}{more} could not be judged: {reason}")


def selected(settings: Settings) -> set[str]:
    return set(all_rules() if settings.select is None else settings.select) - settings.ignore


def judge(facts: Facts, settings: Settings, history: History = History()) -> Judgement:  # noqa: B008
    def rerun(guess: Guess, rules: set[str]) -> list[Finding]:
        other = analyse(facts.model, facts.hints, facts.memory, guess)
        return _run(Case(other, settings, history), rules)[0]

    findings, skipped = _run(Case(facts, settings, history), selected(settings))
    findings = [*_with_settings(weigh(facts, findings, rerun), settings)]
    return Judgement(facts, findings, [*skipped, *_unread(facts.model)])


def judge_alerts(alerts: Sequence[Alert], settings: Settings) -> list[Finding]:
    """The findings for a monitor's alerts. The weights have moved on, so no facts go with them."""
    case = Case(analyse(Model("", "live", {})), settings, History(alerts=alerts))
    return [*_with_settings(_run(case, selected(settings) & {COLLAPSE})[0], settings)]
