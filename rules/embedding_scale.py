"""An embedding is far too large or too small for its use.

## What it finds

A table that is also the output layer and gives large logits. A table that is large after the
forward pass has multiplied it again. A position table that drowns the tokens that it is added to.

## Why it matters

`nn.Embedding` draws from N(0, 1). As a head, that gives logits of the root of the width, and a
first loss many times ln(classes). Multiplied by the root of the width, it saturates the first
attention layer and hides the positions.

## Faulty

```python
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(100, 64), nn.LayerNorm(64)
        self.head = nn.Linear(64, 100, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


model, example = Tied(), torch.randint(100, (8, 16))
```

## Healthy

Use a std of one over the root of the width, or 0.02.

```python
nn.init.normal_(model.embed.weight, std=0.02)
```

## Source

Press and Wolf 2017; Vaswani et al. 2017, section 3.4.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import healthy_std
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.lint.remedies import rescale
from initaudit.lint.rule import PATTERN, WARNING, Audit, Outcomes

EXPLAINS = PATTERN
#: Tied logits with a std of 8 fail in the training runs; a healthy table gives 1 at most.
THRESHOLDS = {"tied_logit_std": 4.0, "rms": 6.0, "position_ratio": 20.0}


def _summed_with(facts: Facts, table: Layer) -> list[Layer]:
    behind = facts.topology.behind(facts.topology.joined(table.node or 0))
    others = [facts.layer_at.get(i) for i in behind]
    return [x for x in others if x and x is not table and x.kind is Kind.EMBEDDING and x.fresh]


def _size(table: Layer) -> float:
    return table.stats.rms * table.multiplier


def _fault(audit: Audit, table: Layer) -> tuple[list[Layer], str]:
    facts = audit.facts
    head, others = facts.tied_head(table), _summed_with(facts, table)
    if head and head.node is not None:
        logits = facts.flow[head.node].rms * head.multiplier
        if logits > audit.threshold("tied_logit_std") and head.gain > 2:
            large = [x for x in others if x.stats.std > 2 * healthy_std(facts, x)]
            return [table, head, *large], (
                f"As the output layer it gives logits of {logits:.2g}, where 1 at most is healthy, "
                "so training starts with a huge loss."
            )
    if table.role is Role.TOKEN and table.multiplier > 1 and _size(table) > audit.threshold("rms"):
        return [table], (
            f"The forward pass multiplies it by {table.multiplier:.3g}, to {_size(table):.2g} "
            "where 1 is healthy, so it swamps what is added to it."
        )
    tokens = [x for x in others if x.role is Role.TOKEN]
    if table.role is Role.POSITION and tokens:
        ratio = _size(table) / max(_size(x) for x in tokens)
        if ratio > audit.threshold("position_ratio"):
            return [table], f"That is {ratio:.0f} times the tokens' size, so they hardly count."
    return [], ""


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    for table in audit.layers():
        if table.kind is Kind.EMBEDDING and (fault := _fault(audit, table))[0]:
            layers, effect = fault
            beside = _summed_with(facts, table) if table.role is Role.POSITION else []
            std = min([healthy_std(facts, table), *map(_size, beside)])
            others = [x for x in layers if x.name not in facts.ties(table.name)]
            repairs = [rescale(table, std), *(rescale(x, std * table.multiplier) for x in others)]
            yield audit.finding(
                WARNING, layers, f"The table has a std of {table.stats.std:.2g}. {effect}", repairs
            )
