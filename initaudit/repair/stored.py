"""Turns repairs of the weights that layers use into repairs of the tensors that are stored."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Role
from initaudit.analysis.reparametrized import Pruned, Reparametrized, WeightNormed
from initaudit.repair.actions import Fill, MeanOfRows, Normal, Region, Repair, Rescale


def _of_weight_norm(repair: Repair, weight: WeightNormed) -> Iterator[Repair]:
    gain = weight.others[0]
    by_rows = repair.region is None or weight.partner.shape[:1] == weight.shape[:1]
    region = repair.region if by_rows and repair.region and not repair.region.axis else None
    if isinstance(repair.action, Rescale):
        yield Repair(gain, Rescale(repair.action.factor), region)
        return
    if rms := repair.action.rms(weight.shape):  # a direction of zeros has no norm to divide by
        yield repair._replace(tensor=weight.key)
    yield Repair(gain, Fill(rms * math.sqrt(weight.size / weight.partner.size)), region)


def _of_pruned(facts: Facts, repair: Repair, weight: Pruned) -> Repair:
    """The values that the mask keeps have to make up for the others."""
    action, factor = repair.action, (1 - facts.stats[repair.tensor].sample.zero_share or 1) ** -0.5
    if isinstance(action, Normal | Rescale) and action.std:
        action = replace(action, std=action.std * factor)
    return Repair(weight.key, action, repair.region)


def _padding(facts: Facts, repair: Repair) -> Iterator[Repair]:
    """A table that is drawn anew keeps its one row of zeros."""
    table = facts.layer_named.get(repair.tensor)
    if (
        table
        and table.role is Role.TOKEN
        and not isinstance(repair.action, Rescale | Fill | MeanOfRows)
    ):
        for row in (m.rows.first_empty for m in table.matrices if m.rows.empty == 1):
            yield Repair(table.name, Fill(), Region(0, row, row + 1))


def on_stored(facts: Facts, repairs: Iterable[Repair]) -> Iterator[Repair]:
    """The same repairs, keyed as ``Model.tensors``."""
    for repair in repairs:
        weight = facts.tensors[repair.tensor]
        if isinstance(weight, WeightNormed):
            yield from _of_weight_norm(repair, weight)
        elif isinstance(weight, Pruned):
            yield _of_pruned(facts, repair, weight)
        elif not isinstance(weight, Reparametrized):
            yield repair
            yield from _padding(facts, repair)
        elif not isinstance(repair.action, Rescale):  # spectral norm undoes any factor
            yield repair._replace(tensor=weight.key)
