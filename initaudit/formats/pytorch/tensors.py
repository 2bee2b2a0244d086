"""The tensors that torch's ``_rebuild_*`` functions (in ``torch/_utils.py``) would have made."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

import numpy as np

from initaudit.formats.pytorch.pickles import Global, Instance, entries_of
from initaudit.formats.scaled import scaled
from initaudit.formats.source import InputFile, Span
from initaudit.formats.stored import StoredTensor, checked_shape, complex_pairs
from initaudit.formats.weights import SHARD, Leaf, Unread, codes_of, floats_of, stored_as
from initaudit.model.dtypes import DTYPES, FLOAT64, INT8
from initaudit.model.network import LAZY, META
from initaudit.model.tensor import ArrayTensor, Tensor

_STORAGES = """Double float64 8, Float float32 4, Half float16 2, BFloat16 bfloat16 2, Long int64 8,
    Int int32 4, Short int16 2, Char int8 1, Byte uint8 1, Untyped uint8 1, _Untyped uint8 1,
    Bool bool 1, ComplexDouble complex128 16, ComplexFloat complex64 8, QInt32 qint32 4,
    QInt8 qint8 1, QUInt8 quint8 1, QUInt4x2 quint4x2 1, QUInt2x4 quint2x4 1"""
#: Each storage class's dtype and item size.
STORAGE_TYPES = {
    f"{name}Storage": (dtype, int(size))
    for name, dtype, size in map(str.split, _STORAGES.split(","))
}
QUANTIZED = "quantized"
UNREADABLE = {
    "_rebuild_qtensor": QUANTIZED,
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_sparse_csr_tensor": "sparse",
    "_rebuild_nested_tensor": "a nested tensor",
    "_rebuild_meta_tensor_no_storage": META,
    "_rebuild_device_tensor_from_numpy": "pickled as a NumPy array",
    "_rebuild_xla_tensor": "pickled as a NumPy array",
    "UninitializedParameter": LAZY,
    "UninitializedBuffer": LAZY,
    "ShardedTensor": SHARD,
}
PLAIN = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"}
PARAMETERS = {"_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"}
SUBCLASSES = {"_rebuild_from_type_v2", "_rebuild_from_type"}
EIGHT_BIT = ("Int8Tensor", "Float8Tensor")
MOVED = "_rebuild_device_tensor_from_cpu_tensor"
MAKERS = {*UNREADABLE, *PLAIN, *PARAMETERS, *SUBCLASSES, MOVED}
#: A parameter of a subclass of a moved tensor takes four.
MOST_WRAPPERS = 8
#: The parts of a packed weight, or of a module's attribute, that are searched for tensors.
MOST_NESTED = 256


class Storage:
    """A flat array of ``count`` values. Old formats say where it lies only after the pickle."""

    __slots__ = ("big_endian", "dtype", "itemsize", "size", "span")

    def __init__(self, kind: Any, count: Any, file: InputFile) -> None:
        if type(kind) is not Global or kind.name not in STORAGE_TYPES:
            raise file.error("is corrupt: a storage is of no known type")
        self.dtype, self.itemsize = STORAGE_TYPES[kind.name]
        self.size = checked_shape([count], file.path)[0] * self.itemsize
        self.span: Span | None = None
        self.big_endian = False


def is_tensor(value: Any) -> bool:
    maker = value.maker if type(value) is Instance else None
    return maker is not None and maker.name in MAKERS and maker.module.startswith("torch")


def tensor_of(value: Instance, file: InputFile, trainable: bool | None = None) -> Leaf:
    """The tensor for a value that ``is_tensor``. A parameter says itself if it is trainable."""
    for _ in range(MOST_WRAPPERS):
        name = value.maker.name
        if name in UNREADABLE:
            return Unread(UNREADABLE[name], 2, trainable, floats_within(value.args, file))
        if name in PLAIN:
            return _plain(value, file, trainable)
        match value.args:
            case (inner, bool(requires_grad), *_) if name in PARAMETERS:
                trainable = requires_grad if trainable is None else trainable
            case (inner, *_) if name == MOVED or name in PARAMETERS:
                pass
            case (Global(name="_rebuild_wrapper_subclass"), Global() as kind, args, state):
                if (weight := _of_torchao(state, file)) and kind.name in EIGHT_BIT:
                    return weight
                if kind.name != "DTensor":
                    reason = f"a tensor subclass ({kind.name[:80]})"
                    return Unread(reason, 2, trainable, floats_within(state, file))
                if not (inner := _whole_dtensor(args, state, file)):
                    return Unread(SHARD)
            case (maker, _, args, _) if name in SUBCLASSES:
                inner = Instance(maker, args)
            case _:
                break
        if not is_tensor(inner):
            break
        value = inner
    raise file.error("is corrupt: a tensor is not described as torch describes one")


def _nested(value: Any) -> Iterator[Any]:
    """The value and what lies in it, the nearest first. Plain tensors are not opened."""
    found = [value]
    for item in islice(found, MOST_NESTED):
        yield item
        if type(item) is Instance and item.maker.name not in PLAIN:
            found += filter(None, [item.args, item.state, item.entries, item.elements])
        elif type(item) in (tuple, list, dict):
            found += islice(item.values() if type(item) is dict else item, MOST_NESTED)


def floats_within(value: Any, file: InputFile) -> tuple[Tensor, ...]:
    """The float tensors that are nested in a value, and the scale of each quantized one."""
    found: list[Tensor] = []
    for item in _nested(value):
        match item:
            case Instance() if is_tensor(item) and item.maker.name in PLAIN:
                found += floats_of(_plain(item, file, None))
            case (Global(name="per_tensor_affine"), float(scale), _):
                found.append(ArrayTensor(np.array(scale), FLOAT64))
    return tuple(found)


def _of_torchao(state: Any, file: InputFile) -> Tensor | None:
    """Its 8-bit subclasses hold codes and scales."""
    fields = entries_of(state)
    plain = {k: x for k, x in fields.items() if is_tensor(x) and x.maker.name in PLAIN}
    names = ("qdata", "scale", "zero_point")
    data, scales, zeros = (_plain(plain[k], file, None) if k in plain else None for k in names)
    codes = codes_of(data) if fields.get("act_pre_scale") is None else None
    if codes and isinstance(scales, Tensor) and (zeros is None or codes_of(zeros)):
        return scaled(codes, scales, codes_of(zeros))
    return None


def _whole_dtensor(args: Any, state: Any, file: InputFile) -> Instance | None:
    """The local tensor of a DTensor, if that is all of it."""
    match state, args:
        case (_, {"_local_tensor": local}) | {"_local_tensor": local}, (_, _, shape, *_):
            if is_tensor(local) and local.maker.name in PLAIN and len(local.args) > 2:
                whole = checked_shape(local.args[2], file.path) == checked_shape(shape, file.path)
                return local if whole else None
    return None


def _plain(value: Instance, file: InputFile, trainable: bool | None) -> Leaf:
    match value.args:
        case (Storage(span=Span() as span) as storage, offset, shape, strides, *rest):
            pass
        case _:
            raise file.error("is corrupt: a tensor has no data")
    dtype = storage.dtype
    if value.maker.name == "_rebuild_tensor_v3":
        dtype = rest.pop(2).name if len(rest) > 2 and type(rest[2]) is Global else "no type"
    shape, negated = unwrap_size(shape), len(rest) > 2 and entries_of(rest[2]).get("neg")
    if dtype not in DTYPES:
        pairs = complex_pairs(span, dtype, shape, offset, unwrap_size(strides), storage.big_endian)
        codes = (
            StoredTensor(span, shape, INT8, offset, unwrap_size(strides))
            if dtype == INT8.name
            else None
        )
        return Unread(
            stored_as(dtype), len(checked_shape(shape, file.path)), trainable, pairs, codes
        )
    layout = (shape, DTYPES[dtype], offset, unwrap_size(strides))
    tensor = StoredTensor(span, *layout, big_endian=storage.big_endian, trainable=trainable)
    reason = "stored as a negated view"
    return Unread(reason, len(tensor.shape), trainable, (tensor,)) if negated else tensor


def unwrap_size(value: Any) -> Any:
    """The numbers of a ``torch.Size``, or of a list that TorchScript has tagged with its type."""
    wrappers = ("Size", "build_intlist", "build_doublelist", "restore_type_tag")
    if type(value) is Instance and value.maker.name in wrappers and value.args:
        return value.args[0]
    return value


def count_of(value: Any, file: InputFile) -> int | None:
    """A step count, which may be a number or a tensor of one value."""
    if is_tensor(value):
        match value.args:
            case (Storage(dtype="int64", span=Span() as span) as storage, 0, (), *_):
                order: Literal["big", "little"] = "big" if storage.big_endian else "little"
                value = int.from_bytes(span.read(0, 8), order, signed=True)
            case _:
                value = tensor_of(value, file)
    if isinstance(value, StoredTensor) and value.size == 1 and value.cost <= 8:
        value = value.read().item()
    return int(value) if type(value) in (int, float) and 0 <= value < 2**63 else None
