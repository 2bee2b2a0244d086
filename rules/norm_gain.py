"""A norm's gain is far from one.

## What it finds

Fresh gains that are drawn around zero, that are zero in some channels, or that are small or large
enough to harm the signal. Constant gains far from one in most norms of a transformer, although
skip connections carry the signal. A norm that adds one to its stored gain, but is filled with ones
as well. Small gains that end a bypassed branch are deliberate, and pass.

## Why it matters

A gain near zero silences its channel and scales down the gradient of all that comes before it. It
is often the result of one rule for all weights that catches the norms too.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
nn.init.normal_(model[1].weight, std=0.02)
```

## Healthy

Start gains at one, or at zero where the norm adds one itself.

```python
nn.init.ones_(model[1].weight)
```

## Source

Ioffe and Szegedy 2015; Goyal et al. 2017 for gains that end a branch.
"""

from initaudit.analysis.layers import VectorRole
from initaudit.diagnosis.suspects import Cause
from initaudit.lint.rule import PATTERN, WARNING, Audit, Outcomes, count, span

#: In the language benchmark, gains of 5 cost under 0.2 nats, and gains of 0.05 twice that or more.
THRESHOLDS = {"zero_share": 0.1, "factor": 8.0}
#: A shorter tensor holds a few factors with jobs of their own, and not one for each channel.
SHORTEST = 8


def _defect(audit: Audit, name: str) -> str:
    vector, stats = audit.facts.vectors[name], audit.facts.stats[name]
    if vector.offset:
        doubled = vector.offset == 1 and stats.constant and stats.mean == 1
        return "is 1, and the norm adds 1 more, so every such norm doubles its output" * doubled
    ends_branch = audit.facts.topology.ahead[vector.node].ends is not None
    if ends_branch or stats.constant or not stats.finite or stats.size < SHORTEST:
        return ""
    if abs(stats.mean) < stats.std / 2:
        return "is drawn around 0 instead of 1, so channels are suppressed and flipped at random"
    if stats.sample.zero_share >= audit.threshold("zero_share"):
        return "is 0 instead of 1 in many channels, so those are silent"
    return ""


def _off_scale(audit: Audit) -> list[str]:
    """The gains that lead into a transformer's branches, if most are constant and far from one.

    Attention squares the gain. Residual networks without it were measured to train regardless.
    """
    facts, limit = audit.facts, audit.threshold("factor")
    if not facts.attentions:
        return []
    gains = {
        facts.vectors[name]: facts.topology.ahead[facts.vectors[name].node]
        for name in audit.vectors(VectorRole.GAIN)
    }
    inner = [gain for gain, ahead in gains.items() if ahead.ends is None and gain.stats.constant]
    odd = [
        x
        for x in inner
        if not x.stats.zero and not 1 / limit < abs(x.stats.mean + x.offset) < limit
    ]
    excused = any(gains[gain].bypassed for gain in odd)
    return [gain.name for gain in odd] if excused and 2 * len(odd) > len(gains) else []


def check(audit: Audit) -> Outcomes:
    facts, defects = audit.facts, dict[str, list[str]]()
    for name in audit.vectors(VectorRole.GAIN):
        defects.setdefault(_defect(audit, name), []).append(name)
    defects.pop("", None)
    for defect, names in defects.items():
        yield audit.resetting(
            WARNING, names, f"In {count(names, 'norm')} the gain {defect}."
        )._replace(explains=PATTERN)
    if odd := _off_scale(audit):
        size = span(abs(facts.stats[name].rms + facts.vectors[name].offset) for name in odd)
        found = f"The gain is {size} in {count(odd, 'norm')}, where 1 is expected."
        cost = "Skip connections carry the signal, but the model ends worse."
        yield audit.resetting(WARNING, odd, f"{found} {cost}")
    for fault in audit.faults(Cause.GAINS):
        sizes, places = (
            span(facts.stats[n].rms for n in fault.tensors),
            count(fault.tensors, "place"),
        )
        yield audit.blaming(fault, f"The gain is {sizes} in {places}, where 1 is expected.")
