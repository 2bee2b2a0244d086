"""What is known about an ONNX value while the graph is walked."""

from __future__ import annotations

import math
import zlib
from typing import TYPE_CHECKING, NamedTuple

from initaudit.model.dtypes import Array

if TYPE_CHECKING:
    from initaudit.formats.onnx.tensors import Stored
    from initaudit.formats.onnx.wire import Message

Shape = tuple[int, ...]

#: A length that is only known at run time is a stand-in number far above this. It then takes part
#: in ordinary arithmetic, and cancels where it should: (batch, tokens, 768) reshaped to
#: (batch, tokens, 12, -1) gives a head size of 64.
UNKNOWN_FROM = 1 << 31
#: The most values that are evaluated ahead of time.
MAX_FOLDED = 1024


def stand_in(name: object) -> int:
    """The number that stands for a named unknown length."""
    return (1 << 44) + (zlib.crc32(repr(name).encode()) << 12)


def known(length: int) -> bool:
    """Whether a length is real, and not made from a stand-in."""
    return 0 <= length < UNKNOWN_FROM


def known_shape(shape: Shape | None) -> Shape | None:
    """The shape, if all its lengths are real."""
    return shape if shape is not None and all(map(known, shape)) else None


def known_size(shape: Shape | None) -> int | None:
    """The product of the lengths, if all are real."""
    return None if (shape := known_shape(shape)) is None else math.prod(shape)


class Site(NamedTuple):
    """One input of one node of the file."""

    node: Message
    slot: int


class Value:
    """An edge of the ONNX graph. It gets a node of ours only when an op needs it as data."""

    __slots__ = ("alias", "array", "dynamic", "integer", "node", "shape", "site", "stored")

    def __init__(
        self,
        shape: Shape | None = None,
        *,
        node: int | None = None,
        integer: bool = False,
        dynamic: bool = False,
        array: Array | None = None,
        stored: Stored | None = None,
    ) -> None:
        self.shape = shape
        self.node = node
        self.integer = integer
        #: Whether it depends on the values of the model's inputs.
        self.dynamic = dynamic
        #: The values, as float64, of shape arithmetic and other small constants.
        self.array = array
        self.stored = stored
        #: The ``Identity`` node that gave a stored tensor another name.
        self.alias: Message | None = None
        #: The call that passed a stored tensor to a local function.
        self.site: Site | None = None

    @property
    def name(self) -> str:
        """The name under which it is stored, or empty if it is computed."""
        if self.alias:
            return str(self.alias["output"][0])
        return self.stored.name if self.stored else ""

    def passed_on(self) -> Value:
        """The same stored tensor, so that the way it took can be noted."""
        copy = Value(self.shape, integer=self.integer, array=self.array, stored=self.stored)
        copy.alias, copy.site = self.alias, self.site
        return copy
