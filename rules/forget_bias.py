"""An LSTM's forget gate does not start open.

## What it finds

Forget-gate biases that are negative, or that are raised in some layers of a model and not in
others, are a warning. A model that raises none gets a note.

## Why it matters

At a bias of zero the cell loses half of its memory in each step. A loop that sets only `bias_hh_l0`
leaves the upper layers that way.

## Faulty

```python
model = nn.LSTM(32, 32, num_layers=2, batch_first=True)
model.bias_hh_l0.data[32:64] = 1
example = torch.randn(8, 5, 32)
```

## Healthy

Set the second quarter of one bias to one, in every layer.

```python
model.bias_hh_l1.data[32:64] = 1
```

## Source

Jozefowicz et al. 2015; Gers et al. 2000.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import forget_gates
from initaudit.lint.remedies import set_forget_gates
from initaudit.lint.rule import NOTE, PATTERN, WARNING, Audit, Outcomes, count, span

EXPLAINS = PATTERN
#: The usual bias is 1, or 0.5 in each of torch's two; the default stays well below this.
RAISED = 0.4


def _level(facts: Facts, names: list[str]) -> float:
    """The forget gates' mean bias, summed over the biases of one direction."""
    total = 0.0
    for name in names:
        values = facts.tensors[name].read()
        total += sum(float(values[..., g.start : g.stop].mean()) for g in forget_gates(facts, name))
    return total


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    cells = [[name for name in x.biases if forget_gates(facts, name)] for x in audit.layers()]
    levels = [(_level(facts, names), names) for names in cells if names]
    low = [(level, names) for level, names in levels if level < RAISED]
    if not low:
        return
    raised = [level for level, _ in levels if level >= RAISED]
    target = round(raised[0], 1) if raised else 1.0
    closed = [name for level, names in low if level < -RAISED for name in names]
    opened = [names[-1] for _, names in low]
    repairs = [repair for name in closed for repair in set_forget_gates(facts, name, 0.0)]
    repairs += [repair for name in opened for repair in set_forget_gates(facts, name, target)]
    expected = f"others start at {target:g}" if raised else "1 is advised"
    message = f"The forget gate's bias is {span(round(level, 1) + 0.0 for level, _ in low)} in "
    message += f"{count(low, 'LSTM layer')}, where {expected}. Such a cell loses half of its "
    message += "memory, or more, in each step."
    yield audit.finding(WARNING if raised or closed else NOTE, closed + opened, message, repairs)
