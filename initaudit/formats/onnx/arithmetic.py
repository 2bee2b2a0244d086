"""Elementwise ops and reductions."""

import math
from functools import partial, reduce

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import known_size
from initaudit.model import ops
from initaudit.model.ops import Op, Reduction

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
    return step.function(name, step.data(0), *(step.real(*pair) for pair in defaults.items()))


def _clip(step: Step) -> int:
    low, high = step.scalar("min", 1, -math.inf), step.scalar("max", 2, math.inf)
    if low is not None and high is not None:
        return step.clamp(step.data(0), low, high)
    node = step.data(0)
    for slot in step.slots()[1:]:
        node = step.emit(ops.Maximum() if slot == 1 else ops.Minimum(), node, step.data(slot))
    return node


def swish(step: Step, default: float = 1.0) -> int:
    x, alpha = step.data(0), step.real("alpha", default)
    if alpha == 1:
        return step.function("silu", x)
    return step.emit(ops.Multiply(), x, step.function("sigmoid", step.scaled(x, alpha)))


def arithmetic(op: Op, step: Step) -> int:
    operands = [step.data(slot) for slot in step.slots()]
    node = reduce(lambda a, b: step.emit(op, a, b), operands)
    return step.scaled(node, 1 / len(operands)) if step.op_type == "Mean" else node


def _add(step: Step) -> int:
    """A linear layer's bias keeps its name where the weight lost it, and so gives it back."""
    shared = step.translation
    for bias, product in ((0, 1), (1, 0)):
        name, node = step.value(bias).name, step.value(product).node
        if node is None or not (
            name.endswith("bias") and isinstance(step.nodes[node].op, ops.MatMul)
        ):
            continue
        weight = step.nodes[step.nodes[node].inputs[1]].op
        # The dynamo exporter may have merged this bias with another layer's.
        if isinstance(weight, ops.Stored):
            key = weight.name
            if shared.origin.is_generated(key) and not (
                shared.origin.state and key in shared.weights.source_names
            ):
                shared.weights.name_source(key, f"{name.removesuffix('bias')}weight")
            return step.biased(node, bias)
    return arithmetic(ops.Add(), step)


def _reduce(kind: Reduction, step: Step) -> int:
    axes, shape = shapes.attempt(shapes.reduced_axes, step), step.value(0).shape
    size = None if axes is None or shape is None else known_size(tuple(shape[i] for i in axes))
    node = step.data(0)
    if step.op_type == "ReduceSumSquare":
        node = step.function("square", node)
    return step.emit(ops.Reduce(kind, size), node)


def _pool(kind: Reduction, step: Step) -> int:
    kernel = step.integers("kernel_shape")
    size = known_size(kernel) if kernel else step.size(slice(2, None))
    return step.emit(ops.Pool(kind, size), step.data(0))


def _softmax(step: Step) -> int:
    if step.translation.opset < 13:  # then it flattened everything from the axis on
        size = step.size(slice(step.integer("axis", 1), None))
    else:
        size = step.length(0, step.integer("axis", -1))
    return step.emit(ops.Softmax(size, log=step.op_type == "LogSoftmax"), step.data(0))


def _dropout(step: Step) -> int:
    ratio = step.scalar("ratio", 1, 0.5)
    return step.emit(ops.Dropout(ratio if ratio and 0 < ratio < 1 else 0.0), step.data(0))


def opaque(step: Step) -> int:
    """An op without a translation. Its stored operands are still checked."""
    inputs = [step.data(slot) for slot in step.slots()]
    return step.emit(ops.Opaque(step.op_type), *inputs)


_OPERATORS = {"Sub": ops.Subtract(), "Mul": ops.Multiply(), "Div": ops.Divide(), "Pow": ops.Power()}
_OPERATORS |= {"Sum": ops.Add(), "Mean": ops.Add(), "Max": ops.Maximum(), "Min": ops.Minimum()}
_REDUCTIONS = {name: Reduction(name.lower()) for name in ("Mean", "Sum", "Max", "L2")}
_REDUCTIONS["SumSquare"] = Reduction.SUM

RULES: dict[str, Rule] = {
    **dict.fromkeys(FUNCTIONS, Rule(_function)),
    **{k: Rule(partial(arithmetic, op), shapes.elementwise) for k, op in _OPERATORS.items()},
    **{f"Reduce{k}": Rule(partial(_reduce, v), shapes.reduction) for k, v in _REDUCTIONS.items()},
    **each("Softmax LogSoftmax", Rule(_softmax)),
    **each("MaxPool GlobalMaxPool", Rule(partial(_pool, Reduction.MAX))),
    **each("AveragePool GlobalAveragePool", Rule(partial(_pool, Reduction.MEAN))),
    **each("Floor Ceil Round CumSum LRN Hardmax Shrink ThresholdedRelu", Rule(opaque)),
    **each("ReduceMin ReduceProd ReduceL1 ReduceLogSumExp", Rule(opaque, shapes.reduction)),
    **each("And Or Xor Not Mod IsNaN IsInf", Rule(opaque, shapes.elementwise)),
    **each("Equal Greater GreaterOrEqual Less LessOrEqual", Rule(opaque, shapes.elementwise)),
    "Add": Rule(_add, shapes.elementwise),
    "Clip": Rule(_clip),
    "Dropout": Rule(_dropout),
    "PRelu": Rule(lambda step: step.emit(ops.PRelu(), step.data(0), step.data(1, "weight"))),
    "Swish": Rule(swish),
}
