"""Elementwise ops and reductions."""

from __future__ import annotations

import math

from initaudit.formats.aten.builder import Call, Operand, Table, Value
from initaudit.model.functions import FUNCTIONS, SELU_SCALE
from initaudit.model.graph import Op

TABLE = Table()

RENAMED = {"log_sigmoid": "logsigmoid", "log_sigmoid_forward": "logsigmoid", "negative": "neg"}
PARAMETERS = {
    "leaky_relu": ("negative_slope", 0.01),
    "celu": ("alpha", 1.0),
    "softplus": ("beta", 1.0),
}
BINARY = {
    "div": Op.DIVIDE,
    "divide": Op.DIVIDE,
    "truediv": Op.DIVIDE,
    "true_divide": Op.DIVIDE,
    "maximum": Op.MAXIMUM,
    "minimum": Op.MINIMUM,
}
REDUCTIONS = {"mean": "mean", "sum": "sum", "amax": "max", "var": "variance", "std": "std"}


@TABLE.of(" ".join([*FUNCTIONS, *RENAMED]))
def _function(call: Call) -> Value:
    params = [call.arg(1, *PARAMETERS[call.name])] if call.name in PARAMETERS else []
    return call.function(RENAMED.get(call.name, call.name), call.x, *params)


@TABLE.of("elu")
def _elu(call: Call) -> Value:
    if math.isclose(call.arg(2, "scale", 1), SELU_SCALE):
        return call.function("selu", call.x)
    return call.function("elu", call.x, call.arg(1, "alpha", 1))


@TABLE.of("rrelu")
def _rrelu(call: Call) -> Value:
    slope = (call.arg(1, "lower", 1 / 8) + call.arg(2, "upper", 1 / 3)) / 2
    return call.function("leaky_relu", call.x, slope)


@TABLE.of("prelu prelu_kernel")
def _prelu(call: Call) -> Value:
    """The slope is a weight, so the node names it: its values are not known here."""
    slope = call.arg(1, "weight")
    attrs = {"slope": slope.names[0]} if slope.names else {}
    return call.emit(Op.FUNCTION, call.x, name="prelu", **attrs)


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
        return call.emit(Op.MINIMUM, call.emit(Op.MAXIMUM, call.x, low), high)
    if (low, high) == (0, 6):
        return call.function("relu6", call.x)
    return call.function("hardtanh", call.x, low, high)


@TABLE.of("glu")
def _glu(call: Call) -> Value:
    axis = call.axis(1, -1)
    half = call.shape[axis]
    value, gate = (
        call.emit(Op.SLICE, call.x, axis=axis, start=start, stop=start + half, pieces=2)
        for start in (0, half)
    )
    return call.emit(Op.MULTIPLY, value, call.function("sigmoid", gate))


@TABLE.of("add radd sub subtract")
def _add(call: Call) -> Value:
    other = call.scaled(call.arg(1, "other"), call.kwargs.get("alpha", 1))
    return call.emit(Op.ADD if "add" in call.name else Op.SUBTRACT, call.arg(0, "", call.x), other)


@TABLE.of("rsub")
def _subtract_from(call: Call) -> Value:
    return call.emit(
        Op.SUBTRACT, call.arg(1, "other"), call.scaled(call.x, call.arg(2, "alpha", 1))
    )


@TABLE.of("mul rmul multiply")
def _multiply(call: Call) -> Value:
    a, b = call.arg(0, "", call.x), call.arg(1, "other")
    for x, other in ((a, b), (b, a)):
        if isinstance(other, Value) and other.mask:  # stochastic depth, or dropout by hand
            keep, factor = other.mask
            mean = 1.0 if math.isclose(keep * factor, 1) else keep * factor
            return call.emit(Op.DROPOUT, call.scaled(x, mean), p=1 - keep)
    return call.emit(Op.MULTIPLY, a, b)


@TABLE.of(" ".join(BINARY))
def _binary(call: Call) -> Value:
    return call.emit(BINARY[call.name], call.arg(0, "", call.x), call.arg(1, "other"))


@TABLE.of("pow")
def _power(call: Call) -> Value:
    return call.emit(Op.POWER, call.arg(0, "", call.x), call.arg(1, "exponent"))


@TABLE.of("addcmul addcdiv")
def _add_product(call: Call) -> Value:
    op = Op.MULTIPLY if call.name == "addcmul" else Op.DIVIDE
    product = call.emit(op, call.arg(1, "tensor1"), call.arg(2, "tensor2"))
    return call.emit(Op.ADD, call.x, call.scaled(product, call.kwargs.get("value", 1)))


@TABLE.of("lerp")
def _interpolate(call: Call) -> Value:
    end, weight = call.arg(1, "end"), call.arg(2, "weight")
    rest = call.emit(Op.SUBTRACT, 1, weight) if isinstance(weight, Value) else 1 - weight
    return call.emit(Op.ADD, call.scaled(call.x, rest), call.scaled(end, weight))


def _reduced(call: Call, kind: str, x: Value) -> Value:
    return call.emit(Op.REDUCE, x, kind=kind, size=x.size // max(call.outputs[0].size, 1))


@TABLE.of(" ".join(REDUCTIONS))
def _reduce(call: Call) -> Value:
    return _reduced(call, REDUCTIONS[call.name], call.x)


@TABLE.of("var_mean std_mean")
def _spread_and_mean(call: Call) -> list[Value]:
    return [_reduced(call, REDUCTIONS[name], call.x) for name in call.name.split("_")]


@TABLE.of("max min amin")
def _extreme(call: Call) -> Value:
    if len(call.inputs) == 2:
        return call.emit(Op.MAXIMUM if call.name == "max" else Op.MINIMUM, *call.inputs)
    if call.name == "max":
        return _reduced(call, "max", call.x)
    return call.function("neg", _reduced(call, "max", call.function("neg", call.x)))


@TABLE.of("norm linalg_norm linalg_vector_norm")
def _length(call: Call) -> Value:
    if call.arg(1, "ord", call.kwargs.get("p")) in (None, 2, "fro"):
        return _reduced(call, "l2", call.x)
    return call.emit(Op.OPAQUE, call.x, name=call.name)


@TABLE.of("softmax safe_softmax log_softmax")
def _softmax(call: Call) -> Value:
    axis = call.axis(1, -1)
    size = call.shape[axis] if call.shape else 1
    return call.emit(Op.SOFTMAX, call.x, size=size, axis=axis, log=call.name == "log_softmax")


DROPOUTS = "dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout"


@TABLE.of(DROPOUTS)
def _dropout(call: Call) -> Value:
    p = call.arg(1, "p")
    if p and call.arg(2, "train") and "alpha" not in call.name:  # alpha dropout keeps the moments
        return call.emit(Op.DROPOUT, call.x, p=p)
    return call.emit(Op.MOVE, call.x)


@TABLE.of("index_add scatter_add")
def _add_at(call: Call) -> Value:
    source = call.arg(3, "source", call.kwargs.get("src"))
    return call.emit(Op.ADD, call.x, call.emit(Op.MOVE, source))
