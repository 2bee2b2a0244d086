"""Runs the rules on a model's facts, each by itself, and applies the settings to what they find."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.readings import COLLAPSE, Alert
from initaudit.errors import UsageError
from initaudit.lint import locating
from initaudit.lint.coverage import behind_unknown_ops
from initaudit.lint.findings import Finding, Idle, Skipped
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
    #: The selected rules that could not run at all.
    idle: list[Idle]


def _run(case: Case, names: Collection[str]) -> Judgement:
    rules = (rule for rule in all_rules().values() if rule.name in names)
    outcomes = [outcome for rule in rules for outcome in rule.check(Audit(case, rule))]
    kinds: Any = ([x for x in outcomes if isinstance(x, kind)] for kind in (Finding, Skipped, Idle))
    return Judgement(case.facts, *kinds)


def _with_settings(
    facts: Facts, findings: Iterable[Finding], settings: Settings
) -> Iterator[Finding]:
    """The findings at the user's severities, located, and without their ignored tensors."""
    for finding in findings:
        globs = [glob for glob, rules in settings.layer_ignores if finding.rule in rules]
        ignored = {name for name in finding.tensors for glob in globs if matches(name, glob)}
        ignored |= locating.silenced(facts, finding)
        if not (ignored and ignored == set(finding.tensors)):
            kept = finding._replace(
                severity=settings.severities.get(finding.rule, finding.severity),
                tensors=tuple(name for name in finding.tensors if name not in ignored),
                repairs=tuple(r for r in finding.repairs if r.tensor not in ignored),
            )
            yield locating.located(facts, kept)


def _unread(facts: Facts) -> Iterator[Skipped]:
    by_reason: dict[str, list[str]] = {}
    hidden = dict.fromkeys(behind_unknown_ops(facts), "only an unknown op reads it")
    for name, reason in (facts.model.unread | hidden).items():
        by_reason.setdefault(reason, []).append(name)
    for reason, (name, *others) in by_reason.items():
        more = f" and {len(others)} more" if others else ""
        yield Skipped("all", f"{name}{more} could not be judged: {reason}")
    if facts.model.record and facts.model.record.hollow:
        reason = "the model was built without memory, so its large tensors have no values to check"
        yield from (
            Skipped(name, reason) for name, rule in all_rules().items() if rule.needs_values
        )


def selected(settings: Settings) -> set[str]:
    return set(all_rules() if settings.select is None else settings.select) - settings.ignore


def unweighed(facts: Facts, settings: Settings) -> list[Finding]:
    """The findings if every guess behind these facts is right."""
    return [
        *_with_settings(facts, _run(Case(facts, settings), selected(settings)).findings, settings)
    ]


def judge(facts: Facts, settings: Settings, history: History = History()) -> Judgement:  # noqa: B008
    def rerun(guess: Guess, rules: set[str]) -> list[Finding]:
        other = analyse(facts.model, facts.hints, facts.memory, guess)
        return _run(Case(other, settings, history), rules).findings

    _, findings, skipped, idle = _run(Case(facts, settings, history), selected(settings))
    findings = [*_with_settings(facts, weigh(facts, findings, rerun), settings)]
    return Judgement(facts, findings, [*skipped, *_unread(facts)], idle)


def require_a_rule(judgement: Judgement, settings: Settings) -> None:
    """Raises if the model would pass although no rule ran."""
    if len(selected(settings)) == len(judgement.idle):
        causes = "; ".join(f"{rule} needs {needs}" for rule, needs in judgement.idle)
        cause = causes or "select and ignore leave none; to pass over a file, exclude it"
        raise UsageError(f"no rule can run on {judgement.facts.model.path}: {cause}")


def judge_alerts(alerts: Sequence[Alert], settings: Settings) -> list[Finding]:
    """The findings for a monitor's alerts. The weights have moved on, so no facts go with them."""
    case = Case(analyse(Model("", "live", {})), settings, History(alerts=alerts))
    return [
        *_with_settings(case.facts, _run(case, selected(settings) & {COLLAPSE}).findings, settings)
    ]
