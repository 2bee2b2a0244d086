"""The first layers get far less gradient than the last.

## What it finds

Fresh networks in which the gradient at the first layer's output is under a ten-thousandth of the
largest on the main path. It is a note: optimizers that normalize each
weight's step, such as Adam, make up for it.

## Why it matters

With plain SGD the first layers stay as they are while the last ones train.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10))
nn.init.normal_(model[0].weight, std=1e4)
```

## Healthy

Keep each layer's scale near the expected one, also where a norm follows.

```python
nn.init.kaiming_normal_(model[0].weight)
```

## Source

Glorot and Bengio 2010, section 4.
"""

from initaudit.analysis.layers import INITIAL, Kind
from initaudit.lint.rule import NOTE, Audit, Outcomes

THRESHOLDS = {"ratio": 1e-4}


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    main = [x for x in audit.layers() if x.output is not None and not x.ahead.bypassed]
    layers = [layer for layer in main if layer.kind is not Kind.EMBEDDING]
    if facts.state not in INITIAL or not layers:
        return
    sizes = [facts.flow.gradients[x.output or 0] for x in layers]
    # A zero head holds every gradient back for one step only.
    ratio = sizes[0] / max(sizes) if sizes[0] else 1.0
    if ratio < audit.threshold("ratio"):
        message = f"The gradient here is {ratio:.1g} of the largest, where about 1 is expected. "
        message += "With SGD this layer hardly trains."
        finding = audit.finding(NOTE, layers[:1], message)
        yield audit.consequence(finding)
