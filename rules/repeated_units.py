"""Many units of a layer are copies of others.

## What it finds

Fresh matrices in which a fifth or more of the rows, or of the columns, repeat. Filters that repeat
in adjacent runs before a pixel shuffle are deliberate (ICNR), and pass.

## Why it matters

It happens when several processes draw their shards from one seed. Copies get the same gradient
where the next layer repeats too, so the layer is several times narrower than it looks.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data.copy_(model[2].weight.data[:16].repeat(4, 1))
```

## Healthy

Draw the whole matrix from one stream, or give each shard its own seed.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Shoeybi et al. 2019, Megatron-LM, appendix B.2; Aitken et al. 2017 for ICNR.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer
from initaudit.lint.rule import ERROR, PATTERN, WARNING, Audit, Outcomes, count, span
from initaudit.model import ops
from initaudit.statistics.distribution import Distribution

EXPLAINS = PATTERN
NEEDS_VALUES = True
THRESHOLDS = {"error_distinct_share": 0.02}


def _precedes_shuffle(facts: Facts, layer: Layer) -> bool:
    rows = layer.matrices[0].rows
    if layer.kind is Kind.LINEAR or not 0 < rows.copies == rows.adjacent_copies:
        return False
    if facts.rebuilt:
        return rows.total / (rows.total - rows.copies) in (4, 9, 16, 64)
    return any(
        isinstance(facts.topology.nodes[i].op, ops.PixelShuffle)
        for i in facts.topology.beyond(layer.node or 0)
    )


def check(audit: Audit) -> Outcomes:
    distinct = {
        layer: min(1 - x.copies / x.total for m in layer.matrices for x in (m.rows, m.columns))
        for layer in audit.layers()
        if layer.distribution is Distribution.REPEATED and not _precedes_shuffle(audit.facts, layer)
    }
    if distinct:
        limit = audit.threshold("error_distinct_share")
        collapsed = [x for x, share in distinct.items() if share < limit and not x.ahead.bypassed]
        message = f"Only {span(100 * share for share in distinct.values())}% of the rows or "
        message += f"columns are distinct in {count(distinct, 'layer')}, where all should be. The "
        message += "copies add no width."
        yield audit.redrawing(ERROR if len(collapsed) > 2 else WARNING, distinct, message)
