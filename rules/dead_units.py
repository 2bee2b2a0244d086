"""Units of a layer can never become active.

## What it finds

Fresh layers before a ReLU or a relative in which a tenth or more of the units have only zero
weights are a warning. Activations whose units are nearly all off for every input, with no bias to
blame, are a note.

## Why it matters

A unit that is off for every input gets no gradient, and stays off.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data[32:] = 0
model[2].bias.data.zero_()
```

## Healthy

Draw the weights of every unit.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Lu et al. 2019, Dying ReLU and Initialization.
"""

from initaudit.analysis.layers import Layer, Role
from initaudit.analysis.reparametrized import Pruned
from initaudit.analysis.schemes import rectifies
from initaudit.lint.rule import NOTE, PATTERN, WARNING, Audit, Outcomes, count, span

EXPLAINS = PATTERN
#: A healthy deep network has up to half of its units off on a batch.
THRESHOLDS = {"empty_share": 0.1, "dead_share": 0.8}


def _empty_share(layer: Layer) -> float:
    units = map(layer.units, layer.matrices)
    return max((lines.empty / lines.total for lines in units), default=0.0)


def check(audit: Audit) -> Outcomes:
    flow = audit.facts.flow
    hidden = [x for x in audit.layers() if x.role is Role.HIDDEN and rectifies(x)]
    layers = [layer for layer in hidden if not isinstance(layer.tensor, Pruned)]
    empty = {
        x: share for x in layers if (share := _empty_share(x)) >= audit.threshold("empty_share")
    }
    if empty:
        message = f"{span(100 * share for share in empty.values())}% of the units have only zero "
        message += f"weights in {count(empty, 'layer')}, where none should. They ignore the input."
        yield audit.resetting(WARNING, empty, message)
    off = {x: flow.steps[x.ahead.activation].dead for x in layers if x.ahead.activation is not None}
    if off := {x: share for x, share in off.items() if share > audit.threshold("dead_share")}:
        message = f"{span(100 * share for share in off.values())}% of the units are off for every "
        message += f"input in {count(off, 'layer')}, where up to half is usual. Those units get no "
        message += "gradient."
        finding = audit.finding(NOTE, off, message)
        yield audit.consequence(finding)
