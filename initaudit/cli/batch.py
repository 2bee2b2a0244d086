"""Audits each model that the command line names. One that fails does not stop the others."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from initaudit import formats
from initaudit.auditor import Auditor, FixRequest
from initaudit.cli import outputs, terminal
from initaudit.cli.options import Flags
from initaudit.errors import InitauditError, ModelCodeError, NotAModelError, ReadError, UsageError
from initaudit.lint.scaling import sweep_of
from initaudit.probe.code_names import config_at, parse_sweep
from initaudit.report.outcome import Failure, Outcome, Run
from initaudit.settings.files import Projects, absolute, relative
from initaudit.settings.tables import parse_arguments
from initaudit.subject import Subject

#: The options that are settings too.
_SETTINGS = "select ignore fail_on activation structure fresh pretrained precision exact_rank"
_SHOW_TRACEBACKS = "INITAUDIT_TRACEBACK"


def complain(error: BaseException, name: str = "") -> str:
    """Put the error on stderr as a sentence that names the model, and return that sentence."""
    if os.environ.get(_SHOW_TRACEBACKS):
        import traceback

        terminal.say_lines("".join(traceback.format_exception(error)))
    if isinstance(error, InitauditError):
        message = str(error)
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, MemoryError):
        message = "out of memory"
    else:
        message = (
            f"internal error, {type(error).__name__}: {error} ({_SHOW_TRACEBACKS}=1 shows where)"
        )
    message = message if name in message else f"{name}: {message}"
    (terminal.say_lines if isinstance(error, ModelCodeError) else terminal.say)(f"error: {message}")
    return message


def _inputs(specs: Sequence[str], folder: Path = Path()) -> Any:
    if not specs:
        return None
    from initaudit.probe.inputs import parse_inputs

    return parse_inputs(specs, folder)


class Batch:
    """One run of the command."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._projects = Projects(flags.config or not flags.isolated)
        self._progress = terminal.Progress()
        self._failures: list[Failure] = []
        #: For each file that was found, not named: the folder that was searched.
        self._found_in: dict[Path | None, Path] = {}
        given = {key: getattr(flags, key) for key in _SETTINGS.split()}
        arguments = parse_arguments(**{k: v for k, v in given.items() if v not in ((), False)})
        self._files = outputs.destinations(flags)
        self._accepts = (
            outputs.open_baseline(flags.write_baseline) if flags.write_baseline else None
        )
        self._auditor = Auditor(
            self._projects,
            arguments,
            baseline=True if flags.write_baseline else flags.baseline or True,
            compare=Subject(flags.compare) if flags.compare else None,
            details=flags.output_format == "html",
            progress=self._progress,
            accepts=self._accepts,
        )

    def run(self) -> int:
        """Audit, write every output, and return the exit status."""
        flags = self._flags
        subjects = self._declared() if flags.declared_models else self._named()
        argument, values = parse_sweep(flags.sweep) if flags.sweep else ("", [])
        if values and (len(subjects) != 1 or subjects[0].path):
            raise UsageError("--sweep builds one model: give --model or a config, and no weights")
        subjects = [subjects[0]._replace(changes={argument: x}) for x in values] or subjects
        if len(subjects) > 1 and (flags.fix_output or flags.export_plan):
            raise UsageError(f"--fix-output and --export-plan take one model, not {len(subjects)}")
        for subject in subjects:
            self._projects.nearest(subject.path)  # wrong settings stop the run before it starts
        self._auditor.inputs.update(flags.paths, filter(None, (one.path for one in subjects)))

        # What a user's own code prints must not end up in the report.
        with redirect_stdout(sys.stderr):
            outcomes = list(self._audit(subjects))

        outputs.spare_inputs(self._files, flags, self._auditor.inputs)
        if self._accepts and outcomes:
            outputs.write_baseline(self._accepts, outcomes)
        if flags.export_plan and outcomes and outcomes[0].fix:
            outputs.write_text(flags.export_plan, outcomes[0].fix.code)
        run = Run(outcomes, self._failures)
        if values and not self._failures:
            run = run._replace(sweep=sweep_of(argument, values, [one.result for one in outcomes]))
        outputs.write_report(run, flags)
        return run.status

    def _fail(self, name: object, error: BaseException) -> None:
        self._failures.append(Failure(str(name), complain(error, str(name))))

    def _declared(self) -> list[Subject]:
        project, flags = self._projects.nearest(), self._flags
        if not project.models:
            place = project.file or "no settings file was found"
            raise UsageError(f"{place}: --declared-models needs a `models` entry in the settings")
        return [
            Subject(
                Path(relative(project.root / one["weights"], Path.cwd()))
                if "weights" in one
                else None,
                one["model"],
                example_inputs=_inputs(one.get("input", ()), project.root),
                probe=flags.probe or one.get("probe", False),
                device=flags.device,
                folder=project.root,
            )
            for one in project.models
        ]

    def _named(self) -> list[Subject]:
        flags = self._flags
        shared = Subject(None, flags.model, None, _inputs(flags.inputs), flags.probe, flags.device)
        if not flags.paths:
            return [shared]
        folders = [x for x in flags.paths if os.path.isdir(x) and not config_at(x)]  # noqa: PTH112
        named = formats.find_models(path for path in flags.paths if path not in folders)
        models = {
            absolute(one): one for one in (self._kept(named) if flags.skip_non_models else named)
        }
        for folder in folders:
            found = self._kept(formats.find_models([folder]))
            if not found and not flags.skip_non_models:
                self._fail(folder, ReadError(f"{folder}: the settings exclude every model in it"))
            for model in found:
                if models.setdefault(absolute(model), model) is model and model != folder:
                    self._found_in[model] = folder
        return [shared.at(path) for path in models.values()]

    def _kept(self, models: list[Path]) -> list[Path]:
        return [model for model in models if not self._projects.nearest(model).excludes(model)]

    def _audit(self, subjects: list[Subject]) -> Iterator[Outcome]:
        flags = self._flags
        scheme, seed = flags.scheme or "auto", flags.seed or 0
        request = FixRequest(scheme, flags.reinit, seed, not flags.repairs, flags.fix_output)
        work = partial(self._auditor.fix, request=request) if flags.plans else self._auditor.audit
        barren = set()
        for index, subject in enumerate(subjects):
            if index:  # the collector is held back, and the last model's tree is all cycles
                gc.collect(0)
            self._progress.begin(str(subject.key), index, len(subjects))
            try:
                yield work(subject)
            except (Exception, SystemExit) as error:  # a user's module may call sys.exit
                self._progress.clear()
                optional = flags.skip_non_models or subject.path in self._found_in
                if optional and isinstance(error, NotAModelError):
                    barren.add(subject.path)
                    terminal.say(f"skipped: {error}")
                else:
                    self._fail(subject.key, error)
                if subject.changes:  # the other sizes would say the same
                    break
        self._progress.clear()
        # A gate that checks nothing must not pass.
        fruitful = {folder for path, folder in self._found_in.items() if path not in barren}
        for folder in dict.fromkeys(self._found_in.values()):
            if folder not in fruitful and not flags.skip_non_models:
                self._fail(folder, ReadError(f"{folder}: no file in this folder holds a model"))
