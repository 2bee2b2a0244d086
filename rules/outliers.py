"""A few weights are far larger than the rest.

## What it finds

Fresh matrices with values more than twelve standard deviations from their bulk. A few stray
ones are a note.

## Why it matters

No normal or uniform draw gives such values. They come from truncation bounds that are absolute
where they were meant in standard deviations, or from sampling in low precision, and they dominate
the units that they feed.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data[::4, 3] = -4
```

## Healthy

Sample in float32, and give truncation bounds in the units that the function expects.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

The documentation of `torch.nn.init.trunc_normal_`, whose bounds are absolute.
"""

from initaudit.analysis.layers import Layer
from initaudit.lint.rule import NOTE, PATTERN, WARNING, Audit, Outcomes, count, span
from initaudit.repair.actions import Normal, Repair
from initaudit.statistics.distribution import Distribution

EXPLAINS = PATTERN
NEEDS_VALUES = True
#: Sampling in float32 hits a truncation bound about once in ten million values, which is harmless.
THRESHOLDS = {"power_share": 0.1, "values": 4}


def _bulk(layer: Layer) -> float:
    return min(layer.stats.sample.robust_std or layer.stats.std, layer.stats.std)


def _matter(audit: Audit, layer: Layer) -> bool:
    stats = layer.stats
    share = 1 - (_bulk(layer) / stats.std) ** 2
    values = share * stats.size * (stats.std / stats.peak) ** 2
    return share > audit.threshold("power_share") and (
        values > audit.threshold("values") or share > 0.9
    )


def check(audit: Audit) -> Outcomes:
    found = [x for x in audit.layers() if x.distribution is Distribution.OUTLIERS]
    for severity, effect in (
        (WARNING, "They dominate the units that they feed."),
        (NOTE, "They are too few to do harm."),
    ):
        if layers := [x for x in found if _matter(audit, x) == (severity is WARNING)]:
            yield audit.finding(
                severity,
                layers,
                f"Values reach {span(x.stats.peak for x in layers)} in {count(layers, 'layer')} "
                f"whose bulk has a std of {span(map(_bulk, layers))}, so at most "
                f"{6 * max(map(_bulk, layers)):.2g} is expected. {effect}",
                [Repair(layer.name, Normal(_bulk(layer))) for layer in layers],
            )
