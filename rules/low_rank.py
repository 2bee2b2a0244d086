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

from initaudit.analysis import ranks
from initaudit.analysis.layers import INITIAL, Layer, Role, State, Weights
from initaudit.lint.rule import NOTE, PATTERN, SYMPTOM, WARNING, Audit, Outcomes, count, span
from initaudit.statistics.distribution import Distribution
from initaudit.statistics.spectrum import Spectrum

EXPLAINS = PATTERN
NEEDS_VALUES = True
THRESHOLDS = {"share": ranks.LOW_SHARE}
#: These lower the rank too, and have rules of their own.
_LOW_AS_A_RESULT = (Distribution.REPEATED, Distribution.SHIFTED, Distribution.OUTLIERS)


def _low(spectra: dict[Weights, dict[int, Spectrum]], share: float) -> dict[str, tuple[float, int]]:
    """For each layer of low rank, its lowest rank and its smaller dimension."""
    low: dict[str, tuple[float, int]] = {}
    for layer, parts in spectra.items():
        for index, found in parts.items():
            matrix = layer.part_stats[index].matrix
            if matrix and 0 < found.effective_rank < share * matrix.side:
                own = (found.effective_rank, matrix.side)
                low[layer.name] = min(own, low.get(layer.name, own))
    return low


def _describe(low: dict[str, tuple[float, int]], layers: list[Layer]) -> str:
    ranks, sides = zip(*(low[layer.name] for layer in layers), strict=True)
    return f"The effective rank is {span(ranks)} of {span(sides)} in {count(layers, 'layer')}"


def check(audit: Audit) -> Outcomes:
    facts, share = audit.facts, audit.threshold("share")
    layers = [x for x in facts.layers if x.state in (*INITIAL, State.TRAINED)]
    spectra: dict[Weights, dict[int, Spectrum]] = {x: dict(x.spectra) for x in layers}
    if share > ranks.LOW_SHARE and not facts.hints.exact_rank:
        spectra |= ranks.spectra(audit.layers(), facts.memory, ranks.FRESH_BUDGET, share)
    low = _low(spectra, share)
    causes = [x for x in audit.layers() if x.name in low and x.distribution not in _LOW_AS_A_RESULT]
    if causes:
        effect = ", where a random matrix has about 80%. Only that many directions get through."
        yield audit.redrawing(WARNING, causes, _describe(low, causes) + effect)
    rest = [x for x in layers if x.name in low and x.role is not Role.UNUSED]
    if others := [x for x in rest if x.fresh and x not in causes]:
        message = _describe(low, others) + ", which a pattern in the values or the design explains."
        yield audit.resetting(NOTE, others, message)._replace(explains=SYMPTOM)
    if trained := [x for x in rest if not x.fresh]:
        effect = ". Trained weights often end so; it leaves room to compress."
        yield audit.finding(NOTE, trained, _describe(low, trained) + effect)
    if unknown := [x for x in layers if not spectra[x].keys() >= {*ranks.in_doubt(x, share)}]:
        yield audit.skip(
            f"the rank of {count(unknown, 'layer')} was not computed; --exact-rank does"
        )
