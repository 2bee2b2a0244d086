"""A repair as data. The suggested code and ``--fix`` are both made from it."""

from __future__ import annotations

from typing import Literal, NamedTuple

Action = Literal[
    "rescale",
    "normal",
    "uniform",
    "truncated",
    "orthogonal",
    "delta",
    "isometric",
    "fill",
    "step_sizes",
]
#: Actions that shape a matrix as a whole. Their value is a gain on its singular values.
WHOLE_MATRIX = ("orthogonal", "delta", "isometric")

#: The range of a state-space layer's first step sizes (Gu and Dao 2023).
STEP_SIZES = (1e-3, 1e-1)


class Region(NamedTuple):
    """A slice along one axis."""

    axis: int
    start: int
    stop: int


class Repair(NamedTuple):
    """New values for a tensor, or for a region of it. Several for one tensor apply in order."""

    #: A key of ``Facts.tensors``.
    tensor: str
    action: Action
    #: The std to reach; the constant for "fill"; the gain for ``WHOLE_MATRIX``.
    value: float = 0.0
    #: The factor of "rescale", the groups of "delta", the decay length of "isometric".
    parameter: float = 1.0
    region: Region | None = None
