"""Holds a benchmark's results, one to a line, against those that are kept in the repository."""

import difflib
from collections.abc import Callable, Collection
from pathlib import Path


def compare(
    record: Path, rerun: Collection[str], lines: list[str], update: bool, gist: Callable = str
) -> int:
    """The exit status: 1 if there is a line whose ``gist`` the record lacks.

    ``lines`` take the place of those whose first word is in ``rerun``.
    """
    before = record.read_text().splitlines()
    now = sorted([*lines, *(line for line in before if line.split()[0] not in rerun)])
    print(*difflib.unified_diff(before, now, "recorded", "now", n=0, lineterm=""), sep="\n")
    if update:
        record.write_text("".join(f"{line}\n" for line in now))
    return int(not update and not {*map(gist, now)} <= {*map(gist, before)})
