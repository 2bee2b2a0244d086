"""Several ranks drew the same values for their shards.

## What it finds

Sharded fresh weights in which at least one shard's worth of rows or columns repeats.

## Why it matters

Ranks that share a seed and each initialize their own shard all draw the same numbers. The layer is
then only as wide as one shard.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
ranks = 2  # as if each of two ranks held half of the rows
model[2].weight.data[32:] = model[2].weight.data[:32]
```

## Healthy

Initialize the distributed tensor as a whole, or seed each rank differently.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Shoeybi et al. 2019, Megatron-LM, appendix B.2.
"""

from initaudit.diagnosis.shards import splits
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    if not audit.facts.model.shards:
        yield audit.idle("a sharded model")
    layers = [
        x.layer for x in splits(audit.facts) if 2 * x.copies > x.smallest_shard and x.layer.fresh
    ]
    if layers:
        message = f"Shards repeat one another in {count(layers, 'layer')}, where each should be "
        message += "its own draw. The ranks used one seed, and the copies add no width."
        yield audit.resetting(WARNING, layers, message)
