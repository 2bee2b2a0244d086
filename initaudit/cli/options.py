"""The command's options, and which of them go together."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import click

from initaudit.errors import UsageError
from initaudit.report import MODULES


class Flags(NamedTuple):
    paths: tuple[Path, ...]
    activation: str | None
    structure: str | None
    fresh: tuple[str, ...]
    pretrained: tuple[str, ...]
    model: str | None
    sweep: str | None
    declared_models: bool
    inputs: tuple[str, ...]
    probe: bool
    device: str | None
    exact_rank: bool
    precision: str | None
    skip_non_models: bool
    fix: bool
    fix_output: Path | None
    scheme: str | None
    reinit: tuple[str, ...]
    seed: int | None
    dry_run: bool
    export_plan: Path | None
    select: tuple[str, ...]
    ignore: tuple[str, ...]
    fail_on: str | None
    baseline: Path | None
    write_baseline: Path | None
    compare: Path | None
    config: Path | None
    isolated: bool
    output_format: str
    output_file: Path | None
    layers: str
    verbose: bool
    list_rules: bool
    explain: str | None
    version: bool
    help: bool

    @property
    def plans(self) -> bool:
        return self.fix or self.dry_run or bool(self.fix_output or self.export_plan)

    @property
    def repairs(self) -> bool:
        return (self.fix or bool(self.fix_output)) and not self.dry_run

    def check(self) -> None:
        """Refuse options that contradict each other, or that would silently do nothing."""
        shaped = self.scheme or self.reinit or self.seed is not None
        runs = self.probe or self.declared_models or self.scheme
        for wrong, message in (
            (
                not (self.paths or self.model or self.declared_models),
                "name a model file or folder, or give --model; --help lists the options",
            ),
            (
                self.declared_models and (self.paths or self.model or self.inputs),
                "--declared-models takes its models, weights and inputs from the settings",
            ),
            (shaped and not self.plans, "--scheme, --reinit and --seed need --fix or --dry-run"),
            (
                self.repairs and not self.paths,
                "--fix copies a file, but no PATH is given; --export-plan gives it as code",
            ),
            (
                self.sweep and (self.plans or self.declared_models or self.compare),
                "--sweep cannot go with a repair, --compare or --declared-models",
            ),
            (self.device and not runs, "--device needs --probe"),
            (self.plans and self.write_baseline, "--write-baseline cannot go with a repair"),
            (self.config and self.isolated, "--config and --isolated contradict each other"),
        ):
            if wrong:
                raise UsageError(message)


def _flag(name: str, text: str) -> click.Option:
    return click.Option(name.split(), is_flag=True, help=text)


def _value(name: str, metavar: str, text: str, **more: Any) -> click.Option:
    return click.Option(name.split(), metavar=metavar, help=text, **more)


def _one_of(name: str, choices: Iterable[str], text: str) -> click.Option:
    names = list(choices)
    kind = click.Choice(names, case_sensitive=False)
    return click.Option([name], type=kind, default=names[0], help=text)


def _path(typed: str) -> Path:
    if not typed:  # an unset variable in a script, which must not mean the working folder
        raise ValueError("the path is empty")
    return Path(typed).expanduser()


_HELP = """Audit the weight initialization of models.

A PATH is a PyTorch, safetensors or ONNX file, a sharded model's folder or index, a config.json
of transformers or diffusers, or a folder to search. The exit status is 0 if every model passed, 1
if one has a finding at or above --fail-on,
and 2 for a usage error or a model that could not be audited."""


def command() -> click.Command:
    parameters = [
        click.Argument(["paths"], nargs=-1, type=_path, metavar="PATH..."),
        _value("--activation", "NAME", "The activation, where the file does not say."),
        _value("--structure", "chain|residual", "How a plain list of layers is connected."),
        _value("--fresh", "GLOB", "These are an initialization; repeatable.", multiple=True),
        _value(
            "--pretrained",
            "GLOB",
            "These are trained, and never repaired; repeatable.",
            multiple=True,
        ),
        _value("--model", "MODULE:CALLABLE", "Code that builds the model; a PATH has its weights."),
        _value("--sweep", "NAME=V1,V2,...", "Build it at each size, and show how it scales."),
        _flag("--declared-models", "Build and audit the models that the settings name."),
        _value(
            "--input inputs",
            "SPEC",
            "An example input, as 8x3x224x224, input_ids=8x128:int64 or batch.npy; repeatable.",
            multiple=True,
        ),
        _flag("--probe", "Run the model too, and measure what is otherwise predicted."),
        _value("--device", "DEVICE", "Where to run it; by default a GPU if there is one."),
        _flag("--exact-rank", "Compute the exact effective rank of every matrix."),
        _value("--precision", "TYPE", "The type that training runs in, such as float16."),
        _flag("--skip-non-models", "Pass over named files that are excluded or hold no weights."),
        _flag("--fix", "Write a repaired copy, such as model.fixed.pt, and audit it."),
        _value("--fix-output", "PATH", "Where the copy goes; it may replace a file.", type=_path),
        _value("--scheme", "NAME", "Redraw every fresh layer by this scheme. [default: auto]"),
        _value("--reinit", "GLOB", "Redraw these even if trained; repeatable.", multiple=True),
        _value("--seed", "N", "The seed of the repair; 0 by default.", type=click.IntRange(min=0)),
        _flag("--dry-run", "Show the repair, and write no copy."),
        _value("--export-plan", "FILE", "Write the repair as a Python function.", type=_path),
        _value("--select", "RULE,...", "Run only these rules.", multiple=True),
        _value("--ignore", "RULE,...", "Leave out these rules.", multiple=True),
        _value("--fail-on", "error|warning|note", "What fails a model. [default: warning]"),
        _value("--baseline", "FILE", "Hide the findings that this file accepts.", type=_path),
        _value("--write-baseline", "FILE", "Accept today's failing findings.", type=_path),
        _value("--compare", "PATH", "An earlier checkpoint to compare with.", type=_path),
        _value("--config", "FILE", "Use this settings file, not the nearest.", type=_path),
        _flag("--isolated", "Use no settings file."),
        _one_of("--output-format", MODULES, "[default: text]"),
        _value("--output-file", "FILE", "Write the report here, not to stdout.", type=_path),
        _one_of("--layers", ("auto", "all", "none"), "How much of the layer table to print."),
        _flag("--verbose -v", "Show the notes that a norm or a skip connection excuses."),
        _flag("--list-rules", "List the rules and exit."),
        _value("--explain", "RULE", "Print a rule's page and exit."),
        _flag("--version", "Print the version and exit."),
        _flag("--help -h", "Print this text and exit."),
    ]
    return click.Command("initaudit", params=parameters, help=_HELP, add_help_option=False)
