"""Finds the experts that are alike, so that the graph needs only one of them."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from initaudit.model.adapters import named_adapters
from initaudit.model.tensor import Tensor
from initaudit.rebuild import names

#: So many experts of each mixture stay in the graph in any case, which keeps it a list of them.
KEPT = 4
#: A mixture with fewer is not worth folding.
FEWEST = 16

_MEMBER = re.compile(r"(.*?experts)\.(\d{1,9})\.", re.IGNORECASE)

#: An expert's path, and its keys in the order of their names.
Expert = tuple[str, list[str]]


class Repeats(NamedTuple):
    """Rows of like experts. The first of a row stands for the rest."""

    rows: list[list[Expert]]

    def split(self, likeness: Callable[[str, str], Hashable]) -> "Repeats":
        """Rows in which each key has one ``likeness`` to its counterpart in the present first."""
        rows: dict[Hashable, list[Expert]] = {}
        for row in self.rows:
            first, own = row[0]
            for expert in row:
                rows.setdefault((first, *map(likeness, expert[1], own)), []).append(expert)
        return Repeats([*rows.values()])

    @property
    def twins(self) -> dict[str, list[str]]:
        """For each key in the graph, those that it stands for."""
        columns = (zip(*(keys for _, keys in row), strict=True) for row in self.rows)
        return {first: others for keys in columns for first, *others in keys}

    @property
    def counts(self) -> dict[str, int]:
        """By path, how many experts each stands for. It is 0 for those that are left out."""
        return {x[0]: len(row) * (x is row[0]) for row in self.rows for x in row}


def _mixtures(tensors: Mapping[str, Tensor]) -> Iterator[list[Expert]]:
    found: dict[str, dict[str, list[str]]] = {}
    for key in tensors:
        if match := _MEMBER.match(key):
            found.setdefault(match[1], {}).setdefault(match[2], []).append(key)
    for path, members in found.items():
        if len(members) >= FEWEST and names.word(path.rpartition(".")[2]) in names.EXPERTS:
            numbers = sorted(members, key=int)[KEPT - 1 :]
            yield [(f"{path}.{number}", sorted(members[number])) for number in numbers]


def repeats_of(tensors: Mapping[str, Tensor]) -> Repeats:
    """By names and shapes alone. Each adapter is judged beside its own layer, so none is folded."""
    rows: dict[Hashable, list[Expert]] = {}
    mixtures = [*_mixtures(tensors)]
    for index, mixture in enumerate(() if mixtures and named_adapters(tensors) else mixtures):
        for path, keys in mixture:
            layout = [(key[len(path) :], tensors[key].shape) for key in keys]
            rows.setdefault((index, *layout), []).append((path, keys))
    return Repeats([*rows.values()])


def is_left_out(path: str, counts: Mapping[str, int]) -> bool:
    """Whether a module lies in an expert that another stands for."""
    match = _MEMBER.match(f"{path}.")
    return match is not None and counts.get(match[0][:-1]) == 0
