"""A state-space layer starts with step sizes that are far too large.

## What it finds

The bias that sets a selective scan's step sizes, if it is near zero or above. It may be that of a
projection, or a bare vector behind a fused one. It is found by its place (a softplus whose result
scales an exponent), or else by its name.

## Why it matters

The bias is meant to spread the steps between 0.001 and 0.1. At zero they are 0.7, and the state
forgets within a few tokens. A blanket pass that zeroes every bias is the usual cause.

## Faulty

```python
class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.rate = nn.Linear(32, 32), nn.Parameter(torch.ones(32))

    def forward(self, x):
        return x * torch.exp(-nn.functional.softplus(self.step(x)) * self.rate)


model = Decay()
```

## Healthy

Leave this bias out of such a pass.

```python
model.step.bias.data.uniform_(-6.9, -2.3)
```

## Source

Gu and Dao 2023, Mamba, section 3.6.
"""

import math

from initaudit.analysis.gates import step_size_biases
from initaudit.lint.rule import PATTERN, WARNING, Audit, Outcomes, count, span
from initaudit.repair.actions import STEP_SIZES, Repair, StepSizes

EXPLAINS = PATTERN
#: softplus(-1) is 0.31, three times the largest step that is meant.
THRESHOLDS = {"bias": -1.0}


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    biases = step_size_biases(facts)
    names = [
        n for n in biases if facts.is_fresh(n) and facts.stats[n].mean > audit.threshold("bias")
    ]
    if names:
        steps = span(math.log1p(math.exp(min(facts.stats[name].mean, 30))) for name in names)
        message = f"The step size is about {steps} in {count(names, 'layer')}, where "
        message += f"{STEP_SIZES[0]} to {STEP_SIZES[1]} is expected. The state forgets within a "
        message += "few tokens."
        yield audit.finding(WARNING, names, message, [Repair(name, StepSizes()) for name in names])
