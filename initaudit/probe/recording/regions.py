"""Which elements of a storage a view covers, and which of them no write has covered yet."""

import math
from typing import NamedTuple

import torch

#: Holes are tracked element by element up to this many, and beyond it by their number alone.
MOST_MASKED = 1 << 27


class Region(NamedTuple):
    """A strided view, in elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Region":
        return cls(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @property
    def size(self) -> int:
        """The number of distinct elements."""
        return math.prod(
            n for n, step in zip(self.shape, self.strides, strict=True) if step or not n
        )

    @property
    def stop(self) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((length - 1) * step for length, step in pairs) + 1

    def may_overlap(self, other: "Region") -> bool:
        return self.offset < other.stop and other.offset < self.stop

    def positions(self, count: int) -> torch.Tensor:
        """Where some of its elements lie, spread evenly along every axis."""
        steps = torch.arange(count, dtype=torch.float64, device="cpu") + 0.5
        found = torch.full((count,), self.offset, device="cpu")
        for axis, (length, step) in enumerate(zip(self.shape, self.strides, strict=True)):
            # Multiples of an irrational number never fall into step with another axis.
            found += (steps * math.exp(axis + 1) % 1 * length).long() * step
        return found

    def holds(self, positions: torch.Tensor) -> torch.Tensor:
        rest = positions - self.offset
        inside = rest >= 0
        for step, length in sorted(zip(self.strides, self.shape, strict=True), reverse=True):
            if step and length > 1:
                inside &= rest // step < length
                rest = rest % step
        return inside & (rest == 0)

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)


class Holes:
    """The elements of a storage that were never written."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._regions: set[Region] = set()
        self._filled: torch.Tensor | None = None

    @property
    def everywhere(self) -> bool:
        return not self._regions and self._filled is None

    def copy(self) -> "Holes":
        made = Holes(self._size)
        made._regions = set(self._regions)
        made._filled = None if self._filled is None else self._filled.clone()
        return made

    def fill(self, region: Region) -> None:
        self._regions.add(region)

    def mask(self) -> torch.Tensor | None:
        """True for each element that was written. A caller may set more. None if too large."""
        if self._filled is None and self._size <= MOST_MASKED:
            self._filled = torch.zeros(self._size, dtype=torch.bool, device="cpu")
        while self._filled is not None and self._regions:
            self._regions.pop().within(self._filled).fill_(True)
        return self._filled

    def share(self, region: Region) -> float:
        """Of the elements of a view."""
        if self.everywhere:
            return 1.0
        if (filled := self.mask()) is not None:
            view = region.within(filled)
            return 1 - int(view.count_nonzero()) / view.numel()
        return max(1 - sum(x.size for x in self._regions if x.may_overlap(region)) / region.size, 0)
