"""Watches a run's discrete choices: the model's own index tables, and what routers pick."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from initaudit.formats.aten.builder import Value
from initaudit.model.measurements import BadIndex, Choice
from initaudit.probe.tensors import is_dense

#: With fewer decisions than this, chance alone may pick one option for nearly all.
FEWEST_DECISIONS = 32
_PICKING = ("topk", "argmax", "argmin")


def _lookup(name: str, args: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor, int] | None:
    """The table, the index and the axis, if the op looks values up by one tensor."""
    places = {"getitem": (0, 1), "embedding": (0, 1), "index_select": (0, 2), "gather": (0, 2)}
    if name not in places or len(args) <= max(places[name]):
        return None
    table, index = (args[place] for place in places[name])
    axis = args[1] if places[name] == (0, 2) else 0
    tensors = isinstance(table, torch.Tensor) and isinstance(index, torch.Tensor)
    counts = tensors and index.dtype in (torch.int64, torch.int32) and isinstance(axis, int)
    return (
        (table, index, axis)
        if counts and is_dense(table) and is_dense(index) and table.ndim
        else None
    )


class Choices:
    """``tables`` has the names of the model's integer tensors, by their id in the run."""

    def __init__(self) -> None:
        self.tables: Mapping[int, str] = {}
        self.bad: dict[str, BadIndex] = {}
        self._picks: list[tuple[str, int, torch.Tensor, Value]] = []
        self._used: set[int] = set()

    def _name(self, tensor: torch.Tensor) -> str | None:
        return self.tables.get(id(tensor)) or self.tables.get(id(tensor._base))

    def checked(
        self, name: str, args: Sequence[Any], varying: Sequence[torch.Tensor]
    ) -> Sequence[Any]:
        """The arguments, with an index of the model's own brought into range."""
        if not self.tables or (lookup := _lookup(name, args)) is None:
            return args
        table, index, axis = lookup
        is_routed = any(index is x for x in varying) and name != "gather" and len(table) > 1
        if (key := self._name(table)) and is_routed and bool(table.min() == table.max()):
            self.bad[key] = BadIndex(key, int(table.max()), None)
        length = table.shape[axis]
        if (key := self._name(index)) and not -length <= index.min() <= index.max() < length:
            self.bad[key] = BadIndex(key, int(index.flatten()[index.abs().argmax()]), length)
            return [index % length if item is index else item for item in args]
        return args

    def read(self, values: Sequence[Value]) -> None:
        if self._picks:
            self._used.update(
                id(value) for value in values if any(value is x[3] for x in self._picks[-4:])
            )

    def picked(
        self, module: str, name: str, scores: torch.Tensor, picks: torch.Tensor, value: Value
    ) -> None:
        """``picks`` is the integer result of an op on scores that depend on the input."""
        if name not in _PICKING or scores.ndim < 2 or not (is_dense(picks) and picks.ndim):
            return
        rows = scores.numel() // scores.shape[-1]
        along_last = picks.shape[: scores.ndim - 1] == scores.shape[:-1]
        if along_last and rows >= FEWEST_DECISIONS and 2 * picks.numel() <= scores.numel():
            self._picks.append(
                (module, scores.shape[-1], picks.detach().reshape(rows, -1).clone(), value)
            )

    def made(self) -> list[Choice]:
        """Those that the model went on to use."""
        found = []
        for module, options, picks, value in self._picks:
            if id(value) in self._used:
                counts = picks.flatten().bincount().sort(descending=True).values.double()
                spread = float(counts.sum() ** 2 / counts.square().sum())
                found.append(Choice(module, options, len(picks), picks.shape[1], spread))
        return found
