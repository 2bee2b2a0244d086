"""An index table of the model is out of range, or constant.

## What it finds

In a run, an integer buffer that points outside the tensor which it indexes. Also one that the input
is looked up in, and that holds a single value.

## Why it matters

Such a table is computed in a constructor, so `to_empty` leaves it unset, and a checkpoint may not
hold it. Out of range it crashes the run; at zero it sends every token to the same place.

## Faulty

```python
class Shuffled(nn.Linear):
    def forward(self, x):
        return super().forward(x[self.order])


model = Shuffled(64, 10)
model.register_buffer("order", 1000 * torch.arange(16))
example = torch.randn(16, 64)
```

## Healthy

Compute the table again after the model has its memory.

```python
model.order.copy_(torch.randperm(16))
```

## Source

The documentation of `torch.nn.Module.to_empty`.
"""

from initaudit.lint.rule import ERROR, PATTERN, WARNING, Audit, Outcomes, count

EXPLAINS = PATTERN


def check(audit: Audit) -> Outcomes:
    if (observed := audit.facts.model.observed) is None:
        yield audit.idle("a model that can run")
        return
    if outside := [one for one in observed.bad_indices if one.length is not None]:
        message = f"An index of {outside[0].value} points into {outside[0].length} places, and "
        message += f"{count(outside, 'table')} in all are out of range. The forward pass crashes."
        yield audit.finding(ERROR, (one.tensor for one in outside), message, [None])
    if constant := [one for one in observed.bad_indices if one.length is None]:
        message = (
            f"Every entry is {constant[0].value} in {count(constant, 'table')} that the input "
        )
        message += "is looked up in, so all inputs go to the same place."
        yield audit.finding(WARNING, (one.tensor for one in constant), message, [None])
