"""Walks the module tree and emits each module as what it most plausibly is."""

from __future__ import annotations

from collections import Counter

from initaudit.model.graph import Op
from initaudit.rebuild import names
from initaudit.rebuild.builder import stated
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.flow import Evidence, Flow
from initaudit.rebuild.groups import is_block, is_excitation
from initaudit.rebuild.plans import Plan
from initaudit.rebuild.residual import Blocks
from initaudit.rebuild.sublayers import Sublayers, orient_stack
from initaudit.rebuild.tree import Job, Unit


class Structure:
    """``guess_residual`` says whether blocks that only look residual get their sum."""

    def __init__(self, chain: Chain, root: Unit, guess_residual: bool) -> None:
        self._chain = chain
        self._sublayers = Sublayers(chain)
        self._blocks = Blocks(chain, self._sublayers, self.line, root, guess_residual)

    def emit(self, unit: Unit, flow: Flow | None) -> Flow | None:
        """The signal after a module, given the one before it, if there is any."""
        chain = self._chain
        if unit.job is not Job.GROUP:
            return chain.leaf(unit, flow)
        if unit.layers and unit.word in names.OWN_NETWORK and flow is not None:
            chain.leave(self.emit(unit, None))
            return flow
        for name, tensor in unit.tensors.items():
            if names.word(name) in names.POSITION_TABLE and len(tensor.shape) in (2, 3):
                chain.positions.setdefault(tensor.shape[-1], []).append(tensor)
        with chain.scope(unit):
            if unit.word in names.DECODER and unit.has_attention:
                flow = self._begin_decoder(unit, flow)
            flow = self._group(unit, flow)
        # Without metadata, the end of a list hides its last parameterless modules too.
        hides = not (unit.is_sequence or (unit.is_list and chain.model.modules))
        if not (flow and hides and unit.layers):
            return flow
        only_child = (
            unit.is_list and len(unit.children) == 1 and unit.children[0].job is not Job.GROUP
        )
        return flow.backed_by(Evidence.SLOT if only_child else Evidence.HIDDEN)

    def _group(self, unit: Unit, flow: Flow | None) -> Flow | None:
        chain = self._chain
        if flow is not None and is_excitation(unit) and unit.takes(flow.width):
            return self._sublayers.excitation(unit, flow)
        if is_block(unit) or _is_lone_block(unit):
            return self._blocks.emit(unit, chain.fit(flow, unit))
        if unit.attends:
            flow = chain.activate(chain.fit(flow, unit))
            plan = Plan(unit, flow.width)
            for norm in plan.norms[: plan.norm_leads]:
                flow = Flow(chain.norm(norm, flow.node), flow.width)
            return self._sublayers.attention(unit, plan.sublayers[0].units, flow)
        if (experts := unit.find(names.EXPERTS)) or (unit.word in names.EXPERTS and unit.layers):
            return self._mixture(unit, experts or unit, chain.activate(chain.fit(flow, unit)))
        if unit.word in names.SIDE_BY_SIDE and unit.is_list and not unit.has_slots and flow:
            return self._side_by_side(unit, chain.activate(flow))
        if flow is not None and names.STATE_SPACE_DECAY in unit.tensors:
            return self._sublayers.state_space(unit, flow) or self.line(unit, unit.children, flow)
        return self.line(unit, unit.children, flow)

    def _side_by_side(self, unit: Unit, flow: Flow) -> Flow:
        """Each entry of the list reads the signal, or some other, and none feeds the next."""
        for child in unit.children:
            self._chain.end(self.emit(child, flow if child.takes(flow.width) else None))
        return flow

    def _begin_decoder(self, unit: Unit, flow: Flow | None) -> Flow | None:
        """A decoder with cross-attention reads the encoder from the side, not as its input."""
        chain, leaves = self._chain, list(unit.leaves())
        words = (names.word(part) for leaf in leaves for part in leaf.path.split("."))
        if flow is None or not any(word in names.CROSS_ATTENTION for word in words):
            return flow
        chain.memory = flow
        tables = (leaf for leaf in leaves if leaf.job is Job.EMBEDDING)
        if chain.table is None or any(leaf.word not in names.POSITION_TABLE for leaf in tables):
            return None
        return chain.leaf(chain.table, None)

    def _mixture(self, unit: Unit, experts: Unit, flow: Flow) -> Flow:
        chain, members = self._chain, [child for child in experts.children if child.layers]
        with chain.branch(), chain.scope(experts):
            if all(member.is_stack for member in members):
                orient_stack(experts, flow.width)
                found = [self.line(experts, experts.children, flow)]
            else:
                found = [self.emit(member, flow) for member in members]
            outputs = [output for output in found if output is not None]
            node = self._sublayers.routed(unit, [output.node for output in outputs], flow)
            for shared in unit.children if unit is not experts else ():
                is_shared = shared is not experts and shared.word not in names.ROUTER
                if is_shared and shared.layers > 1 and (output := self.emit(shared, flow)):
                    node = chain.add(Op.ADD, node, output.node, unit=unit)
        return Flow(node, outputs[0].width if outputs else flow.width)

    def line(self, unit: Unit, children: list[Unit], flow: Flow | None) -> Flow | None:
        """Some of a module's children, in order. One that only fits the last input runs beside."""
        chain, listed = self._chain, unit.is_list or unit.is_sequence
        if not listed and flow and not flow.due and (out := self._sublayers.gated(children, flow)):
            return out
        # Where activations are entries of a list, a layer without one after it has none.
        explicit = listed and (unit.has_slots or unit.is_sequence)
        forks = set() if listed else _forks(children)
        source: Flow | None = None
        beside: list[Flow] = []
        begun = False
        for child in children if listed else _in_place(children, chain):
            if flow and chain.in_branch and _is_side_input(child, flow):
                continue
            if child.layers and flow and explicit and begun and flow.evidence is Evidence.HABIT:
                flow = flow.settled()
            if child.layers and flow and source and _runs_beside(child, source, flow):
                beside.append(flow)
                flow = source
            elif child.layers:
                flow, beside, source = flow and self._merge(beside, flow, child), [], None
                if child in forks:
                    source = flow = chain.activate(chain.fit(flow, child))
            begun = begun or bool(child.layers)
            flow = self.emit(child, flow)
        if flow and beside and flow.grid and unit.parent is not None:
            return chain.join([*beside, flow])
        for other in beside:
            chain.leave(other)
        return flow

    def _merge(self, beside: list[Flow], flow: Flow, child: Unit) -> Flow:
        """Branches are concatenated if that fits the next layer, and else all but one end."""
        if beside and child.width_in == sum(other.width for other in (*beside, flow)):
            return self._chain.join([*beside, flow])
        for other in beside:
            self._chain.end(other)
        return flow


def _is_lone_block(unit: Unit) -> bool:
    """A transformer block that is not in a list: attention, with a norm beside it."""
    if unit.has_blocks or not unit.width_in or unit.width_in != unit.width_out:
        return False
    has_norm = any(child.job is Job.NORM for child in unit.children)
    return has_norm and any(child.attends for child in unit.children)


def _forks(children: list[Unit]) -> set[Unit]:
    """The children whose input a sibling may take too."""
    layers = [c for c in children if c.layers and c.entry and c.entry.job in (Job.LINEAR, Job.CONV)]
    layers = [c for c in layers if not c.has_blocks and c.entry and not c.entry.is_depthwise]
    layers = [child for child in layers if child.word not in names.OWN_NETWORK]
    # An upsampler halves the width, and the skip that joins it makes that whole again.
    layers = [child for child in layers if not child.is_upsampler]
    counts = Counter(c.width_in for c in layers if c.width_in != c.width_out)
    return {
        *(c for c in layers if counts[c.width_in] > 1 and c.width_in != c.width_out),
        *(c for c in children if c.layers and c.word in names.PARALLEL),
    }


def _is_side_input(child: Unit, flow: Flow) -> bool:
    """Within a block: a condition's projection, or a gate. Their place is not known."""
    if not child.layers or child.entry is None or child.entry.job is Job.CONV:
        return False
    conditions = flow.grid and child.word in names.CONDITION
    return conditions or (child.word in names.GATE and not child.takes(flow.width))


def _runs_beside(child: Unit, source: Flow, flow: Flow) -> bool:
    if not child.width_in or not child.takes(source.width):
        return False
    return not child.takes(flow.width) or child.word in names.PARALLEL


def _in_place(children: list[Unit], chain: Chain) -> list[Unit]:
    """Without the activations that are only declared where they stand, and called elsewhere."""
    functions = [child for child in children if child.job in (Job.ACTIVATION, Job.SLOT)]
    one_each = len(functions) >= sum(
        child.layers for child in children if child.job is not Job.GROUP
    )
    remaining = sum(child.layers for child in children)
    kept, open_ended = [], False
    for child in children:
        if child.job in (Job.ACTIVATION, Job.SLOT):
            at_output = stated(child) not in (None, chain.habit)
            if not open_ended or not (remaining or one_each or at_output):
                continue
            open_ended = child.job is Job.SLOT
        open_ended = open_ended or bool(child.layers) or child.job is Job.NORM
        remaining -= child.layers
        kept.append(child)
    return kept
