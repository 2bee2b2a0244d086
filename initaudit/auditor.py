"""Takes one subject from settings to outcome. The command and the API both go through here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from initaudit import formats
from initaudit.analysis.facts import Facts
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.changes import compare
from initaudit.diagnosis.refutation import is_refuted
from initaudit.errors import InitauditError, UsageError
from initaudit.lint import accepted, engine
from initaudit.lint.coverage import require_judged, require_matches
from initaudit.lint.findings import Finding, merge
from initaudit.lint.rule import Case, History
from initaudit.lint.settings import Settings
from initaudit.lint.summary import summarize
from initaudit.report.outcome import Comparison, Fix, Outcome
from initaudit.settings import values
from initaudit.settings.baseline import Baseline
from initaudit.settings.files import Projects
from initaudit.settings.tables import Options
from initaudit.statistics.memory import Memory
from initaudit.statistics.scan import Progress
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
        baseline: Path | Literal[True] = True,
        compare: Subject | None = None,
        details: bool = False,
        progress: Progress = _no_progress,
        accepts: Baseline | None = None,
    ) -> None:
        """``baseline`` is a file, or True for the one that the settings name.

        With ``accepts``, each model's failing findings are entered there and hidden instead.
        """
        self._projects, self._arguments, self._baseline = projects, arguments, baseline
        self._compare, self._details, self._progress = compare, details, progress
        self._accepts = accepts
        self._baselines = {baseline: Baseline.read(baseline)} if isinstance(baseline, Path) else {}
        #: Every file that was read so far, none of which an output may replace.
        self.inputs: set[str | Path] = set(self._baselines)
        if compare and compare.path:
            self.inputs.update(formats.read(compare.path).files)

    def audit(self, subject: Subject) -> Outcome:
        settings = self.settings(subject)
        return self._judge(self._load(subject), subject, settings)

    def fix(self, subject: Subject, request: FixRequest) -> Outcome:
        """Repair a copy of a file, or a module in place, and audit the result."""
        settings = self.settings(subject)
        if not (request.dry_run or subject.path or subject.is_module):
            raise UsageError(f"{subject.key} holds no weights to copy; --export-plan gives code")
        loaded = self._load(subject)
        destination = None if request.dry_run else self._destination(loaded, request)
        memory = Memory(subject.scanner, self._progress)
        self._facts(loaded, settings, memory)
        plan = self._plan(loaded, settings, request, memory)
        source, applied = loaded.model.path, not request.dry_run
        fix = Fix(source, applied, plan.changes, plan.left, plan.to_source(), plan.refusal)
        if request.dry_run or not (destination or plan.replacements):
            return self._judge(loaded, subject, settings, memory)._replace(fix=fix)
        if loaded.stored and destination:
            keys = loaded.file_keys() | {key: key for key in loaded.stored.extras}
            written = {keys[key]: new for key, new in plan.replacements.items() if key in keys}
            formats.write_copy(loaded.stored, written, destination)
            fix = fix._replace(changes=[change for change in fix.changes if change.tensor in keys])
            # The copy answers to the settings and the baseline of its original.
            loaded = self._load(subject._replace(path=destination))
            return self._judge(loaded, subject, settings)._replace(fix=fix)
        from initaudit.probe.live import overwritten

        with overwritten(loaded.model, plan.replacements):
            return self._judge(self._load(subject), subject, settings)._replace(fix=fix)

    def settings(self, subject: Subject) -> Settings:
        project = self._projects.nearest(subject.path)
        self.inputs.update(filter(None, [project.file, project.baseline]))
        return project.settings(subject.path, subject.code, self._arguments)

    def _load(self, subject: Subject) -> Loaded:
        loaded = Loaded(subject)
        self.inputs.update(loaded.files)
        return loaded

    def _facts(self, loaded: Loaded, settings: Settings, memory: Memory) -> Facts:
        """Where the model can be run, a run has to bear out a predicted fault."""
        facts = analyse(loaded.model, settings.hints, memory)
        require_judged(facts)
        require_matches(facts, settings)
        if loaded.is_traced and loaded.model.observed and loaded.model.observed.ignores_input:
            with suppress(InitauditError):  # only a measurement shows which units are off
                loaded.model = loaded.run({})
                return analyse(loaded.model, settings.hints, memory)
        if loaded.is_traced and Case(facts, settings).faults:
            with suppress(InitauditError):  # measuring takes more memory than tracing
                if is_refuted(measured := analyse(loaded.run({}), settings.hints, memory)):
                    loaded.model = measured.model
                    loaded.model.notes.append("A run refuted the prediction, so it was measured.")
                    return measured
        return facts

    def _judge(
        self, loaded: Loaded, subject: Subject, settings: Settings, memory: Memory | None = None
    ) -> Outcome:
        memory = memory or Memory(subject.scanner, self._progress)
        facts = self._facts(loaded, settings, memory)
        history, before = History(), list[Finding]()
        if self._compare:
            history, before = self._earlier(self._compare, subject, facts, settings)
        judgement = engine.judge(facts, settings, history)
        engine.require_a_rule(judgement, settings)
        if self._accepts:
            # Notes are left out, so that one which grows worse is seen.
            failing = [one for one in judgement.findings if one.severity >= settings.fail_on]
            kind = None if subject.path or subject.config else type(loaded.module).__name__
            self._accepts.accept(subject.key, failing, kind)
        new, known = accepted.split(judgement.findings, self._accepted(subject))
        # What a known finding explains stays out of sight, unless it fails by itself.
        explained = {name for one in known for name in one.tensors}
        new = [x for x in new if x.severity >= settings.fail_on or not x.is_explained_by(explained)]
        result = summarize(judgement._replace(findings=new), settings, self._details)
        comparison = None
        if history.changes:
            then, now = (
                accepted.accepting([*before, *merge(before)]),
                accepted.accepting(judgement.findings),
            )
            appeared = [one for one in result.findings if not accepted.is_known(one, then)]
            resolved = [one for one in merge(before) if accepted.is_gone(one, now)]
            comparison = Comparison(*history.changes[:2], appeared, resolved)
        file = next(iter(loaded.files), None)
        if loaded.subject.path and loaded.subject.path.is_file():
            file = str(loaded.subject.path)
        return Outcome(result, file, len(merge(known)), comparison)

    def _earlier(
        self, earlier: Subject, subject: Subject, facts: Facts, settings: Settings
    ) -> tuple[History, list[Finding]]:
        """What changed since the earlier checkpoint, and its findings under today's names."""
        # The same code explains both sets of weights, so that their findings can be compared.
        earlier = earlier._replace(code=subject.code, folder=subject.folder)
        if earlier.code or earlier.is_module:
            earlier = earlier._replace(example_inputs=subject.example_inputs)
        # What the user declares fresh or trained is so today, and says nothing of that time.
        hints, memory = (
            settings.hints._replace(fresh=(), pretrained=()),
            Memory(earlier.scanner, self._progress),
        )
        old = analyse(self._load(earlier).model, hints, memory)
        changes = compare(old, facts, self._progress)
        later = {change.earlier_name: change.name for change in changes.tensors}
        return History(changes), [
            finding._replace(tensors=tuple(later.get(name, name) for name in finding.tensors))
            for finding in engine.judge(old, settings).findings
        ]

    def _accepted(self, subject: Subject) -> accepted.Accepted:
        if self._accepts:
            return self._accepts.known(subject.key)
        named = self._projects.nearest(subject.path).baseline
        file = named if self._baseline is True else self._baseline
        if not file:
            return {}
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
        return make_plan(loaded.model, settings, scheme, reinit, request.seed, loaded.run, memory)
