"""Emits blocks with their skip connections: transformer blocks, and those of other layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from initaudit.model.graph import Op
from initaudit.rebuild import names
from initaudit.rebuild.builder import stated
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.flow import Evidence, Flow
from initaudit.rebuild.groups import is_block, is_excitation
from initaudit.rebuild.leaves import own_scales
from initaudit.rebuild.plans import Plan, Sublayer, is_transformer_like
from initaudit.rebuild.sublayers import Sublayers
from initaudit.rebuild.tree import Job, Stored, Unit

#: Emits some of a module's children in order.
Line = Callable[[Unit, list[Unit], Flow | None], Flow | None]


def _main_layers(units: list[Unit]) -> list[Unit]:
    """The layers in line, without those of squeeze-and-excitation gates."""
    layers, pending = [], units[::-1]
    while pending:
        unit = pending.pop()
        if unit.job is not Job.GROUP:
            layers += [unit] * unit.layers
        elif not is_excitation(unit):
            pending += reversed(unit.children)
    return layers


def _shortcut(block: Unit) -> Unit | None:
    """The child that maps the block's input to its output beside the others."""
    sized = [child for child in block.children if child.layers]
    if len(sized) < 2:
        return None
    if named := block.find(names.SHORTCUT):
        return named
    for child, rest in ((sized[0], sized[1:]), (sized[-1], sized[:-1])):
        spans = (child.width_in, child.width_out) == (rest[0].width_in, rest[-1].width_out)
        cannot_chain = child.width_in != child.width_out and len(sized) != 3
        if (
            spans
            and child.layers == 1
            and not child.is_upsampler
            and (cannot_chain or (child is sized[0] and child.word in names.LEADING_SHORTCUT))
        ):
            return child
    return None


def _signature(block: Unit) -> tuple[str, ...]:
    """Equal for blocks of one class, with or without a shortcut."""
    shortcut = _shortcut(block)
    return (block.kind, *(c.name for c in block.children if c.layers and c is not shortcut))


def _is_surely_residual(block: Unit) -> bool:
    """Whether a block has something that only residual blocks have."""
    if block.is_a(names.RESIDUAL_CLASS) or own_scales(block) or _shortcut(block):
        return True
    if any(c.job is Job.SCALE or c.word in names.BESIDE_A_SKIP for c in block.children):
        return True
    if block.entry is not None and block.entry.job is Job.NORM and block.entry.norms_each_position:
        return True
    layers = _main_layers(block.children)
    widens = bool(layers) and layers[-1].width_in > block.width_out
    return widens and (len(layers) > 2 or any(leaf.job is Job.NORM for leaf in block.leaves()))


def _is_inverted(layers: list[Unit]) -> bool:
    """Whether layers end by projecting a wide signal down, which is then left linear."""
    last = layers[-1]
    if len(layers) < 2 or last.job is not Job.CONV or not last.is_pointwise:
        return False
    return last.width_out < last.width_in and not layers[-2].is_pointwise


class Blocks:
    """A block is residual for sure if any block like it shows signs of that."""

    def __init__(
        self, chain: Chain, sublayers: Sublayers, line: Line, root: Unit, guess_residual: bool
    ) -> None:
        self._chain, self._sublayers, self._line = chain, sublayers, line
        self._guess_residual = guess_residual
        self._repeats: Counter[tuple[str, ...]] = Counter()
        self._sure: set[tuple[str, ...]] = set()
        pending = [root]
        for unit in pending:
            if not is_block(unit):
                pending += unit.children
                continue
            self._repeats[signature := _signature(unit)] += 1
            if signature not in self._sure and (unit.has_attention or _is_surely_residual(unit)):
                self._sure.add(signature)

    def emit(self, block: Unit, flow: Flow) -> Flow | None:
        if is_transformer_like(block) and (plan := Plan(block, flow.width)).sublayers:
            with self._chain.branch():
                return self._transformer(block, plan, self._stream(flow))
        return self._plain(block, flow)

    def _stream(self, flow: Flow) -> Flow:
        """What enters a normalized residual stream is projected, not activated, unless so named."""
        flow = self._chain.with_positions(flow)
        flow = self._chain.activate(flow) if flow.evidence >= Evidence.SLOT else flow
        return Flow(flow.node, flow.width, grid=flow.grid)

    def _plain(self, block: Unit, flow: Flow) -> Flow | None:
        """A block of convolutions or linear layers, with a skip if its shapes allow one."""
        signature, shortcut = _signature(block), _shortcut(block)
        body = [c for c in block.children if c is not shortcut and c.word not in names.MODULATION]
        layers, sized = _main_layers(body), [child for child in body if child.width_out]
        if not layers or not sized:
            return self._line(block, block.children, flow)
        width, sure = sized[-1].width_out, signature in self._sure
        if shortcut is not None and shortcut.width_out == width and shortcut.takes(flow.width):
            return self._residual(block, body, shortcut, flow, sure=True)
        twins = any(
            a.width_in == b.width_in != a.width_out and a.layers for a, b in pairwise(sized)
        )
        forks = twins or sum(child.word in names.PARALLEL for child in sized) > 1
        guessed = self._guess_residual and self._repeats[signature] > 1
        if width == flow.width and shortcut is None and not forks and (sure or guessed):
            return self._residual(block, body, None, flow, sure)
        out = self._line(block, block.children, flow)
        return (
            out.settled() if out and _is_inverted(layers) and out.evidence < Evidence.SLOT else out
        )

    def _residual(
        self, block: Unit, body: list[Unit], shortcut: Unit | None, flow: Flow, sure: bool
    ) -> Flow:
        chain, modulation = self._chain, block.find(names.MODULATION)
        leaves = [leaf for child in body for leaf in child.leaves()]
        sized = [leaf for leaf in leaves if leaf.width_out]
        norms = [leaf for leaf in leaves if leaf.job is Job.NORM]
        pre_activated = sized[0].job is Job.NORM or modulation is not None
        is_stream = pre_activated or (
            bool(norms) and all(norm.norms_each_position for norm in norms)
        )
        source = self._stream(flow) if is_stream else chain.activate(flow)
        chain.remember(source)
        end = 1 + max(
            i for i, child in enumerate(body) if child.width_out or child.job is Job.SCALE
        )
        with chain.branch():
            out = (
                self._line(block, body[:end], self._modulated(source, modulation, norms)) or source
            )
            skip = (shortcut and self._line(block, [shortcut], source)) or source
        node = self._scaled(out.node, own_scales(block)[:1], modulation, source)
        node = chain.add(Op.ADD, skip.node, node, unit=block, guessed=None if sure else True)
        result = Flow(node, out.width, grid=out.grid or flow.grid)
        # The sum of a branch that is wider inside, or ends in its activation, stays linear.
        widens = _main_layers(body)[-1].width_in > out.width
        if (
            is_stream
            or widens
            or chain.graph.nodes[out.node].op is Op.FUNCTION
            or own_scales(block)
        ):
            return result
        after = [child for child in body[end:] if child.word in names.ANY_ACTIVATION]
        if any(child.kind == "Identity" for child in after):
            return result
        due = next(filter(None, map(stated, body[end:])), chain.habit)
        return result._replace(due=due, evidence=Evidence.NAMED if after else Evidence.HIDDEN)

    def _modulated(self, flow: Flow, modulation: Unit | None, norms: list[Unit]) -> Flow:
        """A condition scales a norm's output. That norm has no parameters, so it may not show."""
        if modulation is None or norms:
            return flow
        return Flow(self._chain.add(Op.NORM, flow.node, kind="layer"), flow.width)

    def _scaled(
        self, node: int, scales: list[Stored], modulation: Unit | None, source: Flow
    ) -> int:
        """A branch's output, times its LayerScale or the gate that a condition sets."""
        chain = self._chain
        for scale in scales:
            node = chain.add(Op.MULTIPLY, node, chain.tensor(scale))
        if modulation is not None:
            gate = self._sublayers.project(modulation, source.node)
            node = chain.add(Op.MULTIPLY, node, gate, unit=modulation)
        return node

    def _transformer(self, block: Unit, plan: Plan, flow: Flow) -> Flow:
        chain = self._chain
        stream = normed = Flow(flow.node, flow.width)
        for place in plan.places(chain.config, chain.model.ordered):
            if place.before is not None:
                normed = Flow(chain.norm(place.before, stream.node), flow.width)
            elif not place.shares_input:
                normed = self._modulated(stream, plan.modulation, plan.norms)
            node = self._sublayer(place.sublayer, normed)
            if place.inside is not None:
                node = chain.norm(place.inside, node)
            node = self._scaled(node, place.scales, plan.modulation, stream)
            node = chain.add(Op.ADD, stream.node, node, unit=block)
            stream = Flow(
                node if place.after is None else chain.norm(place.after, node), flow.width
            )
        return stream._replace(grid=flow.grid and not block.has_attention)

    def _sublayer(self, sublayer: Sublayer, flow: Flow) -> int:
        if sublayer.attention is not None:
            return self._sublayers.attention(sublayer.attention, sublayer.units, flow).node
        holder = sublayer.units[0].parent
        assert holder is not None
        first = sublayer.units[0]
        # A layer that mixes tokens has their number for its width.
        start = (
            flow if first.takes(flow.width) else flow._replace(width=first.width_in or flow.width)
        )
        with self._chain.scope(holder):
            return (self._line(holder, sublayer.units, start) or flow).node
