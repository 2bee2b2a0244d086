"""The model collapsed while it trained.

## What it finds

Each alert of the training monitor: dead units, a lost rank, signal or gradient, or values that are
no longer finite.

## Why it matters

The output then no longer depends on the input, and further steps seldom bring it back.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=1e6)
```

## Healthy

Go back to a checkpoint from before the alert. Lower the learning rate or the weight decay, or warm
up for longer.

```python
for layer in model[::2]:
    layer.reset_parameters()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
```

## Source

Lu et al. 2019, Dying ReLU and Initialization; Daneshmand et al. 2020.
"""

from initaudit.lint.rule import ERROR, Audit, Outcomes


def check(audit: Audit) -> Outcomes:
    if not audit.history.alerts:
        yield audit.idle("the monitor")
    for alert in audit.history.alerts:
        yield audit.finding(ERROR, alert.layers, alert.message, (), "training caused it")
