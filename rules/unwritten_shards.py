"""One rank never wrote its shard.

## What it finds

Sharded weights in which a shard's worth of rows or columns is zero while the rest is not, or holds
leftover memory.

## Why it matters

After `to_empty`, each rank must initialize or load its own shard. Where only rank 0 does, the
others keep zeros or leftovers, and no single process sees the difference.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
ranks = 2  # as if each of two ranks held half of the rows
model[2].weight.data[32:] = 0
```

## Healthy

Initialize on every rank.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

The documentation of `torch.nn.Module.to_empty`.
"""

from initaudit.analysis.layers import Role
from initaudit.diagnosis.shards import splits
from initaudit.lint.rule import ERROR, ORIGIN, Audit, Outcomes, count
from initaudit.statistics.distribution import Distribution

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    if not audit.facts.model.shards:
        yield audit.idle("a sharded model")
    layers = []
    for layer, smallest, _, empty in splits(audit.facts):
        # One empty row is padding, and a zero piece of a fused matrix may be deliberate.
        zero_query = layer.part(Role.QUERY) == 0 and layer.part_stats[0].zero
        leftovers = layer.distribution in (Distribution.GARBAGE, Distribution.PATCHY)
        if leftovers or (empty >= max(smallest, 2) and not zero_query):
            layers.append(layer)
    if layers:
        message = f"A shard holds zeros or leftover memory in {count(layers, 'layer')}, where all "
        message += "should hold one draw. A rank allocated it and never wrote it."
        yield audit.resetting(ERROR, layers, message)
