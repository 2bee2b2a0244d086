"""Elementwise ops and reductions."""

from __future__ import annotations

import math
from functools import partial, reduce

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import known_size
from initaudit.model.graph import Op

_PLAIN = """Abs Cos Erf Exp Gelu HardSwish Log Mish Neg Reciprocal Relu Selu Sigmoid Sign Sin
    Softplus Softsign Sqrt Tanh"""
#: By op type: the function's name, and its parameters with ONNX's defaults.
FUNCTIONS: dict[str, tuple[str, dict[str, float]]] = {
    **{op_type: (op_type.lower(), {}) for op_type in _PLAIN.split()},
    "Celu": ("celu", {"alpha": 1.0}),
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hardsigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
}


def _function(step: Step) -> int:
    name, defaults = FUNCTIONS[step.op_type]
    params = tuple(step.number(key, default) for key, default in defaults.items())
    return step.emit(Op.FUNCTION, step.data(0), name=name, params=params or None)


def clamp(step: Step, node: int, low: float, high: float) -> int:
    if low == 0 and (high == 6 or high > 1e30):
        return step.emit(Op.FUNCTION, node, name="relu6" if high == 6 else "relu")
    return step.emit(Op.FUNCTION, node, name="hardtanh", params=(low, high))


def _clip(step: Step) -> int:
    low, high = step.scalar("min", 1, -math.inf), step.scalar("max", 2, math.inf)
    if low is not None and high is not None:
        return clamp(step, step.data(0), low, high)
    node = step.data(0)
    for slot in step.slots()[1:]:
        node = step.emit(Op.MAXIMUM if slot == 1 else Op.MINIMUM, node, step.data(slot))
    return node


def swish(step: Step, default: float = 1.0) -> int:
    x, alpha = step.data(0), step.number("alpha", default)
    if alpha == 1:
        return step.emit(Op.FUNCTION, x, name="silu")
    return step.emit(Op.MULTIPLY, x, step.emit(Op.FUNCTION, step.scaled(x, alpha), name="sigmoid"))


def _prelu(step: Step) -> int:
    slopes = step.array(1)
    step.key(1, "weight")
    mean = float(slopes.mean()) if slopes is not None and slopes.size else math.nan
    params = (mean,) if math.isfinite(mean) else None
    return step.emit(Op.FUNCTION, step.data(0), name="prelu", params=params)


def arithmetic(op: Op, step: Step) -> int:
    operands = [step.data(slot) for slot in step.slots()]
    node = reduce(lambda a, b: step.emit(op, a, b), operands)
    return step.scaled(node, 1 / len(operands)) if step.op_type == "Mean" else node


def _add(step: Step) -> int:
    """A linear layer's bias keeps its name where the weight lost it, and so gives it back."""
    shared = step.translation
    for bias, product in ((0, 1), (1, 0)):
        name, node = step.value(bias).name, step.value(product).node
        if (
            node is None
            or not name.endswith("bias")
            or shared.graph.nodes[node].op is not Op.MATMUL
        ):
            continue
        weight = shared.graph.nodes[shared.graph.nodes[node].inputs[1]]
        # The dynamo exporter may have merged this bias with another layer's.
        if weight.op is Op.TENSOR:
            key = weight.attrs["name"]
            if shared.origin.is_generated(key) and not (
                shared.origin.state and key in shared.weights.source_names
            ):
                shared.weights.name_source(key, f"{name.removesuffix('bias')}weight")
            return step.biased(node, bias)
    return arithmetic(Op.ADD, step)


def _reduce(kind: str, step: Step) -> int:
    axes, shape = shapes.attempt(shapes.reduced_axes, step), step.value(0).shape
    size = None if axes is None or shape is None else known_size(tuple(shape[i] for i in axes))
    node = step.data(0)
    if step.op_type == "ReduceSumSquare":
        node = step.side(Op.FUNCTION, node, shape=shape, name="square")
    return step.emit(Op.REDUCE, node, kind=kind, size=size)


def _pool(kind: str, step: Step) -> int:
    kernel = step.integers("kernel_shape")
    size = known_size(kernel) if kernel else step.size(slice(2, None))
    return step.emit(Op.POOL, step.data(0), kind=kind, size=size)


def _softmax(step: Step) -> int:
    if step.translation.opset < 13:  # then it flattened everything from the axis on
        size = step.size(slice(step.integer("axis", 1), None))
    else:
        size = step.length(0, step.integer("axis", -1))
    return step.emit(Op.SOFTMAX, step.data(0), size=size, log=step.op_type == "LogSoftmax" or None)


def _dropout(step: Step) -> int:
    ratio = step.scalar("ratio", 1, 0.5)
    return step.emit(Op.DROPOUT, step.data(0), p=ratio if ratio and 0 < ratio < 1 else 0.0)


def opaque(step: Step) -> int:
    """An op without a translation. Its stored operands are still checked."""
    inputs = [step.data(slot) for slot in step.slots()]
    return step.emit(Op.OPAQUE, *inputs, name=step.op_type)


_OPERATORS = {"Sub": Op.SUBTRACT, "Mul": Op.MULTIPLY, "Div": Op.DIVIDE, "Pow": Op.POWER}
_OPERATORS |= {"Sum": Op.ADD, "Mean": Op.ADD, "Max": Op.MAXIMUM, "Min": Op.MINIMUM}
_REDUCTIONS = {"Mean": "mean", "Sum": "sum", "SumSquare": "sum", "Max": "max", "L2": "l2"}

RULES: dict[str, Rule] = {
    **dict.fromkeys(FUNCTIONS, Rule(_function)),
    **{k: Rule(partial(arithmetic, op), shapes.elementwise) for k, op in _OPERATORS.items()},
    **{f"Reduce{k}": Rule(partial(_reduce, v), shapes.reduction) for k, v in _REDUCTIONS.items()},
    **each("Softmax LogSoftmax", Rule(_softmax)),
    **each("MaxPool GlobalMaxPool", Rule(partial(_pool, "max"))),
    **each("AveragePool GlobalAveragePool", Rule(partial(_pool, "mean"))),
    **each("Floor Ceil Round CumSum LRN Hardmax Shrink ThresholdedRelu", Rule(opaque)),
    **each("ReduceMin ReduceProd ReduceL1 ReduceLogSumExp", Rule(opaque, shapes.reduction)),
    **each("And Or Xor Not Mod IsNaN IsInf", Rule(opaque, shapes.elementwise)),
    **each("Equal Greater GreaterOrEqual Less LessOrEqual", Rule(opaque, shapes.elementwise)),
    "Add": Rule(_add, shapes.elementwise),
    "Clip": Rule(_clip),
    "Dropout": Rule(_dropout),
    "PRelu": Rule(_prelu),
    "Swish": Rule(swish),
}
