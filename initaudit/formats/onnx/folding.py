"""Evaluates shape arithmetic and other small constants, such as attention's 1/sqrt(head size)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from initaudit.formats.onnx.schema import BOOL, FLOAT_TYPES
from initaudit.formats.onnx.shapes import slice_ranges
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import MAX_FOLDED, UNKNOWN_FROM
from initaudit.model.dtypes import Array

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "Less": np.less,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def _is_unknown(array: Array) -> bool:
    return bool((np.abs(array) >= UNKNOWN_FROM).any())


def _cast(step: Step, array: Array, *_: Array) -> Array | None:
    code = step.integer("to")
    if code == BOOL:
        return np.asarray(array != 0)
    if code not in FLOAT_TYPES:
        return np.asarray(np.trunc(array))
    return None if step.value(0).integer and _is_unknown(array) else array


def _divide(step: Step, a: Array, b: Array) -> Array:
    return np.asarray(np.trunc(a / b) if step.value(0).integer else a / b)


def _slice(step: Step, array: Array, *_: Array) -> Array:
    for axis, kept in slice_ranges(step).items():
        array = array.take(kept[: MAX_FOLDED + 1], axis)
    return array


def _reshape(step: Step, array: Array, *_: Array) -> Array:
    return array.reshape(step.shape or ())


_OTHERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten"), _reshape),
    "Cast": _cast,
    "Concat": lambda step, *parts: np.concatenate(parts, step.integer("axis", 1)),
    "Div": _divide,
    "Expand": lambda step, array, _: np.broadcast_to(array, step.shape),
    "Gather": lambda step, array, ids: array.take(ids.astype(int), step.integer("axis")),
    "Slice": _slice,
    "Transpose": lambda step, array: array.transpose(step.integers("perm")),
}


def fold(step: Step) -> Array | None:
    """The node's result, if it is small and made of constants that are no parameters."""
    op_type = step.op_type
    if op_type in ("Shape", "Size"):
        if (shape := step.value(0).shape) is None:
            return None
        kept = shape[step.integer("start") : step.attrs.get("end")]
        return np.array(kept if op_type == "Shape" else math.prod(shape), np.float64)
    if op_type not in _ELEMENTWISE and op_type not in _OTHERS:
        return None
    slots = step.slots()
    if step.shape is None or math.prod(step.shape) > MAX_FOLDED:
        return None
    if any(step.value(slot).dynamic for slot in slots) or any(map(step.is_parameter, slots)):
        return None
    arrays = [step.array(slot) for slot in slots]
    # A constant that fills an unknown shape keeps just its one value.
    if any(a is None or a.shape != step.value(s).shape for s, a in zip(slots, arrays, strict=True)):
        return None
    if op_type == "Mod" and any(_is_unknown(array) for array in arrays if array is not None):
        return None
    if op_type in _ELEMENTWISE:
        result = _ELEMENTWISE[op_type](*arrays[: getattr(_ELEMENTWISE[op_type], "nin", 3)])
    else:
        result = _OTHERS[op_type](step, *arrays)
    return None if result is None else np.asarray(result, np.float64)
