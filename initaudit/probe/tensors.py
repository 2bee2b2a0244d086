"""Torch tensors as the lazy tensors that the analysis reads: views, on whatever device."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from initaudit.model.dtypes import DTYPES, Array
from initaudit.model.network import LAZY, META
from initaudit.model.tensor import Tensor
from initaudit.statistics.threads import require_callers_thread

#: Large enough to keep a GPU busy, small beside its memory: 64 MiB of float32.
DEVICE_CHUNK = 1 << 24


def type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: Any) -> Array:
    array: Array = tensor.cpu().numpy()
    return array


def stream_into(target: torch.Tensor, source: Tensor, start: int = 0) -> None:
    """Fill a contiguous tensor with the source's values from ``start`` on."""
    flat, done = target.view(-1), 0
    for chunk in source.chunks(start, start + len(flat), source.chunk_size):
        values = chunk if isinstance(chunk, torch.Tensor) else torch.tensor(chunk)
        flat[done : done + len(chunk)].copy_(values)
        done += len(chunk)


def materialize(source: Tensor) -> torch.Tensor:
    """A lazy tensor's values, on the CPU and in its own type."""
    values = torch.empty(source.shape, dtype=getattr(torch, source.dtype.name), device="cpu")
    stream_into(values, source)
    return values


class LiveTensor(Tensor):
    """A tensor in this process's memory. Its chunks are NumPy arrays that share that memory."""

    def __init__(self, tensor: torch.Tensor, trainable: bool | None = None) -> None:
        self.values = tensor.detach()
        shape = tuple(tensor.shape)
        place = (tensor.device, tensor.data_ptr(), shape, tensor.stride(), tensor.dtype)
        super().__init__(
            shape, DTYPES[type_name(tensor)], place if tensor.numel() else None, trainable
        )

    def _chunk(self, values: torch.Tensor) -> Any:
        return values.numpy(force=True)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        kind = torch.float64 if self.dtype.itemsize == 8 else torch.float32
        rows = self.values.view(-1) if self.values.is_contiguous() else self.values
        width = math.prod(rows.shape[1:])
        block, offset = rows[:0], 0
        for first in range(start, stop, size):
            last = min(first + size, stop)
            if last > offset + len(block):  # strided values are copied, a few whole rows at a time
                offset = first - first % width
                block = rows[first // width : -(-last // width)].reshape(-1)
            yield self._chunk(block[first - offset : last - offset].to(kind))

    def unexpanded(self) -> Tensor:
        strides = self.values.stride()
        if not self.size or all(strides):
            return self
        return type(self)(self.values[tuple(slice(None if step else 1) for step in strides)])

    def backup(self) -> Callable[[], None]:
        """A function that puts the present values back. Until then they are kept on the CPU."""
        saved = LiveTensor(self.values.to("cpu", copy=True))
        return lambda: self.overwrite(saved)

    def overwrite(self, source: Tensor) -> None:
        """Take the source's values, which may be computed from these."""
        contiguous = self.values.contiguous()
        with torch.inference_mode(self.values.is_inference()):
            stream_into(contiguous, source)
            if contiguous is not self.values:
                self.values.copy_(contiguous)


class DeviceTensor(LiveTensor):
    """A tensor on an accelerator. Its chunks stay there, and so does the arithmetic on them."""

    chunk_size = DEVICE_CHUNK

    def _chunk(self, values: torch.Tensor) -> Any:
        return values

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        require_callers_thread()
        return super().chunks(start, stop, size)

    def exact_arithmetic(self) -> AbstractContextManager[object]:
        return torch.autocast(self.values.device.type, enabled=False)

    def to_device(self, array: Array) -> Any:
        require_callers_thread()
        return torch.tensor(array, device=self.values.device)

    def to_host(self, array: Array) -> Array:
        return to_numpy(array)


class ComplexTensor(Tensor):
    """The real parts, scaled to the power of the whole. Both parts of a draw are alike."""

    unwritable = "it is complex, and only the model's code knows how to draw it"

    def __init__(self, tensor: torch.Tensor, trainable: bool | None) -> None:
        self._real = view(tensor.detach().resolve_conj().real)
        super().__init__(self._real.shape, self._real.dtype, self._real.identity, trainable)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        for chunk in self._real.chunks(start, stop, size):
            yield self._real.to_host(chunk) * math.sqrt(2)


def view(tensor: torch.Tensor, trainable: bool | None = None) -> LiveTensor:
    return (LiveTensor if tensor.is_cpu else DeviceTensor)(tensor, trainable)


def is_sharded(tensor: Any) -> bool:
    """Whether it is a ``DTensor``, whose module is slow to import."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "device_mesh")


def why_unreadable(tensor: torch.Tensor) -> str | None:
    """Why a weight cannot be judged, or None if it can."""
    if is_sharded(tensor):
        sharded: Any = tensor
        unreduced = any(placement.is_partial() for placement in sharded.placements)
        return "a sum over ranks" if unreduced else why_unreadable(sharded._local_tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return LAZY
    if tensor.is_meta:
        return META
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse"
    if tensor.is_complex():
        return "complex"
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.is_quantized or wrapped or type_name(tensor) not in DTYPES:
        return "quantized"
    return None


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor has plain values to look at."""
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex()
    return tensor.layout == torch.strided and not special and tensor.numel() > 0


def floats_in(tensor: torch.Tensor) -> list[LiveTensor]:
    """The plain floats that any tensor is made of, such as a quantized one's scales."""
    parts: list[Any] = []
    if not why_unreadable(tensor) and not is_sharded(tensor):
        return [view(tensor)]
    if is_sharded(tensor) or hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    elif tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    elif tensor.layout != torch.strided:
        parts = [tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()]
    elif tensor.is_complex():
        parts = [torch.view_as_real(tensor.detach().resolve_conj())]
    elif tensor.is_quantized:
        per_tensor = tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)
        parts = [torch.tensor(tensor.q_scale()) if per_tensor else tensor.q_per_channel_scales()]
    return [x for part in parts if isinstance(part, torch.Tensor) for x in floats_in(part)]
