"""Zeros stop the signal, or keep a gradient from ever arriving.

## What it finds

Weights and gains that are exactly zero, judged by whether a gradient can reach them. It is an error
if none ever does: a zero before a ReLU, or two zeros in series. It is a warning if a zero on the
main path silences the network until it has grown.

A zero head or query is deliberate, and passes. So does any zero that leaves the input another way
to the output: at the end of a bypassed branch, before `1 + x` or a softmax, or in a ControlNet.

## Why it matters

The gradient of a weight is its input times the gradient at its output. Zeros in series make one of
the two zero for each other, for good.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.zeros_(model[2].weight)
nn.init.zeros_(model[2].bias)
```

## Healthy

Keep one zero at most on each path, at the end of a branch that a skip connection bypasses.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

Zhang et al. 2019, Fixup Initialization; Hu et al. 2021, LoRA.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, State, VectorRole
from initaudit.diagnosis.adapters import cannot_learn, zero_factors
from initaudit.diagnosis.zeros import never_trained, sees_input
from initaudit.lint.rule import ERROR, PATTERN, WARNING, Audit, Outcomes, count

EXPLAINS = PATTERN


def _next_is_zero(facts: Facts, node: int, zeros: dict[str, int]) -> bool:
    """Then all units get the same gradient, and stay copies of one another."""
    layers = facts.next_layers(node)
    return bool(layers) and all(layer.name in zeros for layer in layers)


def _of_adapters(audit: Audit) -> Outcomes:
    stuck = [x for x in audit.facts.adapters if cannot_learn(audit.facts, x)]
    if names := [name for x in stuck for name in zero_factors(audit.facts, x)[1:]]:
        message = f"Several factors are zero in {count(stuck, 'adapter')}, where one should be. No "
        message += "factor then gets a gradient, so the adapter never trains."
        yield audit.resetting(ERROR, names, message)


def check(audit: Audit) -> Outcomes:
    facts, ahead = audit.facts, audit.facts.topology.ahead
    yield from _of_adapters(audit)
    zeros = {
        x.name: x.node for x in audit.layers(State.CONSTANT) if x.stats.zero and x.node is not None
    }
    tables = {name for name in zeros if facts.layer_named[name].kind is Kind.EMBEDDING}
    layers = set(zeros) - tables
    for name in audit.vectors(VectorRole.GAIN, VectorRole.SCALE):
        if facts.stats[name].zero and not facts.vectors[name].offset:
            zeros[name] = facts.vectors[name].node
    if not zeros:
        return
    asleep, sees = never_trained(facts), sees_input(facts)
    # A zero that feeds 1 + x, a softmax or a sum leaves the input another way to the output.
    blind = [facts.topology.ancestors(node) for node in facts.last_hidden if not sees[node]]
    main = {
        name: node
        for name, node in zeros.items()
        if ahead[node].hidden
        and not ahead[node].bypassed
        and not facts.topology.static[node]
        and any(node in before for before in blind)
    }
    symmetric = {n for n in layers if n in main and _next_is_zero(facts, zeros[n], zeros)}
    stuck = [name for name in zeros if name in asleep or name in symmetric]
    if stuck:
        # Of zeros in series, the last may stay if it ends a branch.
        inner = {name for name in stuck if ahead[zeros[name]].ends is None} or set(stuck)
        # Where nothing was drawn at all, a zero head is no choice either.
        drawn = any(layer.state is not State.CONSTANT for layer in facts.layers)
        culprits = [n for n in zeros if n in inner or n in main or (n in layers and not drawn)]
        message = f"Every value is zero in {count(culprits, 'tensor')} that no useful gradient "
        message += "can reach, so that part of the network never trains."
        yield audit.resetting(ERROR, culprits, message)
    elif main and not facts.guesses.unconnected:  # a graph in pieces has no known main path
        message = f"Every value is zero in {count(main, 'tensor')} on the main path. The output "
        message += "ignores the input, and earlier layers get no gradient, until the zeros have "
        message += "grown."
        yield audit.resetting(WARNING, main, message)
