"""Workflow commands, which GitHub Actions shows as annotations."""

from initaudit.lint.findings import Severity
from initaudit.report import locations, wording
from initaudit.report.outcome import Run

_COMMANDS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(wording.printable(text)).replace(":", "%3A").replace(",", "%2C")


def _annotation(severity: Severity, file: str, title: str, message: str, line: int = 1) -> str:
    properties = f"file={_property(file)},line={line},title={_property(title)}"
    return f"::{_COMMANDS[severity]} {properties}::{_data(message)}"


def render(run: Run) -> str:
    failures = [(locations.in_repository(at), wording.printable(why)) for at, why in run.failures]
    lines = [_annotation(Severity.ERROR, path, "initaudit", why) for path, why in failures]
    for outcome in run.outcomes:
        if outcome.result.unjudged:
            said = [f"{wording.verdict(outcome)} with {wording.tally(outcome)}"]
            text = "\n".join(map(wording.printable, said + wording.skipped_lines(outcome)))
            lines.append(
                _annotation(Severity.WARNING, locations.file_of(outcome), "initaudit", text)
            )
        for finding in outcome.result.findings:
            title, text = f"initaudit ({finding.rule})", wording.explanation(finding)
            file, line, *_ = locations.annotated(outcome, finding)
            lines.append(_annotation(finding.severity, file, title, text, line))
    return "\n".join([*lines, wording.summary(run)])
