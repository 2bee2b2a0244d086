"""Safetensors: a length, a JSON header, then every tensor's bytes with no gap between them."""

import math
import re
from typing import Any

from initaudit.formats import limits
from initaudit.formats.side_files import read_json
from initaudit.formats.source import InputFile, Span
from initaudit.formats.stored import StoredTensor, checked_shape, complex_pairs
from initaudit.formats.weights import Group, Leaf, Unread, assemble, stored_as
from initaudit.model.dtypes import DTYPES, INT8
from initaudit.model.network import Model

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FLOATS |= {"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"}
_FLOATS |= {"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
FLOATS = {code: DTYPES[name] for code, name in _FLOATS.items()}
#: Every type's name but BOOL states its width.
BITS = re.compile(r"[A-Z]{1,4}(\d{1,3})")


def read(file: InputFile) -> Model:
    return assemble(str(file.path), "safetensors", [Group(leaves=load_leaves(file))])


def load_leaves(file: InputFile) -> dict[str, Leaf]:
    length = int.from_bytes(file.read(0, 8), "little")
    header = read_json(file.part(8, length))
    header.pop("__metadata__", None)
    limits.TENSORS.check(len(header), file.path)
    data = file.part(8 + length, file.size - 8 - length)
    leaves, ranges = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [_, _] as offsets}:
                start, stop = checked_shape(offsets, file.path)
                leaves[name] = _leaf(data.part(start, stop - start), dtype, shape)
                ranges.append((start, stop))
            case _:
                raise file.error(f"is corrupt: its entry {name[:200]!r} describes no tensor")
    ranges.sort()
    ends = [0, *(stop for _, stop in ranges)]
    if ends != [*(start for start, _ in ranges), data.size]:
        raise file.error("is corrupt: its tensors overlap, or leave some of its bytes unused")
    return leaves


def _leaf(span: Span, dtype: str, shape: Any) -> Leaf:
    shape = checked_shape(shape, span.file.path)
    width = BITS.match(dtype)
    if math.prod(shape) * (int(width[1]) if width else 8) != 8 * span.size:
        raise span.file.error("is corrupt: a tensor's shape does not match its bytes")
    if dtype not in FLOATS:
        pairs = complex_pairs(span, dtype.replace("C", "complex"), shape)
        return Unread(
            stored_as(dtype),
            len(shape),
            floats=pairs,
            codes=StoredTensor(span, shape, INT8) if dtype == "I8" else None,
        )
    return StoredTensor(span, shape, FLOATS[dtype])
