"""A tensor holds NaN or infinity.

## What it finds

NaN in any tensor, and infinity in any weight, bias or gain. Masks and other buffers may hold
infinity. Optimizer state and averaged copies that are saved beside the model are checked too.

## Why it matters

One such value spreads to every output and gradient within a step.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data[3, 5] = float("nan")
```

## Healthy

Initialize the tensor anew. If training produced the values, go back to an earlier checkpoint.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

IEEE 754 arithmetic.
"""

from initaudit.lint.rule import ERROR, Audit, Outcomes, count


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    bad = {
        name: stats
        for name, stats in facts.stats.items()
        if stats.nans or (stats.infinities and facts.is_parameter(name))
    }
    beside = {name: stats for name, stats in facts.extra_stats.items() if stats.nans}
    for found in filter(None, (bad, beside)):
        nans = sum(stats.nans for stats in found.values())
        infinities = sum(stats.infinities for stats in found.values())
        message = (
            f"{nans} NaN and {infinities} infinite values in {count(found, 'tensor')}, where none "
            "belong. "
        )
        if found is bad:
            yield audit.resetting(
                ERROR, found, message + "They spread to every output and gradient."
            )
        else:
            reason = "the tensors are saved beside the model, not in it"
            yield audit.finding(
                ERROR, found, message + "A run resumed from them is lost.", (), reason
            )
