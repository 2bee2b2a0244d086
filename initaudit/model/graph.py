"""The op graph that every source is translated into.

A reader translates op by op and recognizes nothing: a bias is an ``ADD`` after its layer, a norm's
gain is a ``MUL`` after the ``NORM``, and a GELU or an RMSNorm that is spelled as several ops stays
so. ``initaudit.analysis.lowering`` finds those patterns, once for all sources.

Nodes are in topological order, each has one output, and a node's id is its index. Shape
arithmetic and other integer or boolean work is left out: such a value is a ``CONSTANT``, or, if
it depends on the input, one ``INDEX`` node.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any


class Op(Enum):
    """Op kinds, each with its (inputs) and attributes. Bracketed ones may be missing."""

    #: () [integer: bool], [mean, std: float, of the example; else 0 and 1].
    INPUT = auto()
    #: () name: a key of ``Model.tensors``.
    TENSOR = auto()
    #: () [value: float, if all elements are equal], else [mean, std] of its finite elements.
    CONSTANT = auto()
    #: (*sources) An integer or boolean value: token ids, a comparison, an argmax.
    INDEX = auto()

    #: (x, weight) The weight is (out, in).
    LINEAR = auto()
    #: (a, b) Either side may be a weight, so ``x @ w`` reads it as (in, out). [inner: int].
    MATMUL = auto()
    #: (x, weight) groups: int, stride, padding, dilation: tuples, [transposed: bool],
    #: [folded_norm: bool, if an exporter merged a batch norm into the weight].
    CONV = auto()
    #: (ids, table) [padding_idx: int].
    EMBEDDING = auto()
    #: (x, input weight, hidden weight, *biases) One layer. cell: "lstm", "gru", "tanh" or "relu";
    #: gates: their stored order, such as "ifgo" (torch), "iofg" (ONNX), "rzn", "zrn" or "h".
    #: A weight may stack directions on a first axis. Every output of the layer is this node.
    RECURRENT = auto()
    #: (query, key, value) [scale: float, else 1/sqrt(head_size)], [head_size, tokens: int].
    ATTENTION = auto()

    #: (x) Without gain or shift. kind: "batch", "instance", "group", "layer", "rms" or "l2";
    #: [eps: float], [size: int, values per statistic].
    NORM = auto()
    #: (x) name: a key of ``initaudit.model.functions.FUNCTIONS``, [params: tuple of floats].
    FUNCTION = auto()
    #: (a, b), with broadcasting. A scalar operand is a ``CONSTANT``.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    #: (x) kind: "mean", "sum", "max", "variance", "std" or "l2"; [size: int, values per result].
    REDUCE = auto()
    #: (x) Over positions. kind: "mean" or "max"; [size: int, missing if global and unknown].
    POOL = auto()
    #: (x) [size: int], [log: bool].
    SOFTMAX = auto()
    #: (x) p: float.
    DROPOUT = auto()

    #: (x) Values are kept and only moved: reshape, cast, expand, pad, gather, resize, roll.
    #: [shuffle: int, the channels that a pixel shuffle spreads over neighbouring positions].
    MOVE = auto()
    #: (x) [perm: tuple, else the axes are reversed].
    TRANSPOSE = auto()
    #: (x) One piece of a split, chunk, unbind or slice. [axis, start, stop: int], [pieces: int].
    SLICE = auto()
    #: (*parts) Concatenated or stacked.
    CONCAT = auto()
    #: (*choices) Each element comes from one of them: where, masked_fill, scatter, if.
    #: The condition is left out.
    SELECT = auto()
    #: (*inputs) name: the source's own name for an op that has no translation.
    OPAQUE = auto()


class Node:
    """One op. ``module`` is the dotted path of the module that ran it, or empty."""

    __slots__ = ("attrs", "inputs", "module", "op", "shape")

    def __init__(
        self,
        op: Op,
        inputs: tuple[int, ...],
        attrs: dict[str, Any],
        module: str = "",
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.module = module
        self.shape = shape

    def __repr__(self) -> str:
        return f"{self.op.name}{self.inputs} {self.attrs} {self.module} {self.shape or ''}"


class Graph:
    """Nodes in topological order, and the ids of those that the model returns."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[int] = []

    def add(
        self,
        op: Op,
        *inputs: int,
        module: str = "",
        shape: tuple[int, ...] | None = None,
        **attrs: Any,
    ) -> int:
        """Append a node and return its id. ``shape`` is its output's, if fully known."""
        self.nodes.append(Node(op, inputs, attrs, module, shape))
        return len(self.nodes) - 1
