"""An adapter changes the trained model before the first step.

## What it finds

An untrained adapter whose update is not zero: LoRA, DoRA, AdaLoRA, LoHa or LoKr with every factor
random, IA3 with factors that are not one, or DoRA with magnitudes that are not the base's. PiSSA
and OLoRA take their update out of the base, and pass. So do trained adapters.

## Why it matters

The product of the two is added to the trained weight, so fine-tuning starts from a damaged model.

## Faulty

```python
class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64)
        self.down, self.up = nn.Linear(64, 8, bias=False), nn.Linear(8, 64, bias=False)
        self.base.weight.data *= torch.randn(64, 1).exp()  # stands in for training

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


model = Adapted()
```

## Healthy

Start the second factor at zero.

```python
nn.init.zeros_(model.up.weight)
```

## Source

Hu et al. 2021, LoRA, section 4.1.
"""

from initaudit.diagnosis.adapters import active
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count, span
from initaudit.model.adapters import Method, named_adapters
from initaudit.repair.actions import Fill, Repair

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if not facts.adapters:
        return
    # Without an adapter's names, a thin branch beside a fresh layer may be the architecture.
    named = named_adapters(facts.tensors)
    meant = [x for x in facts.adapters if x in named or not facts.is_fresh(x.base or "")]
    found = active(facts)
    if changing := {x: size for x in meant if (size := found.get(x.factors[0]))}:
        repairs = [Repair(x.factors[0], Fill(float(x.method is Method.SCALING))) for x in changing]
        message = (
            f"No factor is neutral in {count(changing, 'adapter')}, so each changes its layer "
        )
        message += f"by {span(100 * size for size in changing.values())}% before the first step."
        yield audit.finding(WARNING, (repair.tensor for repair in repairs), message, repairs)
    if magnitudes := [x.magnitude for x in meant if x.magnitude and x.magnitude in found]:
        message = (
            f"In {count(magnitudes, 'adapter')} the magnitudes are not the lengths of the base "
        )
        message += "weight's rows, so the layer is rescaled before the first step."
        yield audit.finding(WARNING, magnitudes, message, [None])
