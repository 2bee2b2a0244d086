"""The depth factor is on a branch's input instead of its output.

## What it finds

Residual branches in which an inner matrix is smaller than the model's usual std by the root of the
number of branches, while the matrix that writes to the stream is not.

## Why it matters

The factor is meant for the matrices that write to the residual stream. On an inner one it starves
the activation, and leaves the branch's output layer with the gradient scale of a shallow model.

## Faulty

```python
class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


blocks = [Block(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)) for _ in range(16)]
model = nn.Sequential(*blocks, nn.Linear(32, 10))
for block in blocks:
    nn.init.normal_(block[0].weight, std=0.02 / 16**0.5)
    nn.init.normal_(block[2].weight, std=0.02)
```

## Healthy

Scale the last layer of each branch.

```python
for block in blocks:
    nn.init.normal_(block[0].weight, std=0.02)
    nn.init.normal_(block[2].weight, std=0.02 / 16**0.5)
```

## Source

Radford et al. 2019, section 2.3.
"""

import math

from initaudit.analysis.layers import Role
from initaudit.analysis.schemes import COMMON_STDS, UNIFORM_KURTOSIS, near
from initaudit.lint.remedies import rescale
from initaudit.lint.rule import WARNING, Audit, Outcomes, count

#: With fewer, the factor is too close to those between common schemes.
FEWEST_BRANCHES = 6


def check(audit: Audit) -> Outcomes:
    branches = audit.facts.topology.depth
    layers, factor = audit.layers(), math.sqrt(branches)
    ends = {x.ahead.ends: x for x in layers if x.role is Role.BRANCH_END and not x.ahead.cancelled}
    pairs = [
        (inner, end)
        for inner in layers
        if inner.role is Role.HIDDEN
        and (end := ends.get(inner.ahead.branch))
        and not inner.ahead.cancelled
        if near(inner.stats.std * factor, end.stats.std, inner.stats.size)
        # Only a fixed std is the same for both; fans would explain another ratio.
        and inner.gain < 0.3
        and inner.stats.sample.kurtosis > UNIFORM_KURTOSIS
        and any(near(end.stats.std, std, end.stats.size) for std in COMMON_STDS)
    ]
    if branches >= FEWEST_BRANCHES and 4 * len(pairs) >= branches:
        inner, end = pairs[0]
        message = f"In {count(pairs, 'block')} an inner matrix has a std of {inner.stats.std:.2g} "
        message += f"and the last one {end.stats.std:.2g}, where the reverse is expected: the "
        message += f"factor 1/sqrt({branches}) for depth is on the wrong matrix."
        yield audit.finding(
            WARNING,
            [layer for pair in pairs for layer in pair],
            message,
            [rescale(a, b.stats.std) for pair in pairs for a, b in (pair, pair[::-1])],
        )
