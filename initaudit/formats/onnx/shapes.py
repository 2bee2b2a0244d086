"""Output shapes of the common ops. Head sizes and pool sizes come from these.

A rule returns None, or raises one of ``FAILURES``, where the shape cannot be known.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeVar

from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import UNKNOWN_FROM, Shape, known, stand_in

T = TypeVar("T")

FAILURES = (ArithmeticError, LookupError, TypeError, ValueError)
#: Exporters write the largest int32 or int64 for "to the end".
_TO_THE_END = (UNKNOWN_FROM - 1, 1 << 62)


def attempt(question: Callable[[Step], T], step: Step) -> T | None:
    """The answer to a question about shapes, or None if the file does not tell."""
    try:
        return question(step)
    except FAILURES:
        return None


def _shape(step: Step, slot: int = 0) -> Shape:
    if (shape := step.value(slot).shape) is None:
        raise LookupError
    return shape


def _listed(step: Step, name: str, slot: int | None = None) -> tuple[int, ...]:
    if (numbers := step.integers(name, slot)) is None:
        raise LookupError
    return numbers


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(min((n for n in lengths if n != 1), default=1) for lengths in columns)[::-1]


def same(step: Step) -> Shape:
    return _shape(step)


def elementwise(step: Step) -> Shape:
    if step.integer("broadcast"):  # before opset 7, the second operand follows the first
        return _shape(step)
    return _broadcast([_shape(step, slot) for slot in step.slots()])


def _matmul(step: Step) -> Shape:
    a, b = _shape(step), _shape(step, 1)
    if step.integer("transA"):
        a = (*a[:-2], a[-1], a[-2])
    if step.integer("transB"):
        b = (*b[:-2], b[-1], b[-2])
    return _broadcast([a[:-2], b[:-2]]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def einsum_terms(step: Step) -> tuple[list[str], str]:
    """The operands' subscripts and the result's, with a dot for an ellipsis."""
    equation = str(step.short("equation")).replace(" ", "").replace("...", ".")
    operands, arrow, result = equation.partition("->")
    if not arrow:
        result = "".join(sorted(c for c in set(operands) if c == "." or operands.count(c) == 1))
    return operands.split(","), result.replace(",", "")


def einsum_lengths(step: Step) -> dict[str, Shape]:
    """The axes that each subscript stands for, as far as the operands' shapes are known."""
    lengths: dict[str, Shape] = {}
    for slot, term in enumerate(einsum_terms(step)[0]):
        if (shape := step.value(slot).shape) is not None:
            dotted = max(0, len(shape) - len(term) + 1)
            for letter in term:
                count = dotted if letter == "." else 1
                lengths[letter] = _broadcast([shape[:count], lengths.get(letter, ())])
                shape = shape[count:]
    return lengths


def _einsum(step: Step) -> Shape:
    lengths = einsum_lengths(step)
    return tuple(n for letter in einsum_terms(step)[1] for n in lengths[letter])


def _windows(step: Step, channels: int, kernel: Shape) -> Shape:
    batch, _, *extent = _shape(step)
    rank = len(kernel)
    strides = step.integers("strides") or (1,) * rank
    dilations = step.integers("dilations") or (1,) * rank
    pads = step.integers("pads") or (0,) * 2 * rank
    extra = step.integers("output_padding") or (0,) * rank
    keeps = str(step.attrs.get("auto_pad", "")).startswith("SAME")
    lengths = []
    for axis, (n, stride) in enumerate(zip(extent, strides, strict=True)):
        reach = dilations[axis] * (kernel[axis] - 1) + 1 - pads[axis] - pads[axis + rank]
        if step.op_type == "ConvTranspose":
            lengths.append(n * stride if keeps else (n - 1) * stride + reach + extra[axis])
        else:
            room = n - 1 if keeps else n - reach
            if step.integer("ceil_mode"):  # but no window starts in the padding at the end
                room = max(room, min(room + stride, n + pads[axis]) - 1)
            lengths.append(
                room // stride + 1 if known(n) or stride == 1 else stand_in(room // stride)
            )
    return (batch, channels, *(step.integers("output_shape") or lengths)[-rank:])


def _conv(step: Step) -> Shape:
    weight = _shape(step, 1)
    transposed = step.op_type == "ConvTranspose"
    return _windows(
        step, weight[1] * step.integer("group", 1) if transposed else weight[0], weight[2:]
    )


def _reshape(step: Step) -> Shape:
    source, wanted = step.value(0).shape, list(_listed(step, "shape", 1))
    for axis, n in enumerate(wanted):
        if n == 0 and not step.integer("allowzero"):
            wanted[axis] = stand_in(axis) if source is None else source[axis]
    if -1 in wanted:
        share = math.prod(source or (0,)) / -math.prod(wanted)
        # Stand-ins that differ may be the same length at run time, so the quotient says nothing.
        exact = share >= 1 and math.isclose(share, round(share), rel_tol=1e-12)
        wanted[wanted.index(-1)] = round(share) if exact else stand_in(wanted)
    return tuple(wanted)


def _flatten(step: Step) -> Shape:
    shape, axis = _shape(step), step.integer("axis", 1)
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def _transpose(step: Step) -> Shape:
    shape, perm = _shape(step), step.integers("perm")
    return shape[::-1] if perm is None else tuple(shape[axis] for axis in perm)


def _squeeze(step: Step) -> Shape:
    shape = _shape(step)
    if not step.has(1) and "axes" not in step.attrs:
        return tuple(n for n in shape if n != 1)
    axes = {axis % len(shape) for axis in _listed(step, "axes", 1)}
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def _unsqueeze(step: Step) -> Shape:
    shape, added = list(_shape(step)), _listed(step, "axes", 1)
    rank = len(shape) + len(added)
    for axis in sorted(axis % rank for axis in added):
        shape.insert(axis, 1)
    return tuple(shape)


def _with(shape: Shape, axis: int, *lengths: int) -> Shape:
    axis = range(len(shape))[axis]
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def _concat(step: Step) -> Shape:
    axis, shapes = step.integer("axis", 1), [_shape(step, slot) for slot in step.slots()]
    rest = _broadcast([_with(shape, axis, 1) for shape in shapes])
    return _with(rest, axis, sum(shape[axis] for shape in shapes))


def slice_ranges(step: Step) -> dict[int, range]:
    """The positions that a ``Slice`` keeps, by axis."""
    shape, starts = _shape(step), _listed(step, "starts", 1)
    axes = _listed(step, "axes", 3) if step.has(3) or "axes" in step.attrs else range(len(starts))
    steps = _listed(step, "steps", 4) if step.has(4) else (1,) * len(starts)
    ranges = {}
    for axis, start, stop, by in zip(axes, starts, _listed(step, "ends", 2), steps, strict=True):
        length = shape[axis]
        if stop == _TO_THE_END[0] or stop >= _TO_THE_END[1]:
            stop = length
        elif stop >= UNKNOWN_FROM:
            length = max(length, stop)
        ranges[axis % len(shape)] = range(length)[start:stop:by]
    return ranges


def _slice(step: Step) -> Shape:
    ranges = slice_ranges(step)
    return tuple(len(ranges[axis]) if axis in ranges else n for axis, n in enumerate(_shape(step)))


def split_shapes(step: Step) -> list[Shape]:
    """The shape of each piece of a ``Split``."""
    shape, axis, count = _shape(step), step.integer("axis"), len(step.node["output"])
    if step.has(1) or "split" in step.attrs:
        return [_with(shape, axis, n) for n in _listed(step, "split", 1)]
    each = -(-shape[axis] // count)
    return [_with(shape, axis, min(each, shape[axis] - each * piece)) for piece in range(count)]


def reduced_axes(step: Step) -> set[int]:
    rank = len(_shape(step))
    axes = _listed(step, "axes", 1) if step.has(1) else step.integers("axes")
    if not axes:
        return set() if step.integer("noop_with_empty_axes") else set(range(rank))
    return {axis % rank for axis in axes}


def reduction(step: Step) -> Shape:
    axes, keeps = reduced_axes(step), step.integer("keepdims", 1)
    return tuple(
        1 if i in axes else n for i, n in enumerate(_shape(step)) if keeps or i not in axes
    )


def _pad(step: Step) -> Shape | None:
    shape, pads = _shape(step), _listed(step, "pads", 1)
    axes = _listed(step, "axes", 3) if step.has(3) else range(len(shape))
    added = {axis % len(shape): pads[i] + pads[i + len(axes)] for i, axis in enumerate(axes)}
    return tuple(n + added.get(axis, 0) for axis, n in enumerate(shape))


def _resize(step: Step) -> Shape | None:
    if "axes" in step.attrs:
        return None
    if step.has(3):
        return _listed(step, "sizes", 3)
    scales = step.attrs.get("scales") or step.array(min(2, len(step.inputs) - 1))
    if scales is None:
        return None
    return tuple(int(n * scale) for n, scale in zip(_shape(step), scales, strict=True))


def _depth_to_space(step: Step) -> Shape:
    (batch, channels, height, width), block = _shape(step), step.integer("blocksize")
    return batch, channels // block**2, height * block, width * block


def _recurrent(step: Step) -> Shape:
    first, second, _ = _shape(step)
    directions, _, hidden = _shape(step, 2)
    if step.integer("layout"):
        return first, second, directions, hidden
    return first, directions, second, hidden


def final_state(step: Step) -> Shape:
    """Of a recurrent layer: its first result's shape, without the axis of time."""
    return _with(_recurrent(step), step.integer("layout"))


def _attention(step: Step) -> Shape:
    """The query's shape, with the value's head size. onnxruntime's own op keeps its input's."""
    if "num_heads" in step.attrs:
        return _shape(step)
    query, value = _shape(step), _shape(step, 2)
    heads = step.integer("q_num_heads", 1), step.integer("kv_num_heads", 1)
    return (*query[:-1], value[-1] if len(query) == 4 else value[-1] * heads[0] // heads[1])


def _range(step: Step) -> Shape:
    start, stop, by = (_listed(step, "", slot)[0] for slot in range(3))
    return (len(range(start, stop, by)),)


RULES: dict[str, Callable[[Step], Shape | None]] = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "ConvInteger"), _conv),
    **dict.fromkeys(
        ("MaxPool", "AveragePool", "LpPool"),
        lambda step: _windows(step, _shape(step)[1], _listed(step, "kernel_shape")),
    ),
    **dict.fromkeys(
        ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"),
        lambda step: _shape(step)[:2] + (1,) * (len(_shape(step)) - 2),
    ),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda step: _listed(step, "", 0),
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "Expand": lambda step: _broadcast([_shape(step), _listed(step, "", 1)]),
    "Flatten": _flatten,
    "Gather": lambda step: _with(_shape(step), step.integer("axis"), *_shape(step, 1)),
    "GatherElements": lambda step: _shape(step, 1),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda step: (len(_shape(step)[step.integer("start") : step.attrs.get("end")]),),
    "Size": lambda step: (),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": lambda step: tuple(
        n * k for n, k in zip(_shape(step), _listed(step, "", 1), strict=True)
    ),
    "TopK": lambda step: _with(_shape(step), step.integer("axis", -1), *_listed(step, "", 1)),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
