"""All weights of a layer have one value.

## What it finds

Weight matrices that are filled with a constant other than zero. It is an error if the next layer is
constant too, because nothing then tells the units apart. Fixed filters and layers with a single
input or output pass.

## Why it matters

Units that start equal and get equal gradients stay equal, so the layer has one unit in effect.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.constant_(model[2].weight, 0.01)
```

## Healthy

Draw the weights at random.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Goodfellow et al. 2016, Deep Learning, section 8.4.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role, State
from initaudit.lint.rule import ERROR, PATTERN, WARNING, Audit, Outcomes, count, span
from initaudit.model import ops

EXPLAINS = PATTERN


def _feeds_only_constants(facts: Facts, layer: Layer) -> bool:
    after = facts.next_layers(layer.node or 0)
    return {other.state for other in after if other is not layer} == {State.CONSTANT}


def _is_a_factor(facts: Facts, layer: Layer) -> bool:
    """A table whose rows only multiply a signal is a stack of gains."""
    users = [facts.topology.nodes[i].op for i in facts.topology.consumers[layer.node or 0]]
    return layer.kind is Kind.EMBEDDING and {type(op) for op in users} == {ops.Multiply}


def check(audit: Audit) -> Outcomes:
    constant = [x for x in audit.layers(State.CONSTANT) if not x.stats.zero]
    constant = [layer for layer in constant if not _is_a_factor(audit.facts, layer)]
    layers = [
        x for x in constant if x.fan_out > x.taps and (x.fan_in > x.taps or x.role is Role.TOKEN)
    ]
    if layers:
        lasting = any(
            _feeds_only_constants(audit.facts, x) and not x.ahead.bypassed for x in layers
        )
        yield audit.resetting(
            ERROR if lasting else WARNING,
            constant,
            f"All weights equal {span(x.stats.mean for x in constant)} in "
            f"{count(constant, 'layer')}, where random values belong. The units are copies of one "
            "another"
            + (", and training cannot tell them apart." if lasting else " when training starts."),
        )
