"""The signal grows by orders of magnitude.

## What it finds

Networks whose last hidden layer or output is huge, fresh or trained. Where weights, biases or gains
are at fault, it is shown as one finding with their rule.

## Why it matters

The first gradients are as huge, so one step at any useful learning rate destroys the weights.

## Faulty

```python
model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 10))
nn.init.normal_(model[0].weight, std=1e4)
example = torch.randint(100, (8, 16))
```

## Healthy

Bring the input of the first layer to unit size, and keep it there.

```python
nn.init.normal_(model[0].weight)
```

## Source

He et al. 2015. The thresholds come from the training runs of `benchmarks/quality.py`.
"""

from initaudit.diagnosis.symptoms import Exploding, Symptom
from initaudit.lint.rule import SYMPTOM, Audit, Outcomes

EXPLAINS = SYMPTOM
THRESHOLDS = Exploding()._asdict()


def check(audit: Audit) -> Outcomes:
    yield from audit.symptoms(Symptom.EXPLODES, "norms or smaller factors")
