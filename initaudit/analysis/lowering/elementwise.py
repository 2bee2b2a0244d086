"""Fuses each chain of elementwise ops on one tensor into a single function.

The function is then recognized by its values, so every spelling of GELU is found without a pattern.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from initaudit.analysis import activations
from initaudit.analysis.activations import POINTS, Activation, Elementwise, Function
from initaudit.model import ops
from initaudit.model.dtypes import Array
from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Node, Shape
from initaudit.model.ops import Source

#: No activation takes more ops than this; a longer chain is cut into several functions.
LONGEST_CHAIN = 24

BINARY: dict[type[ops.Op], Callable[[Array, Array], Array]] = {
    op: getattr(np, op.__name__.lower())
    for op in (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Power, ops.Maximum, ops.Minimum)
}


class _Chain(NamedTuple):
    """A node as a function of ``root``; a root of None marks a scalar."""

    root: int | None
    function: Function
    #: Equal for chains of the same ops and constants.
    key: object
    length: int = 0
    #: The first activation in it, which names the chain if nothing known matches.
    name: str = ""
    source: Source | None = None


def _itself(x: Array) -> Array:
    return x


class Fuser:
    """Rewrites ``nodes`` in place, one at a time and in order."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._chains: dict[int, _Chain] = {}
        self._known: dict[object, Activation] = {}

    def _operand(self, index: int, cut: bool) -> _Chain:
        node = self._nodes[index]
        if isinstance(node.op, ops.Constant) and not node.op.std:
            value = np.array(node.op.mean)
            return _Chain(None, lambda _: value, float(value))
        fused = isinstance(node.op, Elementwise) and not cut
        return self._chains[index] if fused else _Chain(index, _itself, "x")

    def _chain(self, node: Node, shapes: set[Shape], cut: bool) -> _Chain | None:
        a = self._operand(node.inputs[0], cut)
        if isinstance(node.op, ops.Function):
            name, params = node.op.name, node.op.params
            outer = activations.named(name, params)
            first = a.name or (name if name in ACTIVATIONS else "")
            key, source = (name, params, a.key), a.source or node.op.source
            return _Chain(a.root, lambda x: outer(a.function(x)), key, a.length + 1, first, source)
        b, combine = self._operand(node.inputs[1], cut), BINARY[type(node.op)]
        if None not in (a.root, b.root):
            # x - x can only be one tensor against a rearrangement of itself.
            if a.root != b.root or a.key == b.key != "x" or len(shapes) > 1:
                return None
            if a.key == b.key and not isinstance(node.op, ops.Multiply):
                return None
        return _Chain(
            b.root if a.root is None else a.root,
            lambda x: combine(a.function(x), b.function(x)),
            (type(node.op), a.key, b.key),
            a.length + b.length + 1,
            a.name or b.name,
            a.source or b.source,
        )

    def _activation(self, chain: _Chain, node: Node) -> Activation:
        alone = chain.length == 1 and chain.name not in ("", "hardtanh")
        if alone and isinstance(node.op, ops.Function):
            return activations.named(chain.name, node.op.params)
        if chain.key not in self._known:
            with np.errstate(all="ignore"):
                values = np.broadcast_to(chain.function(POINTS), POINTS.shape)
                self._known[chain.key] = activations.recognize(
                    chain.function, values, chain.name or "other"
                )
        return self._known[chain.key]

    def fuse(self, index: int, shapes: set[Shape]) -> None:
        """Make the node a function of its root, or a constant. ``shapes`` are its operands'."""
        node = self._nodes[index]
        chain = self._chain(node, shapes, cut=False)
        if chain is not None and chain.length > LONGEST_CHAIN:
            chain = self._chain(node, shapes, cut=True)
        if chain is None:
            return
        if chain.root is None:
            with np.errstate(all="ignore"):
                value = float(chain.function(np.zeros(())))
            self._nodes[index] = Node(ops.Constant(value, 0.0))
            return
        self._chains[index] = chain
        op = Elementwise(self._activation(chain, node), chain.source or Source.GRAPH)
        self._nodes[index] = node._replace(op=op, inputs=(chain.root,))
