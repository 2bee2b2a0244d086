"""An adapter changes the trained model before the first step.

## What it finds

Low-rank adapters beside a trained layer in which both factors are random.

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

from initaudit.analysis.layers import Role, State
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count, span

EXPLAINS = ORIGIN


def check(audit: Audit) -> Outcomes:
    facts, active = audit.facts, {}
    for up in audit.layers():
        if up.role is Role.ADAPTER and up.node is not None and (total := up.ahead.ends) is not None:
            down = facts.layer_at.get(facts.topology.nodes[up.node].inputs[0])
            near = [facts.layer_at.get(i) for i in facts.topology.behind(total)]
            if down and down.fresh and any(x and x.state is State.TRAINED for x in near):
                active[up] = facts.flow[facts.topology.branches[total]].rms / (
                    facts.flow[total].rms or 1
                )
    if active:
        yield audit.resetting(
            WARNING,
            active,
            f"Both factors are random in {count(active, 'adapter')}, where the second should be "
            f"zero. They make up {span(100 * share for share in active.values())}% of their "
            "layer's output, so the trained model is disturbed before the first step.",
        )
