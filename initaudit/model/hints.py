"""What the user says about a model, where the model cannot."""

from collections.abc import Iterable
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Structure(StrEnum):
    """How the layers of a plain list, and blocks of one width, are connected."""

    CHAIN = auto()
    RESIDUAL = auto()


class Hints(NamedTuple):
    """Pairs are (layer glob, value); the last that matches wins."""

    #: For layers whose activation the source does not state: "none" or a key of ``ACTIVATIONS``.
    activation: str | None = None
    #: These override the source too.
    activations: tuple[tuple[str, str], ...] = ()
    #: The std that a layer should have, times the square root of its fan-in.
    gains: tuple[tuple[str, float], ...] = ()
    #: The type that training runs in: a key of ``DTYPES``.
    precision: str | None = None
    exact_rank: bool = False
    #: Globs of the tensors that are an initialization, and of those that are trained.
    fresh: tuple[str, ...] = ()
    pretrained: tuple[str, ...] = ()
    structure: Structure | None = None


def matches(name: str, glob: str) -> bool:
    """Whether a glob names this tensor, or a module above it."""
    return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def lookup(name: str, pairs: Iterable[tuple[str, T]]) -> T | None:
    """The value of the last pair whose glob matches."""
    found = [value for glob, value in pairs if matches(name, glob)]
    return found[-1] if found else None
