"""The floating-point types that weights are stored in, and conversion to and from them."""

from collections.abc import Callable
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
#: No weight has this type, but the codes of a quantized one do.
INT8 = DType("int8", 1, 127.0, 1.0, 1.0)
#: The type of the real and of the imaginary part.
COMPLEX_PARTS = {"complex32": FLOAT16, "complex64": FLOAT32, "complex128": FLOAT64}


def _numpy_type(dtype: DType) -> Any:
    if hasattr(np, dtype.name):
        return getattr(np, dtype.name)
    import ml_dtypes  # slow to import, so only where NumPy lacks the type

    return getattr(ml_dtypes, dtype.name)


@cache
def _byte_values(dtype: DType) -> Array:
    return np.asarray(np.arange(256, dtype=np.uint8).view(_numpy_type(dtype)), np.float32)


def decoder(dtype: DType, most: int) -> Callable[[Array], Array]:
    """``decode`` for up to ``most`` values at a time. Each result overwrites the one before."""
    if dtype.itemsize >= 4:
        return lambda raw: raw.view(f"<f{dtype.itemsize}")
    floats = np.empty(most + 1, np.float32)
    if dtype.itemsize == 1:
        table = _byte_values(dtype)
        return lambda raw: table.take(raw, out=floats[: len(raw)], mode="wrap")
    widen = _widen_bfloat16 if dtype == BFLOAT16 else _widen_float16
    return lambda raw: widen(raw.view("<u2"), floats)


def _widen_bfloat16(bits: Array, floats: Array) -> Array:
    # A bfloat16 is the high half of a float32. Casting to integers that start two bytes late
    # puts it there, in half the time of a cast and a shift.
    halves = floats.view("<u2")
    halves[0] = 0
    halves[1 : 1 + 2 * len(bits)].view("<u4")[:] = bits
    return floats[: len(bits)]


def _widen_float16(bits: Array, floats: Array) -> Array:
    # Moving the bits and rescaling the exponent is exact for finite values, denormals too, and
    # takes a quarter of the time of NumPy's cast.
    values, signed = floats[: len(bits)], bits.view("<i2")
    if signed.max(initial=0) >= 0x7C00 or bits.max(initial=0) >= 0xFC00:
        values[:] = bits.view("<f2")
        return values
    values.view(np.int32)[:] = signed
    wide = values.view(np.uint32)
    wide <<= 13
    wide &= 0x8FFFFFFF
    values *= np.float32(2.0**112)
    return values


def decode(raw: Array, dtype: DType) -> Array:
    """Little-endian bytes (a uint8 array) as float32, or as float64 if stored so."""
    return decoder(dtype, len(raw) // dtype.itemsize)(raw)


def encode(values: Array, dtype: DType) -> Array:
    """The bytes (a uint8 array) of the values, rounded to the nearest that the type holds."""
    if dtype == BFLOAT16:
        values = np.ascontiguousarray(values, np.float32).reshape(-1)
        bits = values.view(np.uint32)
        rounded = bits >> 16
        rounded &= 1  # ties go to the even neighbour
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        rounded[np.isnan(values)] = 0x7FC0
        return rounded.astype("<u2").view(np.uint8)
    if dtype.itemsize == 1:  # beyond its range, a float8 would become NaN
        values = np.clip(values, -dtype.largest, dtype.largest)
    return np.ascontiguousarray(values, dtype=_numpy_type(dtype)).reshape(-1).view(np.uint8)
