"""Follows exact zeros through the first steps of training: which of them ever get a gradient."""

from __future__ import annotations

from initaudit.analysis.facts import Facts
from initaudit.model.graph import Node, Op

#: A zero behind others wakes one step after them. Deliberate designs need three steps at most.
STEPS = 6

_PRODUCTS = (Op.LINEAR, Op.MATMUL, Op.CONV, Op.MULTIPLY)


def _is_nonzero(node: Node, operands: list[bool], zeros: set[str]) -> bool:
    if node.op is Op.TENSOR:
        return node.attrs["name"] not in zeros
    if node.op is Op.CONSTANT:
        return bool(node.attrs.get("value", 1))
    if node.op in _PRODUCTS:
        return all(operands)
    if node.op in (Op.EMBEDDING, Op.ATTENTION):
        return operands[-1]
    if node.op is Op.FUNCTION:
        return operands[0] or abs(node.attrs["activation"].at_zero) > 1e-12
    if node.op is Op.DIVIDE:
        return operands[0]
    return node.op in (Op.INPUT, Op.INDEX, Op.SOFTMAX, Op.OPAQUE) or any(operands)


def _passes(node: Node, operands: list[bool], slot: int) -> bool:
    """Whether a gradient at the node's output reaches this operand."""
    if node.op in _PRODUCTS:
        return operands[1 - slot]
    if node.op is Op.ATTENTION:
        return slot == 2 or (operands[2] and operands[1 - slot])
    if node.op is Op.FUNCTION:
        return operands[0] or abs(node.attrs["activation"].slope_at_zero) > 1e-4
    return node.op is not Op.INDEX


def _zeros(facts: Facts) -> set[str]:
    return {name for name, stats in facts.stats.items() if stats.zero} - facts.offsets


def _nonzero(facts: Facts, zeros: set[str]) -> list[bool]:
    nonzero: list[bool] = []
    for node in facts.topology.nodes:
        nonzero.append(_is_nonzero(node, [nonzero[i] for i in node.inputs], zeros))
    return nonzero


def sees_input(facts: Facts) -> list[bool]:
    """By node, whether any of the input gets there past the zeros."""
    nonzero, sees = _nonzero(facts, _zeros(facts)), list[bool]()
    for index, node in enumerate(facts.topology.nodes):
        source = node.op is Op.INPUT or (node.op is Op.INDEX and not node.inputs)
        sees.append(source or (nonzero[index] and any(sees[i] for i in node.inputs)))
    return sees


def _awake(facts: Facts, zeros: set[str]) -> set[str]:
    nodes, nonzero = facts.topology.nodes, _nonzero(facts, zeros)
    reached = set(facts.topology.outputs)
    for index in reversed(range(len(nodes))):
        if index in reached:
            operands = [nonzero[i] for i in nodes[index].inputs]
            reached.update(
                i
                for slot, i in enumerate(nodes[index].inputs)
                if _passes(nodes[index], operands, slot)
            )
    return {nodes[i].attrs["name"] for i in reached if nodes[i].op is Op.TENSOR}


def never_trained(facts: Facts) -> set[str]:
    """The zero tensors that stay zero."""
    zeros = _zeros(facts)
    for _ in range(STEPS):
        woken = zeros & _awake(facts, zeros)
        if not woken:
            break
        zeros -= woken
    return zeros
