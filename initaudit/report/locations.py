"""Where a finding is, as a terminal or a code-hosting site wants to be told."""

from pathlib import Path

from initaudit.lint.findings import Finding
from initaudit.model.record import Location
from initaudit.report.outcome import Outcome
from initaudit.report.wording import count, printable
from initaudit.settings.files import relative

MOST_SHOWN = 3
LONGEST_LINE = 160


def in_repository(path: str) -> str:
    """Relative to the checkout that holds the working folder, or to that folder if none does."""
    here = Path.cwd()
    root = next((one for one in (here, *here.parents) if (one / ".git").exists()), here)
    return relative(path, root)


def file_of(outcome: Outcome) -> str:
    return in_repository(outcome.file or outcome.result.path)


def shown(location: Location) -> str:
    """Relative to the working folder, if it lies within."""
    path = Path(location.path)
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else str(path)


def annotated(outcome: Outcome, finding: Finding) -> Location:
    """The first line that the repository holds, or else the start of the model's file."""
    for location in finding.locations:
        path = in_repository(location.path)
        if not (location.is_installed or path.startswith(("../", "<")) or Path(path).is_absolute()):
            return location._replace(path=path)
    return Location(file_of(outcome), 1)


def excerpts(finding: Finding) -> list[str]:
    """The guilty lines, as a compiler shows them."""
    lines, most = [], MOST_SHOWN if finding.severity else 1
    for location in finding.locations[:most]:
        code, margin = location.text.strip(), " " * len(str(location.line))
        lines.append(f"{margin}--> {printable(shown(location))}:{location.line}")
        lines += [f"{location.line} | {printable(code)[:LONGEST_LINE]}"] * bool(code)
        if code and code.isascii() and code.isprintable() and location.span:
            start, last, end = location.span
            indent = len(location.text) - len(location.text.lstrip())
            stop = min(end - indent if last == location.line else len(code), LONGEST_LINE)
            lines.append(f"{margin} | {' ' * (start - indent)}{'^' * (stop - start + indent)}")
    more = (len(finding.locations) - most) * bool(finding.severity)
    return lines + [f"and {count(more, 'more line')}, in the JSON report"] * (more > 0)
