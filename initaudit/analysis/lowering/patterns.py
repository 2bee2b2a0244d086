"""Finds norms and attention that are spelled as several ops."""

from __future__ import annotations

import math

import numpy as np

from initaudit.analysis.activations import Activation
from initaudit.model.graph import Node, Op
from initaudit.model.measurements import Measured

#: Masks, biases, scales and dropout between the parts of attention take fewer ops than this.
LONGEST_DETOUR = 12
#: Where neither shapes nor the scale tell it.
USUAL_HEAD_SIZE = 64


def _power_law(function: Activation) -> float:
    """The exponent p, if the function is close to v ** p for large v."""
    low, high = function(np.array([1e2, 1e4]))
    return math.log(high / low, 100) if low > 0 and high > 0 else math.nan


def _through_function(nodes: list[Node], index: int) -> tuple[int, float]:
    node = nodes[index]
    if node.op is Op.FUNCTION:
        return node.inputs[0], _power_law(node.attrs["activation"])
    return index, 1.0


def _is_centred(node: Node) -> bool:
    return node.op is Op.NORM and node.attrs["kind"] == "centre"


def _norm_of(nodes: list[Node], value: int, scale: int, exponent: int) -> Node | None:
    """The norm that ``value * scale ** exponent`` spells, if ``scale`` measures ``value``."""
    reduced, outer = _through_function(nodes, scale)
    reduce = nodes[reduced]
    if reduce.op is not Op.REDUCE:
        return None
    kind = reduce.attrs["kind"]
    source, inner = reduce.inputs[0], 1.0
    if kind in ("mean", "sum"):
        source, inner = _through_function(nodes, source)
    degree = 2.0 if kind == "variance" else inner
    centred = _is_centred(nodes[value])
    raw = nodes[value].inputs[0] if centred else value
    if source not in (value, raw) or not abs(degree * outer * exponent + 1) < 0.01:
        return None
    if kind in ("mean", "sum") and inner == 1:
        return None
    eps, factor = 0.0, 1.0
    if reduced != scale:
        function = nodes[scale].attrs["activation"]
        factor = float(function(np.array([1e4]))[0] / 1e4**outer) ** exponent
        eps = (abs(function.at_zero) ** exponent / factor) ** -2 if function.at_zero else 0.0
    name = "layer" if centred else "l2" if kind in ("sum", "l2") else "rms"
    attrs = {**reduce.attrs, "kind": name, "eps": eps, "factor": factor}
    return Node(Op.NORM, (raw,), attrs, nodes[scale].module, nodes[value].shape)


def _scaling(nodes: list[Node], static: list[bool], index: int, seen: dict[int, Measured]) -> None:
    node = nodes[index]
    orders = [node.inputs] if node.op is Op.DIVIDE else [node.inputs, node.inputs[::-1]]
    exponent = -1 if node.op is Op.DIVIDE else 1
    for value, scale in orders:
        if norm := _norm_of(nodes, value, scale, exponent):
            nodes[index] = norm
            return
        # The gain may come first: (gain * x) * rsqrt(...). Its node then becomes the norm.
        if nodes[value].op is Op.MULTIPLY:
            for gain, raw in (nodes[value].inputs, nodes[value].inputs[::-1]):
                if static[gain] and (norm := _norm_of(nodes, raw, scale, exponent)):
                    nodes[value] = norm
                    seen.pop(value, None)
                    nodes[index] = Node(Op.MULTIPLY, (value, gain), {}, node.module, node.shape)
                    return


def _trace_back(
    nodes: list[Node], static: list[bool], index: int, goal: Op
) -> tuple[int, float] | None:
    """The ``goal`` node behind masks, biases and scales, and the factor applied since."""
    factor = 1.0
    pending = [(index, factor)]
    for _ in range(LONGEST_DETOUR):
        if not pending:
            break
        index, factor = pending.pop(0)
        node = nodes[index]
        if node.op is goal:
            return index, factor
        if node.op is Op.FUNCTION:
            factor *= node.attrs["activation"].slope_at_zero
        elif node.op is Op.MULTIPLY and any(static[i] for i in node.inputs):
            pass  # a learned temperature, whose value only the probe sees
        elif node.op not in (
            Op.ADD,
            Op.SUBTRACT,
            Op.SELECT,
            Op.DROPOUT,
            Op.MAXIMUM,
            Op.SLICE,
            Op.CONCAT,
        ):
            continue
        pending += [(i, factor) for i in node.inputs if not static[i]]
    return None


def _attention(
    nodes: list[Node], static: list[bool], index: int, seen: dict[int, Measured]
) -> None:
    node = nodes[index]
    weights = _trace_back(nodes, static, node.inputs[0], Op.SOFTMAX)
    logits = weights and _trace_back(nodes, static, nodes[weights[0]].inputs[0], Op.MATMUL)
    if not weights or not logits:
        return
    product, scale = nodes[logits[0]], abs(logits[1])
    if any(static[i] and nodes[i].op in (Op.TENSOR, Op.TRANSPOSE) for i in product.inputs):
        return
    total = scale
    for operand in (nodes[i] for i in product.inputs):
        if operand.op is Op.FUNCTION and operand.attrs["activation"].slope:
            total *= abs(operand.attrs["activation"].slope)
    implied = round(total**-2) if 1e-3 < total < 1 else USUAL_HEAD_SIZE
    attrs = {"scale": scale, "head_size": product.attrs.get("inner") or implied}
    if total == 1 and "inner" not in product.attrs:
        attrs["guessed"] = True
    if tokens := nodes[weights[0]].attrs.get("size") or node.attrs.get("inner"):
        attrs["tokens"] = tokens
    nodes[index] = Node(
        Op.ATTENTION, (*product.inputs, node.inputs[1]), attrs, node.module, node.shape
    )
    if softmax := seen.get(weights[0]):
        own = seen.get(index, Measured(math.nan, math.nan))
        seen[index] = own._replace(logit_std=softmax.logit_std, entropy=softmax.entropy)


def rewrite(nodes: list[Node], static: list[bool], index: int, seen: dict[int, Measured]) -> None:
    """Replace the node if it ends a pattern. The pattern's other nodes are left unused."""
    node = nodes[index]
    if node.op is Op.SUBTRACT:
        other = nodes[node.inputs[1]]
        if (
            other.op is Op.REDUCE
            and other.inputs[0] == node.inputs[0]
            and other.attrs["kind"] == "mean"
        ):
            nodes[index] = Node(
                Op.NORM, node.inputs[:1], {"kind": "centre"}, node.module, node.shape
            )
    elif node.op in (Op.MULTIPLY, Op.DIVIDE):
        _scaling(nodes, static, index, seen)
    elif node.op is Op.MATMUL and not static[node.inputs[1]]:
        _attention(nodes, static, index, seen)
