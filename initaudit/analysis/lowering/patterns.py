"""Finds norms and attention that are spelled as several ops."""

import math
from itertools import islice
from typing import TypeVar

import numpy as np

from initaudit.analysis.activations import Activation, Elementwise
from initaudit.model import ops
from initaudit.model.graph import Node
from initaudit.model.measurements import Measured
from initaudit.model.ops import USUAL_HEAD_SIZE, NormKind, Reduction

Goal = TypeVar("Goal", bound=ops.Op)

#: Masks, biases, scales and dropout between the parts of attention take fewer ops than this.
LONGEST_DETOUR = 12
_DETOURS = (ops.Add, ops.Subtract, ops.Select, ops.Dropout, ops.Maximum, ops.Slice, ops.Concat)
#: A norm's result has degree zero in its input. Its epsilon bends the measured degree by less.
DEGREE_TOLERANCE = 0.01


def _power_law(function: Activation) -> float:
    """The exponent p, if the function is close to v ** p for large v."""
    low, high = function(np.array([1e2, 1e4]))
    return math.log(high / low, 100) if low > 0 and high > 0 else math.nan


def _through_function(nodes: list[Node], index: int) -> tuple[int, float]:
    op, inputs, *_ = nodes[index]
    return (inputs[0], _power_law(op.activation)) if isinstance(op, Elementwise) else (index, 1.0)


def _norm_of(nodes: list[Node], value: int, scale: int, exponent: int) -> Node | None:
    """The norm that ``value * scale ** exponent`` spells, if ``scale`` measures ``value``."""
    reduced, outer = _through_function(nodes, scale)
    reduce = nodes[reduced].op
    if type(reduce) is not ops.Reduce:
        return None
    source, inner = nodes[reduced].inputs[0], 1.0
    if reduce.kind in (Reduction.MEAN, Reduction.SUM):
        source, inner = _through_function(nodes, source)
        if inner == 1:
            return None
    degree = (2.0 if reduce.kind is Reduction.VARIANCE else inner) * outer * exponent + 1
    centred = nodes[value].op == ops.Norm(NormKind.CENTRE)
    raw = nodes[value].inputs[0] if centred else value
    if source not in (value, raw) or not abs(degree) < DEGREE_TOLERANCE:
        return None
    eps, factor = 0.0, 1.0
    if isinstance(op := nodes[scale].op, Elementwise):
        function = op.activation
        factor = float(function(np.array([1e4]))[0] / 1e4**outer) ** exponent
        eps = (abs(function.at_zero) ** exponent / factor) ** -2 if function.at_zero else 0.0
    kind = NormKind.L2 if reduce.kind in (Reduction.SUM, Reduction.L2) else NormKind.RMS
    norm = ops.Norm(NormKind.LAYER if centred else kind, eps, reduce.size, factor)
    return Node(norm, (raw,), nodes[scale].module, nodes[value].shape)


def _scaling(nodes: list[Node], static: list[bool], index: int, seen: dict[int, Measured]) -> None:
    node = nodes[index]
    exponent = -1 if isinstance(node.op, ops.Divide) else 1
    for value, scale in [node.inputs] if exponent < 0 else [node.inputs, node.inputs[::-1]]:
        if norm := _norm_of(nodes, value, scale, exponent):
            nodes[index] = norm
            return
        # The gain may come first: (gain * x) * rsqrt(...). Its node then becomes the norm.
        if isinstance(nodes[value].op, ops.Multiply):
            for gain, raw in (nodes[value].inputs, nodes[value].inputs[::-1]):
                if static[gain] and (norm := _norm_of(nodes, raw, scale, exponent)):
                    nodes[value] = norm
                    seen.pop(value, None)
                    nodes[index] = node._replace(op=ops.Multiply(), inputs=(value, gain))
                    return


def _trace_back(
    nodes: list[Node], static: list[bool], index: int, goal: type[Goal]
) -> tuple[int, Goal, float] | None:
    """The ``goal`` node behind masks, biases and scales, its op, and the factor applied since."""
    pending = [(index, 1.0)]
    for index, factor in islice(pending, LONGEST_DETOUR):
        op, inputs, *_ = nodes[index]
        if isinstance(op, goal):
            return index, op, factor
        if isinstance(op, Elementwise):
            factor *= op.activation.slope_at_zero
        # A static factor is a learned temperature, whose value only the probe sees.
        tempered = isinstance(op, ops.Multiply) and any(static[i] for i in inputs)
        if tempered or isinstance(op, (Elementwise, *_DETOURS)):
            pending += [(i, factor) for i in inputs if not static[i]]
    return None


def _attention(
    nodes: list[Node], static: list[bool], index: int, seen: dict[int, Measured], inner: int | None
) -> None:
    node = nodes[index]
    weights = _trace_back(nodes, static, node.inputs[0], ops.Softmax)
    if weights is None:
        return
    logits = _trace_back(nodes, static, nodes[weights[0]].inputs[0], ops.MatMul)
    if logits is None:
        return
    operands, scale = nodes[logits[0]].inputs, abs(logits[2])
    if any(static[i] and isinstance(nodes[i].op, (ops.Stored, ops.Transpose)) for i in operands):
        return
    slopes = [op.activation.slope for i in operands if isinstance(op := nodes[i].op, Elementwise)]
    total = scale * math.prod(abs(slope) for slope in slopes if slope)
    implied = round(total**-2) if 1e-3 < total < 1 else USUAL_HEAD_SIZE
    attention = ops.Attention(logits[1].inner or implied, scale, weights[1].size or inner)
    nodes[index] = node._replace(op=attention, inputs=(*operands, node.inputs[1]))
    if softmax := seen.get(weights[0]):
        own = seen.get(index, Measured(math.nan, math.nan))
        seen[index] = own._replace(logit_std=softmax.logit_std, entropy=softmax.entropy)


def rewrite(nodes: list[Node], static: list[bool], index: int, seen: dict[int, Measured]) -> None:
    """Replace the node if it ends a pattern. The pattern's other nodes are left unused."""
    node = nodes[index]
    if isinstance(node.op, ops.Subtract):
        other, sources, *_ = nodes[node.inputs[1]]
        is_mean = type(other) is ops.Reduce and other.kind is Reduction.MEAN
        if is_mean and sources == node.inputs[:1]:
            nodes[index] = node._replace(op=ops.Norm(NormKind.CENTRE), inputs=sources)
    elif isinstance(node.op, (ops.Multiply, ops.Divide)):
        _scaling(nodes, static, index, seen)
    elif isinstance(node.op, ops.MatMul) and not static[node.inputs[1]]:
        _attention(nodes, static, index, seen, node.op.inner)
