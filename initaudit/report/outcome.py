"""What the writers are given."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from initaudit.diagnosis.changes import TensorChange
from initaudit.lint.findings import Finding, Severity
from initaudit.lint.result import Result
from initaudit.lint.scaling import Sweep
from initaudit.repair.actions import Change


class Comparison(NamedTuple):
    #: The earlier checkpoint.
    path: str
    tensors: list[TensorChange]
    #: Findings that name a tensor which the same rule did not name before, and the reverse.
    new: list[Finding]
    resolved: list[Finding]


class Fix(NamedTuple):
    """A repair that was made, or only planned."""

    #: The model that it started from.
    source: str
    applied: bool
    changes: list[Change]
    #: Findings that it leaves, each with the reason in ``unfixable``.
    left: list[Finding]
    #: The same repair as a function of plain ``torch.nn.init`` calls.
    code: str
    #: Why nothing was changed, where that is not for a reason in ``left``.
    refusal: str = ""


class Curves(NamedTuple):
    """One chart of a training run."""

    title: str
    steps: Sequence[int]
    #: By label, a value for each step; None where it was not measured.
    series: Mapping[str, Sequence[float | None]]
    log: bool = False
    #: By step, what the monitor found wrong with this measure.
    alerts: Mapping[int, str] = MappingProxyType({})


class Outcome(NamedTuple):
    """One audited model. After a repair, ``result`` describes the repaired one."""

    result: Result
    #: The file that annotations point to, if there is one.
    file: str | None = None
    #: How many findings a baseline hid.
    baselined: int = 0
    comparison: Comparison | None = None
    fix: Fix | None = None
    history: Sequence[Curves] = ()
    #: Notes that were taken out of ``result``, and get one line together.
    excused: Sequence[Finding] = ()

    def folded(self) -> "Outcome":
        """The outcome for a reader, without the excused notes, unless those fail the gate."""
        shown, excused = list[Finding](), list[Finding]()
        for finding in self.result.findings:
            is_passing_note = finding.severity == Severity.NOTE < self.result.settings.fail_on
            (excused if finding.excused and is_passing_note else shown).append(finding)
        return self._replace(result=replace(self.result, findings=shown), excused=excused)

    @property
    def ok(self) -> bool:
        """A repair that was refused is no success, even of a model that passes."""
        return self.result.ok and not (self.fix and self.fix.refusal)


class Failure(NamedTuple):
    """A model that could not be audited. The message names it."""

    path: str
    message: str


class Run(NamedTuple):
    """Everything that one command has to report."""

    outcomes: Sequence[Outcome]
    failures: Sequence[Failure] = ()
    #: Where the outcomes are those of one model at several sizes.
    sweep: Sweep | None = None

    def for_format(self, name: str, verbose: bool) -> "Run":
        """Formats that programs read hold every note in full."""
        whole = verbose or name in ("json", "sarif")
        return self if whole else self._replace(outcomes=[x.folded() for x in self.outcomes])

    @property
    def status(self) -> int:
        """The exit status."""
        return 2 if self.failures else int(not all(one.ok for one in self.outcomes))
