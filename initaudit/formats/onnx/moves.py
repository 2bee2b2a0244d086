"""Ops that only move values, or pick among them."""

from functools import partial

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.values import known_shape, known_size
from initaudit.model import ops
from initaudit.model.ops import Op


def move(call: Call) -> int:
    op = ops.PixelShuffle() if call.op_type == "DepthToSpace" else ops.Move()
    return call.emit(op, call.data(0))


def _transpose(call: Call) -> int:
    perm, shape = call.integers("perm"), call.value(0).shape
    if perm is not None and sorted(perm) != list(range(len(perm if shape is None else shape))):
        raise ValueError("its perm is no permutation of the axes")
    role = "weight" if len(shape or ()) == 2 and call.is_parameter(0) else ""
    return call.emit(ops.Transpose(perm), call.data(0, role))


def _slice(call: Call) -> int:
    shape, ranges = call.value(0).shape or (), shapes.attempt(shapes.slice_ranges, call)
    cuts = [(axis, kept) for axis, kept in (ranges or {}).items() if kept != range(shape[axis])]
    if ranges is not None and not cuts:
        return move(call)
    if len(cuts) != 1 or cuts[0][1].step != 1 or known_size((cuts[0][1].stop,)) is None:
        return call.emit(ops.Slice(), call.data(0))
    axis, kept = cuts[0]
    return call.emit(ops.Slice(axis, (kept.start, kept.stop)), call.data(0))


def _split(call: Call) -> list[int]:
    count, axis, x = len(call.node["output"]), call.integer("axis"), call.data(0)
    pieces = shapes.attempt(shapes.split_shapes, call) or []
    stated = shapes.attempt(lambda call: call.integers("split", 1), call)
    sizes = [shape[axis] for shape in pieces] or stated
    if not sizes or len(sizes) != count or known_shape(tuple(sizes)) is None:
        return [call.add(ops.Slice(axis), x) for _ in range(count)]
    return call.pieces(x, sizes, axis)


def _gathering(op: Op, slots: slice, call: Call) -> int:
    return call.emit(op, *(call.data(slot) for slot in call.slots()[slots]))


def _concat(call: Call) -> int:
    return call.concat([*map(call.data, call.slots())], known_shape(call.shape))


def _dequantize(call: Call) -> int:
    stored = call.value(0).stored
    if stored is not None and len(stored.shape) > 1 and stored.tensor is not None:
        call.translation.skip(stored, f"quantized to {stored.tensor.dtype.name}")
    return move(call)


RULES: dict[str, Rule] = {
    **each("Cast CastLike Trilu QuantizeLinear RotaryEmbedding ReverseSequence", Rule(move)),
    **each(
        "Reshape Flatten Squeeze Unsqueeze Expand Tile Pad Resize Upsample DepthToSpace TopK "
        "SpaceToDepth GatherElements GatherND Compress CenterCropPad GridSample Col2Im "
        "SplitToSequence ConcatFromSequence OptionalGetElement",
        Rule(move, None),
    ),
    **each(
        "ScatterND ScatterElements Scatter", Rule(partial(_gathering, ops.Select(), slice(0, 3, 2)))
    ),
    **each("Concat SequenceConstruct", Rule(_concat, None)),
    "DequantizeLinear": Rule(_dequantize),
    "Optional": Rule(lambda call: move(call) if call.has(0) else call.add(ops.Constant())),
    "SequenceAt": Rule(partial(_gathering, ops.Slice(), slice(1)), None),
    "SequenceInsert": Rule(partial(_gathering, ops.Concat(), slice(2)), None),
    "Slice": Rule(_slice),
    "Split": Rule(_split, None),
    "Transpose": Rule(_transpose),
    "Where": Rule(partial(_gathering, ops.Select(), slice(1, 3)), shapes.elementwise),
}
