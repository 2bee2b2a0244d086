"""Markdown for a pull request's comment or a job's summary."""

import re
from collections.abc import Iterable

from initaudit.lint.findings import Finding
from initaudit.lint.result import Result
from initaudit.report import depth_plot, layer_table, locations, sweep, wording
from initaudit.report.outcome import Outcome, Run

# Markup, and what GitHub turns into links, mentions, references and emoji even when it is escaped.
_ACTIVE = re.compile(r"[\\`*_\[\]<>&|~$@#!]|:\S|www\.|^[-+=]|^\d+[.)]$")


def _backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, pad = _backticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{wording.printable(text)}{pad}{ticks}"


def _prose(text: str) -> str:
    """A word that could be read as anything but text goes into a code span, where it is not."""
    words = wording.printable(text).split()
    return " ".join(_code(word) if _ACTIVE.search(word) else word for word in words)


def _fenced(text: str, language: str) -> str:
    ticks = _backticks(text, 3)
    return f"{ticks}{language}\n{wording.printable_lines(text)}\n{ticks}"


def _list(title: str, lines: Iterable[str]) -> str:
    return f"{_prose(title)}\n\n" + "\n".join(f"- {_prose(line)}" for line in lines)


def _finding(finding: Finding) -> str:
    place = f" in {_prose(wording.some(finding.tensors))}" if finding.tensors else ""
    parts = [f"**{finding.severity}** {_code(finding.rule)}{place}", _prose(finding.message)]
    if finding.locations:
        parts.insert(1, _fenced("\n".join(locations.excerpts(finding)), "text"))
    if finding.suggestion:
        parts.append(_fenced(wording.suggestion(finding), "python"))
    return "\n\n".join(parts)


def _layers(result: Result) -> str:
    body = "\n\n".join(filter(None, ["\n".join(depth_plot.draw(result)), layer_table.draw(result)]))
    return f"<details><summary>Layers</summary>\n\n{_fenced(body, 'text')}\n\n</details>"


def _model(outcome: Outcome) -> list[str]:
    result = outcome.result
    blocks = [
        f"### {_code(result.path)}: {wording.verdict(outcome)} with {wording.tally(outcome)}",
        _prose(wording.description(outcome)),
        *map(_prose, wording.account(outcome)),
        *map(_finding, result.findings),
        *map(_prose, wording.excused(outcome)),
        *(_list(title, lines) for title, lines in wording.sections(outcome)),
    ]
    return [*blocks, _layers(result)] if result.layers and not result.ok else blocks


def render(run: Run) -> str:
    blocks = [f"## initaudit: {wording.summary(run)}"]
    if run.failures:
        blocks.append(_list("Could not be audited", (one.message for one in run.failures)))
    if run.sweep:
        picture = f"{sweep.table(run.sweep)}\n\n{sweep.chart(run.sweep)}"
        blocks += [
            _list(sweep.title(run.sweep), sweep.conclusions(run.sweep)),
            _fenced(picture, "text"),
        ]
    for outcome in sorted(run.outcomes, key=lambda one: one.result.ok):
        blocks += _model(outcome)
    return wording.without_ci_commands("\n\n".join(blocks))
