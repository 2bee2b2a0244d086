"""Elementwise ops and reductions."""

import math
from functools import partial, reduce

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.rule import Rule, each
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


def _function(call: Call) -> int:
    name, defaults = FUNCTIONS[call.op_type]
    return call.function(name, call.data(0), *(call.real(*pair) for pair in defaults.items()))


def _clip(call: Call) -> int:
    low, high = call.scalar("min", 1, -math.inf), call.scalar("max", 2, math.inf)
    if low is not None and high is not None:
        return call.clamp(call.data(0), low, high)
    node = call.data(0)
    for slot in call.slots()[1:]:
        node = call.emit(ops.Maximum() if slot == 1 else ops.Minimum(), node, call.data(slot))
    return node


def swish(call: Call, default: float = 1.0) -> int:
    x, alpha = call.data(0), call.real("alpha", default)
    if alpha == 1:
        return call.function("silu", x)
    return call.emit(ops.Multiply(), x, call.function("sigmoid", call.scaled(x, alpha)))


def arithmetic(op: Op, call: Call) -> int:
    operands = [call.data(slot) for slot in call.slots()]
    node = reduce(lambda a, b: call.emit(op, a, b), operands)
    return call.scaled(node, 1 / len(operands)) if call.op_type == "Mean" else node


def _add(call: Call) -> int:
    """A linear layer's bias keeps its name where the weight lost it, and so gives it back."""
    shared = call.translation
    for bias, product in ((0, 1), (1, 0)):
        name, node = call.value(bias).name, call.value(product).node
        if node is None or not (
            name.endswith("bias") and isinstance(call.nodes[node].op, ops.MatMul)
        ):
            continue
        weight = call.nodes[call.nodes[node].inputs[1]].op
        # The dynamo exporter may have merged this bias with another layer's.
        if isinstance(weight, ops.Stored):
            key = weight.name
            if shared.origin.is_generated(key) and not (
                shared.origin.state and key in shared.weights.source_names
            ):
                shared.weights.name_source(key, f"{name.removesuffix('bias')}weight")
            return call.biased(node, bias)
    return arithmetic(ops.Add(), call)


def _reduce(kind: Reduction, call: Call) -> int:
    axes, shape = shapes.attempt(shapes.reduced_axes, call), call.value(0).shape
    size = None if axes is None or shape is None else known_size(tuple(shape[i] for i in axes))
    node = call.data(0)
    if call.op_type == "ReduceSumSquare":
        node = call.function("square", node)
    return call.emit(ops.Reduce(kind, size), node)


def _pool(kind: Reduction, call: Call) -> int:
    kernel = call.integers("kernel_shape")
    size = known_size(kernel) if kernel else call.size(slice(2, None))
    return call.emit(ops.Pool(kind, size), call.data(0))


def _softmax(call: Call) -> int:
    if call.translation.opset < 13:  # then it flattened everything from the axis on
        size = call.size(slice(call.integer("axis", 1), None))
    else:
        size = call.length(0, call.integer("axis", -1))
    return call.emit(ops.Softmax(size, log=call.op_type == "LogSoftmax"), call.data(0))


def _dropout(call: Call) -> int:
    ratio = call.scalar("ratio", 1, 0.5)
    return call.emit(ops.Dropout(ratio if ratio and 0 < ratio < 1 else 0.0), call.data(0))


def opaque(call: Call) -> int:
    """An op without a translation. Its stored operands are still checked."""
    inputs = [call.data(slot) for slot in call.slots()]
    return call.emit(ops.Opaque(call.op_type), *inputs)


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
    "PRelu": Rule(lambda call: call.emit(ops.PRelu(), call.data(0), call.data(1, "weight"))),
    "Swish": Rule(swish),
}
