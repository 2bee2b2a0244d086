"""Query, key or value weights are too large.

## What it finds

Fresh attention projections with a std above 1.5 over the root of the width. It is a note while the
logits stay moderate, a warning once they saturate the softmax, and an error where several layers
are far into saturation.

## Why it matters

The logits grow with the product of the query's and the key's size. A saturated softmax attends to
one arbitrary token and passes almost no gradient back. Taking the fan from the head size instead of
the width is a common cause.

## Faulty

```python
model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
example = torch.randn(8, 16, 64)
nn.init.normal_(model.self_attn.in_proj_weight, std=0.5)
```

## Healthy

Use a std of one over the root of the width, or less.

```python
nn.init.xavier_uniform_(model.self_attn.in_proj_weight)
```

## Source

Vaswani et al. 2017, section 3.2.1; Zhai et al. 2023, on attention entropy collapse. The thresholds
come from the training runs of `benchmarks/quality.py`.
"""

import math

from initaudit.analysis.healthy import TEMPERED
from initaudit.analysis.layers import ATTENTION_SLOTS, Attention, Layer
from initaudit.analysis.schemes import tolerance
from initaudit.lint.remedies import rescale
from initaudit.lint.rule import ERROR, NOTE, WARNING, Audit, Outcomes, count, span

#: In the language benchmark, logits with a std of 10 cost over 0.5 nats. At 5 they cost about 0.3,
#: and the classifiers of ``benchmarks/quality.py`` still train.
THRESHOLDS = {"gain": 1.5, "warning_logit_std": 6.0, "error_logit_std": 200.0, "error_layers": 4}


def _oversized(
    audit: Audit, attention: Attention, judged: set[Layer]
) -> dict[tuple[Layer, int | None], float]:
    """The gain of each oversized projection, by layer and part."""
    found = {}
    for slot, layer in zip(
        ATTENTION_SLOTS, (attention.query, attention.key, attention.value), strict=True
    ):
        if layer is not None and layer in judged:
            stats = layer.stats_of(slot)
            gain = stats.std * math.sqrt(layer.fan_in)
            if gain > audit.threshold("gain") * math.exp(tolerance(stats.size, 0) / 2):
                found[layer, layer.part(slot)] = gain
    return found


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    judged = {layer for layer in facts.layers if layer.fresh and layer.name not in facts.adapting}
    limit = audit.threshold("warning_logit_std")
    for harmful in (True, False):
        gains, logits, sure = dict[tuple[Layer, int | None], float](), [], True
        for attention in facts.attentions:
            std = facts.flow.steps[attention.node].logit_std
            found = _oversized(audit, attention, judged)
            causal = any(x in (attention.query, attention.key) for x, _ in found)
            if found and (std > limit and causal) == harmful:
                gains |= found
                logits.append(std)
                sure &= facts.doubts[attention.node] is None
        if not gains:
            continue
        far = [std for std in logits if std > audit.threshold("error_logit_std")]
        fatal = sure and len(far) >= audit.threshold("error_layers")
        effect = (
            "The softmax is saturated, and passes little gradient back."
            if harmful
            else "That alone is predicted to do no harm."
        )
        message = f"The std is {span(gains.values())} times 1/sqrt(width) in "
        message += f"{count(gains, 'projection')}, where 1 is expected, and the attention logits "
        message += f"have a std of {span(logits)}. {effect}"
        yield audit.finding(
            (ERROR if fatal else WARNING) if harmful else NOTE,
            [layer for layer, _ in gains],
            message,
            [rescale(layer, TEMPERED * layer.fan_in**-0.5, part) for layer, part in gains],
        )
