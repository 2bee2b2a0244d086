"""A few weights are far larger than the rest.

## What it finds

Fresh matrices with values more than twelve standard deviations from their bulk.

## Why it matters

No normal or uniform draw gives such values. They come from truncation bounds that are absolute
where they were meant in standard deviations, or from sampling in low precision, and they dominate
the units that they feed.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data[::8, 3] = -4
```

## Healthy

Sample in float32, and give truncation bounds in the units that the function expects.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

The documentation of `torch.nn.init.trunc_normal_`, whose bounds are absolute.
"""

from __future__ import annotations

from initaudit.analysis.texture import Texture
from initaudit.lint.repairs import Repair
from initaudit.lint.rule import WARNING, Audit, Outcomes, count, span

ORDER = 18


def check(audit: Audit) -> Outcomes:
    layers = [x for x in audit.layers() if x.texture is Texture.OUTLIERS]
    if layers:
        bulk = {x: x.stats.shape.robust_std or x.stats.std for x in layers}
        yield audit.finding(
            WARNING,
            layers,
            f"Values reach {span(x.stats.peak for x in layers)} in {count(layers, 'layer')} whose "
            f"bulk has a std of {span(bulk.values())}, so at most {6 * max(bulk.values()):.2g} "
            "is expected. They dominate the units that they feed.",
            [Repair(x.name, "normal", std) for x, std in bulk.items()],
        )
