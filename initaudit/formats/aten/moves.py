"""Ops that only move or choose values."""

from collections.abc import Sequence

from initaudit.formats.aten.builder import Call, Table, Value
from initaudit.model import ops

TABLE = Table()

RESHAPES = """view view_as unsafe_view reshape reshape_as reshape_alias flatten unflatten squeeze
    unsqueeze expand expand_as alias detach data as_strided ravel diagonal unfold"""
TRANSPOSES = "t T mT transpose swapaxes swapdims permute movedim moveaxis numpy_T"
SPLITS = """split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk
    tensor_split unbind"""
#: Ops whose result may share its argument's memory.
VIEWS = frozenset(f"{RESHAPES} {TRANSPOSES} {SPLITS} slice select narrow".split())


@TABLE.of(
    f"""{RESHAPES} contiguous clone to to_copy type type_as float double half bfloat16 cpu cuda
    lift_fresh lift_fresh_copy as_tensor tensor broadcast_to repeat repeat_interleave tile roll flip
    rot90 pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d gather take take_along_dim masked_select topk sort im2col
    pixel_unshuffle channel_shuffle nan_to_num upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_bilinear2d_aa upsample_bicubic2d
    upsample_bicubic2d_aa upsample_trilinear3d grid_sampler pack_padded_sequence
    pad_packed_sequence"""
)
def _move(call: Call) -> Value:
    return call.emit(ops.Move(), call.x)


@TABLE.of("broadcast_tensors")
def _move_each(call: Call) -> list[Value]:
    return [call.emit(ops.Move(), value) for value in call.inputs]


@TABLE.of("copy fill")
def _copy(call: Call) -> Value:
    return call.emit(ops.Move(), call.inputs[-1])


@TABLE.of("pixel_shuffle")
def _pixel_shuffle(call: Call) -> Value:
    return call.emit(ops.PixelShuffle(), call.x)


def _permutation(call: Call) -> list[int]:
    rank = len(call.shape)
    perm = list(range(rank))
    if call.name in ("t", "T", "numpy_T") or rank < 2:
        return perm[::-1]
    if call.name == "permute":
        axes = call.arg(1, "dims")
        return [axis % rank for axis in (call.args[1:] if isinstance(axes, int) else axes)]
    if call.name in ("movedim", "moveaxis"):
        source, destination = (
            [axis % rank for axis in ([axes] if isinstance(axes, int) else axes)]
            for axes in (call.arg(1, "source"), call.arg(2, "destination"))
        )
        perm = [axis for axis in perm if axis not in source]
        for place, axis in sorted(zip(destination, source, strict=True)):
            perm.insert(place, axis)
        return perm
    a, b = call.arg(1, "dim0", -2), call.arg(2, "dim1", -1)
    perm[a], perm[b] = perm[b], perm[a]
    return perm


@TABLE.of(TRANSPOSES)
def _transpose(call: Call) -> Value:
    return call.emit(ops.Transpose(tuple(_permutation(call))), call.x)


@TABLE.of(SPLITS)
def _split(call: Call) -> list[Value]:
    if call.name == "unbind":
        places = range(len(call.outputs))
        return [call.emit(ops.Slice(call.axis(1), (i, i + 1)), call.x) for i in places]
    widths = [output.shape[call.axis(2)] for output in call.outputs]
    return [*map(call.held, call.builder.pieces(call.builder.node(call.x), widths, call.axis(2)))]


def _sliced(call: Call, cuts: Sequence[tuple[int, int | slice]]) -> Value:
    """One ``Slice`` for each axis that is really cut; the last has the result's shape."""
    x, places = call.x, list[tuple[int, tuple[int, int] | None]]()
    for axis, cut in cuts:
        length = x.shape[axis]
        if isinstance(cut, int):
            places.append((axis, (cut % length, cut % length + 1)))
            continue
        start, stop, step = cut.indices(length)
        if step != 1 or stop - start < length:
            places.append((axis, (start, max(start, stop)) if step == 1 else None))
    for axis, bounds in places[:-1]:
        shape = (*x.shape[:axis], bounds[1] - bounds[0] if bounds else 1, *x.shape[axis + 1 :])
        x = call.emit(ops.Slice(axis, bounds), x, shape=shape)
    return call.emit(ops.Slice(*places[-1]) if places else ops.Move(), x)


@TABLE.of("slice")
def _slice(call: Call) -> Value:
    cut = slice(call.arg(2, "start"), call.arg(3, "end"), call.arg(4, "step"))
    return _sliced(call, [(call.axis(1), cut)])


@TABLE.of("select")
def _select(call: Call) -> Value:
    return _sliced(call, [(call.axis(1), call.arg(2, "index"))])


@TABLE.of("narrow")
def _narrow(call: Call) -> Value:
    axis = call.axis(1)
    start = call.arg(2, "start") % max(call.x.shape[axis], 1)
    return _sliced(call, [(axis, slice(start, start + call.shape[axis]))])


@TABLE.of("index index_select")
def _gather(call: Call) -> Value:
    table, ids = call.x, call.inputs[-1]
    if ids.varies and not table.varies and call.shape == (*ids.shape, *table.shape[1:2]):
        return call.emit(ops.Embedding(), ids, table)
    return call.emit(ops.Move(), table)


@TABLE.of("getitem")
def _getitem(call: Call) -> Value:
    index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    items = [item for item in index if item is not None]
    if not all(type(item) in (int, slice) or item is ... for item in items):
        return _gather(call)
    skipped = len(call.x.shape) - len(items)
    cuts, axis = [], 0
    for item in items:
        if item is ...:
            axis += skipped
        else:
            cuts.append((axis, item))
        axis += 1
    return _sliced(call, cuts)


@TABLE.of("cat concat concatenate stack hstack vstack")
def _concatenate(call: Call) -> Value:
    parts = [part for part in call.inputs if part.size] or call.inputs
    return call.held(call.builder.concat([*map(call.builder.node, parts)], call.shape))


@TABLE.of("where")
def _where(call: Call) -> Value:
    chosen = call.x if call.x.floating else call.arg(1, "self", call.kwargs.get("input"))
    return call.emit(ops.Select(), chosen, call.arg(2, "other"))


@TABLE.of("masked_fill masked_scatter")
def _masked_fill(call: Call) -> Value:
    return call.emit(ops.Select(), call.x, call.arg(2, "value", call.kwargs.get("source")))


@TABLE.of("setitem index_put")
def _put(call: Call) -> Value:
    op = ops.Add() if call.arg(3, "accumulate") else ops.Select()
    return call.emit(op, call.x, call.arg(2, "values"))


@TABLE.of("scatter index_copy index_fill")
def _scatter(call: Call) -> Value:
    named = (call.kwargs[name] for name in ("source", "value") if name in call.kwargs)
    return call.emit(ops.Select(), call.x, call.arg(3, "src", next(named, None)))


@TABLE.of("slice_scatter select_scatter")
def _scatter_slice(call: Call) -> Value:
    return call.emit(ops.Select(), *call.inputs)


@TABLE.of("tril triu")
def _triangle(call: Call) -> Value:
    return call.emit(ops.Select(), call.x, 0.0)
