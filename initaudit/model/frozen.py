"""A base for families of frozen dataclasses that is quick to import."""

from dataclasses import dataclass
from typing import dataclass_transform


@dataclass_transform(frozen_default=True)
class Frozen:
    """Each subclass is a frozen dataclass. Two are equal if their type and fields are."""

    def __init_subclass__(cls) -> None:
        # Each method that a dataclass generates takes long to compile, so most are written here.
        if "__annotations__" in vars(cls):
            dataclass(frozen=True, eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(vars(self).values())}"
