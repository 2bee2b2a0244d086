"""Weights that were trained in the earlier checkpoint have been replaced.

## What it finds

With `--compare`, trained layers whose values are now unrelated to the earlier ones. It is a
warning. A new last layer is how transfer learning starts, so that is only a note.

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
from initaudit.lint.rule import NOTE, ORIGIN, WARNING, Audit, Outcomes

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    if not (changes := audit.history.changes):
        yield audit.idle("--compare")
        return
    redrawn = {x.name for x in changes.tensors if x.fate is Fate.REDRAWN and x.was_trained}
    if lost := [layer for layer in audit.facts.layers if layer.name in redrawn]:
        only_head = all(layer.role is Role.HEAD for layer in lost)
        meaning = "a new last layer, as in transfer learning" if only_head else "that work is lost"
        message = f"Trained in {changes.path}, and now unrelated to those values: {meaning}."
        yield audit.finding(
            NOTE if only_head else WARNING,
            lost,
            message,
            unfixable="the trained values are only in the earlier checkpoint",
        )
