"""The op graph that every source is translated into, and the emitter that builds it.

A front end translates op by op and recognizes nothing: a GELU or an RMSNorm that is spelled as
several ops stays so. ``initaudit.analysis.lowering`` finds those patterns, once for all sources.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from initaudit.model import ops
from initaudit.model.ops import Op

Shape = tuple[int, ...]

#: Taps along one axis that are counted for a kernel's coverage. Longer kernels are rare.
MOST_TAPS = 64


class InvalidOpError(ValueError):
    """A file gives an op settings that no runtime would take."""


class Node(NamedTuple):
    """One op with one output. ``module`` is the dotted path of the module that ran it."""

    op: Op
    inputs: tuple[int, ...] = ()
    module: str = ""
    shape: Shape | None = None


class Graph(NamedTuple):
    """Nodes in topological order, and those that the model returns. A node's id is its index."""

    nodes: Sequence[Node]
    outputs: Sequence[int]


class Window(NamedTuple):
    """How a convolution's kernel slides, with one entry for each spatial axis."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def coverage(self, sides: Shape) -> float:
        """The share of taps that fall inside an input with these sides."""
        share = 1.0
        for side, kernel, stride, padding, dilation in zip(sides, *self, strict=True):
            places = (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            firsts = [tap * dilation - padding for tap in range(min(kernel, MOST_TAPS))]
            inside = sum(
                max(min((side - 1 - first) // stride + 1, places) - max(-(first // stride), 0), 0)
                for first in firsts
            )
            share *= inside / max(places * len(firsts), 1) or 1.0
        return share


class Emitter:
    """Appends nodes and returns their ids. With a ``parent`` it appends to that one's graph."""

    def __init__(self, parent: Emitter | None = None, module: str = "") -> None:
        self.nodes: list[Node] = parent.nodes if parent else []
        self._stored: dict[str, int] = parent._stored if parent else {}
        #: The path that new nodes are given.
        self.module = module

    def add(self, op: Op, *inputs: int, shape: Shape | None = None) -> int:
        """``shape`` is that of the output, if all of it is known."""
        self.nodes.append(Node(op, inputs, self.module, shape))
        return len(self.nodes) - 1

    def elementwise(self, op: Op, x: int, *others: int) -> int:
        """An op whose output has the shape of ``x``."""
        return self.add(op, x, *others, shape=self.nodes[x].shape)

    def stored(self, name: str, shape: Shape | None) -> int:
        if name not in self._stored:
            self._stored[name] = self.add(ops.Stored(name), shape=shape)
        return self._stored[name]

    def number(self, value: float) -> int:
        return self.add(ops.Constant(float(value), 0.0), shape=())

    def scaled(self, x: int, factor: float) -> int:
        return x if factor == 1 else self.elementwise(ops.Multiply(), x, self.number(factor))

    def affine(self, x: int, gain: int | None = None, shift: int | None = None) -> int:
        """A norm's gain and shift, or a layer's bias."""
        if gain is not None:
            x = self.elementwise(ops.Multiply(), x, gain)
        return x if shift is None else self.elementwise(ops.Add(), x, shift)

    def function(self, name: str, x: int, *params: float) -> int:
        return self.elementwise(ops.Function(name, tuple(map(float, params))), x)

    def clamp(self, x: int, low: float, high: float) -> int:
        """Exporters write float32's largest value for no upper bound."""
        if low == 0 and (high == 6 or high > 1e30):
            return self.function("relu6" if high == 6 else "relu", x)
        return self.function("hardtanh", x, low, high)

    def pieces(self, x: int, widths: Sequence[int], axis: int = -1) -> list[int]:
        """``x`` cut into consecutive slices."""
        whole, found = self.nodes[x].shape, []
        for width, stop in zip(widths, accumulate(widths), strict=True):
            shape = whole and (*whole[:axis], width, *whole[axis:][1:])
            found.append(self.add(ops.Slice(axis, (stop - width, stop)), x, shape=shape))
        return found

    def concat(self, parts: Sequence[int], shape: Shape | None) -> int:
        sizes = tuple(math.prod(self.nodes[part].shape or (0,)) for part in parts)
        return self.add(ops.Concat(sizes if all(sizes) else None), *parts, shape=shape)


def convolution(
    window: Window, groups: int, transposed: bool, sides: Shape | None, folded_norm: bool = False
) -> ops.Conv:
    """The op for a kernel on an input with these spatial ``sides``, where they are known."""
    counts = (groups, *window.stride, *window.dilation)
    if not all(type(n) is int and n < 1 << 63 for n in (*counts, *window.padding)):
        raise InvalidOpError("its groups, strides, padding or dilations are no whole numbers")
    if min(counts) < 1:
        raise InvalidOpError("its groups, strides or dilations are not positive")
    if len(set(map(len, window))) > 1:
        raise InvalidOpError("its kernel, strides or dilations do not fit its weight")
    padded = sides and len(sides) == len(window.kernel) and any(window.padding) and not transposed
    coverage = window.coverage(sides) if sides and padded else 1.0
    return ops.Conv(folded_norm, groups, math.prod(window.stride), transposed, coverage)
