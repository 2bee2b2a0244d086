"""Ops that only move values, or pick among them."""

from functools import partial

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import known_shape, known_size
from initaudit.model import ops
from initaudit.model.ops import Op


def move(step: Step) -> int:
    op = ops.PixelShuffle() if step.op_type == "DepthToSpace" else ops.Move()
    return step.emit(op, step.data(0))


def _transpose(step: Step) -> int:
    perm, shape = step.integers("perm"), step.value(0).shape
    if perm is not None and sorted(perm) != list(range(len(perm if shape is None else shape))):
        raise ValueError("its perm is no permutation of the axes")
    role = "weight" if len(shape or ()) == 2 and step.is_parameter(0) else ""
    return step.emit(ops.Transpose(perm), step.data(0, role))


def _slice(step: Step) -> int:
    shape, ranges = step.value(0).shape or (), shapes.attempt(shapes.slice_ranges, step)
    cuts = [(axis, kept) for axis, kept in (ranges or {}).items() if kept != range(shape[axis])]
    if ranges is not None and not cuts:
        return move(step)
    if len(cuts) != 1 or cuts[0][1].step != 1 or known_size((cuts[0][1].stop,)) is None:
        return step.emit(ops.Slice(), step.data(0))
    axis, kept = cuts[0]
    return step.emit(ops.Slice(axis, (kept.start, kept.stop)), step.data(0))


def _split(step: Step) -> list[int]:
    count, axis, x = len(step.node["output"]), step.integer("axis"), step.data(0)
    pieces = shapes.attempt(shapes.split_shapes, step) or []
    stated = shapes.attempt(lambda step: step.integers("split", 1), step)
    sizes = [shape[axis] for shape in pieces] or stated
    if not sizes or len(sizes) != count or known_shape(tuple(sizes)) is None:
        return [step.add(ops.Slice(axis), x) for _ in range(count)]
    return step.pieces(x, sizes, axis)


def _gathering(op: Op, slots: slice, step: Step) -> int:
    return step.emit(op, *(step.data(slot) for slot in step.slots()[slots]))


def _concat(step: Step) -> int:
    return step.concat([*map(step.data, step.slots())], known_shape(step.shape))


def _dequantize(step: Step) -> int:
    stored = step.value(0).stored
    if stored is not None and len(stored.shape) > 1 and stored.tensor is not None:
        step.translation.skip(stored, f"quantized to {stored.tensor.dtype.name}")
    return move(step)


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
    "Optional": Rule(lambda step: move(step) if step.has(0) else step.add(ops.Constant())),
    "SequenceAt": Rule(partial(_gathering, ops.Slice(), slice(1)), None),
    "SequenceInsert": Rule(partial(_gathering, ops.Concat(), slice(2)), None),
    "Slice": Rule(_slice),
    "Split": Rule(_split, None),
    "Transpose": Rule(_transpose),
    "Where": Rule(partial(_gathering, ops.Select(), slice(1, 3)), shapes.elementwise),
}
