"""Finds rows that were added to a trained output table, and whether they take over the softmax."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role, State, VectorRole
from initaudit.model.dtypes import Array
from initaudit.model.measurements import FEWEST_TOKENS
from initaudit.statistics.distribution import SIGMAS

#: The trained rows are sampled in this many blocks of this many rows.
BLOCKS, BLOCK_ROWS = 16, 32
#: The last norm's shift puts the old logits 10 to 12 below a new row's in the GPT-2s, which a new
#: row ruins, and under 4 in BERT, RoBERTa, Whisper and SmolLM2, which it does not.
HEAD_START = 7.0
#: Logits that spread this many times as wide as the trained ones beat the best of those.
WIDER = 4.0


class NewRows(NamedTuple):
    table: Layer
    start: int
    #: The share of the probability that they took in a run, if there was one.
    share: float | None


def _rows(table: Layer, start: int, stop: int) -> Array:
    tensor, width = table.tensor, table.tensor.shape[1]
    chunk = next(tensor.chunks(start * width, stop * width, (stop - start) * width))
    return tensor.to_host(chunk).astype(np.float64).reshape(-1, width)


def mean_row(table: Layer, stop: int) -> Array:
    step = BLOCKS * BLOCK_ROWS
    return np.asarray(
        sum(_rows(table, i, min(i + step, stop)).sum(0) for i in range(0, stop, step)) / stop
    )


def _first_new(table: Layer, old: Array) -> int:
    """New rows have one length, and lack the direction that all trained rows share."""
    count, width = table.tensor.shape
    common = old.mean(0) / (np.linalg.norm(old.mean(0)) or 1.0)
    length, noise = float(np.linalg.norm(_rows(table, count - 1, count))), SIGMAS / math.sqrt(width)
    for stop in range(count, count // 2, -BLOCK_ROWS):
        rows = _rows(table, stop - BLOCK_ROWS, stop)
        alike = abs(np.linalg.norm(rows, axis=1) - length) <= noise * length
        if not (drawn := alike & (abs(rows @ common) <= noise * length)).all():
            return stop - int(drawn[::-1].argmin())
    return count


def _last(facts: Facts, role: VectorRole, width: int) -> Array | None:
    """The gain or the shift of the last norm."""
    gains = [
        v for v in facts.vectors.values() if v.role is VectorRole.GAIN and v.stats.size == width
    ]
    if not gains:
        return None
    gain = max(gains, key=lambda vector: vector.node)
    name = gain.name if role is VectorRole.GAIN else facts.placement.vectors[gain.name].partner
    return (
        facts.tensors[name].read().reshape(-1) + gain.offset * (name == gain.name) if name else None
    )


def _would_take_over(facts: Facts, old: Array, new: Array) -> bool:
    gain, shift = (_last(facts, role, old.shape[1]) for role in (VectorRole.GAIN, VectorRole.SHIFT))
    centre = old.mean(0)
    if shift is not None and (new.mean(0) - centre) @ shift > HEAD_START:
        return True
    scaled = ((rows - centre) * (1 if gain is None else gain) for rows in (old, new))
    usual, added = (float(np.median(np.linalg.norm(rows, axis=1))) for rows in scaled)
    return added > WIDER * usual


def _output_tables(facts: Facts) -> list[Layer]:
    heads = [x for x in facts.layers if x.role is Role.HEAD and x.kind is Kind.LINEAR]
    plain = (x for x in heads if not x.inputs_first and len(x.tensor.shape) == 2)
    return [head for head in plain if head.tensor.shape[0] >= FEWEST_TOKENS]


def dominant_new_rows(facts: Facts) -> Iterator[NewRows]:
    observed = facts.model.observed
    for table in _output_tables(facts):
        if table.state is not State.TRAINED or not table.stats.finite:
            continue
        count = table.tensor.shape[0]
        starts = range(0, count // 2, count // 2 // BLOCKS)
        old = np.concatenate([_rows(table, start, start + BLOCK_ROWS) for start in starts])
        if (start := _first_new(table, old)) == count:
            continue
        shares = observed.class_shares if observed else ()
        share = math.fsum(shares[start:]) if len(shares) == count else None
        new = _rows(table, start, min(start + BLOCK_ROWS, count))
        if _would_take_over(facts, old, new) if share is None else share > 0.5:
            yield NewRows(table, start, share)
