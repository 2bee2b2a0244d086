"""Paths as code-hosting sites want them: relative to the repository, with forward slashes."""

from pathlib import Path

from initaudit.report.outcome import Outcome
from initaudit.settings.files import relative


def in_repository(path: str) -> str:
    """Relative to the checkout that holds the working folder, or to that folder if none does."""
    here = Path.cwd()
    root = next((one for one in (here, *here.parents) if (one / ".git").exists()), here)
    return relative(path, root)


def file_of(outcome: Outcome) -> str:
    return in_repository(outcome.file or outcome.result.path)
