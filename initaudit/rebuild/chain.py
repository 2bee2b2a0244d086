"""Connects leaves one after another, as far as their shapes chain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from initaudit.model.graph import Op
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.rebuild import names
from initaudit.rebuild.builder import Builder, configured, setting, stated
from initaudit.rebuild.flow import Evidence, Flow, Function
from initaudit.rebuild.tree import Job, Stored, Unit

#: The values in a 2x2 patch: a pool's usual window, and what moves into or out of channels.
PATCH = 4


class Chain(Builder):
    """Emits leaves, and holds what one part of the network leaves for a later one."""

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
        #: Some attention does not scale its logits. Such models scale a tied head's input instead.
        self.unscaled_logits = False

    @contextmanager
    def scope(self, unit: Unit) -> Iterator[None]:
        """Within a module, its own activation and its own part of the config count."""
        outer = self.habit, self.config
        part = self.config.get(f"{unit.name.partition('_')[0]}_config")
        if isinstance(part, dict):
            self.config = part
        if isinstance(part, dict) or unit.parent is None:
            self.habit = configured(self.config, "config") or self.habit
        self.habit = _own_activation(unit) or self.habit
        try:
            yield
        finally:
            self.habit, self.config = outer

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Within a residual branch."""
        outer, self.in_branch = self.in_branch, True
        try:
            yield
        finally:
            self.in_branch = outer

    def remember(self, flow: Flow) -> None:
        self._earlier[flow.width] = flow

    def join(self, flows: list[Flow]) -> Flow:
        """The concatenation of some signals."""
        parts = [self.activate(flow) for flow in flows]
        for part in parts:
            self.graph.nodes[part.node].shape = (part.width,)
        node = self.add(Op.CONCAT, *(part.node for part in parts))
        return Flow(node, sum(part.width for part in parts), grid=parts[-1].grid)

    def fit(self, flow: Flow | None, unit: Unit) -> Flow:
        """The signal that a unit takes: this one, reshaped or joined if need be, or a new input."""
        leaf = unit.entry
        if leaf is None or leaf.job is Job.EMBEDDING:
            return flow or self.start(unit.width_in)
        is_conv = leaf.job is Job.CONV
        # One input channel is a grey image at the start, and a depthwise kernel anywhere else.
        width = leaf.width_out if leaf.is_depthwise and self.graph.nodes else leaf.width_in
        if flow is None:
            return self.start(leaf.width_in if "groups" in leaf.attrs else width)
        if unit.takes(flow.width):
            return flow
        other = self._earlier.get(width - flow.width)
        if other is not None and flow.grid and leaf.job is not Job.LINEAR:
            return self.join([other, flow])
        if not is_conv and (width == PATCH * flow.width or (flow.grid and not width % flow.width)):
            flow = self.activate(flow)
            return Flow(self.add(Op.MOVE, flow.node), width)
        if is_conv and flow.grid and flow.width == PATCH * width and not leaf.is_pointwise:
            return flow._replace(node=self.add(Op.MOVE, flow.node, shuffle=PATCH), width=width)
        if self.in_branch:  # it mixes tokens, or gates; either way the block bounds the error
            return flow._replace(width=width)
        self.leave(flow)
        return self.start(width)._replace(grid=is_conv)

    def leave(self, flow: Flow | None) -> None:
        """End a chain. A last layer feeds no activation, unless a norm and a module follow it."""
        if flow is not None:
            normed = flow.last is not None and flow.last.job is Job.NORM
            self.end(self.activate(flow) if normed and flow.evidence >= Evidence.SLOT else flow)
        self._earlier.clear()

    def with_positions(self, flow: Flow) -> Flow:
        for table in self.positions.pop(flow.width, ()):
            node = self.tensor(table)
            if table.key.endswith("weight") and len(table.shape) == 2:
                node = self.add(Op.EMBEDDING, self.add(Op.CONSTANT), node, source="name")
            flow = self.activate(flow) if flow.evidence is Evidence.NAMED else flow
            flow = Flow(self.add(Op.ADD, flow.node, node), flow.width, last=flow.last)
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
        if function := stated(unit):
            return self.activate(flow._replace(due=function))
        if unit.job is Job.SLOT and flow.due is not None:
            named = unit.word in names.ANY_ACTIVATION
            return flow.backed_by(Evidence.NAMED if named else Evidence.SLOT)
        return self._passive(unit, flow)

    def _passive(self, unit: Unit, flow: Flow) -> Flow:
        if unit.kind == "Identity":
            return flow.settled() if unit.word in names.ANY_ACTIVATION else flow
        if unit.is_a(names.PIXEL_SHUFFLE) and flow.grid:
            spread = (setting([unit.attrs], ("upscale_factor",), int) or 2) ** 2
            if not flow.width % spread:
                node = self.add(Op.MOVE, flow.node, unit=unit, shuffle=spread)
                return flow._replace(node=node, width=flow.width // spread)
        in_line = unit.parent is not None and unit.parent.is_sequence
        if unit.is_a(names.DROPOUT) and in_line and (p := setting([unit.attrs], ("p",), float)):
            return flow._replace(node=self.add(Op.DROPOUT, flow.node, unit=unit, p=min(p, 0.99)))
        side = setting([unit.attrs], ("kernel_size",), int)
        is_max, is_mean = unit.is_a(names.MAX_POOL), unit.is_a(names.MEAN_POOL)
        # A global pool is added by the linear layer that needs it.
        if not flow.grid or not (is_max or is_mean) or (unit.is_a(names.GLOBAL_POOL) and not side):
            return flow
        size = side * side if side and not unit.kind.endswith("1d") else side or PATCH
        node = self.add(Op.POOL, flow.node, unit=unit, kind="mean" if is_mean else "max", size=size)
        return flow._replace(node=node, last=flow.last if flow.due else None)

    def _embedding(self, unit: Unit, flow: Flow | None) -> Flow | None:
        assert unit.weight is not None
        last = flow.last if flow else None
        if unit.word in names.POSITION_TABLE:
            self.positions.setdefault(unit.width_out, []).append(unit.weight)
            return flow and self.with_positions(flow)
        tables = flow if last is not None and last.job is Job.EMBEDDING else None
        if tables and self._is_tied(unit, last):
            return flow
        node = self.lookup(unit, self.start(0, integer=True).node)
        scale = setting([unit.attrs], names.EMBEDDING_SCALE_KEYS, float)
        if scale or self.config.get(names.SCALED_EMBEDDING_KEY) is True:
            node = self.scaled(node, scale or math.sqrt(unit.width_out))
        own = Flow(node, unit.width_out, last=unit)
        if tables and tables.width == unit.width_out:
            return own._replace(node=self.add(Op.ADD, tables.node, node, unit=unit))
        self.table = unit
        if tables:
            return self.join([tables, own])._replace(last=unit)
        self.leave(flow)
        self.memory = flow or self.memory
        return self.with_positions(own)

    def before_tied_head(self, flow: Flow) -> int:
        return self.scaled(flow.node, flow.width**-0.5) if self.unscaled_logits else flow.node

    def _is_tied(self, unit: Unit, other: Unit | None) -> bool:
        if other is None or other.weight is None or unit.weight is None:
            return False
        first, second = (self.model.tensors.get(w.key) for w in (unit.weight, other.weight))
        return first is not None and second is not None and first.identity == second.identity

    def _after_depthwise(self, flow: Flow) -> bool:
        direct = flow.last is not None and flow.last.is_depthwise and flow.layer is not None
        return direct and self.graph.nodes[flow.layer or 0].attrs.get("groups", 1) > 1

    def _layer(self, unit: Unit, flow: Flow) -> Flow:
        if unit.is_pointwise and flow.evidence < Evidence.SLOT and self._after_depthwise(flow):
            flow = flow.settled()  # the two are one separable convolution
        flow = self.activate(flow)
        if flow.grid and unit.job is Job.LINEAR and not self.in_branch:
            flow = Flow(self.add(Op.POOL, flow.node, kind="mean"), flow.width)
        self.remember(flow)
        if unit.job is Job.RECURRENT:
            return Flow(self.recurrent(unit, flow.node), unit.width_out, last=unit)
        node = self.before_tied_head(flow) if self._is_tied(unit, self.table) else flow.node
        node = self.apply(unit, node, flow.width)
        named = unit.parent if unit.word in names.ONLY_LAYER and unit.parent else unit
        linear = unit.weight is None or named.word in names.PROJECTION
        due = None if linear else self.habit
        is_conv = unit.job is Job.CONV
        return Flow(node, unit.width_out, due, last=unit, layer=self.last_layer, grid=is_conv)

    def _norm(self, unit: Unit, flow: Flow) -> Flow:
        last, per_position = flow.last, unit.norms_each_position
        after_conv = last is not None and last.job is Job.CONV
        if per_position and after_conv and flow.evidence is not Evidence.NAMED:
            # A module between a convolution and a layer norm only permutes the axes.
            permuted = flow.evidence is Evidence.SLOT
            flow = flow.settled() if permuted or self._after_depthwise(flow) else flow
        elif flow.evidence >= Evidence.SLOT or (last is not None and last.job is Job.NORM):
            flow = self.activate(flow)
        if flow.last is None and flow.due is None and not per_position:
            # Not after a layer, so before one: it opens a pre-activation unit.
            op = self.graph.nodes[flow.node].op
            opens = op is not Op.INPUT and (op is not Op.FUNCTION or self.in_branch)
            flow = flow._replace(due=self.habit if opens else None)
        flow = flow._replace(node=self.norm(unit, flow.node), last=unit)
        for child in unit.children:
            # Without its class, the activation inside a norm may as well be an identity.
            flow = (self.leaf(child, flow) if child.kind else flow) or flow
        return flow


def _own_activation(unit: Unit) -> Function | None:
    """The activation that a custom module declares, and so presumably calls between its layers."""
    if unit.is_list or unit.is_sequence:
        return None
    found = [(child, function) for child in unit.children if (function := stated(child))]
    # A sigmoid that is declared last belongs to the output.
    if found and found[0][0] is unit.children[-1] and found[0][1].name.endswith("sigmoid"):
        found = []
    fixed = names.FIXED_ACTIVATION.get(unit.word)
    own = found[0][1] if found else configured(unit.attrs, "module")
    return own or (Function(fixed, "name") if fixed else None)
