"""What ``--model`` names: ``MODULE:CALLABLE(literal arguments)``, or a config. Needs no torch."""

import ast
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from initaudit.errors import UsageError
from initaudit.formats.search import Folder, is_index, search
from initaudit.formats.sharded import CONFIG

#: The module is as short as it can be, since a colon may be part of a path or of an argument.
_FORM = re.compile(r"\s*(.+?)\s*:\s*([\w.]+)\s*(\(.*\))?\s*", re.DOTALL)


class CodeName(NamedTuple):
    module: str
    attribute: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def literal(node: ast.expr | str, given: str) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        shown = node if isinstance(node, str) else ast.unparse(node)
        raise UsageError(
            f"{given}: {shown} is no literal, such as 64, 'relu' or (1, 2); code is not evaluated"
        ) from None


def parse(code: str) -> CodeName:
    wrong = UsageError(
        f"--model {code!r} is not MODULE:CALLABLE, as in 'models.net:build(width=64)'"
    )
    if not (parts := _FORM.fullmatch(code)):
        raise wrong
    try:
        call = ast.parse(f"f{parts[3] or '()'}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise wrong from None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise wrong
    if not all(keyword.arg for keyword in call.keywords):
        raise wrong
    args = tuple(literal(node, "--model") for node in call.args)
    kwargs = {str(keyword.arg): literal(keyword.value, "--model") for keyword in call.keywords}
    return CodeName(parts[1], parts[2], args, kwargs)


def parse_sweep(text: str) -> tuple[str, list[float]]:
    """The argument's name, and its values in rising order."""
    name, _, listed = (part.strip() for part in text.partition("="))
    values = [literal(part.strip(), "--sweep") for part in listed.split(",") if part.strip()]
    positive = all(type(value) in (int, float) and 0 < value < math.inf for value in values)
    if not (name.isidentifier() and positive and len(set(values)) > 1):
        raise UsageError(
            f"--sweep {text!r} is not a name and two or more sizes, as in width=64,256"
        )
    return name, sorted(set(values))


def config_at(path: Path) -> Path | None:
    """The config that a path names: a JSON file, or a folder with a config and no weights."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where it may not look
        return path / CONFIG if CONFIG in Folder(path).names and not any(search(path)) else None
    is_config = path.suffix.lower() == ".json" and not is_index(path.name)
    return path if is_config else None
