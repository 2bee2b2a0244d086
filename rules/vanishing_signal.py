"""The output hardly depends on the input.

## What it finds

Networks in which the part of the last hidden layer that depends on the input is tiny, fresh or
trained. Where weights, biases or gains are at fault, it is shown as one finding with their rule.
What pooling and padding average away does not count.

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

from initaudit.diagnosis.faults import hides_long_skips
from initaudit.diagnosis.symptoms import Symptom, Vanishing
from initaudit.lint.rule import SYMPTOM, Audit, Outcomes

EXPLAINS = SYMPTOM
THRESHOLDS = Vanishing()._asdict()


def check(audit: Audit) -> Outcomes:
    if hides_long_skips(audit.facts):
        yield audit.skip("the file does not show how its layers connect; --model does")
    yield from audit.symptoms(Symptom.VANISHES, "norms or skip connections")
