"""Rows of an embedding were never trained.

## What it finds

Token tables in which several rows are zero or a million times smaller than the rest. A single such
row is taken for padding, and passes.

Also rows that were added to the end of a trained output table, and take over the softmax. A run
measures that; from a file it follows from the last norm. `--fix` sets only those rows.

## Why it matters

Reserved or added tokens that were never trained all get the same vector. A norm then blows up their
gradient, which often ends in NaN once fine-tuning uses them.

## Faulty

```python
model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 10))
model[0].weight.data[-8:] = 0
example = torch.randint(100, (8, 16))
```

## Healthy

Start new rows at the mean of the trained ones.

```python
model[0].weight.data[-8:] = model[0].weight.data[:-8].mean(0)
```

## Source

Hewitt 2021, Initializing New Word Embeddings for Pretrained Language Models.
"""

from initaudit.analysis.layers import Role, State
from initaudit.diagnosis.vocabulary import dominant_new_rows, mean_row
from initaudit.lint.rule import PATTERN, WARNING, Audit, Outcomes
from initaudit.repair.actions import MeanOfRows, Region, Repair

EXPLAINS = PATTERN
#: Tables have a padding row, and some a second reserved one.
THRESHOLDS = {"rows": 3}


def _added(audit: Audit) -> Outcomes:
    for table, start, share in dominant_new_rows(audit.facts):
        total = table.tensor.shape[0]
        effect = "are predicted to take most" if share is None else f"take {share:.0%}"
        message = f"The last {total - start:,} of {total:,} rows are new, and {effect} of the "
        message += "probability, so the loss starts far above the trained model's."
        action = MeanOfRows(start, tuple(mean_row(table, start).tolist()))
        yield audit.finding(
            WARNING, [table], message, [Repair(table.name, action, Region(0, start, total))]
        )


def check(audit: Audit) -> Outcomes:
    yield from _added(audit)
    for table in audit.facts.layers:
        judged = table.fresh or table.state is State.TRAINED
        if table.role is not Role.TOKEN or not judged or not table.matrices:
            continue
        rows = table.matrices[0].rows
        if rows.empty >= audit.threshold("rows"):
            message = (
                f"{rows.empty} of {rows.total} rows are empty, where one for padding is expected. "
                "Those tokens look alike, and a norm blows up their gradient."
            )
            if table.fresh:
                yield audit.resetting(WARNING, [table], message)
            else:
                yield audit.finding(WARNING, [table], message, unfixable="the table is trained")
