"""Turns a front end's primitive graph into the one that the analysis walks.

Afterwards plain moves are gone, every elementwise chain is one ``Elementwise``, and norms and
attention are single nodes, however they were spelled.
"""

import math
from collections.abc import Mapping

from initaudit.analysis.lowering.elementwise import Fuser
from initaudit.analysis.lowering.patterns import rewrite
from initaudit.analysis.reparametrized import Reparametrized
from initaudit.analysis.topology import SOURCES
from initaudit.model import ops
from initaudit.model.graph import Graph, Node
from initaudit.model.measurements import Measured
from initaudit.model.tensor import Tensor

_REARRANGING = (ops.Transpose, ops.Slice, ops.Concat, ops.Embedding)


def _is_plain_move(node: Node, static: bool) -> bool:
    """A weight's transposes are kept, since they tell its layout."""
    if isinstance(node.op, ops.Transpose):
        return not static
    if isinstance(node.op, ops.Dropout):
        return not node.op.rate
    lone = len(node.inputs) == 1 and isinstance(node.op, (ops.Concat, ops.Select))
    return lone or type(node.op) is ops.Move


def _fill_in(first: Measured, second: Measured) -> Measured:
    return Measured(*(b if a is None else a for a, b in zip(first, second, strict=True)))  # type: ignore[arg-type]


def _slope(op: ops.Op, tensors: Mapping[str, Tensor]) -> tuple[float, ...]:
    """A PReLU's mean slope as its parameters; none where it is unknown, which gives the default."""
    mean = op.mean if isinstance(op, ops.Constant) and op != ops.Constant() else math.nan
    if isinstance(op, ops.Stored) and (tensor := tensors[op.name]).size:
        mean = float(tensor.first(ops.MOST_SLOPES).mean())
    return (mean,) if math.isfinite(mean) else ()


def lower(
    graph: Graph, tensors: Mapping[str, Tensor], measured: Mapping[int, Measured]
) -> tuple[Graph, dict[int, Measured]]:
    """The lowered graph, and the measurements under its node ids."""
    folded = {t.key: ops.Stored(n) for n, t in tensors.items() if isinstance(t, Reparametrized)}
    wholes = set(folded.values())
    nodes: list[Node] = []
    static: list[bool] = []
    alias: list[int] = []
    seen, fuser = dict(measured), Fuser(nodes)
    for index, (op, originals, module, shape) in enumerate(graph.nodes):
        inputs = tuple([alias[i] for i in originals])
        static.append(not isinstance(op, SOURCES) and all(static[i] for i in inputs))
        if isinstance(op, ops.Stored):
            op = folded.get(op.name) or (op if op.name in tensors else ops.Constant())
        elif isinstance(op, ops.PRelu):
            slope = _slope(nodes[inputs[1]].op, tensors)
            op, inputs = ops.Function("prelu", slope), inputs[:1]
        elif wholes and static[index] and not isinstance(op, _REARRANGING):
            # The ops that compute a reparametrized weight all stand for the folded tensor.
            weights = [nodes[i].op for i in inputs if nodes[i].op in wholes]
            op, inputs = (weights[0], ()) if weights else (op, inputs)
        nodes.append(Node(op, inputs, module, shape))
        plain = inputs and _is_plain_move(nodes[index], static[index])
        alias.append(inputs[0] if plain else index)
        if plain and index in seen:
            seen[inputs[0]] = _fill_in(seen.get(inputs[0], seen[index]), seen[index])
        if isinstance(op, (ops.Function, ops.Binary)):
            fuser.fuse(index, {shape for i in originals if (shape := graph.nodes[i].shape)})
        if not plain:
            rewrite(nodes, static, index, seen)
    return _compact(nodes, [alias[i] for i in graph.outputs], seen)


def _compact(
    nodes: list[Node], outputs: list[int], seen: dict[int, Measured]
) -> tuple[Graph, dict[int, Measured]]:
    """Drop what no output needs, and put back the batch norms that an exporter folded away."""
    live = set(outputs)
    for index in reversed(range(len(nodes))):
        if index in live:
            live.update(nodes[index].inputs)
    ends = {i: i for i, n in enumerate(nodes) if isinstance(n.op, ops.Product) and n.op.folded_norm}
    for index, (op, inputs, *_) in enumerate(nodes) if ends else ():
        biased = isinstance(op, ops.Add) and isinstance(
            nodes[inputs[1]].op, (ops.Stored, ops.Constant)
        )
        if biased and inputs[0] in ends:
            ends[inputs[0]] = index
    normed = set(ends.values())
    kept: list[Node] = []
    moved: dict[int, int] = {}
    measured: dict[int, Measured] = {}
    for index in sorted(live):
        op, inputs, module, shape = nodes[index]
        if index in seen:
            measured[len(kept)] = seen[index]
        kept.append(Node(op, tuple([moved[i] for i in inputs]), module, shape))
        if index in normed:
            kept.append(Node(ops.Norm(ops.NormKind.BATCH), (len(kept) - 1,), module, shape))
        moved[index] = len(kept) - 1
    return Graph(kept, list(dict.fromkeys(moved[i] for i in outputs))), measured
