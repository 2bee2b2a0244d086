"""Walks the module tree and emits each module as what it most plausibly is."""

from __future__ import annotations

from collections import Counter

from initaudit.analysis.rebuild import blocks, names
from initaudit.analysis.rebuild.blocks import Plan, Sublayer
from initaudit.analysis.rebuild.builder import Flow, Function
from initaudit.analysis.rebuild.chain import Chain, settled
from initaudit.analysis.rebuild.leaves import is_block, is_excitation
from initaudit.analysis.rebuild.transformer import Sublayers, orient_stack
from initaudit.analysis.rebuild.tree import Job, Stored, Unit
from initaudit.model.graph import Op


def _signature(block: Unit) -> tuple[str, ...]:
    """Equal for blocks of one class, with or without a shortcut."""
    kept = (c.name for c in block.children if c.layers and c.word not in names.SHORTCUT)
    return (block.kind, *kept)


class Structure:
    """``guess_residual`` says whether blocks that only look residual get their sum."""

    def __init__(self, chain: Chain, root: Unit, guess_residual: bool) -> None:
        self._chain, self._guess_residual = chain, guess_residual
        self._sublayers = Sublayers(chain)
        self._repeats: Counter[tuple[str, ...]] = Counter()
        #: Signatures of which some block is surely residual.
        self._sure: set[tuple[str, ...]] = set()
        pending = [root]
        for unit in pending:
            if not is_block(unit):
                pending += unit.children
                continue
            self._repeats[_signature(unit)] += 1
            layers = blocks.main_layers(unit.children)
            if unit.has_attention or (layers and blocks.looks_residual(unit, layers)):
                self._sure.add(_signature(unit))

    def emit(self, unit: Unit, flow: Flow | None) -> Flow | None:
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
            if flow is not None and is_excitation(unit) and unit.takes(flow.width):
                return self._excitation(unit, flow)
            if is_block(unit) or self._is_lone_block(unit):
                return self._block(unit, chain.fit(flow, unit))
            if unit.attends or unit.find(names.EXPERTS):
                flow = chain.fit(flow, unit)
                return self._sublayer(
                    Plan(unit, flow.width).sublayers[0] if unit.attends else Sublayer(None, [unit]),
                    chain.activate(flow),
                )
            return self._line(unit, unit.children, flow)

    def _is_lone_block(self, unit: Unit) -> bool:
        """A transformer block that is not in a list: attention, with a norm beside it."""
        if (
            unit.has_blocks
            or not unit.has_attention
            or unit.entry is None
            or unit.entry.job is Job.EMBEDDING
        ):
            return False
        has_norm = any(
            child.job is Job.NORM and child.word not in names.HEAD_NORM for child in unit.children
        )
        direct = any(child.attends for child in unit.children)
        return has_norm and direct and unit.width_in == unit.width_out

    def _begin_decoder(self, unit: Unit, flow: Flow | None) -> Flow | None:
        """A decoder with cross-attention reads the encoder from the side, not as its input."""
        chain = self._chain
        path_words = (names.word(part) for leaf in unit.leaves() for part in leaf.path.split("."))
        if flow is None or not any(word in names.CROSS_ATTENTION for word in path_words):
            return flow
        chain.memory = settled(flow)
        own = any(
            leaf.job is Job.EMBEDDING and leaf.word not in names.POSITION_TABLE
            for leaf in unit.leaves()
        )
        return None if own or chain.table is None else chain.leaf(chain.table, None)

    def _line(self, unit: Unit, children: list[Unit], flow: Flow | None) -> Flow | None:
        """Children in order. Those that take the same input as the one before run beside it."""
        chain = self._chain
        if (
            flow is not None
            and not unit.is_list
            and not unit.is_sequence
            and children is unit.children
        ):
            if gated := self._gated(children, flow):
                return gated
        listed = unit.is_list or unit.is_sequence
        # Where activations are modules in a list, a layer without one after it has none.
        explicit = listed and (unit.has_slots or unit.is_sequence)
        functions = sum(child.job in (Job.ACTIVATION, Job.SLOT) for child in children)
        one_each = listed or functions >= sum(
            child.layers for child in children if child.job is not Job.GROUP
        )
        remaining = sum(child.layers for child in children)
        source: Flow | None = None
        beside: list[Flow] = []
        fresh = False
        for child in children:
            if child.job in (Job.ACTIVATION, Job.SLOT) and not listed:
                # An attribute may be declared anywhere, and be called any number of times.
                stated = chain.stated(child)
                ends = stated is not None and stated != chain.habit
                if flow is None or flow.due is None or not (remaining or one_each or ends):
                    continue
            if child.layers and flow is not None:
                if explicit and fresh and not flow.confirmed:
                    flow = settled(flow)
                if source is not None and not listed and self._runs_beside(child, source, flow):
                    beside.append(flow)
                    flow = source
                else:
                    flow, beside = self._merge(beside, flow, child), []
                    if self._has_siblings(unit, child):
                        flow = chain.activate(chain.fit(flow, child))
                    source = flow if flow.due is None else None
            elif child.layers and self._has_siblings(unit, child):
                source = flow = chain.fit(None, child)
            remaining -= child.layers
            fresh = fresh or bool(child.layers)
            flow = self.emit(child, flow)
            if (
                child.layers
                and child.job is Job.GROUP
                and not child.has_slots
                and not child.is_sequence
            ):
                fresh = not self._may_hide_activation(child)
        if flow is None:
            return None
        if beside and (unit.parent is None or not flow.grid):
            for other in beside:
                chain.leave(other)
        elif beside:
            flow = chain.join([chain.activate(other) for other in (*beside, flow)])
        ends_bare = explicit and fresh and not flow.confirmed and bool(chain.model.modules)
        return settled(flow) if ends_bare and (unit.has_slots or chain.in_branch) else flow

    def _may_hide_activation(self, unit: Unit) -> bool:
        """A custom module may call a function, and without metadata a list may end in a module."""
        return not unit.is_list or not self._chain.model.modules

    def _has_siblings(self, unit: Unit, child: Unit) -> bool:
        if (
            unit.is_list
            or unit.is_sequence
            or child.entry is None
            or child.entry.job is Job.EMBEDDING
        ):
            return False
        if unit.forks is None:
            counts = Counter(
                c.width_in for c in unit.children if c.layers and c.width_in != c.width_out
            )
            unit.forks = {width for width, count in counts.items() if count > 1}
        return (
            child.width_in in unit.forks
            and not child.has_blocks
            and child.entry.job is not Job.NORM
        ) or child.word in names.PARALLEL

    def _runs_beside(self, child: Unit, source: Flow, flow: Flow) -> bool:
        if child.entry is None or not child.width_in or not child.takes(source.width):
            return False
        return not child.takes(flow.width) or child.word in names.PARALLEL

    def _merge(self, beside: list[Flow], flow: Flow, child: Unit) -> Flow:
        chain = self._chain
        if beside and child.takes(sum(other.width for other in (*beside, flow))):
            return chain.join([chain.activate(other) for other in (*beside, flow)])
        for other in beside:
            chain.end(other)
        return flow

    def _gated(self, units: list[Unit], flow: Flow) -> Flow | None:
        if flow.due is not None or not 2 <= sum(unit.layers for unit in units) <= 3:
            return None
        return self._sublayers.gated(units, flow)

    def _excitation(self, unit: Unit, flow: Flow) -> Flow:
        chain = self._chain
        flow = (
            chain.activate(flow) if flow.confirmed or not unit.follows_projection else settled(flow)
        )
        first, second = (leaf for leaf in unit.leaves() if leaf.layers)
        stated = [function for leaf in unit.leaves() if (function := chain.stated(leaf))]
        gates = [f for f in stated if f.name.endswith("sigmoid")] or [Function("sigmoid", "name")]
        inner = next((f for f in stated if f not in gates), chain.habit)
        node = chain.apply(first, chain.add(Op.POOL, flow.node, unit=unit, kind="mean"))
        for norm in unit.leaves():
            if norm.job is Job.NORM and norm.width_in == first.width_out:
                node = chain.norm(norm, node)
        node = chain.function(
            chain.apply(second, chain.function(node, inner, unit)), gates[0], unit
        )
        return flow._replace(node=chain.add(Op.MULTIPLY, flow.node, node, unit=unit))

    def _sum(self, block: Unit, skip: int, branch: int, sure: bool) -> int:
        if not sure and not self._guess_residual:
            return branch
        return self._chain.add(Op.ADD, skip, branch, unit=block, guessed=None if sure else True)

    def _block(self, block: Unit, flow: Flow) -> Flow | None:
        chain, outer = self._chain, self._chain.in_branch
        chain.in_branch = True
        try:
            if blocks.is_transformer_like(block) and (plan := Plan(block, flow.width)).sublayers:
                flow = chain.with_positions(flow)
                embedded = (
                    flow.last is None or flow.last.job is not Job.LINEAR or block.has_attention
                )
                flow = chain.activate(flow) if flow.confirmed or not embedded else settled(flow)
                return self._transformer_block(block, plan, flow)
            return self._plain_block(block, flow)
        finally:
            chain.in_branch = outer

    def _plain_block(self, block: Unit, flow: Flow) -> Flow | None:
        """A block of convolutions or linear layers, with a skip if its shapes allow one."""
        chain, signature = self._chain, _signature(block)
        shortcut, modulation = block.find(names.SHORTCUT), block.find(names.MODULATION)
        body = [child for child in block.children if child not in (shortcut, modulation)]
        layers = blocks.main_layers(body)
        sized = [child for child in body if child.width_out]
        if not layers or not sized:
            return self._line(block, block.children, flow)
        for before, child in zip(sized, sized[1:], strict=False):
            child.follows_projection = child is sized[-1] and before.width_out == block.width_out
        width = sized[-1].width_out
        fits = shortcut is not None and shortcut.width_out == width and shortcut.takes(flow.width)
        if shortcut is not None and not fits:
            body, shortcut = [child for child in block.children if child is not modulation], None
        sure = signature in self._sure
        forks = sum(child.word in names.PARALLEL for child in sized) > 1
        skips = fits or (
            width == flow.width and not forks and (sure or self._repeats[signature] > 1)
        )
        norms = [leaf for child in body for leaf in child.leaves() if leaf.job is Job.NORM]
        per_position = bool(norms) and all(
            blocks.norm_kind(norm) in ("layer", "rms") for norm in norms
        )
        leads = sized[0].entry is not None and sized[0].entry.job is Job.NORM
        if skips and (per_position or leads or modulation) and not flow.confirmed:
            flow = settled(flow)
        source = chain.activate(flow) if skips or not leads else flow
        chain.remember(source)
        last = max(body.index(child) for child in body if child.width_out or child.job is Job.SCALE)
        trailing = [c for c in body[last + 1 :] if c.job in (Job.SLOT, Job.ACTIVATION)]
        start = (
            source._replace(node=chain.add(Op.NORM, source.node, kind="layer"))
            if modulation and not norms
            else source
        )
        out = self._line(block, body[: last + 1] if skips else body, start)
        inverted = blocks.is_inverted(layers)
        if out is None or not skips:
            return out and (settled(out) if inverted and not out.confirmed else out)
        node = self._scaled(out.node, blocks.own_scales(block)[:1], modulation)
        skip = source if shortcut is None else self.emit(shortcut, source) or source
        node = self._sum(block, skip.node, node, sure)
        linear = inverted or per_position or leads or modulation or blocks.own_scales(block)
        if not sure and not self._guess_residual:
            linear = out.due is None and not trailing
        # A residual block that widens inside ends linearly; one that does not ends activated.
        widens = layers[-1].width_in > width or (out.due is None and self._ends_activated(out))
        due = None if linear or (widens and node != out.node) else chain.habit
        stated = next((function for child in trailing if (function := chain.stated(child))), None)
        return Flow(
            node, width, stated if stated and due else due, False, out.last, out.grid or flow.grid
        )

    def _ends_activated(self, flow: Flow) -> bool:
        return self._chain.graph.nodes[flow.node].op is Op.FUNCTION

    def _scaled(self, node: int, scales: list[Stored], modulation: Unit | None) -> int:
        """A branch's output, times its LayerScale or the gate that a condition sets."""
        chain = self._chain
        for scale in scales:
            node = chain.add(Op.MULTIPLY, node, chain.tensor(scale))
        if modulation is not None and (gate := self.emit(modulation, None)):
            node = chain.add(Op.MULTIPLY, node, gate.node, unit=modulation)
        return node

    def _transformer_block(self, block: Unit, plan: Plan, flow: Flow) -> Flow:
        chain, count, norms = self._chain, len(plan.sublayers), plan.norms
        sure = block.has_attention or _signature(block) in self._sure or count > 1 or bool(norms)
        first = bool(norms) and plan.norms_first(chain.config, chain.model.ordered)
        cosine = any(
            s.attention and names.COSINE_ATTENTION in s.attention.tensors for s in plan.sublayers
        )
        sandwich = len(norms) == 2 * count
        stream = normed = flow._replace(grid=False)
        for index, sublayer in enumerate(plan.sublayers):
            own = norms[2 * index : 2 * index + 2] if sandwich else norms[index : index + 1]
            if own and (first or sandwich) and not cosine:
                normed = stream._replace(node=chain.norm(own.pop(0), stream.node))
            elif own or not norms:  # else it runs beside the last sublayer, on the same norm
                normed = stream
            if plan.modulation is not None and not norms:
                normed = stream._replace(node=chain.add(Op.NORM, stream.node, kind="layer"))
            out = self._sublayer(sublayer, normed)
            node = chain.norm(own.pop(), out.node) if own and (sandwich or cosine) else out.node
            scales = (
                plan.scales[-1:]
                if len(plan.scales) < count and index == count - 1
                else plan.scales[index : index + 1]
                if len(plan.scales) >= count
                else []
            )
            node = self._sum(block, stream.node, self._scaled(node, scales, plan.modulation), sure)
            stream = stream._replace(node=chain.norm(own[0], node) if own else node, last=out.last)
        return stream

    def _sublayer(self, sublayer: Sublayer, flow: Flow) -> Flow:
        chain, units = self._chain, sublayer.units
        if sublayer.attention is not None:
            return self._sublayers.attention(sublayer.attention, units[0] if units else None, flow)
        holder = units[0] if units[0].job is Job.GROUP else units[0].parent
        assert holder is not None
        children = holder.children if holder is units[0] else units
        with chain.scope(holder):
            if holder is units[0] and (experts := holder.find(names.EXPERTS)):
                return self._mixture(holder, experts, flow)
            if names.STATE_SPACE_DECAY in holder.tensors and (
                out := self._sublayers.state_space(holder, flow)
            ):
                return out
            if gated := self._gated(children, flow):
                return gated
            # A layer that mixes tokens has their number for its width.
            first = next(child for child in children if child.width_out)
            start = flow if first.takes(flow.width) else flow._replace(width=first.width_in)
            out = self._line(holder, list(children), start) or flow
        return settled(out)._replace(width=flow.width)

    def _mixture(self, unit: Unit, experts: Unit, flow: Flow) -> Flow:
        stacked = (
            all(child.job is not Job.GROUP for child in experts.children) and not experts.is_list
        )
        if stacked:
            orient_stack(experts, flow.width)
        members = [experts] if stacked else [child for child in experts.children if child.layers]
        outputs = [self._sublayer(Sublayer(None, [member]), flow).node for member in members]
        out = self._sublayers.routed(unit, outputs, flow)
        for shared in unit.children:
            if shared is not experts and shared.layers > 1 and shared.word not in names.ROUTER:
                node = self._sublayer(Sublayer(None, [shared]), flow).node
                out = out._replace(node=self._chain.add(Op.ADD, out.node, node, unit=unit))
        return out
