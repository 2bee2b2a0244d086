"""Reads a module's record out of the histories of its tensors."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from initaudit.analysis.placement import MOST_PIECES
from initaudit.model.record import Law, Location, Provenance, Record, Voided, Written
from initaudit.probe.recording.history import FIRST_MEMORY, Content, History, Write, history_of
from initaudit.probe.recording.regions import Region
from initaudit.probe.recording.sites import Site
from initaudit.probe.tensors import is_sharded

#: Two inits differ if their means or stds do by this share of the larger size. Xavier's, LeCun's
#: and He's scheme lie closer together than that, so one in place of another is a matter of taste.
DIFFERENT = 0.5
#: A blanket init writes at least this many times as many tensors as the one that it undoes.
BLANKET = 2


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers under all of their names."""
    options: Any = {"remove_duplicate": False}
    return dict([*module.named_parameters(**options), *module.named_buffers(**options)])


def local(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return part


def _law(content: Content) -> Law | None:
    if content.sample is None:
        return None
    values = content.sample.double()
    mean, squares = float(values.mean()), (values - values.mean()).square()
    if values.min() == values.max():
        return Law(float(values[0]), 0.0, 1.0)
    variance = float(squares.mean())
    return Law(mean, math.sqrt(variance), float(squares.square().mean()) / variance**2)


def _differ(first: Law | None, second: Law | None) -> bool:
    if first is None or second is None:
        return False
    size = max(math.hypot(*first[:2]), math.hypot(*second[:2]))
    return max(abs(first.mean - second.mean), abs(first.std - second.std)) > DIFFERENT * size


def _locations(sites: Iterable[Site]) -> tuple[Location, ...]:
    listed = list(sites)
    every = (x for part in (slice(1), slice(1, None)) for s in listed for x in s.locations[part])
    return tuple({location[:2]: location for location in every}.values())


def _split(history: History) -> tuple[list[Write], list[Write]]:
    """The writes that were replaced, and those that the values come from."""
    fresh = [i for i, write in enumerate(history.writes) if write.replaces and not write.region]
    last = max(fresh, default=0)
    return history.writes[:last], history.writes[last:]


def _written(tensor: torch.Tensor, history: History) -> Written:
    region = Region.of(tensor)
    typed = history.holes and tensor.itemsize == history.itemsize and not tensor.is_meta
    if share := history.holes.share(region) if history.holes and typed else 0.0:
        return Written(Provenance.UNWRITTEN, _locations(history.born), unwritten=share)
    content = history.content_at(history.region(tensor))
    if content.provenance in (Provenance.LOADED, Provenance.UNWRITTEN):
        loaded = content.provenance is Provenance.LOADED
        return Written(Provenance.LOADED if loaded else Provenance.COMPUTED)
    # The last write to all of it set its scale; a write to a part is mostly a padding row.
    latest_first = _split(history)[1][::-1]
    writes = sorted(latest_first, key=lambda write: write.region is not None)
    first = writes[0] if writes else None
    editable = bool(first and first.in_place and not (first.region or first.site.default))
    places = _locations(write.site for write in writes)
    return Written(
        content.provenance, places, _law(content), editable, content.state, id(content.draw)
    )


def _lost(key: str, history: History, stale: set[History | None]) -> Iterator[Voided]:
    for temporary in history.temporaries:
        kept = temporary.storage() is not None and temporary not in stale
        if kept or temporary.read or temporary.registered or not temporary.writes:
            continue
        write = temporary.writes[-1]
        law, held = _law(write.content), _law(history.content)
        # A clone that is zeroed at once is a way to spell zeros_like.
        is_accumulator = temporary.is_clone and law == Law(0.0, 0.0, 1.0) and not write.region
        if (
            write.in_place
            and not (write.site.default or is_accumulator)
            and (not law or law != held)
        ):
            yield Voided(key, write.site.locations, law)


def _recomputed(module: nn.Module) -> set[History | None]:
    """Attributes that weight norm, spectral norm or pruning replace before each forward pass."""
    return {
        history_of(value)
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor) and {f"{name}_v", f"{name}_orig"} & {*part._parameters}
    }


def _undone(key: str, history: History, counts: Mapping[Any, int]) -> Iterator[Voided]:
    replaced, current = _split(history)
    blanket = current[0].site
    meant = [x for x in replaced if not (x.placeholder or x.site.default) and x.site.line]
    # Of several inits in turn, only the last was the author's word on this tensor.
    meant = [x for x in meant if x.site.line != blanket.line]
    # A padding row is no part of a tensor's distribution, as a gate or a piece of it is.
    meant = [x for x in meant if not x.region or MOST_PIECES * x.region.size >= history.size]
    for write in meant[-1:]:
        law = _law(write.content)
        specific = BLANKET * counts[write.site.line] <= counts[blanket.line]
        if specific and _differ(law, _law(history.content_at(write.region))):
            yield Voided(key, write.site.locations, law, blanket.locations)


def record_of(module: nn.Module) -> Record | None:
    """None if no recording saw any of its tensors."""
    tensors = {key: local(tensor) for key, tensor in own_tensors(module).items()}
    histories = {key: one for key, tensor in tensors.items() if (one := history_of(tensor))}
    if not histories:
        return None
    for key, history in histories.items():
        history.verify()
        # Assigning to ``data`` puts other memory behind a parameter, unseen by the dispatcher.
        first = FIRST_MEMORY.get(tensors[key], history)
        if (
            history.writes
            and first.writes
            and {*map(id, first.writes)}.isdisjoint(map(id, history.writes))
        ):
            history.writes = [*first.writes, *history.writes]
    written = {key: _written(tensors[key], history) for key, history in histories.items()}
    firsts = {id(tensors[key]): key for key in reversed(written)}
    written = {k: x._replace(is_alias=firsts[id(tensors[k])] != k) for k, x in written.items()}
    if any(x.tampered and isinstance(tensors[key], nn.Parameter) for key, x in histories.items()):
        # It may have been trained since, and a seal can miss a change to a few rows.
        unsure = {key: x for key, x in written.items() if x.provenance is Provenance.DRAWN}
        written |= {key: x._replace(provenance=Provenance.COMPUTED) for key, x in unsure.items()}
    distinct = {history: key for key, history in reversed(histories.items())}
    counts = Counter(line for x in distinct for line in {write.site.line for write in x.writes})
    lost, undone, redrawn = list[Voided](), list[Voided](), list[Voided]()
    stale = _recomputed(module)
    for history, key in reversed(distinct.items()):
        if written[key].provenance is Provenance.LOADED or not history.writes:
            continue
        lost += _lost(key, history, stale)
        replaced, current = _split(history)
        if not any(write.content.provenance is Provenance.LOADED for write in replaced):
            undone += _undone(key, history, counts)
        elif written[key].provenance is Provenance.DRAWN:
            redrawn.append(Voided(key, (), None, current[0].site.locations))
    return Record(written, lost, undone, redrawn, any(one.hollow for one in distinct))
