"""The activation's gain is applied twice.

## What it finds

Layers before a ReLU or a relative whose std is 2 over the root of the fan-in, which is He's std
times He's gain once more. It passes where a norm cancels the scale.

## Why it matters

`kaiming_normal_` already holds the gain. Multiplying by `calculate_gain` again doubles the signal's
power in every layer.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
model[2].weight.data *= nn.init.calculate_gain("relu")
```

## Healthy

Apply the gain once.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

He et al. 2015, equation 10.
"""

import math
from collections.abc import Iterator

from initaudit.analysis.layers import Layer
from initaudit.analysis.schemes import RELU_GAIN, rectifies
from initaudit.diagnosis.mistakes import mistaken
from initaudit.lint.rule import Audit, Outcomes


def _mistakes(layer: Layer) -> Iterator[tuple[str, float]]:
    if rectifies(layer):
        yield "He's gain applied twice", RELU_GAIN**2 / math.sqrt(layer.fan_in)


def check(audit: Audit) -> Outcomes:
    for mistake, layers in mistaken(audit.layers(), _mistakes).items():
        yield audit.rescaling(layers, mistake)
