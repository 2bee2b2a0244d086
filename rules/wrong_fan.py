"""The weights' scale comes from the wrong fan.

## What it finds

A std that matches no scheme, but does match He's or LeCun's formula with a mistake: a fan-out that
counts the channels of all groups, a fan-in without the kernel's size, the shape of one rank's
shard, or the variance used as the std. It passes where a norm cancels the scale.

## Why it matters

The layer is off by the root of the forgotten factor, which is 8 for a depthwise convolution of 64
channels. `torch.nn.init` knows nothing of groups, so `mode="fan_out"` makes this mistake by itself.

## Faulty

```python
model = nn.Sequential(nn.Conv2d(64, 64, 3, groups=64), nn.ReLU(), nn.Conv2d(64, 10, 1))
nn.init.kaiming_normal_(model[0].weight, mode="fan_out")
example = torch.randn(4, 64, 8, 8)
```

## Healthy

Take the fan from the inputs that one unit really has.

```python
nn.init.kaiming_normal_(model[0].weight, mode="fan_in")
```

## Source

He et al. 2015, section 2.2.
"""

import math
from collections.abc import Iterator
from functools import partial

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.analysis.schemes import DECLARABLE, RELU_GAIN, near, scheme_std, stored_fans
from initaudit.diagnosis.mistakes import mistaken
from initaudit.lint.rule import Audit, Outcomes
from initaudit.model.network import Shard


def _from_a_shard(layer: Layer, shard: Shard) -> Iterator[float]:
    """The stds that the schemes give the shard, unless one gives the same to the whole."""
    lengths = [stop - start for start, stop in shard.bounds]
    if all(lengths):
        fans = math.prod(lengths[1:]), lengths[0] * math.prod(lengths[2:])
        whole = [scheme_std(scheme, *stored_fans(layer)) for scheme in DECLARABLE]
        for std in (scheme_std(scheme, *fans) for scheme in DECLARABLE if scheme != "orthogonal"):
            if not any(near(std, other, layer.stats.size) for other in whole):
                yield std


def _mistakes(facts: Facts, layer: Layer) -> Iterator[tuple[str, float]]:
    for shard in facts.model.shards.get(layer.name, [])[:1]:
        for std in _from_a_shard(layer, shard):
            yield "a fan taken from the shard's shape", std
    for gain in (RELU_GAIN, 1.0):
        if layer.groups > 1 and layer.kind is not Kind.TRANSPOSED_CONV:
            yield (
                "a fan-out that ignores the groups",
                gain / math.sqrt(layer.fan_out * layer.groups),
            )
        if layer.taps > 1 and layer.kind is Kind.CONV:
            yield "a fan-in without the kernel's size", gain / math.sqrt(layer.fan_in / layer.taps)
        if layer.role is Role.HIDDEN:
            yield "the variance used as the std", gain * gain / layer.fan_in


def check(audit: Audit) -> Outcomes:
    for mistake, layers in mistaken(audit.layers(), partial(_mistakes, audit.facts)).items():
        yield audit.rescaling(layers, mistake)
