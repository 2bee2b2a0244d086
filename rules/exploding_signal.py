"""The signal grows by orders of magnitude.

## What it finds

Networks whose last hidden layer or output is huge because of an embedding or of the architecture.
Where weights, biases or gains are at fault, their own rules report it, with this rule's thresholds.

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

from __future__ import annotations

from initaudit.lint.rule import Audit, Outcomes

from ._signal import report_rest

ORDER = 47
#: Sound residual networks grow a few hundredfold, but not through a layer ten times too large.
THRESHOLDS = {"warning": 1e3, "gross_warning": 30.0, "error": 1e7}


def check(audit: Audit) -> Outcomes:
    return report_rest(audit, "explodes", "the architecture needs norms or smaller factors")
