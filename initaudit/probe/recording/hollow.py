"""Builds and runs a model whose large tensors have addresses, but no memory behind them.

To the model's code they are plain CPU tensors, so a library initializes them as it would real ones,
which it does not on the meta device. Small tensors are real, so code may branch on their values.
"""

import math
import mmap
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from initaudit.model.record import Provenance
from initaudit.probe.recording.calls import Call, CallMode, Effect
from initaudit.probe.recording.contents import content_of
from initaudit.probe.recording.history import Content, History, history_of
from initaudit.probe.recording.recorder import Recorder
from initaudit.probe.tracer import tensors_in

#: A matrix with more values than this is hollow. Any tensor beyond ``LARGEST_REAL`` is.
LARGEST_MATRIX = 1 << 14
LARGEST_REAL = 1 << 20
#: Values that a build may get after all, for tables and masks that no sample can stand for.
MOST_FILLED = 1 << 26
#: Linux otherwise refuses a mapping that is larger than its memory. Python 3.13 names the flag.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
#: Over all of a tensor, these give the same as over a sample of it.
_SUMMARIES = ("any", "all", "mean", "std", "var", "min", "max", "amin", "amax", "median")
_SAMPLED = (Effect.FILLS, Effect.DRAWS, Effect.COPIES, Effect.MOVES, Effect.POINTWISE)


def is_hollow(tensor: torch.Tensor) -> bool:
    history = history_of(tensor)
    return bool(history and history.hollow)


def _reserve(like: torch.Tensor) -> torch.Tensor:
    flags = getattr(mmap, "MAP_PRIVATE", 0) | _NO_RESERVE
    length = like.untyped_storage().nbytes()
    addresses = mmap.mmap(-1, length, flags) if flags else mmap.mmap(-1, length)
    storage = torch.frombuffer(addresses, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(
        storage, 0, like.shape, like.stride()
    )


def _on_meta(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _shapes(call: Call) -> Any:
    """The op's result on the meta device."""
    device = {"device": torch.device("meta")} if "device" in call.kwargs or not call.tensors else {}
    if call.op.effect is Effect.DRAWS and "generator" in call.kwargs:
        return call.run_on(_on_meta, **device, generator=None)
    if call.op.name != "_grouped_mm":
        return call.run_on(_on_meta, **device)
    return call.run_on(lambda x: _on_meta(x, torch.bfloat16)).to(call.tensors[0].dtype)


def _fill(tensor: torch.Tensor, sample: torch.Tensor | None, seed: int) -> torch.Tensor:
    if sample is None:
        return tensor.zero_()
    picks = torch.randint(len(sample), tensor.shape, generator=torch.Generator().manual_seed(seed))
    return tensor.copy_(sample[picks])


def _real(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _result_size(call: Call) -> int:
    """Of a factory or a pointwise op, without running it."""
    if (size := call.argument("size")) is not None:
        return math.prod(size)
    return math.prod(torch.broadcast_shapes(*(x.shape for x in call.tensors)))  # type: ignore[no-untyped-call]


def makes_bytes(call: Call) -> int:
    """The memory that a factory asks for."""
    usual = call.tensors[0].dtype if call.tensors else torch.get_default_dtype()
    return (
        0
        if _stays_on_meta(call)
        else _result_size(call) * (call.kwargs.get("dtype") or usual).itemsize
    )


def _is_large(like: torch.Tensor) -> bool:
    is_matrix = like.ndim > 1 and like.is_floating_point()
    return like.numel() > (LARGEST_MATRIX if is_matrix else LARGEST_REAL)


def _stays_on_meta(call: Call) -> bool:
    device = call.kwargs.get("device") or next((x.device for x in call.tensors), "cpu")
    return torch.device(device).type == "meta"


def _reduced(call: Call, sample: torch.Tensor) -> torch.Tensor | None:
    """Over thousands of independent values, a norm or a mean is all but constant."""
    name, order = call.op.name, call.argument("ord") or call.argument("p") or 2
    if call.targets or name not in ("linalg_vector_norm", "norm", "sum", "mean", "std", "var"):
        return None
    like = _shapes(call)
    count, power = call.tensors[0].numel() / like.numel(), sample.abs().pow(order).mean()
    variance = sample.var(correction=0)
    values = {
        "sum": count * sample.mean(),
        "mean": sample.mean(),
        "var": variance,
        "std": variance.sqrt(),
    }
    value = values.get(name, (count * power) ** (1 / order))
    return (
        _real(like).fill_(value) if like.numel() <= LARGEST_REAL and math.isfinite(order) else None
    )


class HollowRecorder(Recorder):
    """Ops on hollow tensors only change their histories."""

    looks = True

    def __init__(self) -> None:
        super().__init__()
        self._spare, self._seed = MOST_FILLED, 0

    def _values(self, tensor: torch.Tensor, sample: torch.Tensor | None) -> torch.Tensor:
        self._seed += 1
        return _fill(tensor, sample, self._seed)

    def _with_values(self, call: Call) -> bool:
        """Give the op's hollow operands values, if there is room for them."""
        histories = {history_of(x): x for x in call.tensors if is_hollow(x)}
        size = sum(history.size for history in histories if history)
        unknown = (x for x in histories if x and not x.holes and x.content.sample is None)
        if size > self._spare or any(unknown):
            return False
        self._spare -= size
        for history, view in histories.items():
            assert history is not None
            flat = view.as_strided((history.size,), (1,), 0)
            self._values(flat, history.content.sample)
            for region, content in history.patches:
                self._values(region.within(flat), content.sample)
            history.hollow = False
            history.seal()
        return True

    def _skipped(self, call: Call, content: Content) -> tuple[Any, bool]:
        if call.op.effect is Effect.DRAWS:  # the next draw must find another state
            generator = call.argument("generator")
            torch.rand(1, generator=generator, device=generator.device if generator else "cpu")
        if call.targets:
            target, history = call.targets[0], history_of(call.targets[0])
            hollow = is_hollow(target) or (not history and target.numel() > LARGEST_MATRIX)
            hollow = hollow or content.sample is None
            return (target if hollow else self._values(target, content.sample)), hollow
        shapes = _shapes(call)
        # What no sample describes stays unknown, however small it is.
        hollow = content.sample is None or any(map(_is_large, tensors_in([shapes])))

        def made(like: torch.Tensor) -> torch.Tensor:
            return _reserve(like) if hollow else self._values(_real(like), content.sample)

        return tree_map_only(torch.Tensor, made, shapes), hollow

    def execute(self, call: Call, content: Content) -> tuple[Any, bool]:
        effect, hollow = call.op.effect, [x for x in call.tensors if is_hollow(x)]
        if _stays_on_meta(call):
            return call.run(), False
        makes = effect in (Effect.ALLOCATES, Effect.FILLS, Effect.DRAWS) and not call.targets
        if makes and _result_size(call) > LARGEST_MATRIX and _is_large(_shapes(call)):
            return self._skipped(call, content)
        if makes or not hollow:
            return call.run(), False
        sample = content_of(hollow[0]).sample
        if call.op.name == "_local_scalar_dense":
            if sample is None:
                raise RuntimeError("a value is needed that a build without memory does not have")
            return sample[0].item(), False
        if call.op.name in _SUMMARIES and len(call.args) == 1 and sample is not None:
            return call.run_on(lambda _: sample), False
        if sample is not None and (reduced := _reduced(call, sample.double())) is not None:
            return reduced, False
        known = effect in _SAMPLED or content.orthogonal
        known = known and (content.sample is not None or content.provenance is Provenance.UNWRITTEN)
        is_table = content.sample is not None and len(content.sample) > 1 and not content.state
        if (is_table or not known) and self._with_values(call):
            return call.run(), False
        return self._skipped(call, content)


@cache
def _noise() -> torch.Tensor:
    return torch.randn(LARGEST_REAL, generator=torch.Generator().manual_seed(0), device="cpu")


def _made_up(like: torch.Tensor) -> torch.Tensor:
    if like.numel() > LARGEST_REAL:
        History(reserved := _reserve(like)).hollow = True
        return reserved
    if not like.is_floating_point():
        return _real(like).zero_()
    return _real(like).copy_(_noise()[: like.numel()].view(like.shape))


class HollowRun(CallMode):
    """For a trace, in which only shapes count: an op on a hollow tensor gives noise."""

    def handle(self, call: Call) -> Any:
        grows = call.op.effect in (Effect.POINTWISE, Effect.ALLOCATES, Effect.FILLS, Effect.DRAWS)
        vast = grows and not call.targets and _result_size(call) > LARGEST_REAL
        floats = (x for x in call.sources if x.is_floating_point())
        vast = vast or call.op.name == "bmm" or any(x.numel() > LARGEST_REAL for x in floats)
        if not any(map(is_hollow, call.tensors)) and not vast:
            return call.run()
        if call.targets:
            if (
                history := history_of(call.targets[0]) or History(call.targets[0])
            ).size > LARGEST_REAL:
                history.hollow = True
            return call.targets[0]
        # Where a shape or a number depends on the values, zeros do as well as any.
        with suppress(NotImplementedError, RuntimeError):
            return tree_map_only(torch.Tensor, _made_up, _shapes(call))
        return call.run()
