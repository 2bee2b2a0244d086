"""Residual branches add up until the signal explodes.

## What it finds

Residual networks without norms whose branches are each as large as the stream that they add to.

## Why it matters

Each block then multiplies the stream's power by two or more, so the signal grows exponentially with
depth. He's scheme, which is right for a plain chain, is the fault here.

## Faulty

```python
class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


blocks = [Block(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)) for _ in range(24)]
model = nn.Sequential(*blocks, nn.Linear(32, 10))
for block in blocks:
    nn.init.kaiming_normal_(block[0].weight)
    nn.init.kaiming_normal_(block[2].weight)
```

## Healthy

Divide each branch's last layer by the root of the number of branches, or start it at zero.

```python
for block in blocks:
    nn.init.zeros_(block[2].weight)
```

## Source

Zhang et al. 2019, Fixup Initialization; Radford et al. 2019.
"""

from __future__ import annotations

from initaudit.lint.rule import Audit, Outcomes, count, span

from ._harm import harms

ORDER = 46


def check(audit: Audit) -> Outcomes:
    for harm in harms(audit, "residual"):
        stds = span(audit.facts.stats[name].std for name in harm.tensors)
        yield audit.finding(
            harm.severity,
            harm.tensors,
            f"The std is {stds} in {count(harm.tensors, 'layer')} that end a residual branch, "
            f"where this depth calls for {span(repair.value for repair in harm.repairs)}. "
            f"{harm.effect}",
            harm.repairs,
        )
