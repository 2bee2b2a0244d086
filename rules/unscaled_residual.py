"""Residual branches add up until the signal explodes.

## What it finds

Residual networks without norms whose branches are each as large as the stream that they add to.
In any residual network, layers so far too large that their branch drowns the skip connection.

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

from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import healthy_std
from initaudit.analysis.layers import Layer, Role
from initaudit.analysis.schemes import expected_std, near
from initaudit.diagnosis.suspects import USUAL, Cause
from initaudit.lint.remedies import rescale_to_health
from initaudit.lint.rule import WARNING, Audit, Outcomes, count, span

#: Fan-out mode and the wrong gain together make a narrowing layer up to four times too large.
THRESHOLDS = {"oversize": 5.0}


def _is_oversized(layer: Layer, oversize: float) -> bool:
    writes = layer.role in (Role.HIDDEN, Role.BRANCH_END, Role.VALUE)
    inside = writes and layer.ahead.branch is not None
    undone = layer.ahead.cancelled or layer.standardized or layer.activation.bounded
    return inside and not undone and layer.stats.std > oversize * expected_std(layer)


def _drowns_skip(facts: Facts, total: int, oversize: float) -> bool:
    skip = min(facts.flow[i].rms for i in facts.topology.nodes[total].inputs)
    return facts.flow[facts.topology.branches[total]].rms > min(1, oversize * skip)


def _drawn_alike(audit: Audit, layers: list[Layer]) -> list[Layer]:
    """These, and the other layers in branches that the same std makes too large, if less so."""
    named, stds = set(layers), {float(f"{x.stats.std:.2g}") for x in layers}
    inside = (x for x in audit.layers() if x.ahead.bypassed and x not in named)
    large = (x for x in inside if x.stats.std > USUAL * healthy_std(audit.facts, x) > 0)
    return layers + [
        x for x in large if any(near(x.stats.std, s, x.stats.size, 0.05) for s in stds)
    ]


def check(audit: Audit) -> Outcomes:
    facts, named = audit.facts, set()
    for fault in audit.faults(Cause.BRANCH_ENDS):
        ends = [facts.layer_named[name] for name in fault.tensors]
        named.update(fault.tensors)
        wanted = span(healthy_std(facts, layer) for layer in ends)
        yield audit.blaming(
            fault,
            f"The std is {span(x.stats.std for x in ends)} in {count(ends, 'layer')} that end a "
            f"residual branch, where this depth calls for {wanted}.",
        )
    oversize = audit.threshold("oversize")
    layers = [x for x in audit.layers() if x.name not in named and _is_oversized(x, oversize)]
    if any(_drowns_skip(facts, x.ahead.branch or 0, oversize) for x in layers):
        message = f"The std is {span(x.stats.std for x in layers)} in {count(layers, 'layer')} "
        message += f"within a residual branch, where {span(map(expected_std, layers))} at most is "
        message += "expected. The branch drowns what the skip connection carries."
        repairs = [rescale_to_health(facts, layer) for layer in _drawn_alike(audit, layers)]
        yield audit.finding(WARNING, layers, message, repairs)
