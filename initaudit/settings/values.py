"""Checks single values, typed in a settings file, on the command line or in a call."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from initaudit.errors import UsageError
from initaudit.lint.findings import Severity
from initaudit.lint.registry import all_rules
from initaudit.model.dtypes import DTYPES
from initaudit.model.functions import ACTIVATIONS

_OTHER_NAMES = {"swish": "silu", "linear": "none", "identity": "none", "warn": "warning"}
_OTHER_NAMES |= {f"fp{n}": f"float{n}" for n in (16, 32, 64)}
_OTHER_NAMES |= {"half": "float16", "bf16": "bfloat16"}
_OTHER_NAMES |= {f"kaiming{form}": f"he{form}" for form in ("normal", "uniform")}
_OTHER_NAMES |= {f"glorot{form}": f"xavier{form}" for form in ("normal", "uniform")}
_MOST_CHOICES_LISTED = 20


@contextmanager
def inside(place: str) -> Iterator[None]:
    """Say where a wrong value stands."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def bare(name: str) -> str:
    """A name without what people vary: ``LeakyReLU`` and ``leaky_relu`` are the same."""
    return re.sub(r"[\s_-]", "", name).lower()


def choice(value: Any, known: Iterable[str], kind: str) -> str:
    """The known name that is meant, or an error that suggests the nearest."""
    names = {bare(name): str(name) for name in known}
    typed = bare(text(value))
    if found := names.get(typed) or names.get(_OTHER_NAMES.get(typed, "")):
        return found
    from difflib import get_close_matches

    if nearest := get_close_matches(typed, names, 1) or [n for n in names if typed and typed in n]:
        raise UsageError(f"unknown {kind} {value!r}; did you mean {names[nearest[0]]!r}?")
    listed = f"; choose from {', '.join(names.values())}"
    raise UsageError(
        f"unknown {kind} {value!r}{listed if 0 < len(names) <= _MOST_CHOICES_LISTED else ''}"
    )


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"expected a string, not {value!r}")
    return value.strip()


def listed(value: Any) -> list[Any]:
    """A list, where one item may stand for a list of one."""
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def texts(value: Any) -> tuple[str, ...]:
    return tuple(text(item) for item in listed(value))


def table(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"expected a table, not {value!r}")
    return value


def switch(value: Any) -> bool:
    if str(value).strip().lower() not in ("true", "false"):
        raise UsageError(f"expected true or false, not {value!r}")
    return str(value).strip().lower() == "true"


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"expected a number such as 0.02, not {value!r}")


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise UsageError(f"expected a number above zero, not {value!r}")
    return number(value)


def indices(value: Any) -> tuple[int, ...]:
    found = [number(item) for item in listed(value)]
    if not all(item.is_integer() for item in found):
        raise UsageError(f"expected whole numbers, not {value!r}")
    return tuple(map(int, found))


def rule(value: Any) -> str:
    return choice(value, all_rules(), "rule")


def rules(value: Any) -> frozenset[str]:
    """Rule names, from a list or separated by commas; ``*`` or ``all`` stands for every rule."""
    names = [name for item in texts(value) for name in re.split(r"[,;\s]+", item) if name]
    named = frozenset(rule(name) for name in names if bare(name) not in ("*", "all"))
    return frozenset(all_rules()) if {"*", "all"} & set(map(bare, names)) else named


def severity(value: Any) -> Severity:
    if isinstance(value, Severity):
        return value
    return Severity[choice(value, map(str, Severity), "severity").upper()]


def activation(value: Any) -> str:
    name = text(value).removesuffix("()").rpartition(".")[2]  # nn.ReLU() and F.relu too
    return choice(name or value, ["none", *ACTIVATIONS], "activation")


def precision(value: Any) -> str:
    return choice(text(value).removeprefix("torch.").removesuffix("-mixed"), DTYPES, "precision")


def declared_scheme(value: Any) -> str:
    from initaudit.analysis.schemes import DECLARABLE

    return choice(value, DECLARABLE, "scheme")
