"""What an audit reports."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from initaudit.lint.repairs import Repair


class Severity(IntEnum):
    """Set by the consequence: no harm predicted, trains worse, will not train."""

    NOTE = 0
    WARNING = 1
    ERROR = 2

    def __str__(self) -> str:
        return self.name.lower()


class Finding(NamedTuple):
    """One cause, with the tensors that cause it. Names in it are raw text from the model."""

    rule: str
    severity: Severity
    tensors: tuple[str, ...]
    #: What was measured, what was expected, and the consequence.
    message: str
    #: Python that removes the finding, given ``model``, ``torch`` and ``nn``; may be empty.
    suggestion: str = ""
    repairs: tuple[Repair, ...] = ()
    #: Why ``--fix`` must leave it alone, if it must.
    unfixable: str = ""


class Skipped(NamedTuple):
    """A check that could not run."""

    rule: str
    reason: str
