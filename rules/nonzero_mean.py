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

from initaudit.analysis.layers import Kind
from initaudit.lint.rule import ERROR, PATTERN, WARNING, Audit, Outcomes, count, span
from initaudit.model.ops import NormKind
from initaudit.statistics.distribution import Distribution

EXPLAINS = PATTERN
THRESHOLDS = {"error_layers": 5}


def check(audit: Audit) -> Outcomes:
    layers = [x for x in audit.layers() if x.distribution is Distribution.SHIFTED]
    if not layers:
        return
    main = [x for x in layers if not x.ahead.bypassed and x.kind is not Kind.EMBEDDING]
    compounding = [x for x in main if x.ahead.norm not in (NormKind.LAYER, NormKind.GROUP)]
    message = f"The mean is {span(x.stats.mean for x in layers)} beside a std of "
    message += f"{span(x.stats.std for x in layers)} in {count(layers, 'layer')}, where it should "
    message += "be 0. All units compute nearly the same thing."
    yield audit.resetting(
        ERROR if len(compounding) >= audit.threshold("error_layers") else WARNING, layers, message
    )
