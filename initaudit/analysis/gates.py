"""Biases with a job of their own: gates, state-space step sizes and a head's prior."""

import math

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.model import ops
from initaudit.rebuild import names


def _is_named(layer: Layer, words: names.Words) -> bool:
    return any(names.word(part) in words for part in layer.name.split(".")[-3:])


def sets_step_sizes(facts: Facts, layer: Layer) -> bool:
    """Whether it feeds a softplus whose result scales an exponent."""
    if facts.rebuilt:
        return _is_named(layer, names.STEP_SIZE)
    if layer.activation.name != "softplus" or layer.node is None:
        return False
    functions = filter(None, map(facts.topology.function, facts.topology.beyond(layer.node)))
    # exp is the function whose value and slope at zero are both one.
    return any(
        f.slope is None and f.at_zero == 1 and math.isclose(abs(f.slope_at_zero), 1, rel_tol=1e-3)
        for f in functions
    )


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
