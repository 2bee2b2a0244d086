"""The first predictions are confident, and wrong.

## What it finds

Fresh heads whose outputs have a large std. It is a warning where the head's own weights are several
times too large, or where a learned temperature makes them so, and else a note.

## Why it matters

With small logits the first loss is ln(classes). With large ones it is many times that, and the
first steps go to shrinking the weights instead of learning.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.Linear(512, 10))
nn.init.normal_(model[2].weight)
```

## Healthy

Use a std of one over the root of the fan-in for the head, or less.

```python
nn.init.normal_(model[2].weight, std=0.02)
```

## Source

Lin et al. 2017, section 4.1.
"""

import math

from initaudit.analysis.layers import INITIAL, Role
from initaudit.lint.remedies import rescale, rescale_to_health
from initaudit.lint.rule import NOTE, WARNING, Audit, Outcomes
from initaudit.model import ops

#: Logits with a std of 5 raise the loss of ten classes from 2.3 to 8.
THRESHOLDS = {"note_logit_std": 5.0, "warning_logit_std": 10.0}
#: Below this gain the head only passes on a signal that is already large.
OVERSIZED = 4.0


def _temperatures(audit: Audit) -> Outcomes:
    """A single learned number, or a function of it, that scales the model's outputs."""
    facts, topology = audit.facts, audit.facts.topology
    for output in topology.outputs:
        op, inputs, *_ = topology.nodes[output]
        factors = [
            i for i in inputs if topology.static[i] and isinstance(op, ops.Multiply | ops.Divide)
        ]
        stored = (topology.nodes[i].op for factor in factors for i in topology.behind(factor))
        names = [one.name for one in stored if isinstance(one, ops.Stored)]
        if len(names) != 1 or facts.tensors[names[0]].size != 1 or not facts.is_fresh(names[0]):
            continue
        std, before = (
            facts.flow[output].rms,
            min(facts.flow[i].rms for i in inputs if i not in factors),
        )
        if std > audit.threshold("warning_logit_std") > before:
            message = (
                f"A temperature of {facts.stats[names[0]].mean:.3g} takes the outputs from a std "
            )
            message += f"of {before:.2g} to {std:.2g}, where 1 at most is expected."
            yield audit.finding(WARNING, names, message, [None])


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    yield from _temperatures(audit)
    for head in audit.layers():
        gives_logits = head.role is Role.HEAD and head.fan_out > head.taps and not head.ahead.norm
        if not gives_logits or head.node is None:
            continue
        std = facts.flow[head.node].rms * head.multiplier
        if std < audit.threshold("note_logit_std") or (
            facts.state not in INITIAL and not facts.measured
        ):
            continue
        guilty = head.gain * head.multiplier > OVERSIZED
        classes = head.fan_out // head.taps
        # The largest logit lies some sqrt(2 ln classes) stds above the right one.
        loss = max(std * (math.sqrt(2 * math.log(classes)) - 0.55), math.log(classes))
        message = f"The outputs have a std of {std:.2g}, where 1 at most is expected. As logits "
        message += f"they give a first loss near {loss:.2g} instead of ln({classes}) = "
        message += f"{math.log(classes):.2g}."
        finding = audit.finding(
            WARNING if guilty and std > audit.threshold("warning_logit_std") else NOTE,
            [head],
            message,
            [rescale_to_health(facts, head) if guilty else rescale(head, head.stats.std / std)],
        )
        yield finding if guilty else audit.consequence(finding)
