"""The lowered graph, with what lies ahead of each node."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Graph, Op

WEIGHTED = (Op.LINEAR, Op.MATMUL, Op.CONV, Op.EMBEDDING, Op.RECURRENT)
ARITHMETIC = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE)
_CARRIERS = (Op.DROPOUT, Op.MOVE, Op.SLICE, Op.POOL, Op.CONCAT, Op.SELECT)
#: Bounds each local search, which keeps the whole analysis linear in the graph.
REACH = 64


class Ahead(NamedTuple):
    """What happens to a node's output."""

    #: The activation that it feeds, past norms, dropout and one sum.
    activation: int | None = None
    past_sum: bool = False
    #: The kind of norm that every use of it goes straight into.
    norm: str | None = None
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
            self.static.append(not live and node.op not in (Op.INPUT, Op.INDEX))
            depths.append(min((depths[i] for i in live), default=0) + self.is_layer(index))
            if node.op is Op.ADD and len(live) == 2 and depths[live[0]] != depths[live[1]]:
                self.branches[index] = max(live, key=depths.__getitem__)
            elif node.op is Op.ATTENTION:
                # Cross-attention must not make a deep decoder look shallow, or the reverse.
                depths[-1] = depths[node.inputs[0]] + 1

    def weight_of(self, index: int) -> int | None:
        """The operand of a layer's node that holds its weight."""
        node = self.nodes[index]
        if node.op not in WEIGHTED:
            return None
        if self.static[node.inputs[1]]:
            return node.inputs[1]
        return node.inputs[0] if node.op is Op.MATMUL and self.static[node.inputs[0]] else None

    def is_layer(self, index: int) -> bool:
        return self.weight_of(index) is not None

    def is_activation(self, index: int) -> bool:
        node = self.nodes[index]
        return node.op is Op.FUNCTION and node.attrs["activation"].name in ACTIVATIONS

    def carries(self, index: int) -> bool:
        """Whether the node only moves, averages, shifts or scales one signal."""
        node = self.nodes[index]
        if node.op is Op.FUNCTION:
            return node.attrs["activation"].slope is not None
        if node.op in ARITHMETIC:
            return any(self.static[i] for i in node.inputs)
        return node.op in _CARRIERS or (node.op is Op.REDUCE and node.attrs["kind"] == "mean")

    def joined(self, index: int) -> int:
        """The last node of the scales and sums that follow this one without a fork."""
        for _ in range(REACH):
            users = self.consumers[index]
            if len(users) != 1 or not (
                self.nodes[users[0]].op in (Op.ADD, Op.CONCAT) or self.carries(users[0])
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

    def _through(self, source: int, user: int, later: Ahead) -> Ahead:
        node = self.nodes[user]
        if self.carries(user):
            return later
        if node.op is Op.NORM:
            return later._replace(norm=node.attrs["kind"], cancelled=True)
        is_branch = self.branches.get(user) == source
        base = Ahead(
            bypassed=is_branch or later.bypassed,
            ends=user if is_branch else later.ends if node.op is Op.ADD else None,
            branch=user if is_branch else later.branch,
            hidden=later.hidden or self.is_layer(user),
        )
        if self.is_layer(user):
            return base._replace(cancelled=later.cancelled)
        if self.is_activation(user):
            rectifies = not node.attrs["activation"].bounded
            return base._replace(
                activation=user, cancelled=later.cancelled and rectifies, ends=later.ends
            )
        if node.op is Op.ADD and len(self.consumers[user]) == 1 and not later.past_sum:
            base = base._replace(activation=later.activation, past_sum=True)
        if (
            node.op in (Op.ADD, Op.MULTIPLY, Op.REDUCE)
            and not is_branch
            and user not in self.branches
        ):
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
            paths = [
                self._through(index, user, ahead[user])
                for user in self.consumers[index]
                if self.nodes[user].op is not Op.INDEX
            ]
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
