"""The report for a terminal."""

import textwrap
from typing import NamedTuple

from click import style

from initaudit.lint.findings import Finding
from initaudit.report import depth_plot, layer_table, locations, sweep, wording
from initaudit.report.outcome import Outcome, Run
from initaudit.report.wording import printable

_COLORS = {"error": "red", "warning": "yellow", "note": "cyan", "failed": "red", "passed": "green"}


class Look(NamedTuple):
    color: bool = False
    width: int = 100
    #: "all", "none", or "auto": folded, and left out for those of several models that pass.
    layers: str = "auto"

    def mark(self, word: str) -> str:
        return style(word, fg=_COLORS[word], bold=True) if self.color else word

    def bold(self, text: str) -> str:
        return style(printable(text), bold=True) if self.color else printable(text)

    def wrap(self, text: str, hanging: str = "  ") -> str:
        return textwrap.fill(
            printable(text),
            self.width,
            initial_indent="  ",
            subsequent_indent=hanging,
            break_long_words=False,
            break_on_hyphens=False,
        )

    def section(self, title: str, lines: list[str]) -> str:
        return "\n".join([self.bold(title), *(self.wrap(line, "    ") for line in lines)])


def _finding(finding: Finding, look: Look) -> str:
    place = f" in {printable(wording.some(finding.tensors))}" if finding.tensors else ""
    lines = [f"{look.mark(str(finding.severity))} {look.bold(finding.rule)}{place}"]
    lines += [f"  {line}" for line in locations.excerpts(finding)]
    lines.append(look.wrap(finding.message))
    if finding.suggestion:
        # Neither indented nor wrapped, so that it runs as it is pasted.
        code = f"# To fix:\n{wording.suggestion(finding)}"
        lines += ["", style(code, fg="green") if look.color else code]
    return "\n".join(lines)


def _model(outcome: Outcome, look: Look, alone: bool) -> list[str]:
    result = outcome.result
    sections = [look.section(title, lines) for title, lines in wording.sections(outcome)]
    # A repair comes first, as the verdict is on what it made.
    blocks = [sections.pop(0)] if outcome.fix and outcome.fix.applied else []
    blocks.append(
        f"{look.bold(result.path)}: {look.mark(wording.verdict(outcome))} with "
        f"{wording.tally(outcome)} ({wording.description(outcome)})"
    )
    blocks.append("\n".join(look.wrap(line, "    ") for line in wording.account(outcome)))
    if alone or not result.ok:
        blocks += map(look.wrap, wording.excused(outcome))
    blocks += [_finding(finding, look) for finding in result.findings]
    if look.layers == "all" or (look.layers == "auto" and (alone or not result.ok)):
        blocks.append("\n".join(depth_plot.draw(result)))
        blocks.append(layer_table.draw(result, fold=look.layers != "all"))
    return list(filter(None, blocks + sections))


def render(run: Run, look: Look = Look()) -> str:  # noqa: B008
    """Failures are only counted here: the command has already named them on stderr."""
    alone = len(run.outcomes) + len(run.failures) == 1
    look = look._replace(layers="none") if run.sweep and look.layers == "auto" else look
    models = [_model(outcome, look, alone) for outcome in run.outcomes]
    if run.sweep:  # only the first size that fails is shown in full
        first = next((i for i, one in enumerate(run.outcomes) if not one.ok), None)
        models = [model if i == first else model[:1] for i, model in enumerate(models)]
    # Models with nothing to show get a line each, after the others.
    blocks = [block for model in models if len(model) > 1 for block in model]
    if brief := [model[0] for model in models if len(model) == 1]:
        blocks.append("\n".join(brief))
    if run.sweep:
        said = "\n".join(map(look.wrap, sweep.conclusions(run.sweep)))
        parts = [
            look.bold(sweep.title(run.sweep)),
            sweep.table(run.sweep),
            sweep.chart(run.sweep),
            said,
        ]
        blocks[:0] = filter(None, parts)
    if not alone:
        blocks.append(look.bold(wording.summary(run)))
    return wording.without_ci_commands("\n\n".join(blocks))
