"""The settings that apply to one model, after files, per-file tables and flags are merged."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from initaudit.lint.findings import Severity
from initaudit.model.hints import Hints


class Recipe(NamedTuple):
    """How the tensors that match a glob are meant to start."""

    glob: str
    #: One of ``initaudit.analysis.schemes.DECLARABLE``.
    scheme: str | None = None
    std: float | None = None
    constant: float | None = None
    zero_rows: tuple[int, ...] = ()


class Settings(NamedTuple):
    """The defaults are those of a project without a settings file."""

    #: None selects every rule.
    select: frozenset[str] | None = None
    ignore: frozenset[str] = frozenset()
    #: Pairs of a layer glob and the rules to leave out there.
    layer_ignores: tuple[tuple[str, frozenset[str]], ...] = ()
    severities: Mapping[str, Severity] = MappingProxyType({})
    #: By rule, then by a key of that rule's ``thresholds``.
    thresholds: Mapping[str, Mapping[str, float]] = MappingProxyType({})
    fail_on: Severity = Severity.WARNING
    hints: Hints = Hints()
    #: For one tensor, later entries override earlier ones.
    recipe: tuple[Recipe, ...] = ()
    #: The decay length of the isometric scheme; None is half the layer's dimension.
    isometric_tau: float | None = None
