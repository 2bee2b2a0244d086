"""The network is chaotic: small changes grow in every layer.

## What it finds

Stacks of tanh-like units that amplify a perturbation far more than they do the signal. Where
oversized weights are at fault, it is shown as one finding with `scheme-mismatch`.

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

from initaudit.diagnosis.symptoms import Chaotic, Symptom
from initaudit.lint.rule import SYMPTOM, Audit, Outcomes

EXPLAINS = SYMPTOM
THRESHOLDS = Chaotic()._asdict()


def check(audit: Audit) -> Outcomes:
    yield from audit.symptoms(Symptom.CHAOTIC, "skip connections")
