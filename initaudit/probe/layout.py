"""What a node's output holds: where the batch and the units lie, and whether it is logits."""

import math
from collections.abc import Sequence

from initaudit.model import ops
from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Graph, Node, Shape

LAYERS = (ops.Product, ops.Recurrent)
FEATURES_LAST = (ops.Linear, ops.MatMul, ops.Embedding, ops.Recurrent, ops.Transpose)
KEEPS_LOGITS = (ops.Move, ops.Slice, ops.Reduce, ops.Multiply, ops.Divide, ops.Dropout)


def is_activation(node: Node) -> bool:
    named = isinstance(node.op, ops.Function) and node.op.name in ACTIVATIONS
    return named or isinstance(node.op, ops.PRelu)


def _carried(outer: int, batch: int, source: Shape, shape: Shape, node: Node) -> int | None:
    """Follow the batch from an input's axis to the output's axis that corresponds to it."""
    reshaped = isinstance(node.op, ops.Move) and math.prod(source) == math.prod(shape)
    if reshaped or (source == shape and not isinstance(node.op, ops.Transpose)):
        return outer
    axis = next((a for a in range(len(source)) if math.prod(source[: a + 1]) > outer), None)
    if axis is None or math.prod(source[: axis + 1]) % (outer * batch):
        return None
    within = outer // math.prod(source[:axis])
    if isinstance(node.op, ops.Transpose):
        places = [(node.op.perm or range(len(shape))[::-1]).index(axis)]
    elif isinstance(node.op, ops.Slice) and node.op.axis == axis:
        return None
    else:
        places = [axis, axis + len(shape) - len(source), *range(len(shape))]
    fitting = (p for p in places if 0 <= p < len(shape) and shape[p] == source[axis])
    place = next(fitting, None)
    return None if place is None else math.prod(shape[:place]) * within


class Layout:
    """Follows a graph, also while it grows, from the batch axis of its inputs."""

    def __init__(self, nodes: Sequence[Node], batch: int, batch_axis: int = 0) -> None:
        self._nodes = nodes
        self._batch = batch
        self._batch_axis = batch_axis
        self._outer: list[int | None] = []
        self._channels_first: list[bool] = []

    def outer(self, node: int) -> int | None:
        """The n for which the output reads as (n, batch, rest); None where the batch is lost."""
        self._catch_up()
        return self._outer[node]

    def channels_first(self, node: int) -> bool:
        self._catch_up()
        return self._channels_first[node]

    def _catch_up(self) -> None:
        for node in self._nodes[len(self._outer) :]:
            inherited = bool(node.inputs) and self._channels_first[node.inputs[0]]
            self._channels_first.append(
                isinstance(node.op, ops.Conv)
                or (inherited and not isinstance(node.op, FEATURES_LAST))
            )
            self._outer.append(self._find_outer(node))

    def _find_outer(self, node: Node) -> int | None:
        shape, axis = node.shape, self._batch_axis
        if not shape or not math.prod(shape):
            return None
        if isinstance(node.op, ops.Input):
            return math.prod(shape[:axis]) if shape[axis : axis + 1] == (self._batch,) else None
        for source in node.inputs:
            outer, source_shape = self._outer[source], self._nodes[source].shape
            if outer is None or source_shape is None:
                continue
            found = _carried(outer, self._batch, source_shape, shape, node)
            if found is not None:
                return found
        return None


def reads_as_logits(graph: Graph, output: int) -> bool:
    """Whether an output is one score per class, straight from a layer."""
    node = graph.nodes[output]
    if node.shape is not None and not (len(node.shape) in (2, 3) and node.shape[-1] > 1):
        return False
    while node.inputs:
        op, last = node.op, graph.nodes[node.inputs[-1]].op
        biased = isinstance(op, ops.Add) and isinstance(last, ops.Stored)
        if not (biased or isinstance(op, KEEPS_LOGITS) or (isinstance(op, ops.Softmax) and op.log)):
            break
        node = graph.nodes[node.inputs[0]]
    return isinstance(node.op, ops.Product)
