"""What a node's output holds: where the batch and the units lie, and whether it is logits."""

from __future__ import annotations

import math

from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Graph, Node, Op

Shape = tuple[int, ...]

LAYERS = (Op.LINEAR, Op.MATMUL, Op.CONV, Op.RECURRENT)
FEATURES_LAST = (Op.LINEAR, Op.MATMUL, Op.EMBEDDING, Op.RECURRENT, Op.TRANSPOSE)
KEEPS_LOGITS = (Op.MOVE, Op.SLICE, Op.POOL, Op.REDUCE, Op.MULTIPLY, Op.DIVIDE, Op.DROPOUT)


def is_activation(node: Node) -> bool:
    return node.op is Op.FUNCTION and node.attrs["name"] in ACTIVATIONS


def _carried(outer: int, batch: int, source: Shape, shape: Shape, node: Node) -> int | None:
    """Follow the batch from an input's axis to the output's axis that corresponds to it."""
    reshaped = node.op is Op.MOVE and math.prod(source) == math.prod(shape)
    if reshaped or (source == shape and node.op is not Op.TRANSPOSE):
        return outer
    axis = next((a for a in range(len(source)) if math.prod(source[: a + 1]) > outer), None)
    if axis is None or math.prod(source[: axis + 1]) % (outer * batch):
        return None
    within = outer // math.prod(source[:axis])
    if node.op is Op.TRANSPOSE:
        places = [node.attrs.get("perm", range(len(shape))[::-1]).index(axis)]
    elif node.op is Op.SLICE and node.attrs.get("axis") == axis:
        return None
    else:
        places = [axis, axis + len(shape) - len(source), *range(len(shape))]
    fitting = (p for p in places if 0 <= p < len(shape) and shape[p] == source[axis])
    place = next(fitting, None)
    return None if place is None else math.prod(shape[:place]) * within


class Layout:
    """Follows a graph, also while it grows, from the batch axis of its inputs."""

    def __init__(self, graph: Graph, batch: int, batch_axis: int = 0) -> None:
        self._nodes = graph.nodes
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
                node.op is Op.CONV or (inherited and node.op not in FEATURES_LAST)
            )
            self._outer.append(self._find_outer(node))

    def _find_outer(self, node: Node) -> int | None:
        shape, axis = node.shape, self._batch_axis
        if not shape or not math.prod(shape):
            return None
        if node.op is Op.INPUT:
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
        biased = node.op is Op.ADD and graph.nodes[node.inputs[1]].op is Op.TENSOR
        if not (biased or node.op in KEEPS_LOGITS or node.attrs.get("log")):
            break
        node = graph.nodes[node.inputs[0]]
    return node.op in (Op.LINEAR, Op.MATMUL, Op.CONV)
