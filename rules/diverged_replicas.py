"""Ranks hold different values for a tensor that they replicate.

## What it finds

Replicated tensors whose copies differ between ranks, in a collective audit.

## Why it matters

Data parallelism averages gradients, never weights. Replicas that start apart stay apart, and each
rank computes its gradient for another model.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
replica = nn.Sequential(nn.Linear(64, 64)).state_dict()  # as if another rank held this
```

## Healthy

Initialize before wrapping the model, or broadcast from rank 0 afterwards.

```python
replica = model.state_dict()
```

## Source

Li et al. 2020, PyTorch Distributed, section 3.
"""

from initaudit.lint.remedies import reset
from initaudit.lint.rule import ERROR, ORIGIN, Audit, Outcomes, count

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if facts.model.diverged is None:
        yield audit.idle("a collective audit")
    elif names := facts.model.diverged:
        message = f"The ranks hold different values for {count(names, 'tensor')} that they should "
        message += "share. Each rank trains another model."
        yield audit.finding(
            ERROR, names, message, [reset(facts, name) for name in names if name in facts.tensors]
        )
