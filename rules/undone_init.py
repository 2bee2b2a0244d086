"""A blanket init replaced one that was meant for a few tensors.

## What it finds

In a [recorded build](../code.md), a write that was replaced by a different distribution, from a
line that writes at least twice as many tensors. Replacing torch's default or a constructor's
placeholder is normal, and so is a special init that follows the general one.

## Why it matters

A prior bias, a zero gain or a depth factor is set in a constructor, and then `apply` or a parent's
`_init_weights` runs over it. The code still shows the init, and the model does not have it.

## Faulty

```python
def blanket(module):
    if isinstance(module, nn.Linear):
        nn.init.zeros_(module.bias)


def model():
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 80))
    nn.init.constant_(net[2].bias, -4.6)
    return net.apply(blanket)
```

## Healthy

Run the general init first.

```python
def model():
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 80)).apply(blanket)
    nn.init.constant_(net[2].bias, -4.6)
    return net
```

## Source

Lin et al. 2017, *Focal Loss for Dense Object Detection*, for the prior that the example loses.
"""

from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    if (record := audit.facts.model.record) is None:
        yield audit.idle("a recorded build")
        return
    for lines, (names, first) in audit.by_line(record.undone).items():
        message = (
            f"The first line gives {first.law} to {count(names, 'tensor')}. The second, which "
        )
        message += "writes many more, then replaces that. Run the first after the second."
        finding = audit.finding(WARNING, names, message, unfixable="the model's code causes it")
        yield audit.at_lines(finding, [lines])
