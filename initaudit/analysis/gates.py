"""Biases with a job of their own: gates, state-space step sizes and a head's prior."""

import math

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.model import ops
from initaudit.rebuild import names


def _is_named(layer: Layer, words: names.Words) -> bool:
    return any(names.word(part) in words for part in layer.name.split(".")[-3:])


def _scales_an_exponent(facts: Facts, node: int) -> bool:
    functions = filter(None, map(facts.topology.function, facts.topology.beyond(node)))
    # exp is the function whose value and slope at zero are both one.
    return any(
        f.slope is None and f.at_zero == 1 and math.isclose(abs(f.slope_at_zero), 1, rel_tol=1e-3)
        for f in functions
    )


def sets_step_sizes(facts: Facts, layer: Layer) -> bool:
    """Whether it feeds a softplus whose result scales an exponent."""
    if facts.rebuilt:
        return _is_named(layer, names.STEP_SIZE)
    return layer.activation.name == "softplus" and _scales_an_exponent(facts, layer.node or 0)


def step_size_biases(facts: Facts) -> list[str]:
    """Those of such layers, and bare vectors that are added to a piece of a fused projection."""
    found = [name for x in facts.layers if sets_step_sizes(facts, x) for name in x.biases]
    if facts.rebuilt:
        return found + [name for name in facts.tensors if name.endswith(names.STEP_BIAS)]
    nodes = facts.topology.nodes
    for index, node in enumerate(nodes):
        function = facts.topology.function(index)
        if (
            function
            and function.name == "softplus"
            and isinstance(nodes[node.inputs[0]].op, ops.Add)
        ):
            added = (nodes[i].op for i in nodes[node.inputs[0]].inputs)
            own = [op.name for op in added if isinstance(op, ops.Stored)]
            found += own if own and _scales_an_exponent(facts, index) else []
    return list(dict.fromkeys(found))


def forget_gates(facts: Facts, name: str) -> list[range]:
    """Where an LSTM's forget gates lie on this bias's last axis; empty for any other bias."""
    vector, shape = facts.vectors[name], facts.tensors[name].shape
    op = facts.topology.nodes[vector.node].op
    if not (vector.layer and shape and isinstance(op, ops.Recurrent) and op.cell is ops.Cell.LSTM):
        return []
    units = vector.layer.fan_out
    if shape[-1] % (4 * units):
        return []
    # A bias that the graph has yet to stack and reorder is stored in torch's order.
    gate = (op if len(shape) > 1 else ops.Recurrent(op.cell)).forget_gate
    return [range(start, start + units) for start in range(gate * units, shape[-1], 4 * units)]


def is_deliberate(facts: Facts, name: str) -> bool:
    """Whether this bias is off zero for one of those reasons."""
    layer, stats = facts.vectors[name].layer, facts.stats[name]
    if layer is None:
        return False
    if layer.kind is Kind.RECURRENT:
        return stats.sample.distinct == 2 and stats.low == 0
    if layer.role is Role.HEAD:
        return stats.constant and stats.mean < 0
    if facts.rebuilt and _is_named(layer, names.GATE):
        return stats.constant
    return stats.mean < 0 and sets_step_sizes(facts, layer)
