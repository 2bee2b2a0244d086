"""Finds and reads ``initaudit.toml`` and ``[tool.initaudit]``. Nothing here imports user code."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any

from initaudit.errors import UsageError
from initaudit.lint.settings import Settings
from initaudit.settings import values
from initaudit.settings.tables import MODEL_KEYS, Options, Parsers, parse, rules_by_glob, updated

FILE_NAMES = ("initaudit.toml", ".initaudit.toml", "pyproject.toml")


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: a ``models`` that points to a disk elsewhere is in the project."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def relative(path: str | os.PathLike[str], root: Path) -> str:
    """A path as every machine spells it."""
    whole = absolute(path)
    if not whole.is_relative_to(root):  # perhaps only one of them was reached through a link
        whole, root = whole.parent.resolve() / whole.name, root.resolve()
    try:
        return Path(os.path.relpath(whole, root)).as_posix()
    except ValueError:  # it is on another Windows drive
        return whole.as_posix()


def read_text(path: Path) -> str:
    """A file that a person wrote or edited."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}") from None


def _path(value: Any) -> str:
    return values.text(value).replace("\\", "/")


def _entries(value: Any, required: str, parsers: Parsers) -> list[Options]:
    found = []
    for entry in values.listed(value):
        options = parse({required: entry} if isinstance(entry, str) else entry, parsers)
        if required not in options:
            raise UsageError(f"each entry needs the key {required!r}")
        found.append(options)
    return found


_DECLARED_MODEL_KEYS: Parsers = {
    "model": values.text,
    "input": values.texts,
    "weights": _path,
    "probe": values.switch,
    **MODEL_KEYS,
}
_FILE_KEYS: Parsers = {
    **MODEL_KEYS,
    "baseline": _path,
    "exclude": values.texts,
    "per-file-ignores": rules_by_glob,
    "overrides": lambda value: _entries(value, "files", {"files": values.texts, **MODEL_KEYS}),
    "models": lambda value: _entries(value, "model", _DECLARED_MODEL_KEYS),
}


class Project:
    """One settings file, or the defaults if ``file`` is None."""

    def __init__(self, file: Path | None, options: Options) -> None:
        self.file = file
        self.root = absolute(file).parent if file else Path()
        self._options = options
        #: The entries of ``models``. Their code is only ever imported on request.
        self.models: list[Options] = options.get("models", [])
        self.baseline = self.root / options["baseline"] if "baseline" in options else None

    def _matches(self, path: Path | None, globs: Iterable[str]) -> bool:
        """As in .gitignore, a glob may name a folder, and one without a slash matches anywhere."""
        if path is None:
            return False
        for typed in globs:
            name = relative(path, self.root)
            glob = _path(typed).rstrip("/")
            anchored = glob.removeprefix("./").lstrip("/")
            forms = {anchored, anchored.replace("**/", ""), glob if "/" in glob else f"*/{glob}"}
            if any(fnmatchcase(name, form) or fnmatchcase(name, f"{form}/*") for form in forms):
                return True
        return False

    def excludes(self, path: Path) -> bool:
        return self._matches(path, self._options.get("exclude", ()))

    def settings(self, path: Path | None, model: str | None, arguments: Options) -> Settings:
        """For the weights at ``path`` and the code ``model``; the caller's ``arguments`` win."""
        overrides = self._options.get("overrides", ())
        ignores = self._options.get("per-file-ignores", ())
        tables = [
            self._options,
            *(entry for entry in overrides if self._matches(path, entry["files"])),
            *(entry for entry in self.models if self._declares(entry, path, model)),
            arguments,
            *({"ignore": rules} for glob, rules in ignores if self._matches(path, [glob])),
        ]
        return reduce(updated, tables, Settings())

    def _declares(self, entry: Options, path: Path | None, model: str | None) -> bool:
        weights = absolute(self.root / entry["weights"]) if "weights" in entry else None
        return entry["model"] == model and weights in (None, path and absolute(path))


def _section(table: Any, name: str) -> Any:
    return next((to for key, to in values.table(table).items() if values.bare(key) == name), None)


def _read(file: Path) -> Project | None:
    """None for a ``pyproject.toml`` without our table."""
    with values.inside(str(file)):
        text, shared = read_text(file), file.name == "pyproject.toml"
        if shared and not re.search("init.?audit", text, re.IGNORECASE):
            return None
        import tomllib

        try:
            whole = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"not valid TOML: {error}") from None
        # People copy the table between the two kinds of file, with its heading.
        table = _section(_section(whole, "tool") or {}, "initaudit")
        table = _section(whole, "initaudit") if table is None else table
        if table is None and shared:
            return None
        if table is not None and not shared:
            rest = {k: v for k, v in whole.items() if values.bare(k) not in ("tool", "initaudit")}
            table = {**rest, **values.table(table)}
        return Project(file, parse(whole if table is None else table, _FILE_KEYS))


class Projects:
    """Finds the settings for each model of one run, and reads each file once.

    ``config`` is a settings file to use everywhere, True to search, or False for the defaults.
    """

    def __init__(self, config: str | os.PathLike[str] | bool = True) -> None:
        self._defaults = Project(None, {})
        self._by_folder: dict[Path, Project | None] = {}
        self._fixed = None if config is True else self._defaults
        if not isinstance(config, bool):
            self._fixed = _read(Path(config))
            if self._fixed is None:
                raise UsageError(f"{config}: it has no [tool.initaudit] table")

    def nearest(self, path: Path | None = None) -> Project:
        """The nearest settings at or above ``path``, else those of the working folder."""
        own = self._fixed or (self._search(absolute(path)) if path else None)
        return own or self._search(Path.cwd()) or self._defaults

    def _search(self, folder: Path) -> Project | None:
        if folder not in self._by_folder:
            files = filter(os.path.isfile, (folder / name for name in FILE_NAMES))
            own = next(filter(None, map(_read, files)), None)
            at_top = folder == folder.parent
            self._by_folder[folder] = own if own or at_top else self._search(folder.parent)
        return self._by_folder[folder]
