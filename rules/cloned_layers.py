"""Several layers start from the same random draw.

## What it finds

Fresh weights with equal values in layers or experts that are meant to differ. Tied weights, copies
of trained weights, and a mirrored subtree such as a moving average or a target network pass.

A [recorded build](../code.md) also shows layers of other shapes or scales that were drawn from one
state of a generator, as when the seed is set anew for each.

## Why it matters

`copy.deepcopy` and `nn.TransformerEncoder` copy a layer's values with it. Equal layers push the
signal the same way again and again, and equal experts give a router nothing to choose between.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].load_state_dict(model[0].state_dict())
```

## Healthy

Draw each layer again after copying.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

The warning in the documentation of `nn.TransformerEncoder`.
"""

import re
from collections import Counter

from initaudit.analysis.layers import Layer
from initaudit.lint.rule import PATTERN, WARNING, Audit, Outcomes, count

EXPLAINS = PATTERN
#: Smaller matrices may be equal by design.
SMALLEST = 64


def _place(name: str) -> str:
    """Layers of one stack, and those of one module, share this."""
    return re.sub(r"\d+", "", name).rpartition(".")[0].rpartition(".")[0]


def _reseeded(audit: Audit) -> dict[Layer, Layer]:
    """Each layer with the first that was drawn from the same state, unless it only mirrors that."""
    groups: dict[object, dict[object, Layer]] = {}
    for layer in audit.layers():
        if (written := audit.facts.written(layer.name)) and written.state:
            groups.setdefault(written.state, {}).setdefault(written.draw, layer)
    return {
        layer: first
        for first, *others in (group.values() for group in groups.values())
        for layer in others
        if layer.tensor.size != first.tensor.size or _place(layer.name) == _place(first.name)
    }


def check(audit: Audit) -> Outcomes:
    first: dict[object, tuple[Layer, int]] = {}
    clones = _reseeded(audit)
    sized = (layer for layer in audit.layers() if layer.tensor.size >= SMALLEST)
    prints = [(x, i, matrix.fingerprint) for x in sized for i, matrix in enumerate(x.matrices)]
    counts = Counter(fingerprint for _, _, fingerprint in prints)
    for layer, index, fingerprint in (one for one in prints if counts[one[2]] > 1):
        original, part = first.setdefault((_place(layer.name), fingerprint), (layer, index))
        if original.name not in audit.facts.ties(layer.name) or part != index:
            clones[layer] = original
    if clones:
        clone, original = next(iter(clones.items()))
        message = f"Earlier values are repeated in {count(clones, 'layer')} ({clone.name} repeats "
        message += f"{original.name}), where independent draws belong. They all start by doing the "
        message += "same."
        yield audit.redrawing(WARNING, clones, message)
