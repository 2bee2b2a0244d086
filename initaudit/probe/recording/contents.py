"""What an op puts into its result, found by replaying it on samples of its operands."""

import math
from collections.abc import Hashable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import accumulate, pairwise

import torch

from initaudit.model.record import Provenance
from initaudit.probe.measuring import thinning
from initaudit.probe.recording.calls import Call, Effect
from initaudit.probe.recording.history import (
    COMPUTED,
    LOADED,
    SAMPLE,
    Content,
    history_of,
    joint_provenance,
    mixture,
)
from initaudit.probe.tensors import is_dense

#: Any odd step visits every place in the sample before it repeats one.
STRIDE = 1531
_CONSTANTS = {"zeros": 0.0, "zero": 0.0, "ones": 1.0}
#: Scaling a matrix, or flipping the signs of its columns, leaves it orthogonal.
_SCALINGS = ("mul", "div", "neg")


@cache
def _quantiles(normal: bool) -> torch.Tensor:
    """Evenly spaced quantiles with a mean of zero and a std of one, shuffled."""
    shuffle = torch.Generator().manual_seed(0)
    values = (torch.randperm(SAMPLE, generator=shuffle, device="cpu").double() + 0.5) / SAMPLE - 0.5
    values = (2 * values).erfinv() if normal else values
    return values / values.std(correction=0)


@lru_cache(maxsize=1024)
def _twice(normal: bool, mean: float, std: float) -> torch.Tensor:
    return (_quantiles(normal) * std + mean).float().repeat(2)


def sample_of_draw(normal: bool, mean: float, std: float, order: int = 0) -> torch.Tensor:
    """Draws that meet in one formula have to be independent, so each starts at another place."""
    return _twice(normal, mean, std).narrow(0, order * STRIDE % SAMPLE, SAMPLE)


@lru_cache(maxsize=256)
def _constant(value: float) -> Content:
    return Content(
        Provenance.DRAWN, torch.tensor([value], dtype=torch.float64, device="cpu").float()
    )


def read_sample(tensor: torch.Tensor) -> torch.Tensor | None:
    """From the real values."""
    if not is_dense(tensor):
        return None
    flat = tensor.detach().reshape(-1)
    values = flat[thinning(len(flat), SAMPLE)].cpu()
    values = values.float() if values.is_floating_point() else values
    picks = torch.linspace(0, len(values) - 1e-3, SAMPLE if len(values) > 1 else 1, device="cpu")
    return values[picks.long()]


def content_of(tensor: torch.Tensor, look: bool = False) -> Content:
    """With ``look``, a distribution that the record does not give is read from the values."""
    history = history_of(tensor)
    content = history.content_at(history.region(tensor)) if history else LOADED
    if tensor.numel() == 1 and content.provenance is not Provenance.UNWRITTEN:
        content, look = Content(Provenance.DRAWN), True  # a lone number is a setting
    if look and content.sample is None and not (history and history.hollow):
        return content._replace(sample=read_sample(tensor))
    return content


def _generator_state(call: Call) -> Hashable | None:
    generator = call.argument("generator")
    device = torch.device(
        call.kwargs.get("device") or next((x.device for x in call.tensors), "cpu")
    )
    if generator is not None:
        state = generator.get_state()
    elif device.type == "meta":
        return None
    else:
        on_cpu = device.type == "cpu"
        state = torch.get_rng_state() if on_cpu else torch.get_device_module(device).get_rng_state()
    return call.op.name, hash(state.numpy().tobytes())


def _drawn(call: Call, order: int) -> Content:
    name, sample = call.op.name, None
    if name in ("normal", "randn"):
        mean, std = (call.argument("mean"), call.argument("std")) if name == "normal" else (0, 1)
        sample = sample_of_draw(True, mean, std, order)
    elif name in ("uniform", "rand"):
        low, high = (call.argument("from"), call.argument("to")) if name == "uniform" else (0, 1)
        sample = sample_of_draw(False, (low + high) / 2, (high - low) / math.sqrt(12), order)
    elif call.targets and call.targets[0].is_floating_point():
        own = torch.Generator().manual_seed(order)
        sample = call.run_on(lambda _: torch.zeros(SAMPLE, device="cpu"), generator=own)
    return Content(Provenance.DRAWN, sample, _generator_state(call), draw=object())


def _filled(call: Call) -> Content:
    value = _CONSTANTS.get(call.op.name, call.args[-1])
    if isinstance(value, torch.Tensor):
        return content_of(value)
    return _constant(float(value)) if isinstance(value, int | float) else COMPUTED


def replayed(call: Call, operands: dict[int, Content]) -> Content:
    """A pointwise op, on operands that are keyed by the id of their tensor."""
    contents = [operands[id(x)] for x in sorted(call.tensors, key=lambda x: -x.numel())]
    varied = [x for x in contents if x.sample is None or len(x.sample) > 1] or contents
    sample, length = None, max(0 if x.sample is None else len(x.sample) for x in contents)
    # Two tables line up place by place, which their samples do not.
    tables = [x for x in contents if not x.state and x.sample is not None and len(x.sample) > 1]
    is_table = len(tables) > 1
    if all(x.sample is not None for x in contents) and not (is_table or "out" in call.kwargs):
        samples = {key: x.sample for key, x in operands.items() if x.sample is not None}
        with suppress(RuntimeError, TypeError):  # the op wants other types or shapes
            sample = call.run_on(lambda x: samples[id(x)].expand(length).clone())
    sample = sample if isinstance(sample, torch.Tensor) else None
    random = next((x for x in contents if x.state), COMPUTED)
    orthogonal = contents[0].orthogonal and call.op.name in _SCALINGS
    return Content(joint_provenance(varied), sample, random.state, orthogonal, random.draw)


def _moved(call: Call, look: bool) -> Content:
    parts = call.sources if isinstance(call.args[0], (list, tuple)) else call.sources[:1]
    edges = [0, *accumulate(part.numel() for part in parts)]
    places = torch.arange(SAMPLE, device="cpu").double() * edges[-1] / SAMPLE
    shares = [(low <= places) & (places < high) for low, high in pairwise(edges)]
    pairs = [(content_of(x, look), at) for x, at in zip(parts, shares, strict=True) if at.any()]
    mixed = mixture(pairs) if pairs else COMPUTED
    # Moved values no longer line up with those that they came from.
    sample = None if mixed.sample is None else mixed.sample.roll(1)
    return mixed._replace(sample=sample, orthogonal=False)


def content_after(call: Call, order: int, look: bool) -> Content:
    """``order`` counts the draws. It is called before the op runs."""
    effect = call.op.effect
    if effect is Effect.DRAWS:
        return _drawn(call, order)
    if effect is Effect.FILLS:
        return _filled(call)
    if effect is Effect.COPIES and call.sources:
        source = content_of(call.sources[0], look)
        # An init that a later one replaces can only be described now.
        is_init = bool(call.targets) and source.provenance is not Provenance.LOADED
        return content_of(call.sources[0], True) if is_init and source.sample is None else source
    if effect is Effect.MOVES and call.sources:
        return _moved(call, look)
    if effect is Effect.POINTWISE:
        return replayed(call, {id(x): content_of(x, look) for x in call.tensors})
    if not call.sources and not call.op.updates:  # a formula, such as arange or eye
        return Content(Provenance.DRAWN)
    operands = [content_of(x) for x in call.tensors]
    if call.op.name == "linalg_qr" and operands[0].state:
        sample = sample_of_draw(True, 0, max(call.sources[0].shape) ** -0.5, order)
        return operands[0]._replace(sample=sample, orthogonal=True)
    return COMPUTED
