"""Connects modules one after another, as far as their shapes chain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from initaudit.analysis.rebuild import names
from initaudit.analysis.rebuild.builder import Builder, Flow, Function, norm_kind, setting
from initaudit.analysis.rebuild.tree import Job, Stored, Unit
from initaudit.model.graph import Op
from initaudit.model.hints import Hints
from initaudit.model.network import Model

#: The values under a pool's window, where the source does not say.
USUAL_WINDOW = 4
#: A 2x2 patch, merged into channels or spread by a pixel shuffle.
PATCH = 4


def settled(flow: Flow) -> Flow:
    """The flow, with no activation to come."""
    return flow._replace(due=None, confirmed=False)


class Chain(Builder):
    """Emits leaves."""

    def __init__(self, model: Model, hints: Hints) -> None:
        super().__init__(model, hints)
        #: The latest signal of each width, for a concatenation to reach back to.
        self._earlier: dict[int, Flow] = {}
        #: Position tables that wait for a signal of their width.
        self.positions: dict[int, list[Stored]] = {}
        #: The last token table.
        self.table: Unit | None = None
        #: An encoder's output, for cross-attention.
        self.memory: Flow | None = None
        self.in_branch = False

    @contextmanager
    def scope(self, unit: Unit) -> Iterator[None]:
        """Within a module, its own activation and its own part of the config count."""
        outer = self.habit, self.config
        part = self.config.get(f"{unit.name.partition('_')[0]}_config")
        if isinstance(part, dict):
            self.config = part
        if isinstance(part, dict) or unit.parent is None:
            self.habit = self.configured(self.config, "config") or self.habit
        stated = () if unit.is_list or unit.is_sequence else map(self.stated, unit.children)
        # A sigmoid or tanh that stands last belongs to the output, not to every layer.
        found = [f for f in stated if f and (f.name != "sigmoid" or self.habit.source == "assumed")]
        if found and found[0].name == "sigmoid" and unit.children[-1].job is Job.ACTIVATION:
            found = found[1:]
        own = found[0] if found else self.configured(unit.attrs, "module")
        if own is None and (fixed := names.FIXED_ACTIVATION.get(unit.word)):
            own = Function(fixed, "name")
        if own and not (own.source == "name" and own.name == self.habit.name != "relu"):
            self.habit = own
        try:
            yield
        finally:
            self.habit, self.config = outer

    def remember(self, flow: Flow) -> None:
        self._earlier[flow.width] = flow

    def join(self, flows: list[Flow]) -> Flow:
        """The concatenation of some signals."""
        for flow in flows:
            self.graph.nodes[flow.node].shape = (flow.width,)
        node = self.add(Op.CONCAT, *(flow.node for flow in flows))
        return settled(flows[-1])._replace(node=node, width=sum(flow.width for flow in flows))

    def fit(self, flow: Flow | None, unit: Unit) -> Flow:
        """The signal that a unit takes: this one, reshaped or joined if need be, or a new input."""
        leaf = unit.entry
        if leaf is None or leaf.job is Job.EMBEDDING:
            return flow or self.start(unit.width_in)
        if flow is None:
            multiplies = leaf.is_depthwise and self.graph.nodes and "groups" not in leaf.attrs
            return self.start(leaf.width_out if multiplies else leaf.width_in)
        if unit.takes(flow.width):
            return flow
        width = leaf.width_out if leaf.is_depthwise else leaf.width_in
        flattens = flow.grid and leaf.job is not Job.CONV and not width % flow.width
        if (
            flow.grid
            and leaf.job is not Job.LINEAR
            and (other := self._earlier.get(width - flow.width))
        ):
            return self.join([other, self.activate(flow)])
        if flattens or (
            width == PATCH * flow.width and unit.layers < 2 and leaf.job is not Job.CONV
        ):
            flow = self.activate(flow)
            return flow._replace(node=self.add(Op.MOVE, flow.node), width=width, grid=False)
        if (
            flow.grid
            and flow.width == PATCH * width
            and leaf.job is Job.CONV
            and not leaf.is_pointwise
        ):
            node = self.add(Op.MOVE, flow.node, shuffle=PATCH)
            return flow._replace(node=node, width=width)
        self.leave(flow)
        return self.start(width)._replace(grid=leaf.job is Job.CONV)

    def leave(self, flow: Flow | None) -> None:
        """End a chain. What follows a layer without a successor is not an assumed activation."""
        if flow is not None:
            normed = flow.last is not None and flow.last.job is Job.NORM and flow.grid
            self.end(self.activate(flow) if normed and flow.confirmed else flow)
        self._earlier.clear()

    def with_positions(self, flow: Flow) -> Flow:
        for table in self.positions.pop(flow.width, ()):
            node = self.tensor(table)
            if table.key.endswith("weight") and len(table.shape) == 2:
                node = self.add(Op.EMBEDDING, self.add(Op.CONSTANT), node, source="name")
            flow = self.activate(flow) if flow.confirmed else settled(flow)
            flow = flow._replace(node=self.add(Op.ADD, flow.node, node), grid=False)
        return flow

    def leaf(self, unit: Unit, flow: Flow | None) -> Flow | None:
        if unit.job is Job.EMBEDDING:
            return self._embedding(unit, flow)
        if unit.layers:
            return self._layer(unit, self.fit(flow, unit))
        if unit.job is Job.NORM and (flow is not None or unit.width_in):
            return self._norm(unit, self.fit(flow, unit))
        if flow is None:
            return None
        if unit.job is Job.SCALE and unit.weight is not None:
            return flow._replace(node=self.add(Op.MULTIPLY, flow.node, self.tensor(unit.weight)))
        if function := self.stated(unit):
            return self.activate(flow._replace(due=function))
        if unit.job is Job.SLOT:
            return flow._replace(confirmed=flow.due is not None)
        return self._passive(unit, flow)

    def _passive(self, unit: Unit, flow: Flow) -> Flow:
        if unit.kind == "Identity":
            return settled(flow) if unit.word in names.ANY_ACTIVATION else flow
        if unit.is_a(names.PIXEL_SHUFFLE) and flow.grid:
            spread = (setting([unit.attrs], ("upscale_factor",), int) or 2) ** 2
            if not flow.width % spread:
                node = self.add(Op.MOVE, flow.node, unit=unit, shuffle=spread)
                return flow._replace(node=node, width=flow.width // spread)
        in_line = unit.parent is not None and unit.parent.is_sequence
        if unit.is_a(names.DROPOUT) and in_line and (p := setting([unit.attrs], ("p",), float)):
            flow = self.activate(flow) if flow.confirmed else flow
            return flow._replace(node=self.add(Op.DROPOUT, flow.node, unit=unit, p=min(p, 0.99)))
        kind = "max" if unit.is_a(names.MAX_POOL) else "mean"
        if not flow.grid or unit.is_a(names.GLOBAL_POOL) and "kernel_size" not in unit.attrs:
            return flow
        if not (unit.is_a(names.MAX_POOL) or unit.is_a(names.MEAN_POOL)):
            return flow
        side = setting([unit.attrs], ("kernel_size",), int)
        size = side * side if side and not unit.kind.endswith("1d") else side or USUAL_WINDOW
        return flow._replace(node=self.add(Op.POOL, flow.node, unit=unit, kind=kind, size=size))

    def _embedding(self, unit: Unit, flow: Flow | None) -> Flow | None:
        assert unit.weight is not None
        if unit.word in names.POSITION_TABLE:
            self.positions.setdefault(unit.width_out, []).append(unit.weight)
            after_conv = flow is not None and flow.last is not None and flow.last.job is Job.CONV
            return flow and self.with_positions(flow._replace(confirmed=after_conv))
        tables = flow is not None and flow.last is not None and flow.last.job is Job.EMBEDDING
        if flow is not None and tables and self._is_tied(unit, flow.last):
            return flow
        node = self.lookup(unit, self.start(0, integer=True).node)
        scale = setting([unit.attrs], ("embed_scale", "scalar_embed_scale"), float)
        if scale or self.config.get(names.SCALED_EMBEDDING_KEY) is True:
            node = self.scaled(node, scale or math.sqrt(unit.width_out))
        if flow is not None and tables and flow.width == unit.width_out:
            return flow._replace(node=self.add(Op.ADD, flow.node, node, unit=unit))
        self.table = unit
        own = Flow(node, unit.width_out, last=unit)
        if flow is not None and tables:
            return self.join([flow, own])
        self.leave(flow)
        self.memory = flow or self.memory
        return self.with_positions(own)

    def _is_tied(self, unit: Unit, other: Unit | None) -> bool:
        keys = [u.weight.key for u in (unit, other) if u is not None and u.weight is not None]
        stored = [self.model.tensors.get(key) for key in keys]
        return len({tensor.identity if tensor else object() for tensor in stored}) == 1

    def _layer(self, unit: Unit, flow: Flow) -> Flow:
        last = flow.last
        if last is not None and last.is_depthwise and unit.is_pointwise and not flow.confirmed:
            flow = settled(flow) if last.entry_width > 1 else flow  # one separable convolution
        flow = self.activate(flow)
        if flow.grid and unit.job is Job.LINEAR and not self.in_branch:
            flow = flow._replace(node=self.add(Op.POOL, flow.node, kind="mean"))
        self.remember(flow)
        unit.entry_width = flow.width
        if unit.job is Job.RECURRENT:
            return Flow(self.recurrent(unit, flow.node), unit.width_out, last=unit)
        node = self.apply(unit, flow.node, flow.width)
        named = unit.parent if unit.word in ("proj", "") and unit.parent else unit
        linear = unit.weight is None or named.word in names.PROJECTION
        due = None if linear else self.habit
        return Flow(node, unit.width_out, due, last=unit, grid=unit.job is Job.CONV)

    def _norm(self, unit: Unit, flow: Flow) -> Flow:
        per_position = norm_kind(unit) in ("layer", "rms")
        last = flow.last
        after_conv = last is not None and last.job is Job.CONV
        if (
            per_position
            and last is not None
            and after_conv
            and (last.is_depthwise or flow.confirmed)
        ):
            # Between a convolution and a layer norm stands a permutation, if anything.
            flow = settled(flow) if last.is_depthwise or not unit.kind else self.activate(flow)
        elif flow.confirmed:
            flow = self.activate(flow)
        elif flow.due is None and not per_position and self._leads(unit, flow):
            flow = flow._replace(due=self.habit)
        elif flow.due is not None and last is not None and last.job is Job.NORM:
            flow = self.activate(flow)._replace(due=None if per_position else self.habit)
        result: Flow | None = flow._replace(node=self.norm(unit, flow.node), last=unit)
        if last is not None and flow.due is not None:
            unit.node = last.node
        for child in unit.children:
            result = self.leaf(child, result)
        return result or flow

    def _leads(self, unit: Unit, flow: Flow) -> bool:
        """Whether a norm opens a pre-activation unit, rather than norms the input or a projection."""
        if flow.last is None or flow.last.job is Job.EMBEDDING:
            return False
        node = self.graph.nodes[flow.node]
        return (
            self.in_branch and node.op is not Op.FUNCTION or node.op in (Op.ADD, Op.CONCAT, Op.POOL)
        )
