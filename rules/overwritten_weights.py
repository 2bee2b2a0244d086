"""Weights that were trained or loaded have been replaced.

## What it finds

With `--compare`, trained layers whose values are now unrelated to the earlier ones. In a
[recorded build](../code.md), tensors that were loaded and then drawn anew. It is a warning. A new
last layer is how transfer learning starts, so that is only a note.

## Why it matters

An initializer that runs after the pretrained weights were loaded, or a load that skipped some
keys, throws that training away without an error.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
for parameter in model.parameters():  # stands in for training
    parameter.data *= torch.randn(len(parameter), *[1] * (parameter.ndim - 1)).exp()
earlier = {key: value.clone() for key, value in model.state_dict().items()}
model[0].reset_parameters()
```

## Healthy

Initialize first and load afterwards, and check what `load_state_dict` reports as missing.

```python
model.load_state_dict(earlier)
```

## Source

The documentation of `load_state_dict`, on `strict=False`.
"""

from initaudit.analysis.layers import Role
from initaudit.diagnosis.changes import Fate
from initaudit.lint.rule import NOTE, ORIGIN, WARNING, Audit, Outcomes, count
from initaudit.model.record import Record

EXPLAINS = ORIGIN
_MEANINGS = {True: "a new last layer, as in transfer learning", False: "that work is lost"}


def _recorded(audit: Audit, record: Record) -> Outcomes:
    heads = [
        x for x in audit.facts.layers if x.role is Role.HEAD and len(audit.facts.ties(x.name)) == 1
    ]
    of_heads = {name for head in heads for name in (head.name, *head.biases)}
    for lines, (names, _) in audit.by_line(record.redrawn).items():
        only_head = of_heads.issuperset(names)
        message = (
            f"This replaces the loaded values of {count(names, 'tensor')}: {_MEANINGS[only_head]}."
        )
        reason = "the loaded values are only in the checkpoint"
        finding = audit.finding(NOTE if only_head else WARNING, names, message, unfixable=reason)
        yield audit.at_lines(finding, [lines])


def check(audit: Audit) -> Outcomes:
    changes, record = audit.history.changes, audit.facts.model.record
    if record:
        yield from _recorded(audit, record)
    if not changes:
        yield from [] if record else [audit.idle("--compare")]
        return
    redrawn = {x.name for x in changes.tensors if x.fate is Fate.REDRAWN and x.was_trained}
    if lost := [layer for layer in audit.facts.layers if layer.name in redrawn]:
        only_head = all(layer.role is Role.HEAD for layer in lost)
        message = (
            f"Trained in {changes.path}, and now unrelated to those values: {_MEANINGS[only_head]}."
        )
        yield audit.finding(
            NOTE if only_head else WARNING,
            lost,
            message,
            unfixable="the trained values are only in the earlier checkpoint",
        )
