"""Finds the rules: the files of ``initaudit.rules``, and those that other packages register."""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from initaudit.errors import UsageError
from initaudit.lint.findings import Explains

ENTRY_POINT_GROUP = "initaudit.rules"


class Rule(NamedTuple):
    """A rule module, read once."""

    name: str
    #: The module's docstring: a Markdown page whose first line is the summary.
    page: str
    check: Callable[[Any], Iterable[Any]]
    #: The module's ``THRESHOLDS``: defaults that settings may override.
    thresholds: Mapping[str, float]
    #: The module's ``EXPLAINS``, which decides only what is shown of findings with one cause.
    explains: Explains
    #: The module's ``NEEDS_VALUES``: it finds what a tensor's distribution does not show.
    needs_values: bool = False

    @property
    def summary(self) -> str:
        return self.page.partition("\n")[0]

    @property
    def manual(self) -> str:
        """The page under the rule's name, with the thresholds that settings may change."""
        parts = [f"# {self.name}", self.page]
        if self.thresholds:
            limits = (f"{key.replace('_', '-')} = {to:g}" for key, to in self.thresholds.items())
            table = "\n".join([f"[tool.initaudit.thresholds.{self.name}]", *limits])
            parts += ["## Thresholds", f"```toml\n{table}\n```"]
        return "\n\n".join(parts)


def _rule(name: str, module: ModuleType) -> Rule:
    page = (module.__doc__ or name).strip()
    thresholds = getattr(module, "THRESHOLDS", {})
    explains = getattr(module, "EXPLAINS", Explains.MEASURE)
    return Rule(
        name, page, module.check, thresholds, explains, getattr(module, "NEEDS_VALUES", False)
    )


@cache
def built_in_rules() -> dict[str, Rule]:
    """The rules that ship with initaudit, by name."""
    package = importlib.import_module("initaudit.rules")
    files = sorted(os.listdir(package.__path__[0]))  # noqa: PTH208
    stems = [file[:-3] for file in files if file.endswith(".py") and file[0] not in "_."]
    modules = {stem: importlib.import_module(f"initaudit.rules.{stem}") for stem in stems}
    rules = [_rule(stem.replace("_", "-"), module) for stem, module in modules.items()]
    return {rule.name: rule for rule in rules}


@cache
def all_rules() -> dict[str, Rule]:
    """Every rule, by name, in alphabetical order."""
    from importlib.metadata import entry_points

    rules = dict(built_in_rules())
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        name = entry.name.replace("_", "-")
        if name in rules:
            raise UsageError(f"{entry.value} registers the rule {name!r}, but that name is taken")
        try:
            rules[name] = _rule(name, entry.load())
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(
                f"the rule {name!r} of {entry.value} does not load: {cause}"
            ) from error
    return dict(sorted(rules.items()))
