"""Different inputs end up with nearly the same representation.

## What it finds

Fresh networks whose last hidden layer is over 99.9% the same for every input or, if the probe ran,
varies in under a twentieth of the directions that it could. It is a note, as many such networks
still train.

## Why it matters

The head has little to tell inputs apart by, so training starts with a plateau.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.constant_(model[2].bias, 20)
```

## Healthy

Use fewer plain layers in a row, batch norm, or skip connections.

```python
nn.init.zeros_(model[2].bias)
```

## Source

Daneshmand et al. 2020; Dong et al. 2021, on attention.
"""

from initaudit.analysis.layers import INITIAL, Role
from initaudit.lint.rule import NOTE, Audit, Outcomes

THRESHOLDS = {"signal_share": 1e-3, "rank_share": 0.05}


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if facts.state not in INITIAL:
        return
    for head in audit.layers():
        if head.role is not Role.HEAD or head.node is None:
            continue
        node = facts.topology.nodes[head.node].inputs[0]
        hidden, seen = facts.flow[node], facts.measured.get(node)
        share = hidden.signal / hidden.dilution / hidden.power if hidden.signal else 1.0
        lowest = audit.threshold("rank_share") * (seen.rank_limit or 0) if seen else 0
        if seen and seen.rank and seen.rank < lowest:
            found = f"has an effective rank of {seen.rank:.2g} of {seen.rank_limit}"
        elif share < audit.threshold("signal_share"):
            found = f"owes {share:.1g} of its power to the input, where a tenth or more is usual"
        else:
            continue
        message = f"What this layer reads {found}. Training may start with a plateau."
        yield audit.consequence(audit.finding(NOTE, [head], message))
        return
