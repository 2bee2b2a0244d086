"""A checkpoint did not fill the model.

## What it finds

Parameters that a load left as they were built, since the checkpoint lacks their key or has another
shape for it: with `--model` and weights, after `load_state_dict` in a
[recorded build](../code.md), and with `--compare`. A new head, an adapter and a branch that starts
at zero pass, and so does whatever `--fresh` names. Each is paired with a left-over key like it.

## Why it matters

With `strict=False`, a renamed module or a prefix loses its weights without an error.

## Faulty

```python
def layers():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


saved = nn.ModuleDict({"body": layers()}).state_dict()


def model():
    net = layers()
    net.load_state_dict(saved, strict=False)
    return net
```

## Healthy

Rename the keys.

```python
saved = {key.removeprefix("body."): value for key, value in saved.items()}
```

## Source

The documentation of `load_state_dict`, on `strict=False`.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import State
from initaudit.diagnosis.changes import Changes, Fate
from initaudit.diagnosis.loading import Body, resembling
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count
from initaudit.model.record import Unmatched

EXPLAINS = ORIGIN
MOST_PAIRS = 3


def _since(facts: Facts, changes: Changes) -> Unmatched:
    """A model that has only grown, or whose earlier form was untrained, has missed no load."""
    lost = [x.name for x in changes.tensors if x.fate is Fate.LOST]
    new = (x.name for x in changes.tensors if x.fate in (Fate.ADDED, Fate.RESHAPED))
    fresh = [name for name in new if facts.states[name] is not State.TRAINED]
    copied = any(x.fate is Fate.UNCHANGED and x.name in facts.layer_named for x in changes.tensors)
    return Unmatched(fresh if changes.was_trained or (lost and copied) else [], lost)


def check(audit: Audit) -> Outcomes:
    facts, changes = audit.facts, audit.history.changes
    loads = [*facts.model.unmatched, *([_since(facts, changes)] if changes else [])]
    if not (loads or facts.model.record):
        yield audit.idle("--model with weights, a recorded build or --compare")
    every = {facts.name_of(key) for load in loads for key in load.missing}
    body = Body(facts, every) if every else None
    for load in loads:
        own = dict.fromkeys(n for n in map(facts.name_of, load.missing) if n in facts.tensors)
        names = [n for n in own if facts.is_parameter(n) and n not in facts.declared_fresh]
        if body and (names := [name for name in names if not body.is_new(name)]):
            pairs = resembling(names[:MOST_PAIRS], load.left_over)
            message = (
                f"The checkpoint filled none of these {count(names, 'tensor')}, so they are as "
            )
            message += "they were built."
            if pairs:
                listed = ", ".join(f"{other} for {name}" for name, other in pairs)
                message += f" It has {count(load.left_over, 'key')} left over, such as {listed}."
            finding = audit.finding(
                WARNING, names, message, unfixable="the keys have to be renamed"
            )
            yield finding._replace(locations=load.locations)
