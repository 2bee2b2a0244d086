"""The network is chaotic: small changes grow in every layer.

## What it finds

Stacks of tanh-like units that amplify a perturbation far more than they do the signal. Where
oversized weights are at fault, `scheme-mismatch` reports it, with this rule's thresholds.

## Why it matters

A bounded activation hides the growth in the forward pass, but the gradient explodes all the same,
and similar inputs end up unrelated.

## Faulty

```python
def block():
    norm = nn.LayerNorm(32, elementwise_affine=False)
    return [nn.Linear(32, 32, bias=False), norm, nn.Hardtanh(-0.1, 0.1)]


model = nn.Sequential(*(part for _ in range(16) for part in block()))
```

## Healthy

Use fewer such layers in a row, or skip connections.

```python
model = nn.Sequential(*block(), *block())
```

## Source

Poole et al. 2016; Yang et al. 2019, on batch norm. The thresholds come from the training runs of
`benchmarks/quality.py`.
"""

from __future__ import annotations

from initaudit.lint.rule import Audit, Outcomes

from ._signal import report_rest

ORDER = 47
THRESHOLDS = {"warning": 100.0, "error": 1000.0}


def check(audit: Audit) -> Outcomes:
    return report_rest(audit, "chaotic", "the architecture needs skip connections")
