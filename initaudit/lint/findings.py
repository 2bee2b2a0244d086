"""What an audit reports, and how findings with one cause become one."""

from collections.abc import Container, Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from initaudit.model.record import Location
from initaudit.repair.actions import Repair


class Severity(IntEnum):
    """Set by the consequence: no harm predicted, trains worse, will not train."""

    NOTE = 0
    WARNING = 1
    ERROR = 2

    def __str__(self) -> str:
        return self.name.lower()


class Explains(IntEnum):
    """How much a finding explains. Of several on the same tensors, the deepest is shown."""

    #: How the values came about.
    ORIGIN = auto()
    #: What is wrong with their pattern.
    PATTERN = auto()
    #: That one of their measures is out of range.
    MEASURE = auto()
    #: What happens to the network as a result.
    SYMPTOM = auto()


class Finding(NamedTuple):
    """One defect, with the tensors that it concerns. Names in it are raw text from the model."""

    rule: str
    severity: Severity
    tensors: tuple[str, ...]
    #: What was measured, what was expected, and the consequence.
    message: str
    #: Python that removes the finding, given ``model``, ``torch`` and ``nn``; may be empty.
    suggestion: str = ""
    repairs: tuple[Repair, ...] = ()
    #: Why ``--fix`` must leave it alone, if it must.
    unfixable: str = ""
    explains: Explains = Explains.MEASURE
    #: The tensors that cause it, where ``tensors`` only suffer from it.
    causes: tuple[str, ...] = ()
    #: The lines of source that cause it, the likeliest first.
    locations: tuple[Location, ...] = ()
    #: A norm or a skip connection makes up for it, so a reader need not be shown it in full.
    excused: bool = False

    def is_explained_by(self, names: Container[str]) -> bool:
        """Whether these tensors include all that cause it."""
        causes = self.causes or self.tensors
        return bool(causes) and all(name in names for name in causes)


class Skipped(NamedTuple):
    """A check that could not run."""

    rule: str
    reason: str


class Idle(NamedTuple):
    """A rule that has nothing to check without an option or a setting."""

    rule: str
    needs: str


def _absorb(finding: Finding, other: Finding) -> Finding:
    """The one finding that stands for both. A mere note adds nothing to it."""
    if other.severity is Severity.NOTE:
        return finding
    adds = other.explains is Explains.SYMPTOM or other.severity is Severity.ERROR
    news = [part for part in other.message.split(". ") if part.rstrip(".") not in finding.message]
    repaired = {repair.tensor for repair in finding.repairs}
    message = finding.message + f" {'. '.join(news).rstrip('.')}." * bool(adds and news)
    repairs = (*finding.repairs, *(one for one in other.repairs if one.tensor not in repaired))
    severity = max(finding.severity, other.severity)
    places = tuple(dict.fromkeys((*finding.locations, *other.locations)))
    return finding._replace(severity=severity, message=message, repairs=repairs, locations=places)


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each cause, at its worst severity, the most severe first.

    A finding goes into a deeper one, if warnings or errors already name all that causes it.
    """
    kept: list[Finding] = []
    owners: dict[str, int] = {}
    for one in sorted(findings, key=lambda f: (f.explains, -f.severity, -len(f.tensors), f.rule)):
        if one.is_explained_by(owners):
            owner = min(owners[name] for name in one.causes or one.tensors)
            kept[owner] = _absorb(kept[owner], one)
            continue
        if one.severity is not Severity.NOTE:
            owners = dict.fromkeys(one.tensors, len(kept)) | owners
        kept.append(one)
    return sorted(kept, key=lambda finding: -finding.severity)
