"""Fuses each chain of elementwise ops on one tensor into a single function.

The function is then recognized by its values, so every spelling of GELU is found without a pattern.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from initaudit.analysis.activations import POINTS, Activation, Function, named, recognize
from initaudit.model.dtypes import Array
from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Node, Op

#: No activation takes more ops than this; a longer chain is cut into several functions.
LONGEST_CHAIN = 24

BINARY: dict[Op, Callable[[Array, Array], Array]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.POWER: np.power,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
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
    source: str = ""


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
        if node.op is Op.CONSTANT and "value" in node.attrs:
            value = np.array(float(node.attrs["value"]))
            return _Chain(None, lambda _: value, float(value))
        fused = node.op is Op.FUNCTION and not cut
        return self._chains[index] if fused else _Chain(index, _itself, "x")

    def _chain(self, node: Node, cut: bool) -> _Chain | None:
        a = self._operand(node.inputs[0], cut)
        if node.op is Op.FUNCTION:
            name, params = node.attrs["name"], tuple(node.attrs.get("params", ()))
            outer = named(name, params)
            return _Chain(
                a.root,
                lambda x: outer(a.function(x)),
                (name, params, a.key),
                a.length + 1,
                a.name or (name if name in ACTIVATIONS else ""),
                a.source or node.attrs.get("source", ""),
            )
        b, combine = self._operand(node.inputs[1], cut), BINARY[node.op]
        if None not in (a.root, b.root):
            left, right = node.attrs["shapes"]
            # x - x can only be one tensor against a rearrangement of itself.
            if a.root != b.root or a.key == b.key != "x" or (left and right and left != right):
                return None
            if a.key == b.key and node.op is not Op.MULTIPLY:
                return None
        return _Chain(
            b.root if a.root is None else a.root,
            lambda x: combine(a.function(x), b.function(x)),
            (node.op, a.key, b.key),
            a.length + b.length + 1,
            a.name or b.name,
            a.source or b.source,
        )

    def _activation(self, chain: _Chain, node: Node) -> Activation:
        if node.op is Op.FUNCTION and chain.length == 1 and chain.name not in ("", "hardtanh"):
            return named(chain.name, tuple(node.attrs.get("params", ())))
        if chain.key not in self._known:
            with np.errstate(all="ignore"):
                values = np.broadcast_to(chain.function(POINTS), POINTS.shape)
                self._known[chain.key] = recognize(chain.function, values, chain.name or "other")
        return self._known[chain.key]

    def fuse(self, index: int) -> None:
        """Make the node a ``FUNCTION`` of its root, or a ``CONSTANT``, if it is one."""
        node = self._nodes[index]
        if node.op is not Op.FUNCTION and node.op not in BINARY:
            return
        chain = self._chain(node, cut=False)
        if chain is not None and chain.length > LONGEST_CHAIN:
            chain = self._chain(node, cut=True)
        if chain is None:
            return
        if chain.root is None:
            with np.errstate(all="ignore"):
                value = float(chain.function(np.zeros(())))
            self._nodes[index] = Node(Op.CONSTANT, (), {"value": value})
            return
        self._chains[index] = chain
        attrs = {"activation": self._activation(chain, node), "source": chain.source or "graph"}
        self._nodes[index] = Node(Op.FUNCTION, (chain.root,), attrs, node.module, node.shape)
