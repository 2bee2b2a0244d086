"""Output that appears whole or not at all, and never in the place of an input."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from initaudit.errors import InitauditError, UsageError
from initaudit.formats.source import InputFile


def refuse_inputs(targets: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Raise if a target is one of the inputs, under whatever name or link."""
    taken = {_inode(Path(path)) for path in inputs} - {None}
    for target in targets:
        if _inode(target) in taken:
            raise UsageError(f"{target} is part of the input, which is never written to.")


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def copy_input(file: InputFile, target: Path) -> None:
    """Copy a file that must still be as it was when it was indexed."""
    file.require_unchanged()
    shutil.copyfile(file.path, target)
    file.require_unchanged()


@contextmanager
def staged(destination: Path, inputs: Iterable[str | Path]) -> Iterator[Path]:
    """A free path with the destination's name, at which to make a file or a folder.

    When the block ends, that and any files made beside it take their places, all or none.
    If the destination exists, files of the same names are replaced, and a folder's others stay.
    """
    inputs = list(inputs)
    refuse_inputs([destination], inputs)
    place = destination.resolve() if destination.is_dir() else destination
    try:
        with tempfile.TemporaryDirectory(prefix=".initaudit-", dir=place.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new / place.name
            moves = list(_moves(new, place.parent))
            refuse_inputs((target for _, target in moves), inputs)
            taken = [target for _, target in moves if os.path.lexists(target)]
            if taken and not os.path.lexists(place):
                raise UsageError(f"{taken[0]} exists, and {destination} would need its name.")
            _publish(sorted(moves, key=lambda move: move[1] == place), old)
    except OSError as error:
        raise InitauditError(f"{destination} cannot be written: {error.strerror}.") from None


def _moves(folder: Path, into: Path) -> Iterator[tuple[Path, Path]]:
    for source in sorted(folder.iterdir()):
        target = into / source.name
        if source.is_dir() and target.is_dir():
            yield from _moves(source, target)
        elif target.exists() and not (source.is_file() and target.is_file()):
            kind = "folder" if source.is_dir() else "regular file"
            raise UsageError(f"{target} exists, and is not a {kind} as the copy is.")
        else:
            yield source, target


def _publish(moves: list[tuple[Path, Path]], backups: Path) -> None:
    """Rename each source to its target, and undo it all if one fails or is interrupted."""
    if len(moves) == 1:
        moves[0][0].replace(moves[0][1])
        return
    try:
        for number, (source, target) in enumerate(moves):
            if os.path.lexists(target):
                target.replace(backups / str(number))
            source.replace(target)
    except BaseException:
        for number, (source, target) in enumerate(moves):
            if not source.exists():
                target.replace(source)
            if os.path.lexists(backup := backups / str(number)):
                backup.replace(target)
        raise
