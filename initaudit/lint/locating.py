"""Leads a finding to the lines that wrote its tensors, and heeds the comments on those lines."""

import linecache
import re
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches

from initaudit.analysis.facts import Facts
from initaudit.errors import UsageError
from initaudit.lint.findings import Finding
from initaudit.lint.registry import all_rules
from initaudit.model.record import Location

_IGNORE = re.compile(r"#\s*initaudit\s*:\s*ignore\s*\[([^]]*)]", re.IGNORECASE)


def by_frequency(lines: Iterable[Iterable[Location]]) -> tuple[Location, ...]:
    """Each tensor's lines are in order. Those that come first for the most tensors lead."""
    ranks = Counter((rank, line) for own in lines for rank, line in enumerate(own))
    ordered = sorted(ranks, key=lambda pair: (pair[0], -ranks[pair]))
    distinct: dict[tuple[str, int], Location] = {}
    for _, line in ordered:
        distinct.setdefault(line[:2], line)
    return tuple(distinct.values())


def _ignored_rules(location: Location) -> set[str]:
    """The comment may be on any line of a call."""
    numbers = range(location.line, (location.span[1] if location.span else location.line) + 1)
    source = "".join(linecache.getline(location.path, number) for number in numbers)
    listed = ",".join(_IGNORE.findall(source)).lower().replace("_", "-")
    names = set(re.findall(r"[^\s,]+", listed))
    for name in names - all_rules().keys():
        nearest = "".join(f"; did you mean {x}?" for x in get_close_matches(name, all_rules(), 1))
        raise UsageError(f"{location.path}:{location.line}: there is no rule {name!r}{nearest}")
    return names


def _lines(facts: Facts, name: str) -> tuple[Location, ...]:
    written = facts.written(name)
    return written.locations if written else ()


def silenced(facts: Facts, finding: Finding) -> set[str]:
    """Its tensors that a comment excuses, and those with stand-ins for unwritten values."""
    if (record := facts.model.record) is None:
        return set()
    lines = {name: finding.locations or _lines(facts, name) for name in finding.tensors}
    every = {*finding.locations, *(line for own in {*lines.values()} for line in own)}
    for path in {line.path for line in every}:
        linecache.checkcache(path)
    quiet = {line for line in every if finding.rule in _ignored_rules(line)}
    excused = {name for name, own in lines.items() if not quiet.isdisjoint(own)}
    return excused if finding.locations else excused | (record.blanks & lines.keys())


def located(facts: Facts, finding: Finding) -> Finding:
    if facts.model.record is None:
        return finding
    lines = finding.locations or by_frequency(_lines(facts, name) for name in finding.tensors)
    quoted = (x._replace(text=linecache.getline(x.path, x.line).rstrip()) for x in lines)
    return finding._replace(locations=tuple(quoted))
