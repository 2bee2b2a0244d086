"""The signal and the gradient along the main path, for a plot by depth."""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer, Role


def _node(facts: Facts, layer: Layer) -> int | None:
    """Its output or, for a layer in a branch, the stream that the branch is added to."""
    node = None if layer.role in (Role.ADAPTER, Role.POSITION) else layer.output
    while node is not None and (total := facts.topology.ahead[node].branch) is not None:
        node = total
    return node


def stream_of(facts: Facts) -> list[tuple[float | None, float | None]]:
    """For each weight in forward order. The gradient is relative to that at the last layer."""
    nodes = [
        _node(facts, facts.layer_named[x]) for x in dict.fromkeys(x.name for x in facts.layers)
    ]
    flow, measured = facts.flow, bool(facts.measured_gradients)
    gradients = {node: flow.gradients[node] for node in nodes if node is not None}
    if measured:
        seen = {node: facts.measured[node].gradient for node in gradients if node in facts.measured}
        gradients = {node: size for node, size in seen.items() if size is not None}
    last = next(filter(None, reversed(gradients.values())), 1.0)
    points = {
        node: (flow[node].signal ** 0.5, gradients[node] / last if node in gradients else None)
        for node in {*nodes}
        if node is not None
    }
    return [(None, None) if node is None else points[node] for node in nodes]
