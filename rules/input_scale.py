"""The example input is far from standardized.

## What it finds

A batch of your own that reaches the first layer over ten times too large, or a hundred times too
small, where neither the model's code nor that layer's weights make up for it. The model is then run
again on the standardized batch, so that its weights are not blamed.

## Why it matters

Every scheme, and nearly every pretrained model, assumes inputs of about unit size. Pixels of 0 to
255 saturate the first units, and give their weights a gradient a hundred times too large.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
example = torch.randint(256, (32, 64)).float()
```

## Healthy

```python
example = (example - example.mean()) / example.std()
```

## Source

LeCun et al. 1998, Efficient BackProp, section 4.3.
"""

from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    observed = audit.facts.model.observed
    if observed is None:
        yield audit.idle("a run on a batch of your own")
    elif raw := observed.raw_input:
        message = (
            f"The first layer's input has a mean of {raw.mean:.3g} and a std of {raw.std:.3g}, "
        )
        message += (
            "where 0 and 1 are expected. Standardize it; the weights were judged as if you had."
        )
        yield audit.finding(WARNING, (), message, unfixable="the input causes it")
