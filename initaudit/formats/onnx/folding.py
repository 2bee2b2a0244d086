"""Evaluates shape arithmetic and other small constants, such as attention's 1/sqrt(head size)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.schema import BOOL, FLOAT_TYPES
from initaudit.formats.onnx.shapes import slice_ranges
from initaudit.formats.onnx.values import MAX_FOLDED, UNKNOWN_FROM
from initaudit.model.dtypes import Array

_AS_IN_NUMPY = "Abs Add Ceil Equal Floor Greater Less Mod Reciprocal Sqrt Where"
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op_type: getattr(np, op_type.lower()) for op_type in _AS_IN_NUMPY.split()},
    **{"And": np.logical_and, "Not": np.logical_not, "Neg": np.negative},
    **{"Mul": np.multiply, "Pow": np.power, "Sub": np.subtract},
}


def _is_unknown(array: Array) -> bool:
    return bool((np.abs(array) >= UNKNOWN_FROM).any())


def _cast(call: Call, array: Array, *_: Array) -> Array | None:
    code = call.integer("to")
    if code == BOOL:
        return np.asarray(array != 0)
    if code not in FLOAT_TYPES:
        return np.asarray(np.trunc(array))
    return None if call.value(0).integer and _is_unknown(array) else array


def _divide(call: Call, a: Array, b: Array) -> Array:
    return np.asarray(np.trunc(a / b) if call.value(0).integer else a / b)


def _slice(call: Call, array: Array, *_: Array) -> Array:
    for axis, kept in slice_ranges(call).items():
        array = array.take(kept[: MAX_FOLDED + 1], axis)
    return array


def _reshape(call: Call, array: Array, *_: Array) -> Array:
    return array.reshape(call.shape or ())


_OTHERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten"), _reshape),
    "Cast": _cast,
    "Concat": lambda call, *parts: np.concatenate(parts, call.integer("axis", 1)),
    "Div": _divide,
    "Expand": lambda call, array, _: np.broadcast_to(array, call.shape),
    "Gather": lambda call, array, ids: array.take(ids.astype(int), call.integer("axis")),
    "Slice": _slice,
    "Transpose": lambda call, array: array.transpose(call.integers("perm")),
}


def fold(call: Call) -> Array | None:
    """The node's result, if it is small and made of constants that are no parameters."""
    op_type = call.op_type
    if op_type in ("Shape", "Size"):
        if (shape := call.value(0).shape) is None:
            return None
        kept = shape[call.integer("start") : call.attrs.get("end")]
        return np.array(kept if op_type == "Shape" else math.prod(shape), np.float64)
    if op_type not in _ELEMENTWISE and op_type not in _OTHERS:
        return None
    slots = call.slots()
    if call.shape is None or math.prod(call.shape) > MAX_FOLDED:
        return None
    if any(call.value(slot).dynamic for slot in slots) or any(map(call.is_parameter, slots)):
        return None
    arrays = [call.array(slot) for slot in slots]
    # A constant that fills an unknown shape keeps just its one value.
    if any(a is None or a.shape != call.value(s).shape for s, a in zip(slots, arrays, strict=True)):
        return None
    if op_type == "Mod" and any(_is_unknown(array) for array in arrays if array is not None):
        return None
    if op_type in _ELEMENTWISE:
        result = _ELEMENTWISE[op_type](*arrays[: getattr(_ELEMENTWISE[op_type], "nin", 3)])
    else:
        result = _OTHERS[op_type](call, *arrays)
    return None if result is None else np.asarray(result, np.float64)
