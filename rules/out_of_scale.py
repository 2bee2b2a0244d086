"""Weights are far too small, although a skip connection or a norm lets the signal through.

## What it finds

A residual network whose typical layer is under a twelfth of 1/sqrt(fan-in), and single layers that
are thirty times smaller than that typical one. Heads, the ends of branches, queries, routers and
layers before a norm are small on purpose or without effect, and pass.

## Why it matters

The gradient of a layer is a product of the others in its branch, so tiny layers hold one another
still. Such a model trains, but ends worse: see `benchmarks/language.py`.

## Faulty

```python
class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


blocks = [Block(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in "ab"]
model = nn.Sequential(*blocks, nn.Linear(64, 10))
for block in blocks:
    nn.init.normal_(block[1].weight, std=0.0005)
```

## Healthy

```python
for block in blocks:
    nn.init.kaiming_normal_(block[1].weight)
```

## Source

Saxe et al. 2014, Exact Solutions to the Nonlinear Dynamics of Learning in Deep Linear Networks.
"""

import math
import statistics

from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import TEMPERED, healthy_std
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.lint.remedies import rescale
from initaudit.lint.rule import WARNING, Audit, Outcomes, count, span
from initaudit.repair.actions import Repair

#: In the language benchmark a gain of 0.057 costs 0.3 to 0.6 nats; a std of 0.02 at a width of 32,
#: which is 0.11, is in common use.
THRESHOLDS = {"gain": 0.08, "peer_ratio": 30.0}
_INNER = (Role.HIDDEN, Role.VALUE, Role.QKV)
#: The gain of a layer with fewer inputs is small under any fixed std.
FEWEST_INPUTS = 32


def _gain(layer: Layer) -> float:
    return layer.gain * layer.multiplier / min(layer.activation.gain, 1)


def _repairs(facts: Facts, layers: list[Layer], inner: list[Layer]) -> list[Repair]:
    """A layer grows no larger than its sound peers, since its branch would drown theirs."""
    named = set(layers)
    peers = statistics.median([_gain(x) for x in inner if x not in named] or [math.inf])
    stds = {x: min(healthy_std(facts, x), x.stats.std * peers / _gain(x)) for x in layers}
    # Likewise, tokens or patches that grow would drown the positions that are added to them.
    entry = next(x for x in facts.layers if x.role is not Role.POSITION)
    if entry in named:
        size = stds[entry] * (1 if entry.kind is Kind.EMBEDDING else entry.fan_in**0.5)
        tables = (x for x in facts.layers if x.role is Role.POSITION and x.fresh and x.stats.std)
        stds |= {x: max(x.stats.std, TEMPERED * size) for x in tables if x not in named}
    return [rescale(x, std) for x, std in stds.items() if std != x.stats.std]


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    plain = (x for x in audit.layers() if x.kind is not Kind.EMBEDDING and not x.standardized)
    inner = [x for x in plain if x.role in _INNER and x.fan_in >= FEWEST_INPUTS and x.stats.std]
    inner = [x for x in inner if x.ahead.bypassed and not x.ahead.cancelled]
    # With a constant bias, tiny weights are how a gate is made to start open.
    biases = {x: [facts.stats[name] for name in x.biases] for x in inner}
    inner = [x for x in inner if not any(b.constant and abs(b.mean) >= 1 for b in biases[x])]
    if not inner:
        return
    typical, limit = statistics.median(map(_gain, inner)), audit.threshold("gain")
    if typical < limit:
        small = [x for x in audit.layers() if x.stats.std and x.node is not None]
        sizes = {
            x: x.stats.std * x.fan_out**0.5 * x.multiplier if x.kind is Kind.EMBEDDING else _gain(x)
            for x in small
        }
        layers, against = [x for x in small if sizes[x] < limit], "where 0.2 to 1.4 is usual"
    else:
        layers = [
            x for x in inner if _gain(x) < min(typical / audit.threshold("peer_ratio"), limit)
        ]
        against = f"where their peers have {typical:.2g}"
    if layers:
        gains = span(_gain(x) for x in layers if x.kind is not Kind.EMBEDDING)
        message = (
            f"The std is {gains} times 1/sqrt(fan-in) in {count(layers, 'layer')}, {against}. "
        )
        message += "Skip connections carry the signal, but these layers are slow to start learning."
        yield audit.finding(WARNING, layers, message, _repairs(facts, layers, inner))
