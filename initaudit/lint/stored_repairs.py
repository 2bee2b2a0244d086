"""Turns repairs of the weights that layers use into repairs of the tensors that are stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from initaudit.analysis.facts import Facts
from initaudit.analysis.reparametrized import Pruned, Reparametrized, WeightNormed
from initaudit.lint.repairs import WHOLE_MATRIX, Region, Repair


def _of_weight_norm(repair: Repair, weight: WeightNormed) -> Iterator[Repair]:
    gain = weight.others[0]
    by_rows = repair.region is None or weight.partner.shape[:1] == weight.shape[:1]
    region = repair.region if by_rows and repair.region and not repair.region.axis else None
    if repair.action == "rescale":
        yield Repair(gain, "rescale", 0.0, repair.parameter, region)
        return
    std = abs(repair.value)
    if repair.action in WHOLE_MATRIX:
        std /= math.sqrt(max(weight.shape[0], weight.size // weight.shape[0]))
    if std:  # a direction of zeros has no norm to divide by
        yield repair._replace(tensor=weight.key)
    yield Repair(gain, "fill", std * math.sqrt(weight.size / weight.partner.size), region=region)


def _padding(facts: Facts, repair: Repair) -> Iterator[Repair]:
    """A table that is drawn anew keeps its one row of zeros."""
    table = facts.layer_named.get(repair.tensor)
    if table and table.role == "token" and repair.action not in ("rescale", "fill"):
        for rows in (matrix.rows for matrix in table.matrices if matrix.rows.empty == 1):
            yield Repair(
                table.name, "fill", region=Region(0, rows.first_empty, rows.first_empty + 1)
            )


def on_stored(facts: Facts, repairs: Iterable[Repair]) -> Iterator[Repair]:
    """The same repairs, keyed as ``Model.tensors``. A rescale without a std is a bare factor."""
    for repair in repairs:
        weight = facts.tensors[repair.tensor]
        if isinstance(weight, WeightNormed):
            yield from _of_weight_norm(repair, weight)
        elif isinstance(weight, Pruned) and repair.action in ("rescale", "normal", "uniform"):
            kept = 1 - facts.stats[repair.tensor].sample.zero_share or 1.0
            yield repair._replace(tensor=weight.key, value=repair.value / math.sqrt(kept))
        elif isinstance(weight, Reparametrized):
            if repair.action != "rescale":  # spectral norm undoes any factor
                yield repair._replace(tensor=weight.key)
        else:
            yield repair
            yield from _padding(facts, repair)
