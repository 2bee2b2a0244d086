"""The signal between two modules, with the activation that may still be applied to it."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from initaudit.model.ops import Function
from initaudit.rebuild.tree import Unit


class Support(IntEnum):
    """Why an activation is expected after a layer."""

    #: Most layers have one.
    USUAL = 0
    #: A custom module ended here, and its code may have called one.
    HIDDEN = 1
    #: A parameterless module of an unknown class stood here.
    SLOT = 2
    #: That module is named as an activation.
    NAMED = 3


class Signal(NamedTuple):
    """A node of the graph so far, and what is known of its values."""

    node: int
    width: int
    #: The activation that comes before the next layer and after any norms, unless it is ruled out.
    pending: Function | None = None
    support: Support = Support.USUAL
    #: The layer or norm whose direct output it is.
    last: Unit | None = None
    #: Whether that layer is a convolution with one input channel for each group.
    depthwise: bool = False
    #: It has the positions of a convolution's output.
    grid: bool = False

    def without_activation(self) -> Signal:
        return self._replace(pending=None, support=Support.USUAL)

    def supported_by(self, support: Support) -> Signal:
        return self._replace(support=max(support, self.support)) if self.pending else self
