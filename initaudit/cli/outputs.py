"""Writes what a run produced: the report, a baseline, an exported plan. Never over a model."""

import importlib
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

from initaudit.cli import terminal
from initaudit.cli.options import Flags
from initaudit.errors import UsageError
from initaudit.report import MODULES, wording
from initaudit.report.outcome import Outcome, Run
from initaudit.settings.baseline import Baseline

_WIDEST_TEXT = 100
#: How the output of each format begins. An empty file, as ``mktemp`` makes one, may be replaced.
_REPORT = r"""(?x)\A( \s*\Z | \#\#\ initaudit: | \{\s*"version":\ 1,\s*"models"
    | (?s:\{\s*"\$schema".{,300}"initaudit" | <\?xml.{,100}"initaudit")
    | (?s:<!DOCTYPE.{,999}<title>initaudit)
    | ::\w+\ file=.*title=initaudit | [\d,]+\ models?:\ \d | No\ model\ to\ audit
    | .*:\ (passed|failed)\ with\ .*\(.*layers?, | Signal\ by\ .*\n\nlayer
    | Repaired\ [\d,]+\ tensor | Nothing\ .*repair )"""
_PLAN = r"(?s)\A(\s*\Z|(import re\s+)?import torch\nfrom torch import nn\n.*\(\)\ndef initialize)"


def destinations(flags: Flags) -> list[Path]:
    """The text files that will be written, checked before the work and not after it."""
    files = [file for file in (flags.output_file, flags.export_plan, flags.write_baseline) if file]
    for file in files:
        if file.is_dir() or not file.parent.is_dir():
            cause = "it is a folder" if file.is_dir() else "its folder does not exist"
            raise UsageError(f"{file} cannot be written: {cause}.")
    for output, kind, pattern in (
        (flags.output_file, "a report", _REPORT),
        (flags.export_plan, "an exported plan", _PLAN),
    ):
        if output and output.is_file() and not re.search(pattern, _start_of(output)):
            raise UsageError(f"{output} is not {kind} of initaudit, so it is not replaced")
    taken = [os.path.realpath(file) for file in (*files, flags.fix_output) if file]
    if len(set(taken)) < len(taken):
        raise UsageError("two outputs are given the same file")
    return files


def _start_of(file: Path) -> str:
    with file.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(1 << 16)


def spare_inputs(files: list[Path], flags: Flags, inputs: Iterable[str | Path]) -> None:
    """Raise if an output is an input. A baseline to be written has been read as one, so it is."""
    if others := [file for file in files if file != flags.write_baseline]:
        from initaudit.formats.output import refuse_inputs

        refuse_inputs(others, inputs)


def write_text(file: Path, text: str) -> None:
    """A regular file appears whole or not at all. A device, such as /dev/stdout, is written to."""
    from initaudit.formats.output import staged

    direct = file.is_symlink() or (file.exists() and not file.is_file())
    try:
        with nullcontext(file) if direct else staged(file, ()) as place:
            place.write_text(text, encoding="utf-8", newline="\n")
            if not direct and file.exists():
                shutil.copymode(file, place)
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}.") from None


def open_baseline(file: Path) -> Baseline:
    """Entries for models outside this run are kept, and a file that is no baseline is refused."""
    return Baseline.read(file) if file.is_file() and file.stat().st_size else Baseline(file)


def write_baseline(baseline: Baseline, outcomes: Sequence[Outcome]) -> None:
    write_text(baseline.file, baseline.to_text())
    total = sum(outcome.baselined for outcome in outcomes)
    terminal.say(f"accepted {wording.count(total, 'finding')} in {baseline.file}")


def write_report(run: Run, flags: Flags) -> None:
    writer = importlib.import_module(f"initaudit.report.{MODULES[flags.output_format]}")
    run = run.for_format(flags.output_format, flags.verbose)
    if flags.output_format != "text":
        report = writer.render(run)
    elif flags.output_file:
        report = writer.render(run, writer.Look(layers=flags.layers))
    else:
        width = min(_WIDEST_TEXT, shutil.get_terminal_size((_WIDEST_TEXT, 0)).columns)
        report = writer.render(run, writer.Look(terminal.wants_color(), width, flags.layers))
    if flags.output_file:
        write_text(flags.output_file, f"{report}\n")
        terminal.say(f"{wording.summary(run)}; the report is in {flags.output_file}")
    else:
        terminal.show(report)
