"""A fresh layer sits inside a trained network.

## What it finds

Fresh layers with trained ones both before and after them. A new head, a new first layer, an
adapter, a router and a new branch that ends in zeros are normal, and pass.

## Why it matters

The layer's keys were missing when the checkpoint was loaded, or an initializer ran afterwards. It
scrambles what the earlier layers learned before the later ones see it.

## Faulty

```python
model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(64, 64), nn.ReLU())))
for parameter in model.parameters():  # stands in for training
    parameter.data *= torch.randn(64, *[1] * (parameter.ndim - 1)).exp()
trained = {key: value.clone() for key, value in model.state_dict().items()}
model[2].reset_parameters()
```

## Healthy

Load the layer's weights, and initialize before loading, never after.

```python
model.load_state_dict(trained)
```

## Source

The documentation of `load_state_dict`, on `strict=False`.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Role, State
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count

EXPLAINS = ORIGIN
#: LayerScale starts at 1e-4 or less where a branch is meant to begin as a no-op.
SHUT = 1e-3


def _silent_branches(facts: Facts) -> set[int | None]:
    """The residual sums whose branch starts as a no-op."""
    nodes = [x.node for x in facts.layers if x.stats.zero and x.node is not None]
    nodes += [v.node for v in facts.vectors.values() if v.multiplies and v.stats.peak < SHUT]
    return {facts.topology.ahead[node].ends for node in nodes} - {None}


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if facts.state is not State.MIXED:
        return
    nodes = facts.topology.nodes
    trained = {x.node for x in facts.layers if x.state is State.TRAINED}
    trained |= {v.node for v in facts.vectors.values() if v.state is State.TRAINED}
    after, before = set(trained), set(trained)
    for index, node in enumerate(nodes):
        if not after.isdisjoint(node.inputs):
            after.add(index)
    for index in reversed(range(len(nodes))):
        if index in before:
            before.update(nodes[index].inputs)
    silent = _silent_branches(facts)
    between = [x for x in audit.layers() if x.node in after and x.node in before]
    body = [x for x in between if x.role not in (Role.ADAPTER, Role.ROUTER)]
    layers = [x for x in body if x.state is State.FRESH and x.ahead.branch not in silent]
    if layers:
        message = f"The weights are a fresh random draw in {count(layers, 'layer')} between "
        message += "trained ones, where trained weights are expected. What the earlier layers "
        message += "learned is scrambled."
        yield audit.finding(
            WARNING,
            layers,
            message,
            unfixable="only the checkpoint that they were trained in has these weights",
        )
