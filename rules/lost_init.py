"""An init wrote to a temporary, and never reached the model.

## What it finds

In a [recorded build](../code.md), a draw or a fill of a tensor that was computed from one of the
model's, and that nothing read afterwards. Such are the `weight` of a layer under weight norm, the
result of indexing with a list or a mask, and a cast or a clone.

## Why it matters

The call succeeds, and the layer keeps the values that it had. Those look like any other draw.

## Faulty

```python
def model():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.ReLU(), nn.Linear(64, 10))
```

## Healthy

Initialize the layer before it is wrapped. To set some rows, assign to them: `weight[rows] = 0`.

```python
def model():
    layer = nn.Linear(64, 64)
    nn.init.kaiming_normal_(layer.weight)
    layer = nn.utils.parametrizations.weight_norm(layer)
    return nn.Sequential(layer, nn.ReLU(), nn.Linear(64, 10))
```

## Source

The documentation of `torch.nn.utils.parametrize`, and that on tensor views.
"""

from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    if (record := audit.facts.model.record) is None:
        yield audit.idle("a recorded build")
        return
    for lines, (names, first) in audit.by_line(record.lost).items():
        message = (
            f"This gives {first.law or 'new values'} to a copy that nothing reads, and not to "
        )
        message += f"the model's {count(names, 'tensor')}. Write before the weight is "
        message += "reparametrized, or assign to the indexed places."
        finding = audit.finding(WARNING, names, message, unfixable="the model's code causes it")
        yield audit.at_lines(finding, [lines])
