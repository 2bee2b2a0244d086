"""Values underflow or overflow in the stored or the training precision.

## What it finds

Fresh weights so small that a fifth or more of them round to zero, weights beyond the largest value
of the training precision, and layer outputs that are predicted to pass it. The training precision
is the `precision` setting, or else the stored type.

## Why it matters

float16 ends at 65504 and 6e-8, and float8 far sooner. What lies beyond becomes infinity or zero.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
nn.init.normal_(model[4].weight, std=5e-8)
model.half()
```

## Healthy

Keep the weights in a wider type, such as bfloat16, or scale them into range.

```python
nn.init.normal_(model[4].weight, std=0.02)
```

## Source

Micikevicius et al. 2018, Mixed Precision Training; Micikevicius et al. 2022, FP8 Formats.
"""

from initaudit.analysis.layers import INITIAL, Layer, State
from initaudit.lint.remedies import rescale_to_health
from initaudit.lint.rule import ERROR, WARNING, Audit, Outcomes, count, span
from initaudit.model.dtypes import DTYPES

#: At a std of twice the smallest value, a fifth of normal draws round to zero.
UNDERFLOW_STDS = 2.0
#: The largest of many outputs lies about this many times beyond their RMS.
CREST = 4.0


def _crest(audit: Audit, layer: Layer) -> float:
    return CREST * audit.facts.flow[layer.output or 0].rms


def check(audit: Audit) -> Outcomes:
    facts, declared = audit.facts, DTYPES.get(audit.facts.hints.precision or "")
    small, large, loud = {}, {}, {}
    predictable = facts.state in INITIAL
    for layer in audit.layers() + audit.layers(State.STRUCTURED) + audit.layers(State.TRAINED):
        dtype = declared or layer.tensor.dtype
        coarse = max(dtype, layer.tensor.dtype, key=lambda x: x.smallest)
        if layer.stats.peak > dtype.largest:
            large[layer] = dtype
        elif (
            layer.state is not State.TRAINED and layer.stats.rms < UNDERFLOW_STDS * coarse.smallest
        ):
            small[layer] = coarse
        # float8 holds weights only; their products are summed in a wider type.
        elif predictable and dtype.itemsize > 1 and _crest(audit, layer) > dtype.largest:
            loud[layer] = dtype
    if small:
        dtype = next(iter(small.values()))
        message = (
            f"The std is {span(x.stats.std for x in small)} in {count(small, 'layer')}, and "
            f"{dtype.name} holds nothing below {dtype.smallest:.1g}. Many weights round to zero."
        )
        yield audit.resetting(WARNING, small, message)
    for layers, what, sizes in (
        (large, "Weights", [x.stats.peak for x in large]),
        (loud, "Outputs", [_crest(audit, x) for x in loud]),
    ):
        if layers:
            dtype = next(iter(layers.values()))
            finding = audit.finding(
                ERROR if layers is large else WARNING,
                layers,
                f"{what} reach {span(sizes)} in {count(layers, 'layer')}, and {dtype.name} ends at "
                f"{dtype.largest:.3g}. They become infinite.",
                [rescale_to_health(facts, layer) for layer in layers],
            )
            yield finding if layers is large else audit.consequence(finding)
