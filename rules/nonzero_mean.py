"""Random weights are not centred on zero.

## What it finds

Fresh matrices whose mean outweighs their spread, as `torch.rand` in place of `torch.randn` gives.
It is an error over several layers, unless a layer norm removes the shared part after each.

## Why it matters

The mean adds one direction that is far stronger than all others. Every unit then computes nearly
the same sum, and its size grows with the fan-in from layer to layer.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.uniform_(model[2].weight, 0, 0.125)
```

## Healthy

Draw from a distribution with mean zero.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Glorot and Bengio 2010, whose variances assume it. The thresholds come from the training runs of
`benchmarks/quality.py`.
"""

from __future__ import annotations

from initaudit.lint.rule import ERROR, WARNING, Audit, Outcomes, count, span
from initaudit.statistics.distribution import Distribution

ORDER = 17
THRESHOLDS = {"error_layers": 5}


def check(audit: Audit) -> Outcomes:
    layers = [x for x in audit.layers() if x.distribution is Distribution.SHIFTED]
    if not layers:
        return
    facts = audit.facts
    compounding = [
        x for x in layers if not x.ahead.bypassed and x.ahead.norm not in ("layer", "group")
    ]
    overflow = audit.threshold("error", "exploding-signal")
    fatal = len([x for x in compounding if x.kind != "embedding"]) >= audit.threshold(
        "error_layers"
    )
    yield audit.resetting(
        ERROR if fatal or any(facts.flow[i].rms > overflow for i in facts.last_hidden) else WARNING,
        layers,
        f"The mean is {span(x.stats.mean for x in layers)} beside a std of "
        f"{span(x.stats.std for x in layers)} in {count(layers, 'layer')}, where it should be 0. "
        "All units compute nearly the same thing.",
    )
