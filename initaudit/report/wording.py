"""Phrases that several formats share, and the escaping that keeps a model's names harmless."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from initaudit.lint.findings import Finding, Severity
from initaudit.lint.result import GuessSummary
from initaudit.report.outcome import Comparison, Fix, Outcome, Run

_MOST_CODE_LINES = 20
_SIZE = re.compile(r"(?:(?<=by )|(?<=std )|(?<=gain ))(\d[\d.]*(?:e[-+]\d+)?)")
_STRUCTURES = {"module": "graph from modules", "name": "graph from names"}
STATES = {"mixed": "partly trained", "unknown": "fresh or trained"}


def printable(text: str) -> str:
    """One line that a terminal shows as it is: control characters become Python escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """The same for code, whose own line breaks stay. An escape in a string literal is equal."""
    return "\n".join(map(printable, text.split("\n")))


def without_ci_commands(text: str) -> str:
    """CI runners obey log lines that start with ``::`` or hold ``##[`` or ``##vso[``."""
    text = re.sub(r"(?m)^((?: |\x1b\[\d+m)*):(?=:)", r"\1\\x3a", text)
    return re.sub(r"(##(?:vso)?)\[", r"\1\\x5b", text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float | None) -> str:
    """Three digits; a dash where nothing is known."""
    if value is None:
        return "-"
    return f"{value:.0f}" if math.isfinite(value) and 999 < abs(value) < 1e5 else f"{value:.3g}"


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def verdict(outcome: Outcome) -> str:
    return "passed" if outcome.result.ok else "failed"


def unjudged(outcome: Outcome) -> str:
    """Such as "40% of the weights not judged"; empty if all were."""
    share = outcome.result.unjudged
    return f"{min(max(share, 0.01), 0.99):.0%} of the weights not judged" if share else ""


def tally(outcome: Outcome) -> str:
    """Such as "1 error, 2 notes"."""
    counts = Counter(finding.severity for finding in (*outcome.result.findings, *outcome.excused))
    parts = [count(counts[level], str(level)) for level in reversed(Severity) if counts[level]]
    known = [f"{outcome.baselined:,} in the baseline"] if outcome.baselined else []
    parts = parts or ["no new findings" if known else "no findings"]
    return ", ".join([*parts, *known, *filter(None, [unjudged(outcome)])])


def description(outcome: Outcome) -> str:
    """Such as "16 layers, fresh, safetensors, graph from names"."""
    result = outcome.result
    parts = [count(len(result.layers), "layer"), STATES.get(result.state, result.state)]
    exact = (
        "graph from a run" if result.format in ("live", "torchscript") else "graph from the file"
    )
    graph = (
        "graph with unknown ops" if result.unknown_ops else _STRUCTURES.get(result.structure, exact)
    )
    parts += [result.format, graph]
    if result.hollow:
        parts.append("built without memory")
    if result.device:
        parts.append(f"probed on {result.device}")
    if result.first_loss is not None:
        parts.append(f"first loss {figure(result.first_loss)}")
    return ", ".join(parts)


def account(outcome: Outcome) -> list[str]:
    """A line for each state of a partly trained model."""
    shares = outcome.result.account
    total = sum(share.parameters for share in shares) or 1
    return [
        f"{STATES.get(state, state).capitalize()}: {count(size, 'parameter')} "
        f"({size / total:.1%}) in {some(paths, 6)}"
        for state, size, paths in shares
    ]


def excused(outcome: Outcome) -> list[str]:
    """One line for all notes that were folded, if any were."""
    notes = ", ".join(f"{x.rule} in {count(len(x.tensors), 'tensor')}" for x in outcome.excused)
    return [f"Harmless, given the norms or skip connections: {notes}. --verbose says more."] * bool(
        notes
    )


def summary(run: Run) -> str:
    """Such as "3 models: 1 failed, 2 passed"."""
    counts = Counter(map(verdict, run.outcomes))
    parts = [f"{counts[word]:,} {word}" for word in ("failed", "passed") if counts[word]]
    if partly := sum(bool(outcome.result.unjudged) for outcome in run.outcomes):
        parts.append(f"{partly:,} judged only in part")
    parts += [f"{len(run.failures):,} could not be audited"] if run.failures else []
    total = len(run.outcomes) + len(run.failures)
    return f"{count(total, 'model')}: {', '.join(parts)}" if total else "No model to audit"


def suggestion(finding: Finding) -> str:
    """The code, cut between two statements if it would fill the screen."""
    lines = printable_lines(finding.suggestion).split("\n")
    starts = (i for i in range(_MOST_CODE_LINES, len(lines) - 1) if lines[i][:1].isalpha())
    if cut := next(starts, None):
        lines[cut:] = [f"# and {len(lines) - cut:,} more lines, in the JSON and HTML reports"]
    return "\n".join(lines)


def explanation(finding: Finding) -> str:
    """A finding as plain lines, for formats that give it one field of text."""
    lines = [printable(finding.message)]
    if finding.tensors:
        lines.append(f"Tensors: {printable(some(finding.tensors, 10))}")
    if finding.suggestion:
        lines += ["To fix:", suggestion(finding)]
    return "\n".join(lines)


def _fix_headline(fix: Fix, path: str) -> str:
    tensors = count(len({change.tensor for change in fix.changes}), "tensor")
    if not fix.changes:
        cause = "Nothing could be repaired" if fix.left or fix.refusal else "Nothing needed repair"
        copy = f"; {path} is an identical copy" if fix.applied and path != fix.source else ""
        return f"{cause} in {fix.source}{copy}."
    if not fix.applied:
        return f"A repair of {fix.source} would change {tensors}; the weights are untouched."
    return f"Repaired {tensors} of {fix.source}{'' if path == fix.source else f' into {path}'}."


def _fix_lines(fix: Fix) -> list[str]:
    """A line for each kind of change, and for each finding that is left."""
    alike: dict[tuple[str, str, str], dict[str, str]] = {}
    for tensor, description, reason in fix.changes:
        # Each tensor has a factor or a std of its own, which the line shows as a range.
        before, size, after = (*_SIZE.split(description, 1), "", "")[:3]
        alike.setdefault((before, after, reason), {})[tensor] = size
    lines = []
    for (before, after, reason), sizes in alike.items():
        distinct = sorted(set(filter(None, sizes.values())), key=float)
        span = " to ".join(distinct[:1] + distinct[1:][-1:])
        lines.append(f"{some(list(sizes))}: {before}{span}{after} ({reason})")
    lines += [f"Refused: {fix.refusal}"] * bool(fix.refusal)
    return lines + [f"Not repaired, {left.rule}: {left.unfixable}" for left in fix.left]


def _comparison_lines(comparison: Comparison) -> list[str]:
    """A line for each kind of difference."""
    alike: dict[str, list[str]] = {}
    for change in comparison.tensors:
        factor = "" if change.factor is None else f" (x{change.factor:.4g})"
        alike.setdefault(change.fate, []).append(change.name + factor)
    lines = [f"{len(names):,} {kind}: {some(names)}" for kind, names in alike.items()]
    for label, findings in (("New", comparison.new), ("Resolved", comparison.resolved)):
        rules = ", ".join(dict.fromkeys(finding.rule for finding in findings))
        lines.append(f"{label} findings: {rules or 'none'}")
    return lines


def _guess_line(guess: GuessSummary) -> str:
    places = some([name for name in guess.modules if name] or ["the model"], 1)
    return f"That {guess.claim} ({places}); {guess.option} settles it."


def skipped_lines(outcome: Outcome) -> list[str]:
    """A line for each reason."""
    alike: dict[str, list[str]] = {}
    for rule, reason in outcome.result.skipped:
        alike.setdefault(reason, []).append(rule)
    return [f"{', '.join(rules)}: {reason}" for reason, rules in alike.items()]


def sections(outcome: Outcome) -> Iterator[tuple[str, list[str]]]:
    """The title and the lines of each list that follows the findings."""
    if fix := outcome.fix:
        yield _fix_headline(fix, outcome.result.path), _fix_lines(fix)
    if comparison := outcome.comparison:
        yield f"Compared with {comparison.path}", _comparison_lines(comparison)
    if outcome.result.guesses:
        yield "Guessed, since the file holds no graph", [*map(_guess_line, outcome.result.guesses)]
    if outcome.result.skipped:
        yield "Skipped", skipped_lines(outcome)
    if outcome.result.notes:
        yield "Remarks", outcome.result.notes
