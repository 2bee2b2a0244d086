"""Follows exact zeros through the first steps of training: which of them ever get a gradient."""

from initaudit.analysis.activations import Elementwise
from initaudit.analysis.facts import Facts
from initaudit.analysis.topology import SOURCES
from initaudit.model import ops

#: A zero behind others wakes one step after them. Deliberate designs need three steps at most.
STEPS = 6
#: A function's value or slope at zero is found numerically, with errors below this.
NEGLIGIBLE = 1e-4

_PRODUCTS = (ops.Product, ops.Multiply)


def _is_nonzero(op: ops.Op, operands: list[bool], zeros: set[str]) -> bool:
    if isinstance(op, ops.Stored):
        return op.name not in zeros
    if isinstance(op, ops.Constant):
        return bool(op.mean or op.std)
    if isinstance(op, _PRODUCTS):
        return all(operands)
    if isinstance(op, (ops.Embedding, ops.Attention)):
        return operands[-1]
    if isinstance(op, Elementwise):
        return operands[0] or abs(op.activation.at_zero) > NEGLIGIBLE**3
    if isinstance(op, ops.Divide):
        return operands[0]
    return isinstance(op, (*SOURCES, ops.Softmax, ops.Opaque)) or any(operands)


def _passes(op: ops.Op, operands: list[bool], slot: int) -> bool:
    """Whether a gradient at the op's output reaches this operand."""
    if isinstance(op, _PRODUCTS):
        return operands[1 - slot]
    if isinstance(op, ops.Attention):
        return slot == 2 or (operands[2] and operands[1 - slot])
    if isinstance(op, Elementwise):
        return operands[0] or abs(op.activation.slope_at_zero) > NEGLIGIBLE
    return not isinstance(op, ops.Index)


def _zeros(facts: Facts) -> set[str]:
    return {name for name, stats in facts.stats.items() if stats.zero}


def _nonzero(facts: Facts, zeros: set[str]) -> list[bool]:
    nonzero: list[bool] = []
    for op, inputs, *_ in facts.topology.nodes:
        nonzero.append(_is_nonzero(op, [nonzero[i] for i in inputs], zeros))
    return nonzero


def sees_input(facts: Facts) -> list[bool]:
    """By node, whether any of the input gets there past the zeros."""
    nonzero, sees = _nonzero(facts, _zeros(facts)), list[bool]()
    for index, (op, inputs, *_) in enumerate(facts.topology.nodes):
        source = isinstance(op, SOURCES) and not inputs
        sees.append(source or (nonzero[index] and any(sees[i] for i in inputs)))
    return sees


def _awake(facts: Facts, zeros: set[str]) -> set[str]:
    nodes, nonzero = facts.topology.nodes, _nonzero(facts, zeros)
    reached = set(facts.topology.outputs)
    for index in reversed(range(len(nodes))):
        if index in reached:
            op, inputs, *_ = nodes[index]
            operands = [nonzero[i] for i in inputs]
            reached.update(i for slot, i in enumerate(inputs) if _passes(op, operands, slot))
    applied = (nodes[index].op for index in reached)
    return facts.placement.with_twins(op.name for op in applied if isinstance(op, ops.Stored))


def never_trained(facts: Facts) -> set[str]:
    """The zero tensors that stay zero."""
    zeros = _zeros(facts)
    for _ in range(STEPS):
        woken = zeros & _awake(facts, zeros)
        if not woken:
            break
        zeros -= woken
    return zeros
