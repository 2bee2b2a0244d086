"""The floating-point types that weights are stored in, and conversion to and from them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(NamedTuple):
    """A storage type, named as torch names it."""

    name: str
    itemsize: int
    largest: float
    smallest_normal: float
    eps: float

    @property
    def smallest(self) -> float:
        """The smallest positive value, a denormal."""
        return self.smallest_normal * self.eps


FLOAT64 = DType("float64", 8, 1.7976931348623157e308, 2.0**-1022, 2.0**-52)
FLOAT32 = DType("float32", 4, 3.4028234663852886e38, 2.0**-126, 2.0**-23)
FLOAT16 = DType("float16", 2, 65504.0, 2.0**-14, 2.0**-10)
BFLOAT16 = DType("bfloat16", 2, 3.3895313892515355e38, 2.0**-126, 2.0**-7)
DTYPES = {
    dtype.name: dtype
    for dtype in (
        FLOAT64,
        FLOAT32,
        FLOAT16,
        BFLOAT16,
        DType("float8_e4m3fn", 1, 448.0, 2.0**-6, 2.0**-3),
        DType("float8_e4m3fnuz", 1, 240.0, 2.0**-7, 2.0**-3),
        DType("float8_e5m2", 1, 57344.0, 2.0**-14, 2.0**-2),
        DType("float8_e5m2fnuz", 1, 57344.0, 2.0**-15, 2.0**-2),
    )
}


def _numpy_type(dtype: DType) -> Any:
    if hasattr(np, dtype.name):
        return getattr(np, dtype.name)
    import ml_dtypes  # slow to import, so only where NumPy lacks the type

    return getattr(ml_dtypes, dtype.name)


@cache
def _byte_values(dtype: DType) -> Array:
    return np.arange(256, dtype=np.uint8).view(_numpy_type(dtype)).astype(np.float32)


def decode(raw: Array, dtype: DType) -> Array:
    """Little-endian bytes (a uint8 array) as float32, or as float64 if stored so."""
    if dtype is BFLOAT16:
        return np.left_shift(raw.view("<u2"), 16, dtype=np.uint32).view(np.float32)
    if dtype.itemsize == 1:
        return _byte_values(dtype).take(raw)
    values = raw.view(f"<f{dtype.itemsize}")
    return values.astype(np.float32) if dtype is FLOAT16 else values


def encode(values: Array, dtype: DType) -> Array:
    """The bytes (a uint8 array) of the values, rounded to the nearest that the type holds."""
    return np.ascontiguousarray(values, dtype=_numpy_type(dtype)).reshape(-1).view(np.uint8)
