"""A tensor holds leftover memory instead of an initialization.

## What it finds

Values that look like integers or pointers read as floats (denormals beside huge numbers), and fresh
matrices whose scale jumps between stretches of rows, as the remains of other tensors do. Also
tensors that are still on the meta device.

## Why it matters

`torch.empty`, `to_empty` and a checkpoint with missing keys all leave memory as it was found. The
values are often finite, so no NaN check sees them, and they differ from run to run.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
leftovers = torch.randint(-(2**31), 2**31, (64, 64), dtype=torch.int32)
model[2].weight.data.copy_(leftovers.view(torch.float32))
```

## Healthy

Initialize every tensor after it is allocated.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

The documentation of `torch.empty` and `torch.nn.utils.skip_init`.
"""

from initaudit.analysis.layers import State
from initaudit.lint.rule import ERROR, PATTERN, Audit, Outcomes, count
from initaudit.model.network import META
from initaudit.statistics.distribution import ABSURD, Distribution, is_garbage

EXPLAINS = PATTERN


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if names := [name for name, reason in facts.model.unread.items() if reason == META]:
        message = f"No memory was allocated for {count(names, 'tensor')} on the meta device, while "
        message += "the rest of the model has values. That part cannot run."
        yield audit.finding(ERROR, names, message, unfixable="the tensors hold no memory")
    corrupt = (layer for layer in facts.layers if layer.state is State.CORRUPT)
    patchy = {layer.name for layer in corrupt if layer.distribution is Distribution.PATCHY}
    garbage = {name: stats for name, stats in facts.stats.items() if is_garbage(stats)}
    found = patchy | {n for n, stats in garbage.items() if facts.is_fresh(n) or stats.peak > ABSURD}
    names = [name for name in facts.stats if name in found and facts.is_parameter(name)]
    if names:
        peak = max(facts.stats[name].peak for name in names)
        message = f"Values of wildly different sizes, up to {peak:.2g}, fill "
        message += f"{count(names, 'tensor')}, where one distribution belongs. The memory was "
        message += "allocated but never written."
        yield audit.resetting(ERROR, names, message)
