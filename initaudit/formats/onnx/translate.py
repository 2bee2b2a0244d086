"""One op: its rule, its shape, and whether its results are data, integers or known ahead."""

from collections.abc import Sequence

from initaudit.formats import limits
from initaudit.formats.onnx import arithmetic, fused, layers, moves, shapes
from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.folding import fold
from initaudit.formats.onnx.rule import Rule
from initaudit.formats.onnx.schema import FLOAT_TYPES
from initaudit.formats.onnx.values import Shape, Value
from initaudit.model import ops

STANDARD_DOMAINS = ("", "ai.onnx")
#: By domain and op type.
RULES = {
    **dict.fromkeys(STANDARD_DOMAINS, arithmetic.RULES | layers.RULES | moves.RULES),
    "com.microsoft": fused.RULES,
}
OPAQUE = Rule(arithmetic.opaque, None)

_TESTS = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"
_COUNTS = "ArgMax ArgMin NonMaxSuppression NonZero SequenceLength Shape Size"
_YIELD_INTEGERS = frozenset((*_TESTS.split(), *_COUNTS.split()))
#: These compute on the integers that stand for floats in a quantized model.
_QUANTIZED = ("Quantize", "quantize", "Integer", "QLinear")


def shape_of(call: Call, rule: Rule) -> Shape | None:
    """The shape of the first result, if the inputs tell."""
    find_shape = shapes.RULES.get(call.op_type, rule.shape)
    return _valid(shapes.attempt(find_shape, call)) if find_shape else None


def results(call: Call, rule: Rule) -> list[Value]:
    """Add the op to our graph. The last value stands for any further outputs."""
    names, op_type = call.node.get("output", [""]), call.op_type
    given = [value for value in call.inputs if value is not None]
    integer = _yields_integers(call, given)
    if (array := shapes.attempt(fold, call)) is not None:
        return [Value(array.shape, integer=integer, array=array)]
    dynamic = op_type not in ("Shape", "Size") and any(value.dynamic for value in given)
    pieces: Sequence[Shape | None] | None = None
    if op_type == "Split":
        pieces = shapes.attempt(shapes.split_shapes, call)
    if integer or op_type == "Range":
        node = _index(call, given) if dynamic else None
        found = pieces or [call.shape]
        return [Value(_valid(s), node=node, integer=integer, dynamic=dynamic) for s in found]
    nodes = rule.translate(call)
    if isinstance(nodes, list):
        found = pieces if pieces and len(pieces) == len(nodes) else [call.shape] * len(nodes)
        return [
            Value(_valid(s), node=n, dynamic=dynamic) for n, s in zip(nodes, found, strict=True)
        ]
    first = Value(call.shape, node=nodes, dynamic=dynamic)
    if len(names) == 1:
        return [first]
    if op_type in ("TopK", "MaxPool", "Dropout"):
        index = call.emit(ops.Index(), nodes)
        return [first, Value(call.shape, node=index, integer=True, dynamic=dynamic)]
    state = shapes.attempt(shapes.final_state, call) if op_type in ("LSTM", "GRU", "RNN") else None
    return [first, Value(state, node=nodes, dynamic=dynamic)]


def _valid(shape: Shape | None) -> Shape | None:
    if shape is None or len(shape) > limits.AXES.most:
        return None
    return shape if all(0 <= length < 1 << 256 for length in shape) else None


def _yields_integers(call: Call, given: list[Value]) -> bool:
    if call.op_type in _YIELD_INTEGERS:
        return True
    if call.op_type == "Cast":
        return call.integer("to") not in FLOAT_TYPES
    if call.op_type in ("CastLike", "Where", "OneHot"):
        return given[-1].integer
    if not given or not given[0].integer or any(part in call.op_type for part in _QUANTIZED):
        return False
    return all(value.integer for value in given)


def _index(call: Call, given: list[Value]) -> int:
    sources = {value.node: value for value in given if value.dynamic and value.node is not None}
    if len(sources) == 1 and (only := next(iter(sources.items())))[1].integer:
        return only[0]
    return call.emit(ops.Index(), *sources)
