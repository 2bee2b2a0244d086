"""Turns a reader's primitive graph into the one that the analysis walks.

Afterwards plain moves are gone, every elementwise chain is one ``FUNCTION`` with an ``activation``,
and norms and attention are single nodes, however they were spelled.
"""

from __future__ import annotations

from collections.abc import Mapping

from initaudit.analysis.lowering.elementwise import Fuser
from initaudit.analysis.lowering.patterns import rewrite
from initaudit.analysis.reparametrized import Reparametrized
from initaudit.analysis.topology import Topology
from initaudit.model.graph import Graph, Node, Op
from initaudit.model.measurements import Measured
from initaudit.model.tensor import Tensor


def _is_plain_move(node: Node, static: bool) -> bool:
    """A weight's transposes are kept: they tell its layout."""
    if node.op is Op.TRANSPOSE:
        return not static
    if node.op is Op.DROPOUT:
        return not node.attrs.get("p")
    return (node.op is Op.MOVE and "shuffle" not in node.attrs) or (
        node.op in (Op.CONCAT, Op.SELECT) and len(node.inputs) == 1
    )


def _fill_in(first: Measured, second: Measured) -> Measured:
    return Measured(*(b if a is None else a for a, b in zip(first, second, strict=True)))  # type: ignore[arg-type]


def _with_operands(node: Node, alias: list[int], originals: list[Node]) -> Node:
    attrs = dict(node.attrs)
    if node.op is Op.MATMUL and "inner" not in attrs and (shape := originals[node.inputs[0]].shape):
        attrs["inner"] = shape[-1]
    if node.inputs and node.op not in (Op.OPAQUE, Op.INDEX):
        attrs["shapes"] = tuple(originals[i].shape for i in node.inputs)
    return Node(node.op, tuple(alias[i] for i in node.inputs), attrs, node.module, node.shape)


def lower(
    graph: Graph, tensors: Mapping[str, Tensor], measured: Mapping[int, Measured]
) -> tuple[Topology, dict[int, Measured]]:
    """The lowered graph, and the measurements under its node ids."""
    folded = {t.key: name for name, t in tensors.items() if isinstance(t, Reparametrized)}
    nodes: list[Node] = []
    static: list[bool] = []
    alias: list[int] = []
    seen = dict(measured)
    fuser = Fuser(nodes)
    for index, original in enumerate(graph.nodes):
        node = _with_operands(original, alias, graph.nodes)
        static.append(node.op not in (Op.INPUT, Op.INDEX) and all(static[i] for i in node.inputs))
        if node.op is Op.TENSOR:
            name = node.attrs["name"]
            if name in folded:
                node.attrs = {"name": folded[name], "folded": True}
            elif name not in tensors:
                node = Node(Op.CONSTANT, (), {})
        elif static[index]:
            node = _fold_weight(node, nodes)
        nodes.append(node)
        plain = node.inputs and _is_plain_move(node, static[index])
        alias.append(node.inputs[0] if plain else index)
        if not plain:
            fuser.fuse(index)
            rewrite(nodes, static, index, seen)
        elif index in seen:
            seen[alias[index]] = _fill_in(seen.get(alias[index], seen[index]), seen[index])
    return _compact(nodes, [alias[i] for i in graph.outputs], seen)


def _fold_weight(node: Node, nodes: list[Node]) -> Node:
    """The ops that compute a reparametrized weight all stand for the folded tensor."""
    operands = [nodes[i] for i in node.inputs]
    weights = [operand for operand in operands if operand.attrs.get("folded")]
    if weights and node.op not in (Op.TRANSPOSE, Op.SLICE, Op.CONCAT, Op.EMBEDDING):
        return Node(Op.TENSOR, (), weights[0].attrs, node.module, node.shape)
    return node


def _compact(
    nodes: list[Node], outputs: list[int], seen: dict[int, Measured]
) -> tuple[Topology, dict[int, Measured]]:
    """Drop what no output needs, and put back the batch norms that an exporter folded away."""
    live = [False] * len(nodes)
    for index in outputs:
        live[index] = True
    for index in reversed(range(len(nodes))):
        if live[index]:
            for source in nodes[index].inputs:
                live[source] = True
    graph = Graph()
    moved: dict[int, int] = {}
    measured: dict[int, Measured] = {}
    biased = {
        node.inputs[0]
        for node in nodes
        if node.op is Op.ADD
        and not nodes[node.inputs[1]].inputs
        and nodes[node.inputs[1]].op is not Op.INPUT
    }
    for index, node in enumerate(nodes):
        if not live[index]:
            continue
        layer = nodes[node.inputs[0]] if node.op is Op.ADD and node.inputs[0] in biased else node
        ends_layer = layer is not node or index not in biased
        node.inputs = tuple(moved[i] for i in node.inputs)
        graph.nodes.append(node)
        moved[index] = len(graph.nodes) - 1
        if index in seen:
            measured[moved[index]] = seen[index]
        if ends_layer and layer.attrs.get("folded_norm"):
            moved[index] = graph.add(Op.NORM, moved[index], module=node.module, kind="batch")
    graph.outputs = list(dict.fromkeys(moved[i] for i in outputs))
    return Topology(graph), measured
