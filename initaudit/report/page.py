"""One self-contained HTML page: no script, and nothing to fetch."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import resources
from itertools import groupby

from initaudit.diagnosis.readings import COLLAPSE
from initaudit.lint.findings import Finding
from initaudit.lint.result import Detail
from initaudit.report import charts, depth_plot, layer_table, locations, sweep, wording
from initaudit.report.markup import Markup, join, tag
from initaudit.report.outcome import Outcome, Run
from initaudit.version import __version__

_MOST_LINKS = 6
#: A browser takes many seconds to lay out a longer table.
_MOST_ROWS = 2000
_CLOSE_UPS_PER_FINDING = 4
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    '<link rel="icon" href="data:,">'
)


def _badge(word: str) -> Markup:
    return tag("span", word, class_=f"badge {word}")


def _commas(parts: Iterable[str]) -> Markup:
    return Markup(", ".join(map(join, parts)))


def _list(title: str, lines: Iterable[str]) -> Markup:
    return join(tag("h3", title), tag("ul", *(tag("li", line) for line in lines)))


class _Section:
    """One model. Its ids are numbered, never named, and start with ``prefix``."""

    def __init__(self, outcome: Outcome, prefix: str) -> None:
        self._outcome, self._result, self._prefix = outcome, outcome.result, prefix
        self._names = [layer.name for layer in self._result.layers]
        shown = layer_table.rows_to_show(
            self._names, layer_table.severities(self._result), _MOST_ROWS
        )
        self._rows = {self._names[row]: row for row in shown}

    def _link(self, tensor: str) -> str:
        row = self._rows.get(layer_table.layer_of(tensor, self._rows))
        return tensor if row is None else tag("a", tensor, href=f"#{self._prefix}-layer{row}")

    def _finding(self, number: int, finding: Finding) -> Markup:
        links = [self._link(tensor) for tensor in finding.tensors]
        parts = [tag("h4", _badge(str(finding.severity)), " ", finding.rule)]
        parts += [tag("p", finding.message), tag("p", _commas(links[:_MOST_LINKS]))]
        if rest := links[_MOST_LINKS:]:
            parts.append(tag("details", tag("summary", f"and {len(rest):,} more"), _commas(rest)))
        if finding.locations:
            parts.append(tag("pre", tag("code", "\n".join(locations.excerpts(finding)))))
        if finding.suggestion:
            parts.append(tag("pre", tag("code", finding.suggestion)))
        identity = f"{self._prefix}-finding{number}"
        return tag("article", *parts, id=identity, class_=f"finding {finding.severity}")

    def _marks(self) -> Iterator[charts.Mark]:
        """A band for each run of failing layers."""
        before = [one for one in self._result.findings if one.rule != COLLAPSE]
        worst = layer_table.severities(replace(self._result, findings=before))
        start = 0
        for level, run in groupby(self._names, worst.get):
            names = list(run)
            if level is not None and level >= self._result.settings.fail_on:
                positions, link = range(start, start + len(names)), f"#{self._prefix}-layer{start}"
                yield charts.Mark(positions, str(level), wording.some(names), link)
            start += len(names)

    def _charts(self) -> Markup:
        layers, names, marks = self._result.layers, self._names, list(self._marks())
        flow = {
            "signal": [signal for signal, _ in self._result.stream],
            "gradient": [gradient for _, gradient in self._result.stream],
        }
        scale: dict[str, list[float | None]] = {
            "found": [layer.std for layer in layers],
            "expected": [layer.expected_std for layer in layers],
        }
        title = f"Signal and gradient by depth, {depth_plot.source(self._result)}"
        figures = [
            charts.line_chart(title, names, flow, marks=marks, joined=False),
            charts.line_chart("Each layer's std", names, scale, marks=marks, joined=False),
        ]
        return tag("div", *figures, class_="charts")

    def _history(self) -> Iterator[Markup]:
        history, figures = self._outcome.history, []
        palette = list(dict.fromkeys(name for curves in history for name in curves.series))
        for title, steps, series, log, alerts in history:
            labels = [f"step {step:,}" for step in steps]
            marks = [
                charts.Mark(range(i, i + 1), "error", alerts[step], f"#{self._prefix}-finding0")
                for i, step in enumerate(steps)
                if step in alerts
            ]
            figures.append(charts.line_chart(title, labels, series, log, marks, palette=palette))
        if any(figures):
            yield join(tag("h3", "During training"), tag("div", *figures, class_="charts"))
            yield from self._findings(during_training=True)
            yield tag("h3", "Before training")

    def _findings(self, during_training: bool) -> Iterator[Markup]:
        for number, finding in enumerate(self._result.findings):
            if (finding.rule == COLLAPSE) == during_training:
                yield self._finding(number, finding)

    def _close_ups(self) -> Iterator[Markup]:
        cards, details = [], dict[str, Detail]()
        for finding in self._result.findings:
            known = [name for name in finding.tensors if name in self._result.details]
            details |= {name: self._result.details[name] for name in known[:_CLOSE_UPS_PER_FINDING]}
        for name, detail in details.items():
            ranks = ["largest"] + ["smallest"] * (len(detail.spectrum) - 1)
            spectrum = {"": detail.spectrum}
            figures = [
                charts.histogram("Values", detail),
                charts.line_chart("Singular values", ranks, spectrum, False, size=charts.SMALL),
            ]
            cards.append(
                tag("div", tag("h4", self._link(name)), tag("div", *figures, class_="pair"))
            )
        if cards:
            yield join(tag("h3", "Flagged layers up close"), tag("div", *cards, class_="charts"))

    def _table(self) -> Iterator[Markup]:
        blamed: dict[str, dict[str, Markup]] = {}
        for number, finding in enumerate(self._result.findings):
            target = f"#{self._prefix}-finding{number}"
            link = tag("a", finding.rule, href=target, class_=str(finding.severity))
            for tensor in finding.tensors:
                rules = blamed.setdefault(layer_table.layer_of(tensor, self._rows), {})
                rules.setdefault(finding.rule, link)
        rows = []
        for name, row in self._rows.items():
            cells = layer_table.cells([self._result.layers[row]], name in blamed)
            shown = (tag("td", cell) for cell in (*cells, _commas(blamed.get(name, {}).values())))
            rows.append(tag("tr", *shown, id=f"{self._prefix}-layer{row}"))
        if rows:
            head = tag("thead", tag("tr", *(tag("th", name) for name in layer_table.HEADERS)))
            yield tag("h3", "Layers")
            yield tag("div", tag("table", head, tag("tbody", *rows)), class_="layers")
            cut = f"These are {len(rows):,} of the layers; the JSON report has all."
            legend = layer_table.legend(self._result, cut * (len(rows) < len(self._names)))
            yield tag("p", legend, class_="faint")

    def render(self) -> Markup:
        outcome = self._outcome
        return tag(
            "section",
            tag("h2", self._result.path, " ", _badge(wording.verdict(outcome))),
            tag("p", f"{wording.tally(outcome)}; {wording.description(outcome)}", class_="faint"),
            *(tag("p", line) for line in wording.account(outcome)),
            *self._history(),
            self._charts(),
            *self._findings(during_training=False),
            *(tag("p", line) for line in wording.excused(outcome)),
            *(_list(title, lines) for title, lines in wording.sections(outcome)),
            *self._close_ups(),
            *self._table(),
            id=self._prefix,
        )


def _style() -> Markup:
    return tag("style", Markup(resources.files(__package__).joinpath("page.css").read_text()))


def fragment(outcome: Outcome) -> str:
    """For a notebook, where several reports share one page and so need ids of their own."""
    section = _Section(outcome, f"initaudit-{secrets.token_hex(4)}").render()
    return str(tag("div", _style(), section, class_="initaudit"))


def render(run: Run) -> str:
    title = f"initaudit {__version__} \N{MIDDLE DOT} {wording.summary(run)}"
    outcomes = sorted(run.outcomes, key=lambda one: one.result.ok)
    body = [tag("h1", title)]
    if run.failures:
        body.append(_list("Could not be audited", (one.message for one in run.failures)))
    if run.sweep:
        title_of, sizes = sweep.title(run.sweep), [f"{value:g}" for value in run.sweep.values]
        chart = charts.line_chart(title_of, sizes, sweep.curves(run.sweep))
        body += [_list(title_of, sweep.conclusions(run.sweep)), tag("div", chart, class_="charts")]
        body.append(tag("pre", sweep.table(run.sweep)))
    if len(outcomes) > 1:
        entries = (
            join(_badge(wording.verdict(one)), " ", tag("a", one.result.path, href=f"#model{n}"))
            for n, one in enumerate(outcomes)
        )
        body.append(_list("Models", entries))
    body += [_Section(one, f"model{n}").render() for n, one in enumerate(outcomes)]
    head = tag("head", _HEAD, tag("title", title), _style())
    page = tag("html", head, tag("body", *body, class_="initaudit"), lang="en")
    # Character references make it right under any encoding of stdout.
    plain = page.encode("ascii", "xmlcharrefreplace").decode()
    return wording.without_ci_commands(f"<!DOCTYPE html>\n{plain}")
