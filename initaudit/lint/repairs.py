"""A repair as data. The suggested code and ``--fix`` are both made from it."""

from typing import NamedTuple


class Repair(NamedTuple):
    tensor: str
