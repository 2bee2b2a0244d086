"""The output hardly depends on the input.

## What it finds

Networks in which the part of the last hidden layer that depends on the input is tiny, although no
weight, bias or gain is at fault. Where one is, its own rule reports it, with this rule's
thresholds. What pooling and padding average away does not count.

## Why it matters

The last layer sees the same values for every input, and the first layers get almost no gradient. A
loss that is spread over many layers is harder to recover from, so it has a higher threshold.

## Faulty

```python
layers = [nn.Linear(64, 64, bias=False) for _ in range(12)]
for layer in layers:
    nn.init.xavier_normal_(layer.weight)
model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Sigmoid())))
```

## Healthy

Add norms or skip connections, or use an activation with a slope of one at zero.

```python
model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))
```

## Source

Schoenholz et al. 2017, Deep Information Propagation. The thresholds come from the training runs of
`benchmarks/quality.py`.
"""

from __future__ import annotations

from initaudit.lint.rule import Audit, Outcomes

from ._harm import hides_long_skips
from ._signal import report_rest

ORDER = 47
#: Twelve layers that each halve the power leave 0.004 and train; sixteen leave 0.001 and lag.
THRESHOLDS = {"warning": 1e-4, "deep_warning": 1.5e-3, "deep_layers": 8, "error": 1e-9}


def check(audit: Audit) -> Outcomes:
    if audit.facts.state != "trained" and hides_long_skips(audit.facts):
        yield audit.skip("the file does not show how its layers connect; --model does")
    yield from report_rest(audit, "vanishes", "the architecture needs norms or skip connections")
