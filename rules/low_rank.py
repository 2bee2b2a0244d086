"""A weight matrix uses few of its dimensions.

## What it finds

Matrices whose effective rank, the exponential of the entropy of the normalized singular values, is
below a third of the smaller dimension. It is a warning in fresh weights and a note in trained ones.
Fixed tables and kernels pass.

A bound from the statistics clears healthy matrices. Trained ones that it does not clear are
decomposed within a budget, or all with `--exact-rank`.

## Why it matters

The layer passes on only that many directions of its input, however wide it is.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data.copy_(torch.randn(64, 4) @ torch.randn(4, 64) / 12)
```

## Healthy

Draw every weight independently, or use an orthogonal matrix.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Roy and Vetterli 2007, The effective rank.
"""

from __future__ import annotations

import math

from initaudit.analysis import ranks
from initaudit.analysis.layers import Layer
from initaudit.lint.remedies import reset
from initaudit.lint.rule import NOTE, WARNING, Audit, Outcomes, count, span
from initaudit.statistics.distribution import Distribution

ORDER = 19
THRESHOLDS = {"share": ranks.LOW_SHARE}


def _low(layers: list[Layer], share: float) -> dict[Layer, tuple[float, int]]:
    """For each layer of low rank, its lowest rank and its smaller dimension."""
    low: dict[Layer, tuple[float, int]] = {}
    for layer in layers:
        for index, found in layer.spectra.items():
            matrix = layer.part_stats[index].matrix
            side = matrix.side if matrix else 0
            if 0 < found.effective_rank < share * side:
                low[layer] = min((found.effective_rank, side), low.get(layer, (math.inf, 0)))
    return low


def _describe(low: dict[Layer, tuple[float, int]]) -> str:
    ranks, sides = zip(*low.values(), strict=True)
    return f"The effective rank is {span(ranks)} of {span(sides)} in {count(low, 'layer')}"


def check(audit: Audit) -> Outcomes:
    facts, share = audit.facts, audit.threshold("share")
    # Repeated rows and a dominant mean are low rank too, and are named here as well.
    fresh = [layer for layer in facts.layers if layer.fresh and layer.role != "unused"]
    trained = [layer for layer in facts.layers if layer.state == "trained"]
    if share > ranks.LOW_SHARE:
        ranks.compute_spectra(fresh, ranks.FRESH_BUDGET, share)
    low, judged = _low(fresh, share), set(audit.layers())
    causes = {
        x: rank
        for x, rank in low.items()
        if x in judged and x.distribution is not Distribution.REPEATED
    }
    if causes:
        consequence = (
            ", where a random matrix has about 80%. Only that many directions get through."
        )
        yield audit.redrawing(WARNING, causes, _describe(causes) + consequence)
    if others := {x: rank for x, rank in low.items() if x not in causes}:
        repairs = [r for x in others for r in audit.repairs.get(x.name) or [reset(facts, x.name)]]
        message = _describe(others) + ", which another finding or the design explains."
        yield audit.finding(NOTE, others, message, repairs)
    if low := _low(trained, share):
        yield audit.finding(
            NOTE,
            low,
            _describe(low) + ". Trained weights often end so; it leaves room to compress.",
        )
    if unknown := [x for x in fresh + trained if ranks.in_doubt(x, share)]:
        yield audit.skip(f"the bound does not settle {count(unknown, 'layer')}; --exact-rank does")
