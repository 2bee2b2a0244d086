"""A tensor or a run holds NaN or infinity.

## What it finds

NaN, infinity or a negative variance in any value: weights, buffers, constants, quantization scales,
and what is saved beside the model, such as optimizer state and averaged copies. Masks, limits and
running extremes may hold infinity.

Where the model is traced or probed, also NaN or infinity in its output, its loss or a gradient. The
finding names the tensor or the first op that it came from.

## Why it matters

One such value spreads to every output and gradient within a step.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model[2].weight.data[3, 5] = float("nan")
```

## Healthy

Initialize the tensor anew. If training produced the values, go back to an earlier checkpoint.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

IEEE 754 arithmetic.
"""

from collections.abc import Collection

from initaudit.diagnosis.impossible import impossible_values
from initaudit.lint.remedies import reset
from initaudit.lint.rule import ERROR, Audit, Outcomes, count
from initaudit.model.measurements import Origin
from initaudit.statistics.summary import Stats

NEEDS_VALUES = True


def _counted(found: Collection[Stats]) -> str:
    nans, infinities = sum(x.nans for x in found), sum(x.infinities for x in found)
    kinds = [f"{nans} NaN and {infinities} infinite values"] * bool(nans or infinities)
    kinds += [f"{'n' if kinds else 'N'}egative variances"] * any(stats.finite for stats in found)
    return f"{', and '.join(kinds)} in {count(found, 'tensor')}, where none belong."


def _from_a_run(origin: Origin) -> str:
    reaches = "the gradient" if origin.backward else "the output"
    if not origin.op:
        return f"NaN or infinity in {origin.tensor or 'the example input'} reaches {reaches}."
    op = f"the backward pass of {origin.op}" if origin.backward else f"the op {origin.op}"
    place = f"in {origin.module}" if origin.module else "in the model's own forward"
    return f"When the model runs, {op} {place} makes NaN or infinity, which reaches {reaches}."


def check(audit: Audit) -> Outcomes:
    facts, found = audit.facts, dict(impossible_values(audit.facts))
    own = {name: stats for name, stats in found.items() if name not in facts.model.extras}
    if own:
        message = f"{_counted(own.values())} They spread to every output and gradient."
        repairs = [reset(facts, name) if name in facts.tensors else None for name in own]
        yield audit.finding(ERROR, own, message, repairs)
    if beside := {name: stats for name, stats in found.items() if name not in own}:
        message = f"{_counted(beside.values())} A run resumed from them is lost."
        reason = "the tensors are saved beside the model, not in it"
        yield audit.finding(ERROR, beside, message, (), reason)
    origin = facts.model.observed and facts.model.observed.non_finite
    if origin and not (own and not origin.op and origin.tensor):
        finding = audit.finding(ERROR, filter(None, [origin.tensor]), _from_a_run(origin))
        yield audit.consequence(finding) if origin.op else finding
