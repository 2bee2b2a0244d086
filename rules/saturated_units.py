"""Weights drive tanh or sigmoid units into their flat ends.

## What it finds

Fresh hidden layers whose weights are several times too large, so that most values saturate.

## Why it matters

A saturated unit passes almost no gradient back, and acts as a random sign.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
nn.init.normal_(model[0].weight)
```

## Healthy

Use Xavier's or LeCun's scale.

```python
nn.init.xavier_normal_(model[0].weight)
```

## Source

Glorot and Bengio 2010, section 3.
"""

from initaudit.analysis.layers import Kind
from initaudit.analysis.schemes import expected_std
from initaudit.lint.remedies import rescale_to_health
from initaudit.lint.rule import WARNING, Audit, Outcomes, count, span

#: He's scale before tanh saturates 6% of the values, and N(0, 1) at a width of 64, 74%.
THRESHOLDS = {"share": 0.5}
#: Below this multiple of the expected std, the cause lies in the layer's input.
OVERSIZED = 3.0


def check(audit: Audit) -> Outcomes:
    facts, shares = audit.facts, {}
    for layer in audit.layers():
        node = layer.node if layer.kind is Kind.RECURRENT else layer.ahead.activation
        oversized = layer.stats.std > OVERSIZED * expected_std(layer)
        if node is not None and layer.ahead.hidden and oversized:
            share = facts.flow.steps[node].saturated
            if share > audit.threshold("share") and not layer.ahead.norm:
                shares[layer] = share
    if shares:
        yield audit.finding(
            WARNING,
            shares,
            f"The std is {span(x.stats.std for x in shares)} in {count(shares, 'layer')}, where "
            f"{span(expected_std(x) for x in shares)} is expected. "
            f"{span(100 * s for s in shares.values())}% of their outputs saturate the activation, "
            "and pass almost no gradient.",
            [rescale_to_health(facts, layer) for layer in shares],
        )
