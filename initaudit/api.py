"""The Python interface: ``audit`` and ``reinitialize``, and the ``Report`` that both return."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from initaudit.auditor import Auditor, FixRequest
from initaudit.errors import UsageError
from initaudit.lint.result import LayerSummary
from initaudit.model.record import Location
from initaudit.probe.distributed import collectively
from initaudit.probe.extras import require
from initaudit.repair.actions import Change
from initaudit.report import MODULES, json_report, wording
from initaudit.report.outcome import Outcome, Run
from initaudit.settings import values
from initaudit.settings.files import Projects
from initaudit.settings.tables import parse_arguments
from initaudit.subject import Subject

if TYPE_CHECKING:
    from initaudit.probe.distributed.ranks import Ranks

StrPath = str | os.PathLike[str]


class Finding(NamedTuple):
    """One cause, as in the JSON report."""

    rule: str
    #: "error", "warning" or "note".
    severity: str
    tensors: tuple[str, ...]
    message: str
    suggestion: str
    #: The ``path`` and ``line`` of the source that causes it, where that is known.
    locations: tuple[Location, ...] = ()


class Report:
    """The verdict on one model. Print it, or leave it as a notebook cell's last value."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @property
    def ok(self) -> bool:
        """Whether no finding is at or above ``fail_on``, and no repair was refused."""
        return self.outcome.ok

    @property
    def findings(self) -> list[Finding]:
        """The most severe first."""
        return [
            Finding(
                one.rule, str(one.severity), one.tensors, one.message, one.suggestion, one.locations
            )
            for one in self.outcome.result.findings
        ]

    @property
    def layers(self) -> list[LayerSummary]:
        """In forward order."""
        return self.outcome.result.layers

    @property
    def changes(self) -> list[Change]:
        """What ``reinitialize`` changed, or in a dry run would change."""
        return self.outcome.fix.changes if self.outcome.fix else []

    @property
    def plan_source(self) -> str:
        """What ``reinitialize`` did, as a function of ``torch.nn.init`` calls."""
        return self.outcome.fix.code if self.outcome.fix else ""

    def to_dict(self) -> dict[str, Any]:
        """One entry of the JSON report's ``models``."""
        return json_report.model_entry(self.outcome)

    def render(self, output_format: str = "text", *, verbose: bool = False) -> str:
        """The report in any of the command's output formats, if ``verbose`` with every note."""
        name = values.choice(output_format, MODULES, "output format")
        writer = importlib.import_module(f"initaudit.report.{MODULES[name]}")
        text: str = writer.render(Run([self.outcome]).for_format(name, verbose))
        return text

    def __bool__(self) -> bool:
        """So that ``assert audit(model)`` cannot pass by accident."""
        return self.ok

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        path, outcome = self.outcome.result.path, self.outcome
        return f"<Report {path!r}: {wording.verdict(outcome)} with {wording.tally(outcome)}>"

    def _repr_html_(self) -> str:
        from initaudit.report.page import fragment

        return fragment(self.outcome.folded())


def _report(work: Callable[..., Outcome], *subjects: Subject) -> Report:
    """Where ranks hold a subject between them, one does the work and all get its outcome."""

    def task(held: Sequence[Ranks | None]) -> Outcome:
        return work(*(one._replace(ranks=ranks) for one, ranks in zip(subjects, held, strict=True)))

    models = [subject.live for subject in subjects]
    return Report(collectively(models, subjects[0].example_inputs, task))


def audit(
    model: Any,
    example_inputs: Any = None,
    probe: bool = False,
    device: Any = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    activation: str | None = None,
    exact_rank: bool | None = None,
    select: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
    fail_on: str | None = None,
    baseline: StrPath | None = None,
    compare: Any = None,
    details: bool = False,
    config: StrPath | bool = True,
    **settings: Any,
) -> Report:
    """Audit a model file or folder, a torch module, or a state dict. Nothing is changed.

    A class or function that returns a module is called, and its writes are recorded.

    ``example_inputs`` is a tuple of arguments or a dict of keyword arguments. It serves to trace
    a module's graph; with ``probe`` the model is also run on it, on ``device``. ``loss`` takes the
    output to the number that is differentiated, and implies ``probe``. ``compare`` is an
    earlier state of the model, of any of the same kinds. ``details`` adds histograms and spectra
    to the HTML report. ``config`` is a settings file, True for the nearest, or False for none.
    The other keywords are settings, such as ``recipe`` or ``precision``, and win over that file.

    Raises ``InitauditError`` if the model cannot be audited.
    """

    def work(subject: Subject, earlier: Subject | None = None) -> Outcome:
        named = {"activation": activation, "exact_rank": exact_rank, "fail_on": fail_on}
        arguments = parse_arguments(select=select, ignore=ignore, **named, **settings)
        accepted: Path | Literal[True] = Path(baseline) if baseline else True
        return Auditor(Projects(config), arguments, accepted, earlier, details).audit(subject)

    subject = Subject.of(model)._replace(
        example_inputs=example_inputs, probe=probe or loss is not None, device=device, loss=loss
    )
    earlier = [] if compare is None else [Subject.of(compare)]
    return _report(work, subject, *earlier)


def record() -> AbstractContextManager[None]:
    """Record what this thread writes to tensors, for a later ``audit`` of the model."""
    require("torch", "recording")
    from initaudit.probe.recording.recorder import recording

    return recording()


def reinitialize(
    module: Any,
    example_inputs: Any = None,
    scheme: str = "auto",
    seed: int = 0,
    *,
    reinit: str | Iterable[str] = (),
    dry_run: bool = False,
    config: StrPath | bool = True,
    **settings: Any,
) -> Report:
    """Repair a torch module's weights in place, and return the audit of the result.

    ``auto`` changes only what causes a failing finding; a named scheme redraws every fresh layer.
    Trained tensors are changed only where a glob of ``reinit`` names them. With ``dry_run``
    nothing is changed, and the report holds the plan. The other keywords are as for ``audit``.
    """
    subject = Subject.of(module)._replace(example_inputs=example_inputs)
    if not subject.is_module:
        raise UsageError("reinitialize needs a torch module; `initaudit --fix` repairs a file")

    def work(subject: Subject) -> Outcome:
        request = FixRequest(scheme, values.texts(reinit), seed, dry_run)
        return Auditor(Projects(config), parse_arguments(**settings)).fix(subject, request)

    return _report(work, subject)
