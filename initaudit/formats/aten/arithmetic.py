"""Elementwise ops and reductions."""

import math

from initaudit.formats.aten.builder import Call, Operand, Table, Value
from initaudit.model import ops
from initaudit.model.functions import FUNCTIONS, SELU_SCALE
from initaudit.model.ops import Reduction

TABLE = Table()

RENAMED = {"log_sigmoid": "logsigmoid", "log_sigmoid_forward": "logsigmoid", "negative": "neg"}
PARAMETERS = {
    "leaky_relu": ("negative_slope", 0.01),
    "celu": ("alpha", 1.0),
    "softplus": ("beta", 1.0),
}
BINARY: dict[str, ops.Binary] = {"maximum": ops.Maximum(), "minimum": ops.Minimum()}
BINARY |= dict.fromkeys(("div", "divide", "truediv", "true_divide"), ops.Divide())
REDUCTIONS = {name: Reduction(name) for name in ("mean", "sum", "std")}
REDUCTIONS |= {"amax": Reduction.MAX, "var": Reduction.VARIANCE}


@TABLE.of(" ".join([*FUNCTIONS, *RENAMED]))
def _function(call: Call) -> Value:
    params = [call.number(1, *PARAMETERS[call.name])] if call.name in PARAMETERS else []
    return call.function(RENAMED.get(call.name, call.name), call.x, *params)


@TABLE.of("elu")
def _elu(call: Call) -> Value:
    if math.isclose(call.arg(2, "scale", 1), SELU_SCALE):
        return call.function("selu", call.x)
    return call.function("elu", call.x, call.number(1, "alpha", 1))


@TABLE.of("rrelu")
def _rrelu(call: Call) -> Value:
    slope = (call.arg(1, "lower", 1 / 8) + call.arg(2, "upper", 1 / 3)) / 2
    return call.function("leaky_relu", call.x, slope)


@TABLE.of("prelu prelu_kernel")
def _prelu(call: Call) -> Value:
    return call.emit(ops.PRelu(), call.x, call.arg(1, "weight"))


@TABLE.of("hardtanh")
def _hardtanh(call: Call) -> Value:
    return _clamped(call, call.arg(1, "min_val", -1), call.arg(2, "max_val", 1))


@TABLE.of("clamp clip clamp_min")
def _clamp(call: Call) -> Value:
    return _clamped(call, call.arg(1, "min", -math.inf), call.arg(2, "max", math.inf))


@TABLE.of("clamp_max")
def _clamp_max(call: Call) -> Value:
    return _clamped(call, -math.inf, call.arg(1, "max"))


def _clamped(call: Call, low: Operand, high: Operand) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        return call.emit(ops.Minimum(), call.emit(ops.Maximum(), call.x, low), high)
    return call.held(call.builder.clamp(call.builder.node(call.x), low, high))


@TABLE.of("glu")
def _glu(call: Call) -> Value:
    axis = call.axis(1, -1)
    halves = call.builder.pieces(call.builder.node(call.x), [call.shape[axis]] * 2, axis)
    value, gate = map(call.held, halves)
    return call.emit(ops.Multiply(), value, call.function("sigmoid", gate))


@TABLE.of("add radd sub subtract")
def _add(call: Call) -> Value:
    other = call.scaled(call.arg(1, "other"), call.kwargs.get("alpha", 1))
    return call.emit(
        ops.Add() if "add" in call.name else ops.Subtract(), call.arg(0, "", call.x), other
    )


@TABLE.of("rsub")
def _subtract_from(call: Call) -> Value:
    return call.emit(
        ops.Subtract(), call.arg(1, "other"), call.scaled(call.x, call.arg(2, "alpha", 1))
    )


@TABLE.of("mul rmul multiply")
def _multiply(call: Call) -> Value:
    a, b = call.arg(0, "", call.x), call.arg(1, "other")
    for x, other in ((a, b), (b, a)):
        if isinstance(other, Value) and other.mask:  # stochastic depth, or dropout by hand
            keep, factor = other.mask
            mean = 1.0 if math.isclose(keep * factor, 1) else keep * factor
            return call.emit(ops.Dropout(1 - keep), call.scaled(x, mean))
    return call.emit(ops.Multiply(), a, b)


@TABLE.of(" ".join(BINARY))
def _binary(call: Call) -> Value:
    return call.emit(BINARY[call.name], call.arg(0, "", call.x), call.arg(1, "other"))


@TABLE.of("pow")
def _power(call: Call) -> Value:
    return call.emit(ops.Power(), call.arg(0, "", call.x), call.arg(1, "exponent"))


@TABLE.of("addcmul addcdiv")
def _add_product(call: Call) -> Value:
    op = ops.Multiply() if call.name == "addcmul" else ops.Divide()
    product = call.emit(op, call.arg(1, "tensor1"), call.arg(2, "tensor2"))
    return call.emit(ops.Add(), call.x, call.scaled(product, call.kwargs.get("value", 1)))


@TABLE.of("lerp")
def _interpolate(call: Call) -> Value:
    end, weight = call.arg(1, "end"), call.arg(2, "weight")
    rest = call.emit(ops.Subtract(), 1, weight) if isinstance(weight, Value) else 1 - weight
    return call.emit(ops.Add(), call.scaled(call.x, rest), call.scaled(end, weight))


def _reduced(call: Call, kind: Reduction, x: Value) -> Value:
    return call.emit(ops.Reduce(kind, x.size // max(call.outputs[0].size, 1)), x)


@TABLE.of(" ".join(REDUCTIONS))
def _reduce(call: Call) -> Value:
    return _reduced(call, REDUCTIONS[call.name], call.x)


@TABLE.of("var_mean std_mean")
def _spread_and_mean(call: Call) -> list[Value]:
    return [_reduced(call, REDUCTIONS[name], call.x) for name in call.name.split("_")]


@TABLE.of("max min amin")
def _extreme(call: Call) -> Value:
    if len(call.inputs) == 2:
        return call.emit(ops.Maximum() if call.name == "max" else ops.Minimum(), *call.inputs)
    if call.name == "max":
        return _reduced(call, Reduction.MAX, call.x)
    return call.function("neg", _reduced(call, Reduction.MAX, call.function("neg", call.x)))


@TABLE.of("norm linalg_norm linalg_vector_norm")
def _length(call: Call) -> Value:
    if call.arg(1, "ord", call.kwargs.get("p")) in (None, 2, "fro"):
        return _reduced(call, Reduction.L2, call.x)
    return call.emit(ops.Opaque(call.name), call.x)


@TABLE.of("softmax safe_softmax log_softmax")
def _softmax(call: Call) -> Value:
    axis = call.axis(1, -1)
    size = call.shape[axis] if call.shape else 1
    return call.emit(ops.Softmax(size, log=call.name == "log_softmax"), call.x)


DROPOUTS = "dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout"


@TABLE.of(DROPOUTS)
def _dropout(call: Call) -> Value:
    rate = call.number(1, "p")
    if (
        rate and call.arg(2, "train") and "alpha" not in call.name
    ):  # alpha dropout keeps the moments
        return call.emit(ops.Dropout(rate), call.x)
    return call.emit(ops.Move(), call.x)


@TABLE.of("index_add scatter_add")
def _add_at(call: Call) -> Value:
    source = call.arg(3, "source", call.kwargs.get("src"))
    count = source.size / max(call.x.size, 1)
    return call.emit(ops.Add(), call.x, summed(call, source, count, count))


def summed(call: Call, x: Value, count: float, total: float) -> Value:
    """Each result sums about ``count`` neighbours, with weights that add up to ``total``."""
    if round(count) < 2:
        return call.emit(ops.Move(), x)
    mean = call.emit(ops.Reduce(ops.Reduction.MEAN, round(count)), x)
    return call.emit(ops.Multiply(), mean, total)
