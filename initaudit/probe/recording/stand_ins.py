"""Tensors that take the place of those without values: hollow ones, and unwritten ones."""

import math
import zlib
from collections.abc import Collection
from functools import partial

import torch
from torch import nn

from initaudit.model.dtypes import DTYPES, FLOAT32
from initaudit.model.network import HOLLOW, Model
from initaudit.model.record import Provenance
from initaudit.probe.recording.contents import sample_of_draw
from initaudit.probe.recording.history import History, history_of
from initaudit.probe.recording.loads import unmatched_of
from initaudit.probe.recording.regions import Region
from initaudit.probe.recording.summary import own_tensors, record_of
from initaudit.probe.tensors import is_sharded, type_name, view
from initaudit.statistics.sampled import Population, Sampled
from initaudit.statistics.sums import Part


def _population(history: History, region: Region, part: Part) -> Population:
    start = region.offset + part.rows.start * part.width + part.columns.start
    block = Region(start, (len(part.rows), len(part.columns)), (part.width, 1))
    content = history.content_at(block)
    assert content.sample is not None
    zeros = (x for x, held in history.patches if held.sample is not None and not held.sample.any())
    spans = {
        (max(x.offset, start), min(x.stop, block.stop))
        for x in zeros
        if x.size == x.stop - x.offset
    }
    rows = sum(max(stop - first, 0) // part.width for first, stop in spans)
    draw = (content.state or id(history), start)
    return Population(content.sample.float().numpy(), draw, content.orthogonal, rows)


def sampled(tensor: torch.Tensor, history: History) -> Sampled | None:
    """A hollow tensor as its history describes it, if that does."""
    contents = [content for _, content in history.patches] + [history.content] * (not history.holes)
    if any(content.sample is None for content in contents):
        return None
    own, population = view(tensor), partial(_population, history, Region.of(tensor))
    return Sampled(own.shape, own.dtype, population, own.identity, tensor.requires_grad)


class Blank(Sampled):
    """Harmless values for an unwritten tensor, so that no verdict depends on what memory held."""

    def __init__(self, key: str, tensor: torch.Tensor) -> None:
        if sum(length > 1 for length in tensor.shape) > 1 and tensor.is_floating_point():
            values = sample_of_draw(True, 0, min(math.prod(tensor.shape[1:]) ** -0.5, 0.02))
        else:
            values = torch.full((1,), float(key.endswith(("weight", "var"))), device="cpu")
        population = Population(values.numpy(), zlib.crc32(key.encode()))
        dtype, identity = DTYPES.get(type_name(tensor), FLOAT32), (Blank, id(tensor))
        super().__init__(
            (*tensor.shape,), dtype, lambda _: population, identity, tensor.requires_grad
        )
        #: Where a repair goes.
        self.original = tensor
        self.hollow = bool((history := history_of(tensor)) and history.hollow)


def enter_record(
    model: Model, module: nn.Module, replaced: Collection[str], alone: bool
) -> dict[str, Blank]:
    """Give the model its record and its stand-ins. Returns those of unwritten tensors."""
    if (record := record_of(module)) is None:
        return {}
    own, blanks, made = own_tensors(module), {}, dict[int, Blank]()
    record = record.without(replaced)
    written = record.tensors
    for key, tensor in own.items():
        unwritten = key in written and written[key].provenance is Provenance.UNWRITTEN
        stand_in: Sampled | None
        if unwritten and alone and not is_sharded(tensor):
            stand_in = blanks[key] = made.setdefault(id(tensor), Blank(key, tensor))
        elif (history := history_of(tensor)) and history.hollow and tensor.is_floating_point():
            stand_in = sampled(tensor, history)
        else:
            continue
        for table in (table for table in (model.tensors, model.held) if key in table):
            table[key] = stand_in or table[key]
            if stand_in is None:
                model.unread[key] = HOLLOW
                del table[key]
    model.unmatched = unmatched_of(own)
    model.record = record._replace(blanks=frozenset(blanks))
    return blanks
