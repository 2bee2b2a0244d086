"""One self-contained HTML page: no script, and nothing to fetch."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator
from importlib import resources

from initaudit.lint.findings import Finding
from initaudit.lint.result import Detail
from initaudit.report import charts, depth_plot, layer_table, wording
from initaudit.report.markup import Markup, join, tag
from initaudit.report.outcome import Outcome, Run
from initaudit.version import __version__

_MOST_LINKS = 6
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
        self._rows = {layer.name: row for row, layer in enumerate(self._result.layers)}

    def _link(self, tensor: str) -> str:
        row = self._rows.get(layer_table.layer_of(tensor, self._rows))
        return tensor if row is None else tag("a", tensor, href=f"#{self._prefix}-layer{row}")

    def _finding(self, number: int, finding: Finding) -> Markup:
        links = [self._link(tensor) for tensor in finding.tensors]
        parts = [tag("h4", _badge(str(finding.severity)), " ", finding.rule)]
        parts += [tag("p", finding.message), tag("p", _commas(links[:_MOST_LINKS]))]
        if rest := links[_MOST_LINKS:]:
            parts.append(tag("details", tag("summary", f"and {len(rest):,} more"), _commas(rest)))
        if finding.suggestion:
            parts.append(tag("pre", tag("code", finding.suggestion)))
        identity = f"{self._prefix}-finding{number}"
        return tag("article", *parts, id=identity, class_=f"finding {finding.severity}")

    def _charts(self) -> Markup:
        layers, names = self._result.layers, list(self._rows)
        marks = [
            charts.Mark(
                self._rows[name], str(level), name, f"#{self._prefix}-layer{self._rows[name]}"
            )
            for name, level in layer_table.severities(self._result).items()
            if name in self._rows and level >= self._result.fail_on
        ]
        flow = {
            "signal": [depth_plot.flow(layer)[0] for layer in layers],
            "gradient": [depth_plot.flow(layer)[1] for layer in layers],
        }
        scale: dict[str, list[float | None]] = {
            "found": [layer.std for layer in layers],
            "expected": [layer.expected_std for layer in layers],
        }
        title = f"Signal and gradient by depth, {depth_plot.source(self._result)}"
        figures = [
            charts.line_chart(title, names, flow, marks=marks),
            charts.line_chart("Each layer's std", names, scale, marks=marks, joined=False),
        ]
        return tag("div", *figures, class_="charts")

    def _history(self) -> Iterator[Markup]:
        figures = [
            charts.line_chart(title, [f"step {step:,}" for step in steps], series, log)
            for title, steps, series, log in self._outcome.history
        ]
        if any(figures):
            yield join(tag("h3", "During training"), tag("div", *figures, class_="charts"))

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
        blamed: dict[str, dict[int, Markup]] = {}
        for number, finding in enumerate(self._result.findings):
            target = f"#{self._prefix}-finding{number}"
            link = tag("a", finding.rule, href=target, class_=str(finding.severity))
            for tensor in finding.tensors:
                blamed.setdefault(layer_table.layer_of(tensor, self._rows), {})[number] = link
        rows = []
        for row, cells in enumerate(layer_table.rows(self._result, fold=False)):
            links = _commas(blamed.get(self._result.layers[row].name, {}).values())
            shown = (tag("td", cell) for cell in (*cells[:-1], links))
            rows.append(tag("tr", *shown, id=f"{self._prefix}-layer{row}"))
        if rows:
            head = tag("thead", tag("tr", *(tag("th", name) for name in layer_table.HEADERS)))
            yield tag("h3", "Layers")
            yield tag("div", tag("table", head, tag("tbody", *rows)), class_="layers")
            yield tag("p", layer_table.legend(self._result, len(rows)), class_="faint")

    def render(self) -> Markup:
        outcome = self._outcome
        return tag(
            "section",
            tag("h2", self._result.path, " ", _badge(wording.verdict(outcome))),
            tag("p", f"{wording.tally(outcome)}; {wording.description(outcome)}", class_="faint"),
            self._charts(),
            *(self._finding(*numbered) for numbered in enumerate(self._result.findings)),
            *self._history(),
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
    title = f"initaudit {__version__}: {wording.summary(run)}"
    outcomes = sorted(run.outcomes, key=lambda one: one.result.ok)
    body = [tag("h1", title)]
    if run.failures:
        body.append(_list("Could not be audited", (one.message for one in run.failures)))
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
