"""Attention heads have no query and key, or no value.

## What it finds

Attention layers in which the rows of at least one whole head are zero in the value projection, or
in both the query and the key, while other heads are not. A zero query alone is deliberate, and
passes.

## Why it matters

A query's gradient is proportional to the key and the key's to the query, so a head with neither
averages all tokens for ever. A head without values starts with nothing to say.

## Faulty

```python
model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
example = torch.randn(8, 16, 64)
model.self_attn.in_proj_weight.data[:16] = 0
model.self_attn.in_proj_weight.data[64:80] = 0
```

## Healthy

Draw all heads alike.

```python
nn.init.xavier_uniform_(model.self_attn.in_proj_weight)
```

## Source

Vaswani et al. 2017, equation 1.
"""

from initaudit.analysis.layers import Layer, Role, State
from initaudit.lint.rule import PATTERN, WARNING, Audit, Outcomes, count
from initaudit.model import ops

EXPLAINS = PATTERN


def _empty_units(layer: Layer | None, slot: Role) -> int:
    matrix = layer.stats_of(slot).matrix if layer else None
    if layer is None or matrix is None:
        return 0
    return layer.units(matrix).empty


def check(audit: Audit) -> Outcomes:
    judged, layers, heads = {*audit.layers(), *audit.layers(State.CONSTANT)}, [], 0
    for node, query, key, value in audit.facts.attentions:
        op = audit.facts.topology.nodes[node].op
        size = (isinstance(op, ops.Attention) and op.head_size) or ops.USUAL_HEAD_SIZE
        blind = min(_empty_units(query, Role.QUERY), _empty_units(key, Role.KEY)) // size
        # Values that are all zero are one way to start a branch as a no-op.
        mute = 0 if value and value.stats.zero else _empty_units(value, Role.VALUE) // size
        found = [x for x in [query, key] * bool(blind) + [value] * bool(mute) if x and x in judged]
        layers += found
        heads += max(blind, mute) * bool(found)
    if layers:
        message = f"All weights are zero for {count(range(heads), 'attention head')}, where "
        message += "random values belong. Such a head cannot learn what to attend to."
        yield audit.resetting(WARNING, layers, message)
