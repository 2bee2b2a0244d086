"""Output shapes of the common ops. Head sizes and pool sizes come from these.

A rule returns None, or raises one of ``FAILURES``, where the shape cannot be known.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeVar

from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.values import UNKNOWN_FROM, Shape, known, stand_in

T = TypeVar("T")

FAILURES = (ArithmeticError, LookupError, TypeError, ValueError)
#: Exporters write the largest int32 or int64 for "to the end".
_TO_THE_END = (UNKNOWN_FROM - 1, 1 << 62)


def attempt(question: Callable[[Call], T], call: Call) -> T | None:
    """The answer to a question about shapes, or None if the file does not tell."""
    try:
        return question(call)
    except FAILURES:
        return None


def _shape(call: Call, slot: int = 0) -> Shape:
    if (shape := call.value(slot).shape) is None:
        raise LookupError
    return shape


def _listed(call: Call, name: str, slot: int | None = None) -> tuple[int, ...]:
    if (numbers := call.integers(name, slot)) is None:
        raise LookupError
    return numbers


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(min((n for n in lengths if n != 1), default=1) for lengths in columns)[::-1]


def same(call: Call) -> Shape:
    return _shape(call)


def elementwise(call: Call) -> Shape:
    if call.integer("broadcast"):  # before opset 7, the second operand follows the first
        return _shape(call)
    return _broadcast([_shape(call, slot) for slot in call.slots()])


def _matmul(call: Call) -> Shape:
    a, b = _shape(call), _shape(call, 1)
    if call.integer("transA"):
        a = (*a[:-2], a[-1], a[-2])
    if call.integer("transB"):
        b = (*b[:-2], b[-1], b[-2])
    return _broadcast([a[:-2], b[:-2]]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def einsum_terms(call: Call) -> tuple[list[str], str]:
    """The operands' subscripts and the result's, with a dot for an ellipsis."""
    equation = str(call.short("equation")).replace(" ", "").replace("...", ".")
    operands, arrow, result = equation.partition("->")
    if not arrow:
        result = "".join(sorted(c for c in set(operands) if c == "." or operands.count(c) == 1))
    return operands.split(","), result.replace(",", "")


def einsum_lengths(call: Call) -> dict[str, Shape]:
    """The axes that each subscript stands for, as far as the operands' shapes are known."""
    lengths: dict[str, Shape] = {}
    for slot, term in enumerate(einsum_terms(call)[0]):
        if (shape := call.value(slot).shape) is not None:
            dotted = max(0, len(shape) - len(term) + 1)
            for letter in term:
                count = dotted if letter == "." else 1
                lengths[letter] = _broadcast([shape[:count], lengths.get(letter, ())])
                shape = shape[count:]
    return lengths


def _einsum(call: Call) -> Shape:
    lengths = einsum_lengths(call)
    return tuple(n for letter in einsum_terms(call)[1] for n in lengths[letter])


def _windows(call: Call, channels: int, kernel: Shape) -> Shape:
    batch, _, *extent = _shape(call)
    rank = len(kernel)
    strides = call.integers("strides") or (1,) * rank
    dilations = call.integers("dilations") or (1,) * rank
    pads = call.integers("pads") or (0,) * 2 * rank
    extra = call.integers("output_padding") or (0,) * rank
    keeps = str(call.attrs.get("auto_pad", "")).startswith("SAME")
    lengths = []
    for axis, (n, stride) in enumerate(zip(extent, strides, strict=True)):
        reach = dilations[axis] * (kernel[axis] - 1) + 1 - pads[axis] - pads[axis + rank]
        if call.op_type == "ConvTranspose":
            lengths.append(n * stride if keeps else (n - 1) * stride + reach + extra[axis])
        else:
            room = n - 1 if keeps else n - reach
            if call.integer("ceil_mode"):  # but no window starts in the padding at the end
                room = max(room, min(room + stride, n + pads[axis]) - 1)
            lengths.append(
                room // stride + 1 if known(n) or stride == 1 else stand_in(room // stride)
            )
    return (batch, channels, *(call.integers("output_shape") or lengths)[-rank:])


def _conv(call: Call) -> Shape:
    weight = _shape(call, 1)
    transposed = call.op_type == "ConvTranspose"
    return _windows(
        call, weight[1] * call.integer("group", 1) if transposed else weight[0], weight[2:]
    )


def _reshape(call: Call) -> Shape:
    source, wanted = call.value(0).shape, list(_listed(call, "shape", 1))
    for axis, n in enumerate(wanted):
        if n == 0 and not call.integer("allowzero"):
            wanted[axis] = stand_in(axis) if source is None else source[axis]
    if -1 in wanted:
        share = math.prod(source or (0,)) / -math.prod(wanted)
        # Stand-ins that differ may be the same length at run time, so the quotient says nothing.
        exact = share >= 1 and math.isclose(share, round(share), rel_tol=1e-12)
        wanted[wanted.index(-1)] = round(share) if exact else stand_in(wanted)
    return tuple(wanted)


def _flatten(call: Call) -> Shape:
    shape, axis = _shape(call), call.integer("axis", 1)
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def _transpose(call: Call) -> Shape:
    shape, perm = _shape(call), call.integers("perm")
    return shape[::-1] if perm is None else tuple(shape[axis] for axis in perm)


def _squeeze(call: Call) -> Shape:
    shape = _shape(call)
    if not call.has(1) and "axes" not in call.attrs:
        return tuple(n for n in shape if n != 1)
    axes = {axis % len(shape) for axis in _listed(call, "axes", 1)}
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def _unsqueeze(call: Call) -> Shape:
    shape, added = list(_shape(call)), _listed(call, "axes", 1)
    rank = len(shape) + len(added)
    for axis in sorted(axis % rank for axis in added):
        shape.insert(axis, 1)
    return tuple(shape)


def _with(shape: Shape, axis: int, *lengths: int) -> Shape:
    axis = range(len(shape))[axis]
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def _concat(call: Call) -> Shape:
    axis, shapes = call.integer("axis", 1), [_shape(call, slot) for slot in call.slots()]
    rest = _broadcast([_with(shape, axis, 1) for shape in shapes])
    return _with(rest, axis, sum(shape[axis] for shape in shapes))


def slice_ranges(call: Call) -> dict[int, range]:
    """The positions that a ``Slice`` keeps, by axis."""
    shape, starts = _shape(call), _listed(call, "starts", 1)
    axes = _listed(call, "axes", 3) if call.has(3) or "axes" in call.attrs else range(len(starts))
    steps = _listed(call, "steps", 4) if call.has(4) else (1,) * len(starts)
    ranges = {}
    for axis, start, stop, by in zip(axes, starts, _listed(call, "ends", 2), steps, strict=True):
        length = shape[axis]
        if stop == _TO_THE_END[0] or stop >= _TO_THE_END[1]:
            stop = length
        elif stop >= UNKNOWN_FROM:
            length = max(length, stop)
        ranges[axis % len(shape)] = range(length)[start:stop:by]
    return ranges


def _slice(call: Call) -> Shape:
    ranges = slice_ranges(call)
    return tuple(len(ranges[axis]) if axis in ranges else n for axis, n in enumerate(_shape(call)))


def split_shapes(call: Call) -> list[Shape]:
    """The shape of each piece of a ``Split``."""
    shape, axis, count = _shape(call), call.integer("axis"), len(call.node["output"])
    if call.has(1) or "split" in call.attrs:
        return [_with(shape, axis, n) for n in _listed(call, "split", 1)]
    each = -(-shape[axis] // count)
    return [_with(shape, axis, min(each, shape[axis] - each * piece)) for piece in range(count)]


def reduced_axes(call: Call) -> set[int]:
    rank = len(_shape(call))
    axes = _listed(call, "axes", 1) if call.has(1) else call.integers("axes")
    if not axes:
        return set() if call.integer("noop_with_empty_axes") else set(range(rank))
    return {axis % rank for axis in axes}


def reduction(call: Call) -> Shape:
    axes, keeps = reduced_axes(call), call.integer("keepdims", 1)
    return tuple(
        1 if i in axes else n for i, n in enumerate(_shape(call)) if keeps or i not in axes
    )


def _pad(call: Call) -> Shape | None:
    shape, pads = _shape(call), _listed(call, "pads", 1)
    axes = _listed(call, "axes", 3) if call.has(3) else range(len(shape))
    added = {axis % len(shape): pads[i] + pads[i + len(axes)] for i, axis in enumerate(axes)}
    return tuple(n + added.get(axis, 0) for axis, n in enumerate(shape))


def _resize(call: Call) -> Shape | None:
    if "axes" in call.attrs:
        return None
    if call.has(3):
        return _listed(call, "sizes", 3)
    scales = call.attrs.get("scales") or call.array(min(2, len(call.inputs) - 1))
    if scales is None:
        return None
    return tuple(int(n * scale) for n, scale in zip(_shape(call), scales, strict=True))


def _depth_to_space(call: Call) -> Shape:
    (batch, channels, height, width), block = _shape(call), call.integer("blocksize")
    return batch, channels // block**2, height * block, width * block


def _recurrent(call: Call) -> Shape:
    first, second, _ = _shape(call)
    directions, _, hidden = _shape(call, 2)
    if call.integer("layout"):
        return first, second, directions, hidden
    return first, directions, second, hidden


def final_state(call: Call) -> Shape:
    """Of a recurrent layer: its first result's shape, without the axis of time."""
    return _with(_recurrent(call), call.integer("layout"))


def _attention(call: Call) -> Shape:
    """The query's shape, with the value's head size. onnxruntime's own op keeps its input's."""
    if "num_heads" in call.attrs:
        return _shape(call)
    query, value = _shape(call), _shape(call, 2)
    heads = call.integer("q_num_heads", 1), call.integer("kv_num_heads", 1)
    return (*query[:-1], value[-1] if len(query) == 4 else value[-1] * heads[0] // heads[1])


def _range(call: Call) -> Shape:
    start, stop, by = (_listed(call, "", slot)[0] for slot in range(3))
    return (len(range(start, stop, by)),)


RULES: dict[str, Callable[[Call], Shape | None]] = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "ConvInteger"), _conv),
    **dict.fromkeys(
        ("MaxPool", "AveragePool", "LpPool"),
        lambda call: _windows(call, _shape(call)[1], _listed(call, "kernel_shape")),
    ),
    **dict.fromkeys(
        ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"),
        lambda call: _shape(call)[:2] + (1,) * (len(_shape(call)) - 2),
    ),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda call: _listed(call, "", 0),
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "Expand": lambda call: _broadcast([_shape(call), _listed(call, "", 1)]),
    "Flatten": _flatten,
    "Gather": lambda call: _with(_shape(call), call.integer("axis"), *_shape(call, 1)),
    "GatherElements": lambda call: _shape(call, 1),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda call: (len(_shape(call)[call.integer("start") : call.attrs.get("end")]),),
    "Size": lambda call: (),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": lambda call: tuple(
        n * k for n, k in zip(_shape(call), _listed(call, "", 1), strict=True)
    ),
    "TopK": lambda call: _with(_shape(call), call.integer("axis", -1), *_listed(call, "", 1)),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
