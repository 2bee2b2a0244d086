"""Finds the rules: the files of ``initaudit.rules``, and those that other packages register."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """A rule module, read once."""

    name: str
    #: The module's docstring: a Markdown page whose first line is the summary.
    page: str
    check: Callable[[Any], Iterable[Any]]
    #: The module's ``THRESHOLDS``: defaults that settings may override.
    thresholds: Mapping[str, float]
    #: The module's ``ORDER``. Root causes run first, so later rules can leave their tensors alone.
    order: int

    @property
    def summary(self) -> str:
        return self.page.partition("\n")[0]


def _rule(name: str, module: ModuleType) -> Rule:
    page = (module.__doc__ or name).strip()
    thresholds = getattr(module, "THRESHOLDS", {})
    return Rule(name, page, module.check, thresholds, getattr(module, "ORDER", 50))


@cache
def all_rules() -> dict[str, Rule]:
    """Every rule by name, in alphabetical order."""
    package = importlib.import_module("initaudit.rules")
    files = sorted(os.listdir(package.__path__[0]))  # noqa: PTH208
    stems = [file[:-3] for file in files if file.endswith(".py") and file[0] not in "_."]
    modules = {stem: importlib.import_module(f"initaudit.rules.{stem}") for stem in stems}
    rules = [_rule(stem.replace("_", "-"), module) for stem, module in modules.items()]
    return {rule.name: rule for rule in rules}
