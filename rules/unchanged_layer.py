"""A layer did not train between the two checkpoints, while others did.

## What it finds

With `--compare`, layers whose values are the same, or only scaled, as weight decay leaves them
when no gradient arrives. If they are still the initial draw it is a warning. Trained layers are
often frozen on purpose, so for them it is a note.

## Why it matters

Such a layer has never learned anything, and the loss does not show it.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
earlier = {key: value.clone() for key, value in model.state_dict().items()}
model(torch.randn(8, 64)).square().mean().backward()
torch.optim.SGD(model[0].parameters(), 0.01).step()
```

## Healthy

Check that the layer's parameters require a gradient, that the optimizer was given them, and that
nothing detaches its output.

```python
torch.optim.SGD(model.parameters(), 0.01).step()
```

## Source

The documentation of `torch.optim`, on constructing an optimizer.
"""

from initaudit.analysis.layers import State
from initaudit.diagnosis.changes import Fate
from initaudit.lint.rule import NOTE, WARNING, Audit, Outcomes


def check(audit: Audit) -> Outcomes:
    if not (changes := audit.history.changes):
        yield audit.idle("--compare")
        return
    by_name = {change.name: change for change in changes.tensors}
    layers = [by_name[x.name] for x in audit.facts.layers if x.state is not State.STRUCTURED]
    moved = sum(layer.fate is Fate.UPDATED for layer in layers)
    still = [layer for layer in layers if moved and layer.fate in (Fate.UNCHANGED, Fate.RESCALED)]
    for trained, severity, meaning in (
        (False, WARNING, "These are still the initial values, which never trained."),
        (True, NOTE, "These were trained before, so they may be frozen on purpose."),
    ):
        if names := [layer.name for layer in still if layer.was_trained == trained]:
            since = f"No update since {changes.path}, in which time {moved} of {len(layers)} layers"
            message = f"{since} trained. {meaning}"
            yield audit.finding(severity, names, message, unfixable="the training loop causes it")
