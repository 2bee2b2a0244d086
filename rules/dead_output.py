"""The output ignores the input, or no parameter gets a gradient.

## What it finds

A model whose output does not depend on its input, and in which no training step could change that.
With the probe, also one in which no parameter gets a gradient. A zero head makes the output
constant too, but learns, and passes.

## Why it matters

Such a model cannot learn anything. The usual causes are a ReLU that is off for every input, an
input that the code drops, and a `detach` or `no_grad` that was left in `forward`.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1), nn.ReLU())
nn.init.constant_(model[2].bias, -2)
example = torch.randn(32, 64)
```

## Healthy

End in a layer, not in a ReLU, or start its bias where some outputs are positive.

```python
nn.init.zeros_(model[2].bias)
```

## Source

Lu et al. 2019, Dying ReLU and Initialization.
"""

from initaudit.analysis.facts import Facts
from initaudit.diagnosis.zeros import never_trained
from initaudit.lint.rule import ERROR, SYMPTOM, Audit, Outcomes
from initaudit.model import ops

EXPLAINS = SYMPTOM
NEEDS_VALUES = True
#: A layer is taken for the cause if this share of its units is off for every input.
ALL_OFF = 0.99


def _is_cut_off(facts: Facts) -> bool:
    """Whether an exact graph has no path from its inputs to its outputs."""
    topology = facts.topology
    nodes = facts.model.graph.nodes if facts.model.graph else ()
    takes_input = any(isinstance(node.op, ops.Input) for node in nodes)
    return takes_input and all(topology.static[i] for i in topology.outputs)


def _causes(facts: Facts) -> tuple[str, ...]:
    if zeros := [name for name in never_trained(facts) if name in facts.layer_named]:
        return tuple(sorted(zeros))
    for layer in facts.layers:
        node = layer.ahead.activation
        if node is not None and not layer.ahead.bypassed and facts.flow.steps[node].dead > ALL_OFF:
            return tuple(name for name in layer.biases if not facts.stats[name].zero) or (
                layer.name,
            )
    return ()


def check(audit: Audit) -> Outcomes:
    facts, observed = audit.facts, audit.facts.model.observed
    # An ONNX file's run has no gradients, so there the graph decides as well.
    by_graph = (observed is None or facts.model.format == "onnx") and _is_cut_off(facts)
    if by_graph or (observed and observed.ignores_input):
        message = "The output does not depend on the input, and no training step can change that."
    elif observed and observed.no_gradient:
        message = "No parameter gets a gradient, so the model cannot train."
    else:
        return
    if causes := _causes(facts):
        yield audit.resetting(ERROR, causes, message)
    else:
        yield audit.consequence(audit.finding(ERROR, (), message, (), "the model's code causes it"))
