"""A router or a codebook makes nearly the same choice for every input.

## What it finds

In a run of a fresh model, a `topk`, `argmax` or `argmin` over at least 32 inputs that uses hardly
more options than each input has to take, or under a fiftieth of a large codebook. It is a warning
if that holds for every such choice of the model.

## Why it matters

An expert or a code that is never chosen gets no gradient, so it is never chosen later either.

## Faulty

```python
class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 8), nn.Linear(64, 8 * 10)
        self.router.bias.data[0] = 10

    def forward(self, x):
        share, expert = self.router(x).softmax(1).topk(1)
        return share * self.experts(x).view(-1, 8, 10)[torch.arange(len(x)), expert[:, 0]]


model = Routed()
```

## Healthy

Give a router no bias, and draw a codebook at the size of what it quantizes.

```python
nn.init.zeros_(model.router.bias)
```

## Source

Shazeer et al. 2017, Outrageously Large Neural Networks; Łańcucki et al. 2020, Robust Training of
Vector Quantized Bottleneck Models.
"""

from initaudit.analysis.facts import Facts
from initaudit.lint.rule import NOTE, SYMPTOM, WARNING, Audit, Outcomes, count, span
from initaudit.model.measurements import Choice

EXPLAINS = SYMPTOM
#: Nine tenths of the inputs on one option give a spread of 1.2.
THRESHOLDS = {"spread": 1.2, "share": 0.02}


def _parameters(facts: Facts, choice: Choice) -> list[str]:
    """The module's fresh tensors that have an entry for each option."""
    inside = (
        name for name in facts.tensors if name.startswith(f"{choice.module}." * bool(choice.module))
    )
    sized = [name for name in inside if choice.options in facts.tensors[name].shape[:2]]
    fewest = min(
        (len(facts.tensors[n].shape) for n in sized if len(facts.tensors[n].shape) > 1), default=1
    )
    return [n for n in sized if len(facts.tensors[n].shape) <= fewest and facts.is_fresh(n)]


def _is_collapsed(audit: Audit, choice: Choice) -> bool:
    reachable = min(choice.options, choice.decisions * choice.taken)
    return choice.spread < max(
        audit.threshold("spread") * choice.taken, audit.threshold("share") * reachable
    )


def check(audit: Audit) -> Outcomes:
    if (observed := audit.facts.model.observed) is None:
        yield audit.idle("a model that can run")
        return
    # A router of zeros ties all options, and its first step breaks the tie.
    owners = {choice: _parameters(audit.facts, choice) for choice in observed.choices}
    owners = {
        x: own for x, own in owners.items() if not all(audit.facts.stats[n].zero for n in own)
    }
    if collapsed := [choice for choice in owners if _is_collapsed(audit, choice)]:
        spread = span(choice.spread for choice in collapsed)
        message = f"In {count(collapsed, 'place')} the inputs spread over {spread} "
        message += f"of {span(x.options for x in collapsed)} options. The others get no gradient."
        names = [name for x in collapsed for name in owners[x] if not audit.facts.stats[name].zero]
        severity = WARNING if len(collapsed) == len(owners) else NOTE
        yield audit.finding(severity, names, message, unfixable="the data decide the right values")
