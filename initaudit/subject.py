"""What a user hands over to be audited, and how each kind becomes a ``Model``."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from initaudit import formats
from initaudit.errors import UsageError
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.probe.code_names import config_at, parse
from initaudit.probe.extras import require
from initaudit.statistics.scan import Scanner, scan

if TYPE_CHECKING:
    from initaudit.probe.distributed.ranks import Ranks


class Subject(NamedTuple):
    """A file, code that builds a model, both of these, or something that is already in memory."""

    path: Path | None = None
    #: ``MODULE:CALLABLE``, or the path of a config.
    code: str | None = None
    #: A module, a state dict, or a callable that returns a module.
    live: Any = None
    example_inputs: Any = None
    probe: bool = False
    device: Any = None
    #: The working folder for ``code``.
    folder: Path = Path()
    #: The processes that hold ``live`` between them, if it is distributed.
    ranks: Ranks | None = None
    #: From the model's output to the number that the probe differentiates.
    loss: Callable[[Any], Any] | None = None
    #: Arguments of ``code``, or settings of its config, that a sweep changes.
    changes: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def of(cls, model: Any) -> Subject:
        if isinstance(model, str | os.PathLike):
            return cls().at(Path(model).expanduser())
        if isinstance(model, Mapping) or hasattr(model, "named_parameters") or callable(model):
            return cls(live=model)
        raise UsageError(
            "expected a path, a torch module, a state dict or a function that builds a module, "
            f"not a {type(model).__name__}"
        )

    def at(self, path: Path) -> Subject:
        """With these weights or, if the path is a config, with the model that it describes."""
        config = None if self.code else config_at(path)
        return self._replace(code=str(config)) if config else self._replace(path=path)

    @property
    def is_builder(self) -> bool:
        is_class = isinstance(self.live, type)
        return is_class or (callable(self.live) and not hasattr(self.live, "named_parameters"))

    @property
    def is_module(self) -> bool:
        return self.live is not None and not (isinstance(self.live, Mapping) or self.is_builder)

    @property
    def config(self) -> Path | None:
        if not self.code or not self.code.lower().endswith(".json"):
            return None
        return self.folder / Path(self.code).expanduser()

    @property
    def scanner(self) -> Scanner:
        return self.ranks.scan if self.ranks else scan

    @property
    def key(self) -> Path | str:
        """What names it in a baseline."""
        named = getattr(self.live, "func", self.live) if self.is_builder else type(self.live)
        return self.path or self.code or getattr(named, "__name__", type(named).__name__)


class Loaded:
    """A subject, read and, if asked for, run."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.module = subject, subject.live
        path = subject.path.absolute() if subject.path and subject.folder.parts else subject.path
        #: The file as it is stored, also where code supplies the graph.
        self.stored = formats.read(path) if path else None
        #: Every file that was read, the weights first.
        self.files = list(self.stored.files) if self.stored else []
        self.model = (
            self._build() if subject.code or subject.is_builder else self._read(subject.probe, {})
        )
        if not (self.stored or self.model.tensors or self.model.unread):
            advice = "; of a checkpoint, pass the entry with the weights" * (not subject.is_module)
            raise UsageError(f"{self.model.path} holds no floating-point torch tensors{advice}")

    def _construct(self) -> Any:
        require("torch", "building a model")
        from initaudit.probe.recording.building import build_fitting, build_real
        from initaudit.probe.user_code import builder_of

        subject, real = self.subject, bool(self.stored or self.subject.probe)
        if subject.config:
            from initaudit.probe.configs import build_from_config

            self.files.append(str(subject.config))
            return build_from_config(subject.config, subject.changes, real)
        construct = build_real if real else build_fitting
        if not subject.code:
            return construct(subject.live, str(subject.key))
        with chdir(subject.folder):
            module = construct(builder_of(subject.code, subject.changes), subject.code)
        name = parse(subject.code).module
        self.files.append(
            str(getattr(sys.modules.get(name), "__file__", None) or subject.folder / name)
        )
        return module

    def _build(self) -> Model:
        subject, self.module = self.subject, self._construct()
        if self.stored:
            from initaudit.probe.user_code import load

            unmatched, notes = load(self.module, self.stored, str(subject.code))
        model = self._read(subject.probe, {})
        changed = ", ".join(f"{name}={value!r}" for name, value in subject.changes.items())
        model.path = f"{subject.key}" + f" with {changed}" * bool(changed)
        if self.stored:
            model.notes += notes
            model.unmatched.append(unmatched)
            model.steps, model.extras = self.stored.steps, self.stored.extras
        if subject.config and model.record:
            from initaudit.probe.configs import with_settings

            model.record = with_settings(model.record, subject.config)
        return model

    def file_keys(self) -> dict[str, str]:
        """The file's key for each tensor that it holds, which code may spell otherwise."""
        if not (self.stored and self.subject.code):
            return {key: key for key in self.model.tensors}
        from initaudit.probe.user_code import stored_keys

        return stored_keys(self.module, self.stored)

    @property
    def is_traced(self) -> bool:
        """Whether it has run in this process alone, without being measured."""
        return bool(self.model.observed and not (self.model.measurements or self.subject.ranks))

    def run(self, replacements: Mapping[str, Tensor]) -> Model:
        """The model as it would be with these tensors, with at least its forward pass measured."""
        if self.model.observed and not (self.subject.probe or self.subject.ranks):
            from initaudit.probe.live import read_module

            inputs = self.subject.example_inputs
            ran = read_module(self.module, inputs, replacements=replacements, measure=True)
        else:
            ran = self._read(True, replacements)
        own = self.model
        record = own.record and own.record.without(replacements)
        return replace(
            ran,
            record=record,
            unmatched=own.unmatched,
            path=own.path,
            steps=own.steps,
            extras=own.extras,
            notes=own.notes,
        )

    def _read(self, probe: bool, replacements: Mapping[str, Tensor]) -> Model:
        inputs, device = self.subject.example_inputs, self.subject.device
        runs_itself = hasattr(self.module, "named_parameters") and not self.subject.ranks
        if self.subject.loss and not runs_itself:
            raise UsageError("loss needs a module in this process alone, or code that builds one")
        if self.subject.ranks:
            return self.subject.ranks.read(probe, device, replacements)
        if hasattr(self.module, "named_parameters"):
            from initaudit.probe.live import read_module

            return read_module(
                self.module, inputs, probe, device, replacements, loss=self.subject.loss
            )
        model = self.stored or _read_state_dict(self.module)
        if probe:
            from initaudit.probe.files import probe_file

            swapped = replace(model, tensors={**model.tensors, **replacements})
            return probe_file(swapped, inputs, device)
        if inputs:
            model.notes.append("The example input was not used: that takes --probe or --model.")
        return model


def _read_state_dict(weights: Mapping[str, Any]) -> Model:
    require("torch", "auditing a state dict")
    from initaudit.probe.live import read_state_dict

    return read_state_dict(weights)
