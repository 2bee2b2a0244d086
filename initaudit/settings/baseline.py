"""Findings that a team has accepted, keyed on model, rule and tensor and on no measured value."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from initaudit.errors import UsageError
from initaudit.lint.findings import Finding
from initaudit.settings import values
from initaudit.settings.files import absolute, read_text, relative

VERSION = 1
_VERSIONS = (VERSION, str(VERSION))

#: (rule, tensor); the tensor is empty for a finding about the whole model.
Keys = set[tuple[str, str]]


def keys(findings: Iterable[Finding]) -> Keys:
    return {(finding.rule, tensor) for finding in findings for tensor in finding.tensors or [""]}


def unknown(findings: Iterable[Finding], known: Keys) -> list[Finding]:
    """A finding that has spread to one more tensor is new."""
    return [finding for finding in findings if not keys([finding]) <= known]


class Baseline:
    """Paths in it are relative to its own folder, so it holds wherever the project lies."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.models: dict[str, Keys] = {}

    @classmethod
    def read(cls, file: Path) -> Baseline:
        baseline = cls(file)
        with values.inside(str(file)):
            for path, rules in values.table(_models(read_text(file))).items():
                with values.inside(path):
                    baseline.models[_plain(path)] = {
                        (rule, tensor)
                        for rule, tensors in values.table(rules).items()
                        for tensor in _names(tensors) or [""]
                    }
        return baseline

    def name(self, model: Path | str) -> str:
        """A file's key is its path; that of a model built by code is the name it is given."""
        folder = absolute(self.file).parent
        return _plain(relative(model, folder) if isinstance(model, Path) else model)

    def known(self, model: Path | str) -> Keys:
        return self.models.get(self.name(model), set())

    def accept(self, model: Path | str, findings: Iterable[Finding]) -> None:
        """Replace what is accepted for one model."""
        self.models[self.name(model)] = keys(findings)

    def to_text(self) -> str:
        """Sorted, with a tensor on each line, so that it diffs well."""
        models: dict[str, dict[str, list[str]]] = {}
        for path in sorted(self.models):
            for rule, tensor in sorted(self.models[path]):
                models.setdefault(path, {}).setdefault(rule, []).append(tensor)
        return json.dumps({"version": VERSION, "accepted": models}, indent=2) + "\n"


def _plain(path: str) -> str:
    """The same, on whatever system it was typed."""
    return path.replace("\\", "/").removeprefix("./")


def _names(tensors: Any) -> list[str]:
    if not all(isinstance(name, str) for name in values.listed(tensors)):
        raise UsageError(f"expected a list of tensor names, not {tensors!r}")
    return values.listed(tensors)


def _models(text: str) -> Any:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not a baseline, as it is not valid JSON: {error}") from None
    if isinstance(document, dict) and document.get("version", VERSION) not in _VERSIONS:
        raise UsageError(
            f"it has format version {document['version']!r}, and this initaudit reads version "
            f"{VERSION}; upgrade initaudit"
        )
    if not isinstance(document, dict) or not {"version", "accepted"} <= document.keys():
        raise UsageError("not a baseline; --write-baseline makes one")
    return document["accepted"]
