"""The weights' scale does not suit the activation.

## What it finds

Fresh layers whose std is not a textbook choice for the activation that they feed: He for ReLU and
its relatives, Xavier or LeCun for tanh, sigmoid and SELU. The severity follows the consequence. It
is a note where a norm cancels the scale or the network is too shallow for it to add up, and a
warning or an error where the signal vanishes, explodes or turns chaotic.

## Why it matters

Each layer multiplies the signal's size by a factor, and the factors compound. Xavier before a ReLU
gives 0.71, which is 0.35 after three layers and 0.001 after twenty.

## Faulty

```python
layers = [nn.Linear(64, 64, bias=False) for _ in range(20)]
for layer in layers:
    nn.init.xavier_normal_(layer.weight)
model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
```

## Healthy

Use the gain of the activation.

```python
for layer in layers:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
```

## Source

He et al. 2015; Glorot and Bengio 2010; Klambauer et al. 2017.
"""

import math
from collections import Counter

from initaudit.analysis.layers import ATTENTION_SLOTS, Kind, Layer, Role, State
from initaudit.analysis.schemes import ACCEPTED, accepted_std, expected_std, suitable_stds
from initaudit.diagnosis.suspects import Cause
from initaudit.lint.remedies import rescale_to_health
from initaudit.lint.rule import NOTE, Audit, Outcomes, count, span

THRESHOLDS = {"tolerance": ACCEPTED}
#: A layer without an activation is off the textbook only beyond this factor.
LINEAR_SLACK = 1.6


def _is_off(layer: Layer, floor: float) -> bool:
    exempt = layer.standardized or layer.role in (Role.ADAPTER, Role.QKV, *ATTENTION_SLOTS)
    if exempt or layer.kind in (Kind.EMBEDDING, Kind.RECURRENT):
        return False
    # Heads and branch ends are made small on purpose.
    is_linear = layer.activation.slope is not None or layer.role in (Role.HEAD, Role.BRANCH_END)
    if is_linear and layer.declared_gain is None:
        return layer.stats.std > LINEAR_SLACK * max(suitable_stds(layer)) and not accepted_std(
            layer, floor
        )
    return layer.stats.std > 0 and not accepted_std(layer, floor)


def _describe(layers: list[Layer]) -> str:
    commonest = Counter(x.scheme for x in layers).most_common(1)[0][0]
    fed = Counter(x.activation.name for x in layers).most_common(1)[0][0]
    fed += " (a guess)" * any(x.activation_is_guessed for x in layers if x.activation.name == fed)
    return (
        f"The std is {span(x.stats.std for x in layers)}{f' ({commonest})' if commonest else ''} "
        f"in {count(layers, 'layer')}, where {'a linear output' if fed == 'none' else fed} calls "
        f"for {span(expected_std(x) for x in layers)}."
    )


def _why_harmless(layers: list[Layer]) -> str:
    if all(x.ahead.cancelled for x in layers):
        return "A norm cancels the scale, so no harm is predicted."
    if all(x.ahead.shielded for x in layers):
        return "Skip connections carry the signal past, so no harm is predicted."
    power = sum(math.log10(layer.stats.std / expected_std(layer)) for layer in layers)
    factor = f"Together they scale the signal by about {10 ** max(min(power, 99), -99):.2g}"
    return f"{factor}; at this depth that alone does no harm." if abs(power) < 3 else f"{factor}."


def check(audit: Audit) -> Outcomes:
    facts, named = audit.facts, set()
    for fault in audit.faults(Cause.WEIGHTS):
        layers = [facts.layer_named[name] for name in fault.tensors]
        named.update(layers)
        yield audit.blaming(fault, _describe(layers))
    floor = audit.threshold("tolerance")
    off = [x for x in audit.layers() if x not in named and _is_off(x, floor)]
    for excused in (False, True):
        if layers := [x for x in off if x.ahead.shielded == excused]:
            message = f"{_describe(layers)} {_why_harmless(layers)}"
            repairs = [rescale_to_health(facts, x) for x in layers]
            yield audit.finding(NOTE, layers, message, repairs)._replace(excused=excused)
    if facts.state is State.TRAINED:
        yield audit.skip("the weights are trained, so their scale and biases are not judged")
