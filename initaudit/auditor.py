"""Takes one subject from settings to outcome. The command and the API both go through here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from initaudit import formats
from initaudit.analysis.pipeline import Memory
from initaudit.errors import UsageError
from initaudit.lint import engine
from initaudit.lint.settings import Settings
from initaudit.report.outcome import Fix, Outcome
from initaudit.settings import values
from initaudit.settings.baseline import Baseline, unknown
from initaudit.settings.files import Projects
from initaudit.settings.tables import Options
from initaudit.statistics.scan import Progress, Scanner
from initaudit.subject import Loaded, Subject

if TYPE_CHECKING:
    from initaudit.fix.plan import Plan


class FixRequest(NamedTuple):
    scheme: str = "auto"
    reinit: Sequence[str] = ()
    seed: int = 0
    dry_run: bool = False
    #: Where a file's copy goes; None is beside it, and replaces nothing.
    destination: Path | None = None


def _no_progress(done: int, total: int) -> None:
    """Calls from Python are silent."""


class Auditor:
    """What stays the same over the models of one run."""

    def __init__(
        self,
        projects: Projects,
        arguments: Options,
        baseline: Path | bool = True,
        compare: Subject | None = None,
        details: bool = False,
        progress: Progress = _no_progress,
    ) -> None:
        """``baseline`` is a file, True for the one that the settings name, or False for none."""
        self._projects, self._arguments, self._baseline = projects, arguments, baseline
        self._compare, self._details, self._progress = compare, details, progress
        self._baselines = {baseline: Baseline.read(baseline)} if isinstance(baseline, Path) else {}
        #: Every file that was read so far, none of which an output may replace.
        self.inputs: set[str | Path] = set(self._baselines)
        if compare and compare.path:
            self.inputs.update(formats.read(compare.path).files)

    def audit(self, subject: Subject) -> Outcome:
        settings = self._settings(subject)
        return self._judge(self._load(subject), subject, settings)

    def fix(self, subject: Subject, request: FixRequest) -> Outcome:
        """Repair a copy of a file, or a module in place, and audit the result."""
        settings = self._settings(subject)
        loaded = self._load(subject)
        destination = None if request.dry_run else self._destination(loaded, request)
        memory = Memory(lambda requests, _: subject.scanner(requests, self._progress))
        plan = self._plan(loaded, settings, request, memory)
        fix = Fix.of(loaded.model.path, plan, applied=not request.dry_run)
        if request.dry_run:
            return self._judge(loaded, subject, settings, memory)._replace(fix=fix)
        if loaded.stored and destination:
            keys = loaded.file_keys()
            written = {keys[key]: new for key, new in plan.replacements.items() if key in keys}
            formats.write_copy(loaded.stored, written, destination)
            fix = fix._replace(changes=[change for change in fix.changes if change.tensor in keys])
            loaded = self._load(subject._replace(path=destination))
        else:
            from initaudit.probe.live import overwrite

            overwrite(loaded.model, plan.replacements)
            loaded = self._load(subject)
        # The copy answers to the settings and the baseline of its original.
        return self._judge(loaded, subject, settings)._replace(fix=fix)

    def _settings(self, subject: Subject) -> Settings:
        project = self._projects.nearest(subject.path)
        self.inputs.update(filter(None, [project.file, project.baseline]))
        return project.settings(subject.path, subject.code, self._arguments)

    def _load(self, subject: Subject) -> Loaded:
        loaded = Loaded(subject)
        self.inputs.update(loaded.files)
        return loaded

    def _judge(
        self, loaded: Loaded, subject: Subject, settings: Settings, scanner: Scanner | None = None
    ) -> Outcome:
        scanner = scanner or subject.scanner
        result = engine.check(loaded.model, settings, self._progress, self._details, scanner)
        comparison = None
        if self._compare:
            from initaudit.lint.compare import compare

            # The same code explains both sets of weights, so that their findings can be compared.
            earlier = self._compare._replace(code=subject.code, folder=subject.folder)
            if earlier.code or earlier.is_module:
                earlier = earlier._replace(example_inputs=subject.example_inputs)
            old = self._load(earlier).model
            before = engine.check(old, settings, self._progress, scanner=earlier.scanner)
            comparison, found = compare(old, before, loaded.model, result, self._progress)
            found = engine.apply_settings(found, settings)
            comparison = comparison._replace(new=found + comparison.new)
            result.findings = sorted(found + result.findings, key=lambda one: -one.severity)
        new = unknown(result.findings, self._accepted(subject))
        file = next(iter(loaded.files), None)
        if loaded.subject.path and loaded.subject.path.is_file():
            file = str(loaded.subject.path)
        hidden = len(result.findings) - len(new)
        return Outcome(replace(result, findings=new), file, hidden, comparison)

    def _accepted(self, subject: Subject) -> set[tuple[str, str]]:
        named = self._projects.nearest(subject.path).baseline
        file = named if self._baseline is True else self._baseline
        if not file:
            return set()
        if file not in self._baselines:
            self._baselines[file] = Baseline.read(file)
        return self._baselines[file].known(subject.key)

    def _destination(self, loaded: Loaded, request: FixRequest) -> Path | None:
        if not loaded.stored:
            return None
        destination = request.destination or formats.default_destination(loaded.stored)
        from initaudit.formats.output import refuse_inputs

        refuse_inputs([destination], self.inputs)
        if not request.destination and os.path.lexists(destination):
            raise UsageError(f"{destination} exists; to replace it, name it with --fix-output")
        return destination

    def _plan(
        self, loaded: Loaded, settings: Settings, request: FixRequest, memory: Memory
    ) -> Plan:
        from initaudit.fix.plan import make_plan
        from initaudit.fix.schemes import SCHEMES

        scheme = values.choice(request.scheme, SCHEMES, "scheme")
        reinit = values.texts(request.reinit)
        return make_plan(
            loaded.model, settings, scheme, reinit, request.seed, loaded.measure, memory
        )
