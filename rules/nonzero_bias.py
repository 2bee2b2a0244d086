"""Biases do not start at zero.

## What it finds

Fresh biases other than zero. It is a note unless they do harm: a warning where they switch off or
saturate most of a layer's units, or are random and far larger than the signal, and a warning or an
error where they bury it. A constant on the head (a prior), a forget gate's bias and state-space
step sizes are deliberate, and pass.

## Why it matters

A bias is the same for every input. A large one drowns what the input contributes, and a negative
one before a ReLU switches units off before they have had a gradient.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.constant_(model[2].bias, -5)
```

## Healthy

Start biases at zero.

```python
for index in (0, 2, 4):
    nn.init.zeros_(model[index].bias)
```

## Source

Goodfellow et al. 2016, Deep Learning, section 8.4; Schoenholz et al. 2017.
"""

from initaudit.analysis.evidence import is_default_bias
from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import is_deliberate
from initaudit.analysis.layers import Kind, VectorRole
from initaudit.diagnosis.suspects import Cause
from initaudit.lint.rule import NOTE, WARNING, Audit, Outcomes, count, span
from initaudit.model import ops

#: A healthy deep network has up to half of its units off on a batch.
#: Random biases as large as the signal train; at three times its size they do not.
THRESHOLDS = {"lost_units": 0.8, "std": 1.8}
_BATCHWISE = (ops.NormKind.BATCH, ops.NormKind.INSTANCE)


def _lost_units(facts: Facts, name: str) -> float:
    """The share of the next activation's units that the bias switches off or saturates."""
    topology, vector = facts.topology, facts.vectors[name]
    ahead = vector.layer.ahead if vector.layer else topology.ahead[vector.node]
    if ahead.activation is None or ahead.norm or not ahead.hidden:
        return 0.0
    step = facts.flow.steps[ahead.activation]
    unbiased = facts.predicted[vector.layer.node or 0].rms if vector.layer else 1.0
    dominant = facts.stats[name].rms > max(unbiased, 0.5)
    # A gate may well be meant to start open or shut.
    gate = any(
        isinstance(topology.nodes[i].op, ops.Multiply) for i in topology.consumers[ahead.activation]
    )
    return max(step.dead, step.saturated) if dominant and not gate else 0.0


def _drowns(facts: Facts, name: str, limit: float) -> bool:
    """Whether it is far larger than a unit signal, and no norm takes it out again."""
    layer, stats = facts.vectors[name].layer, facts.stats[name]
    if layer is None or not layer.ahead.hidden or layer.ahead.norm in _BATCHWISE:
        return False
    # A large constant may be meant to open a gate; values that differ are not.
    return layer.kind is not Kind.RECURRENT and stats.std > limit * max(
        layer.gain * layer.multiplier, 1
    )


def _cannot_add_up(facts: Facts, names: list[str]) -> bool:
    """Whether norms or skip connections leave at most one hidden layer to these biases."""
    ahead = facts.topology.ahead
    exposed = (ahead[facts.vectors[name].node] for name in names)
    shields = any(layer.ahead.shielded for layer in facts.layers)
    return shields and sum(x.hidden and not x.shielded for x in exposed) <= 1


def _describe(facts: Facts, names: list[str]) -> str:
    stats = [facts.stats[name] for name in names]
    if all(s.constant for s in stats):
        return (
            f"The value is {span(s.mean for s in stats)} in {count(names, 'bias')}, where 0 is "
            "expected."
        )
    layers = [facts.vectors[name].layer for name in names]
    default = all(x and is_default_bias(s, x) for s, x in zip(stats, layers, strict=True))
    origin = " (PyTorch's default)" if default else ""
    return (
        f"The RMS is {span(s.rms for s in stats)}{origin} in {count(names, 'bias')}, where 0 is "
        "expected."
    )


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    nonzero = (name for name in audit.vectors(VectorRole.BIAS) if not facts.stats[name].zero)
    names = [name for name in nonzero if not is_deliberate(facts, name)]
    names += [name for name in audit.vectors(VectorRole.SHIFT) if facts.stats[name].rms > 1]
    for fault in audit.faults(Cause.BIASES):
        yield audit.blaming(fault, _describe(facts, fault.tensors))
        blamed = set(fault.tensors)
        names = [name for name in names if name not in blamed]
    lost = {
        n: share for n in names if (share := _lost_units(facts, n)) > audit.threshold("lost_units")
    }
    if lost:
        effect = (
            f"{span(100 * share for share in lost.values())}% of the units are then off or "
            "saturated for every input."
        )
        yield audit.resetting(WARNING, lost, f"{_describe(facts, list(lost))} {effect}")
    large = {n: None for n in names if n not in lost and _drowns(facts, n, audit.threshold("std"))}
    if large:
        effect = "They outweigh the signal, so every input gives much the same output."
        yield audit.resetting(WARNING, large, f"{_describe(facts, list(large))} {effect}")
    if names := [name for name in names if name not in lost and name not in large]:
        note = audit.resetting(
            NOTE, names, f"{_describe(facts, names)} No harm is predicted from it."
        )
        yield note._replace(excused=_cannot_add_up(facts, names))
