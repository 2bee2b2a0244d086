"""What was seen while a model was built: who wrote each tensor, and what went wrong on the way."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple


class Location(NamedTuple):
    """A line of source. ``span`` has the call's first column, last line and end column."""

    path: str
    line: int
    span: tuple[int, int, int] | None = None
    #: The line itself, once a finding points to it.
    text: str = ""

    @property
    def is_installed(self) -> bool:
        """Whether it is a library's, and so not the user's to edit."""
        return "site-packages" in self.path or "dist-packages" in self.path


class Provenance(Enum):
    """Where values come from."""

    #: From generators, constants and formulas alone.
    DRAWN = auto()
    #: From outside the recording, as a checkpoint's do.
    LOADED = auto()
    #: From other tensors, or from a write that was not seen.
    COMPUTED = auto()
    UNWRITTEN = auto()


class Law(NamedTuple):
    """The distribution that values were given, free of sampling noise."""

    mean: float
    std: float
    kurtosis: float

    def __str__(self) -> str:
        if not self.std:
            return f"the constant {self.mean:.3g}"
        return f"a std of {self.std:.3g}" + f" around {self.mean:.3g}" * (abs(self.mean) > self.std)


class Written(NamedTuple):
    """How one tensor came by its values."""

    provenance: Provenance
    #: The line that matters most comes first. Of unwritten memory, the lines that allocated it.
    locations: tuple[Location, ...] = ()
    law: Law | None = None
    #: The first line calls an initializer on the whole tensor, so another call can replace it.
    editable: bool = False
    #: Equal for draws from one state of a generator.
    state: Hashable | None = None
    #: Equal for tensors that come from one call of it.
    draw: int = 0
    #: The share of its values that nothing wrote.
    unwritten: float = 0.0
    #: An earlier key names the same tensor.
    is_alias: bool = False


class Voided(NamedTuple):
    """A write that was meant for a tensor, and is not in it."""

    tensor: str
    locations: tuple[Location, ...]
    law: Law | None
    #: The lines that replaced it, if any did.
    replaced_at: tuple[Location, ...] = ()


class Unmatched(NamedTuple):
    """The keys of one load that found no partner of their name and shape."""

    missing: Sequence[str]
    left_over: Sequence[str]
    locations: tuple[Location, ...] = ()


class Record(NamedTuple):
    """Keys are those of the module's parameters and buffers, saved or not."""

    tensors: Mapping[str, Written]
    #: Inits that landed on a temporary, and those that a blanket init replaced.
    lost: Sequence[Voided] = ()
    undone: Sequence[Voided] = ()
    #: Loaded values that an init replaced.
    redrawn: Sequence[Voided] = ()
    #: The large tensors were given no memory, so only their distributions are known.
    hollow: bool = False
    #: The unwritten tensors for which harmless values stand in, in the run and in the statistics.
    blanks: frozenset[str] = frozenset()
    #: The tensors that the forward pass read; None if the model did not run.
    read: frozenset[str] | None = None

    def without(self, repaired: Collection[str]) -> "Record":
        """As it is once these tensors have been drawn anew."""
        drawn = dict.fromkeys(repaired, Written(Provenance.DRAWN))
        lost, undone = (
            [x for x in found if x.tensor not in drawn] for found in (self.lost, self.undone)
        )
        tensors, blanks = {**self.tensors, **drawn}, self.blanks - drawn.keys()
        return self._replace(tensors=tensors, lost=lost, undone=undone, blanks=blanks)

    def having(self, provenance: Provenance) -> list[str]:
        return [key for key, one in self.tensors.items() if one.provenance is provenance]
