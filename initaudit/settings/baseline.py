"""Findings that a team has accepted, keyed on model, rule and tensor and on no measured value.

Version 2 gives each tensor the severity that was accepted. Version 1 has a list of tensors in its
place, which accepts any severity. Such a list stays as it is until its model is written again.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from initaudit.errors import UsageError
from initaudit.lint.accepted import Accepted, accepting
from initaudit.lint.findings import Finding, Severity
from initaudit.settings import values
from initaudit.settings.files import absolute, read_text, relative

VERSION = 2


class Baseline:
    """Paths in it are relative to its own folder, so it holds wherever the project lies."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._models: dict[str, Accepted] = {}
        #: For each model that code builds, its class, by which a live module finds its entry.
        self._classes: dict[str, str] = {}

    @classmethod
    def read(cls, file: Path) -> Baseline:
        baseline = cls(file)
        with values.inside(str(file)):
            document = _document(read_text(file))
            for path, rules in values.table(document["accepted"]).items():
                with values.inside(path):
                    baseline._models[_plain(path)] = {
                        (rule, tensor): severity
                        for rule, tensors in values.table(rules).items()
                        for tensor, severity in _severities(tensors).items()
                    }
            classes = values.table(document.get("classes", {}))
            baseline._classes = {_plain(code): values.text(kind) for code, kind in classes.items()}
        return baseline

    def _name(self, model: Path | str) -> str:
        """A file's key is its path; that of a model built by code is the name it is given."""
        folder = absolute(self.file).parent
        return _plain(relative(model, folder) if isinstance(model, Path) else model)

    def known(self, model: Path | str) -> Accepted:
        name = self._name(model)
        names = [*(code for code, kind in self._classes.items() if kind == name), name]
        return {key: to for one in names for key, to in self._models.get(one, {}).items()}

    def accept(self, model: Path | str, findings: Iterable[Finding], kind: str | None) -> None:
        """Replace what is accepted for one model. ``kind`` is the class that its code returns."""
        self._models[self._name(model)] = accepting(findings)
        if kind:
            self._classes[self._name(model)] = kind

    def to_text(self) -> str:
        """Sorted, with a tensor on each line, so that it diffs well."""
        models: dict[str, dict[str, Any]] = {}
        for path, accepted in self._models.items():
            for (rule, tensor), severity in sorted(accepted.items()):
                if severity is None:
                    models.setdefault(path, {}).setdefault(rule, []).append(tensor)
                else:
                    models.setdefault(path, {}).setdefault(rule, {})[tensor] = str(severity)
        document = {"version": VERSION, "accepted": dict(sorted(models.items()))}
        if classes := {
            code: kind for code, kind in sorted(self._classes.items()) if code in models
        }:
            document["classes"] = classes
        return json.dumps(document, indent=2) + "\n"


def _plain(path: str) -> str:
    """The same, on whatever system it was typed."""
    return path.replace("\\", "/").removeprefix("./")


def _severities(tensors: Any) -> Mapping[str, Severity | None]:
    if isinstance(tensors, Mapping):
        return {name: values.severity(severity) for name, severity in tensors.items()}
    if not all(isinstance(name, str) for name in values.listed(tensors)):
        raise UsageError(f"expected a list of tensor names, not {tensors!r}")
    return dict.fromkeys(values.listed(tensors) or [""])


def _document(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not a baseline, as it is not valid JSON: {error}") from None
    if isinstance(document, dict) and document.get("version", VERSION) not in (1, 2, "1", "2"):
        raise UsageError(
            f"it has format version {document['version']!r}, and this initaudit reads up to "
            f"version {VERSION}; upgrade initaudit"
        )
    if not isinstance(document, dict) or not {"version", "accepted"} <= document.keys():
        raise UsageError("not a baseline; --write-baseline makes one")
    return document
