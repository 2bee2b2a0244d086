"""Runs the rules on a model's facts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from initaudit.analysis.facts import Facts
from initaudit.analysis.pipeline import Memory, analyse
from initaudit.lint import guesses
from initaudit.lint.findings import Finding, Severity, Skipped
from initaudit.lint.registry import all_rules
from initaudit.lint.result import Result
from initaudit.lint.rule import Audit
from initaudit.lint.settings import Settings
from initaudit.lint.suggestion import suggest
from initaudit.lint.summary import describe, notes, summarize
from initaudit.model.hints import matches
from initaudit.model.network import Model
from initaudit.statistics.scan import Progress, Scanner, scan

DEFAULTS = Settings()


def _selected(rule: str, settings: Settings) -> bool:
    return rule not in settings.ignore and (settings.select is None or rule in settings.select)


def _run_rules(facts: Facts, settings: Settings) -> list[Finding | Skipped]:
    """Every rule runs, selected or not, so that selecting one never changes what it finds."""
    audit = Audit(facts, settings)
    outcomes: list[Finding | Skipped] = []
    for rule in sorted(all_rules().values(), key=lambda rule: rule.order):
        audit.rule = rule.name
        for outcome in list(rule.check(audit)):
            outcomes.append(outcome)
            if isinstance(outcome, Finding) and outcome.severity >= Severity.WARNING:
                audit.explained.update(outcome.tensors)
                for repair in outcome.repairs:
                    audit.repairs.setdefault(repair.tensor, []).append(repair)
    return outcomes


def apply_settings(findings: Iterable[Finding], settings: Settings) -> list[Finding]:
    """The selected findings without their ignored tensors, the most severe first."""
    kept = []
    for finding in findings:
        globs = [glob for glob, rules in settings.layer_ignores if rules & {finding.rule, "*"}]
        ignored = {name for name in finding.tensors for glob in globs if matches(name, glob)}
        if _selected(finding.rule, settings) and not (ignored and ignored == set(finding.tensors)):
            kept.append(
                finding._replace(
                    severity=settings.severities.get(finding.rule, finding.severity),
                    tensors=tuple(name for name in finding.tensors if name not in ignored),
                    repairs=tuple(r for r in finding.repairs if r.tensor not in ignored),
                )
            )
    return sorted(kept, key=lambda finding: -finding.severity)


def _unread(model: Model) -> Iterator[Skipped]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in model.unread.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, (name, *others) in by_reason.items():
        more = f" and {len(others)} more" if others else ""
        yield Skipped("all", f"{name}{more} could not be judged: {reason}")


def judge(
    model: Model, settings: Settings, memory: Memory, progress: Progress | None = None
) -> tuple[Facts, list[Finding], list[Skipped]]:
    """The facts, and the selected rules' outcomes."""
    facts = analyse(model, settings.hints, progress, memory)
    outcomes = _run_rules(facts, settings)
    findings = guesses.weigh(
        facts,
        [outcome for outcome in outcomes if isinstance(outcome, Finding)],
        lambda hints, residual: _run_rules(analyse(model, hints, None, memory, residual), settings),
    )
    skipped = [x for x in outcomes if isinstance(x, Skipped) and _selected(x.rule, settings)]
    return facts, apply_settings(findings, settings), [*skipped, *_unread(model)]


def check(
    model: Model,
    settings: Settings = DEFAULTS,
    progress: Progress | None = None,
    details: bool = False,
    scanner: Scanner = scan,
) -> Result:
    """Audit one model. ``details`` adds histograms and spectra of the flagged layers."""
    facts, findings, skipped = judge(model, settings, Memory(scanner), progress)
    findings = [f._replace(suggestion=f.suggestion or suggest(facts, f.repairs)) for f in findings]
    measurements = model.measurements
    return Result(
        model.path,
        model.format,
        facts.state,
        facts.structure,
        summarize(facts),
        findings,
        skipped,
        notes(facts),
        settings.fail_on,
        describe(facts, findings) if details else {},
        measurements.device if measurements else None,
        measurements.first_loss if measurements else None,
    )
