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

from __future__ import annotations

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.lint.repairs import Region, Repair
from initaudit.lint.rule import NOTE, WARNING, Audit, Outcomes, count, span

ORDER = 25
#: The usual bias is 1, or 0.5 in each of torch's two; the default stays well below this.
RAISED = 0.4


def _forget_gates(facts: Facts, layer: Layer) -> dict[str, tuple[float, list[Region]]]:
    """For each bias: its mean over the forget gates, and where those lie."""
    node = facts.topology.nodes[layer.node or 0]
    found = {}
    for name in layer.biases:
        shape, units = facts.tensors[name].shape, layer.fan_out
        if node.attrs["cell"] == "lstm" and shape and not shape[-1] % (4 * units):
            # A bias that the graph reorders is stored in torch's order.
            gate = (node.attrs["gates"] if len(shape) > 1 else "ifgo").index("f")
            level = (
                facts.tensors[name]
                .read()
                .reshape(-1, shape[-1] // (4 * units), 4, units)[:, :, gate]
                .sum(1)
                .mean()
            )
            starts = range(gate * units, shape[-1], 4 * units)
            found[name] = (float(level), [Region(len(shape) - 1, s, s + units) for s in starts])
    return found


def check(audit: Audit) -> Outcomes:
    cells = [_forget_gates(audit.facts, x) for x in audit.layers() if x.kind == "recurrent"]
    levels = [(sum(level for level, _ in cell.values()), cell) for cell in cells if cell]
    low = [(level, cell) for level, cell in levels if level < RAISED]
    if not low:
        return
    raised = [(level, cell) for level, cell in levels if level >= RAISED]
    target = round(raised[0][0], 1) if raised else 1.0
    names, repairs = [], []
    for _, cell in low:
        name = max(reversed(cell), key=lambda name: -min(cell[name][0], -RAISED))
        names.append(name)
        repairs.append(Repair(name, "fill", target, region=cell[name][1][0]))
        repairs += [
            Repair(n, "fill", 0.0, region=r)
            for n, (level, regions) in cell.items()
            if level < -RAISED
            for r in regions
            if (n, r) != (name, cell[name][1][0])
        ]
    expected = f"{count(raised, 'other')} start at {target:g}" if raised else "1 is advised"
    yield audit.finding(
        WARNING if raised or min(level for level, _ in low) < -RAISED else NOTE,
        names,
        f"The forget gate's bias is {span(round(level, 1) + 0.0 for level, _ in low)} in {count(low, 'LSTM layer')}, "
        f"where {expected}. Such a cell loses half of its memory, or more, in each step.",
        repairs,
    )
