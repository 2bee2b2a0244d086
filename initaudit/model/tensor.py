"""Lazy tensors: a shape and a way to stream the values, wherever they are kept."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from initaudit.model.dtypes import FLOAT32, Array, DType


class Tensor(ABC):
    """A floating-point tensor whose values are read on demand, from any thread.

    Tensors with an equal ``identity`` are tied: they are one set of values under several names.
    ``trainable`` is False for buffers and frozen parameters, and None where the source is silent.
    """

    #: Values to handle at a time: few enough for the cache, and enough that threads seldom wait
    #: for the interpreter. A device does better with more.
    chunk_size = 1 << 19
    #: Why its file cannot be given other values for it, if that is so.
    unwritable = ""
    #: Set if it is another tensor times a positive factor, so that its statistics need no pass.
    multiple_of: tuple[Tensor, float] | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        identity: Hashable | None = None,
        trainable: bool | None = None,
    ) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self.dtype = dtype
        self.identity: Hashable = object() if identity is None else identity
        self.trainable = trainable

    @abstractmethod
    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        """Yield elements ``start`` to ``stop``, in row-major order, exactly ``size`` at a time.

        Only the last chunk may be shorter. Chunks are flat, float32 (float64 if stored so), and
        on this tensor's device. They must not be changed, and are valid until the next one.
        """

    def unexpanded(self) -> Tensor:
        """This tensor with every axis that merely repeats (stride 0) cut to length one."""
        return self

    @property
    def expanded(self) -> bool:
        return self.unexpanded().size != self.size

    def to_device(self, array: Array) -> Array:
        """A NumPy array as the kind of array that ``chunks`` yields."""
        return array

    def to_host(self, array: Array) -> Array:
        """The inverse of ``to_device``."""
        return array

    def exact_arithmetic(self) -> AbstractContextManager[object]:
        """Within it, products of its chunks keep their type."""
        return nullcontext()

    def first(self, count: int) -> Array:
        """Up to so many values from the start of a tensor that is not empty, as a NumPy array."""
        return self.to_host(next(self.chunks(0, min(count, self.size), count)))

    @property
    def batch_key(self) -> Hashable:
        """Tensors with an equal one can be stacked."""
        return self.size, self.dtype

    def stack(self, tensors: Sequence[Tensor]) -> Array:
        """The values of tensors with this one's ``batch_key``, as the rows of a NumPy array."""
        return np.stack([tensor.read().reshape(-1) for tensor in tensors])

    def read(self) -> Array:
        """All values at once, as a new NumPy array of this shape."""
        values = np.empty(self.size, np.float64 if self.dtype.itemsize == 8 else np.float32)
        done = 0
        for chunk in self.chunks(0, self.size, self.chunk_size):
            values[done : done + len(chunk)] = self.to_host(chunk)
            done += len(chunk)
        return values.reshape(self.shape)


class ArrayTensor(Tensor):
    """Values that are already in memory. A broadcast array stays unexpanded."""

    def __init__(
        self,
        array: Array,
        dtype: DType = FLOAT32,
        identity: Hashable | None = None,
        trainable: bool | None = None,
    ) -> None:
        super().__init__(array.shape, dtype, identity, trainable)
        self._array = array

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        flat = self._array.reshape(-1) if self._array.flags.c_contiguous else self._array.flat
        kind = np.float64 if self.dtype.itemsize == 8 else np.float32
        for first in range(start, stop, size):
            yield np.asarray(flat[first : min(first + size, stop)], kind)

    def unexpanded(self) -> Tensor:
        if not self.size or all(self._array.strides):
            return self
        once = tuple(slice(None if stride else 1) for stride in self._array.strides)
        return ArrayTensor(self._array[once], self.dtype)
