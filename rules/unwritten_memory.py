"""A tensor holds leftover memory instead of an initialization.

## What it finds

In a [recorded build](../code.md), each parameter and buffer that was not wholly written, whatever
its memory holds. That is an error if the forward pass reads it, and a note if not.

Elsewhere, values that look like integers or pointers read as floats (denormals beside huge
numbers), and fresh matrices whose scale jumps between stretches of rows, as the remains of other
tensors do. Also tensors that are still on the meta device.

## Why it matters

`torch.empty`, `to_empty` and a checkpoint with missing keys all leave memory as it was found. The
values are often finite, so no NaN check sees them, and they differ from run to run.

## Faulty

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
leftovers = torch.randint(-(2**31), 2**31, (64, 64), dtype=torch.int32)
model[2].weight.data.copy_(leftovers.view(torch.float32))
```

## Healthy

Initialize every tensor after it is allocated.

```python
nn.init.kaiming_normal_(model[2].weight, nonlinearity="relu")
```

## Source

The documentation of `torch.empty` and `torch.nn.utils.skip_init`.
"""

from initaudit.analysis.declared import recorded_states
from initaudit.analysis.layers import State
from initaudit.lint.findings import Severity
from initaudit.lint.remedies import reset
from initaudit.lint.rule import ERROR, NOTE, PATTERN, WARNING, Audit, Outcomes, count, span
from initaudit.model.network import META
from initaudit.model.record import Provenance, Record, Written
from initaudit.statistics.distribution import ABSURD, Distribution, is_garbage

EXPLAINS = PATTERN


_USES = {
    ERROR: "The forward pass reads whatever the memory held.",
    WARNING: "The model did not run, so it is not known whether anything reads that memory.",
    NOTE: "The forward pass did not read that memory.",
}


def _recorded(audit: Audit, record: Record) -> Outcomes:
    found: dict[Severity, dict[str, Written]] = {}
    for key in record.having(Provenance.UNWRITTEN):
        one = record.tensors[key]
        if not one.is_alias:
            severity = WARNING if record.read is None else ERROR if key in record.read else NOTE
            found.setdefault(severity, {})[key] = one
    for severity, tensors in found.items():
        shares = [100 * one.unwritten for one in tensors.values() if one.unwritten < 1]
        part = f" In {len(shares)} of them, only {span(shares)}% is missing." if shares else ""
        message = f"Nothing wrote to {count(tensors, 'tensor')} after the memory was allocated."
        whole = (
            key for key, one in tensors.items() if key in audit.facts.tensors and one.unwritten == 1
        )
        repairs = [*filter(None, (reset(audit.facts, key) for key in whole))]
        finding = audit.finding(severity, tensors, f"{message}{part} {_USES[severity]}", repairs)
        yield audit.at_lines(finding, (one.locations for one in tensors.values()))


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if facts.model.record:
        yield from _recorded(audit, facts.model.record)
    if names := [name for name, reason in facts.model.unread.items() if reason == META]:
        message = f"No memory was allocated for {count(names, 'tensor')} on the meta device, while "
        message += "the rest of the model has values. That part cannot run."
        yield audit.finding(ERROR, names, message, unfixable="the tensors hold no memory")
    corrupt = (layer for layer in facts.layers if layer.state is State.CORRUPT)
    patchy = {layer.name for layer in corrupt if layer.distribution is Distribution.PATCHY}
    garbage = {name: stats for name, stats in facts.stats.items() if is_garbage(stats)}
    found = patchy | {n for n, stats in garbage.items() if facts.is_fresh(n) or stats.peak > ABSURD}
    found -= recorded_states(facts.model, facts.tensors).keys()
    names = [name for name in facts.stats if name in found and facts.is_parameter(name)]
    if names:
        peak = max(facts.stats[name].peak for name in names)
        message = f"Values of wildly different sizes, up to {peak:.2g}, fill "
        message += f"{count(names, 'tensor')}, where one distribution belongs. The memory was "
        message += "allocated but never written."
        yield audit.resetting(ERROR, names, message)
