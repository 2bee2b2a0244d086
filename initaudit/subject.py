"""What a user hands over to be audited, and how each kind becomes a ``Model``."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from initaudit import formats
from initaudit.errors import UsageError
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.probe.extras import require
from initaudit.statistics.scan import Scanner, scan

if TYPE_CHECKING:
    from initaudit.probe.distributed.ranks import Ranks


class Subject(NamedTuple):
    """A file, code that builds a model, both of these, or something that is already in memory."""

    path: Path | None = None
    #: ``MODULE:CALLABLE``.
    code: str | None = None
    #: A module or a state dict.
    live: Any = None
    example_inputs: Any = None
    probe: bool = False
    device: Any = None
    #: The working folder for ``code``.
    folder: Path = Path()
    #: The processes that hold ``live`` between them, if it is distributed.
    ranks: Ranks | None = None

    @classmethod
    def of(cls, model: Any) -> Subject:
        if isinstance(model, str | os.PathLike):
            return cls(path=Path(model).expanduser())
        if isinstance(model, Mapping) or hasattr(model, "named_parameters"):
            return cls(live=model)
        raise UsageError(
            f"expected a path, a torch module or a state dict, not a {type(model).__name__}"
        )

    @property
    def is_module(self) -> bool:
        return self.live is not None and not isinstance(self.live, Mapping)

    @property
    def scanner(self) -> Scanner:
        return self.ranks.scan if self.ranks else scan

    @property
    def key(self) -> Path | str:
        """What names it in a baseline."""
        return self.path or self.code or type(self.live).__name__


class Loaded:
    """A subject, read and, if asked for, run."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.module = subject, subject.live
        path = subject.path.absolute() if subject.path and subject.folder.parts else subject.path
        #: The file as it is stored, also where code supplies the graph.
        self.stored = formats.read(path) if path else None
        #: Every file that was read, the weights first.
        self.files = list(self.stored.files) if self.stored else []
        self.model = self._build(subject.code) if subject.code else self._read(subject.probe, {})
        if not (self.stored or self.model.tensors or self.model.unread):
            advice = "; of a checkpoint, pass the entry with the weights" * (not subject.is_module)
            raise UsageError(f"{self.model.path} holds no floating-point torch tensors{advice}")

    def _build(self, code: str) -> Model:
        from initaudit.probe.user_code import build_model

        with chdir(self.subject.folder):
            self.module, notes = build_model(code, self.stored)
        name = code.rpartition(":")[0].strip()
        source = getattr(sys.modules.get(name), "__file__", None) or self.subject.folder / name
        self.files.append(str(source))
        model = self._read(self.subject.probe, {})
        model.path = str(self.subject.key)
        model.notes += notes
        if self.stored:
            model.steps, model.extras = self.stored.steps, self.stored.extras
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
        return replace(ran, path=own.path, steps=own.steps, extras=own.extras, notes=own.notes)

    def _read(self, probe: bool, replacements: Mapping[str, Tensor]) -> Model:
        inputs, device = self.subject.example_inputs, self.subject.device
        if self.subject.ranks:
            return self.subject.ranks.read(probe, device, replacements)
        if self.subject.code or self.subject.is_module:
            from initaudit.probe.live import read_module

            return read_module(self.module, inputs, probe, device, replacements)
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
