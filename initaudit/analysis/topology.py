"""The lowered graph, with what lies ahead of each node."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from initaudit.analysis.activations import Activation, Elementwise
from initaudit.model import ops
from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Graph

SOURCES = (ops.Input, ops.Index)
_WEIGHTED = (ops.Product, ops.Embedding, ops.Recurrent)
_ARITHMETIC = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide)
_CARRIERS = (ops.Dropout, ops.Move, ops.Slice, ops.Pool, ops.Concat, ops.Select)
#: Bounds each local search, which keeps the whole analysis linear in the graph.
REACH = 64


class Ahead(NamedTuple):
    """What happens to a node's output."""

    #: The activation that it feeds, past norms, dropout and one sum.
    activation: int | None = None
    past_sum: bool = False
    #: The kind of norm that every use of it goes straight into.
    norm: ops.NormKind | None = None
    #: A norm undoes its scale on every path, at once or after more layers.
    cancelled: bool = False
    #: A skip connection bypasses it.
    bypassed: bool = False
    #: The residual sum that it reaches with no layer in between.
    ends: int | None = None
    #: The residual sum of the branch that it lies in.
    branch: int | None = None
    #: Some layer comes after it.
    hidden: bool = False

    @property
    def shielded(self) -> bool:
        """Whether a norm or a skip connection keeps its size from compounding."""
        return self.cancelled or self.bypassed


class Topology:
    """A graph in topological order, with its consumers and its residual structure."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.outputs = graph.nodes, graph.outputs
        self.consumers: list[list[int]] = [[] for _ in self.nodes]
        #: Whether a node is independent of the input.
        self.static: list[bool] = []
        #: For each residual sum, the operand that is its branch.
        self.branches: dict[int, int] = {}
        depths: list[int] = []
        for index, node in enumerate(self.nodes):
            for source in dict.fromkeys(node.inputs):
                self.consumers[source].append(index)
            live = [i for i in node.inputs if not self.static[i]]
            self.static.append(not live and not isinstance(node.op, SOURCES))
            depths.append(min((depths[i] for i in live), default=0) + self.is_layer(index))
            if isinstance(node.op, ops.Add) and len({depths[i] for i in live}) == 2:
                self.branches[index] = max(live, key=depths.__getitem__)
            elif isinstance(node.op, ops.Attention):
                # Cross-attention must not make a deep decoder look shallow, or the reverse.
                depths[-1] = depths[node.inputs[0]] + 1

    def weight_of(self, index: int) -> int | None:
        """The operand of a layer's node that holds its weight."""
        node = self.nodes[index]
        if not isinstance(node.op, _WEIGHTED):
            return None
        if self.static[node.inputs[1]]:
            return node.inputs[1]
        on_the_left = isinstance(node.op, ops.MatMul) and self.static[node.inputs[0]]
        return node.inputs[0] if on_the_left else None

    def is_layer(self, index: int) -> bool:
        return self.weight_of(index) is not None

    def function(self, index: int) -> Activation | None:
        """The elementwise function that the node applies, if it is one."""
        op = self.nodes[index].op
        return op.activation if isinstance(op, Elementwise) else None

    def carries(self, index: int) -> bool:
        """Whether the node only moves, averages, shifts or scales one signal."""
        op, inputs, *_ = self.nodes[index]
        if isinstance(op, Elementwise):
            return op.activation.slope is not None
        if isinstance(op, _ARITHMETIC):
            return any(self.static[i] for i in inputs)
        averages = isinstance(op, ops.Reduce) and op.kind is ops.Reduction.MEAN
        return averages or isinstance(op, _CARRIERS)

    def joined(self, index: int) -> int:
        """The last node of the scales and sums that follow this one without a fork."""
        for _ in range(REACH):
            users = self.consumers[index]
            if len(users) != 1 or not (
                isinstance(self.nodes[users[0]].op, ops.Add) or self.carries(users[0])
            ):
                break
            index = users[0]
        return index

    def _search(self, start: int, forward: bool) -> Iterator[int]:
        found = [start]
        for index in found:
            yield index
            if self.is_layer(index) and not (forward and index == start):
                continue
            near = self.consumers[index] if forward else self.nodes[index].inputs
            for other in near[: REACH - len(found)]:
                if other not in found:
                    found.append(other)

    def behind(self, index: int) -> Iterator[int]:
        """The node and those before it, nearest first, up to and including the first layers."""
        return self._search(index, forward=False)

    def beyond(self, index: int) -> Iterator[int]:
        """The node and those after it, nearest first, up to and including the next layers."""
        return self._search(index, forward=True)

    def ancestors(self, index: int) -> set[int]:
        """The node and all that it depends on."""
        found = {index}
        for earlier in range(index, -1, -1):
            if earlier in found:
                found.update(self.nodes[earlier].inputs)
        return found

    def _through(self, source: int, user: int, later: Ahead) -> Ahead:
        node = self.nodes[user]
        if self.carries(user):
            return later
        if isinstance(node.op, ops.Norm):
            return later._replace(norm=node.op.kind, cancelled=True)
        is_branch = self.branches.get(user) == source
        base = Ahead(
            bypassed=is_branch or later.bypassed,
            ends=user if is_branch else later.ends if isinstance(node.op, ops.Add) else None,
            branch=user if is_branch else later.branch,
            hidden=later.hidden or self.is_layer(user),
        )
        if self.is_layer(user):
            return base._replace(cancelled=later.cancelled)
        if (function := self.function(user)) and function.name in ACTIVATIONS:
            cancelled = later.cancelled and not function.bounded
            return base._replace(activation=user, cancelled=cancelled, ends=later.ends)
        if isinstance(node.op, ops.Add) and len(self.consumers[user]) == 1 and not later.past_sum:
            base = base._replace(activation=later.activation, past_sum=True)
        if isinstance(node.op, (ops.Add, ops.Multiply, ops.Reduce)) and user not in self.branches:
            return base._replace(ends=later.ends)
        return base

    @cached_property
    def depth(self) -> int:
        """The number of branches that add to the residual stream itself."""
        return max(sum(not self.ahead[index].bypassed for index in self.branches), 1)

    @cached_property
    def ahead(self) -> list[Ahead]:
        """By node."""
        ahead = [Ahead()] * len(self.nodes)
        for index in reversed(range(len(self.nodes))):
            users = [
                i for i in self.consumers[index] if not isinstance(self.nodes[i].op, ops.Index)
            ]
            paths = [self._through(index, user, ahead[user]) for user in users]
            if len(paths) == 1:
                ahead[index] = paths[0]
            elif paths:
                fed = next((path for path in paths if path.activation is not None), paths[0])
                bypassed = all(path.bypassed for path in paths)
                ahead[index] = Ahead(
                    fed.activation,
                    fed.past_sum,
                    paths[0].norm if all(path.norm for path in paths) else None,
                    all(path.cancelled for path in paths),
                    bypassed,
                    next((p.ends for p in paths if p.ends is not None), None) if bypassed else None,
                    paths[0].branch if bypassed else None,
                    any(path.hidden for path in paths),
                )
        return ahead
