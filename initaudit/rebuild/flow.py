"""The signal between two modules, with the activation that may still be applied to it."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from initaudit.rebuild.tree import Unit


class Function(NamedTuple):
    """An activation, and how it is known."""

    name: str
    source: str
    params: tuple[float, ...] = ()


class Evidence(IntEnum):
    """Why an activation is expected after a layer."""

    #: Most layers have one.
    HABIT = 0
    #: A custom module ended here, and its code may have called one.
    HIDDEN = 1
    #: A parameterless module of an unknown class stood here.
    SLOT = 2
    #: That module is named as an activation.
    NAMED = 3


class Flow(NamedTuple):
    """A node of the graph so far, and what is known of its values."""

    node: int
    width: int
    #: Applied before the next layer, unless something rules it out. It waits past norms.
    due: Function | None = None
    evidence: Evidence = Evidence.HABIT
    #: The layer or norm whose direct output this is.
    last: Unit | None = None
    #: The node of the layer that ``due`` belongs to.
    layer: int | None = None
    #: It has the positions of a convolution's output.
    grid: bool = False

    def settled(self) -> Flow:
        """With no activation to come."""
        return self._replace(due=None, evidence=Evidence.HABIT)

    def backed_by(self, evidence: Evidence) -> Flow:
        return self._replace(evidence=max(evidence, self.evidence)) if self.due else self
