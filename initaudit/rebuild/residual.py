"""Emits blocks with their skip connections: transformer blocks, and those of other layers."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from initaudit.model import ops
from initaudit.model.guesses import Guess
from initaudit.model.hints import Structure
from initaudit.rebuild import names
from initaudit.rebuild.builder import stated
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.groups import is_block, is_excitation
from initaudit.rebuild.implied import implied_by
from initaudit.rebuild.leaves import own_scales
from initaudit.rebuild.plans import BlockPlan, Sublayer, is_transformer_like
from initaudit.rebuild.signal import Signal, Support
from initaudit.rebuild.sublayers import Sublayers
from initaudit.rebuild.tree import StoredKey, Type, Unit

#: Emits some of a module's children in order.
Line = Callable[[Unit, list[Unit], Signal | None], Signal | None]


def _main_layers(units: list[Unit]) -> list[Unit]:
    """The layers in line, without those of squeeze-and-excitation gates."""
    layers, pending = [], units[::-1]
    while pending:
        unit = pending.pop()
        if unit.type is not Type.GROUP:
            layers += [unit] * unit.layers
        elif not is_excitation(unit):
            pending += reversed(unit.children)
    return layers


def _shortcut(block: Unit) -> Unit | None:
    """The child that maps the block's input to its output beside the others."""
    several = sum(bool(child.layers) for child in block.children) > 1
    return block.find(names.SHORTCUT) if several else None


def _signature(block: Unit) -> tuple[str, ...]:
    """Equal for blocks of one class, with or without a shortcut."""
    shortcut = _shortcut(block)
    return (block.kind, *(c.name for c in block.children if c.layers and c is not shortcut))


def _is_surely_residual(block: Unit) -> bool:
    """Whether a block has something that only residual blocks have."""
    if block.is_a(names.RESIDUAL_CLASS) or own_scales(block) or _shortcut(block):
        return True
    if any(c.type is Type.SCALE or c.word in names.BESIDE_A_SKIP for c in block.children):
        return True
    if block.entry and block.entry.type is Type.NORM and block.entry.norms_each_position:
        return True
    layers = _main_layers(block.children)
    widens = bool(layers) and layers[-1].width_in > block.width_out
    return widens and (len(layers) > 2 or any(leaf.type is Type.NORM for leaf in block.leaves()))


def _is_inverted(layers: list[Unit]) -> bool:
    """Whether layers end by projecting a wide signal down, which is then left linear."""
    last = layers[-1]
    if len(layers) < 2 or last.type is not Type.CONV or not last.is_pointwise:
        return False
    return last.width_out < last.width_in and not layers[-2].is_pointwise


class Blocks:
    """A block is residual for sure if any block like it shows signs of that."""

    def __init__(self, chain: Chain, sublayers: Sublayers, line: Line, root: Unit) -> None:
        self._chain, self._sublayers, self._line = chain, sublayers, line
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

    def emit(self, block: Unit, signal: Signal) -> Signal | None:
        if is_transformer_like(block) and (plan := BlockPlan(block, signal.width)).sublayers:
            with self._chain.branch():
                return self._transformer(block, plan, self._stream(signal))
        return self._plain(block, signal)

    def _stream(self, signal: Signal) -> Signal:
        """What enters a normalized residual stream is projected, not activated, unless so named."""
        signal = self._chain.with_positions(signal)
        signal = self._chain.activate(signal) if signal.support >= Support.SLOT else signal
        return Signal(signal.node, signal.width, grid=signal.grid)

    def _plain(self, block: Unit, signal: Signal) -> Signal | None:
        """A block of convolutions or linear layers, with a skip if its shapes allow one."""
        signature, shortcut = _signature(block), _shortcut(block)
        body = [c for c in block.children if c is not shortcut and c.word not in names.MODULATION]
        layers, sized = _main_layers(body), [child for child in body if child.width_out]
        if not layers or not sized:
            return self._line(block, block.children, signal)
        width = sized[-1].width_out
        if shortcut is not None and shortcut.width_out == width and shortcut.takes(signal.width):
            return self._residual(block, body, shortcut, signal)
        twins = any(
            a.width_in == b.width_in != a.width_out and a.layers for a, b in pairwise(sized)
        )
        forks = twins or sum(child.word in names.PARALLEL for child in sized) > 1
        fits = width == signal.width and shortcut is None and not forks
        if fits and (signature in self._sure or self._is_taken_for_residual(block, signature)):
            return self._residual(block, body, None, signal)
        out = self._line(block, block.children, signal)
        linear = out and _is_inverted(layers) and out.support < Support.SLOT
        return out.without_activation() if out and linear else out

    def _is_taken_for_residual(self, block: Unit, signature: tuple[str, ...]) -> bool:
        if declared := self._chain.hints.structure:
            return declared is Structure.RESIDUAL
        repeated = self._repeats[signature] > 1
        return repeated and self._chain.guesses.holds(Guess.RESIDUAL_BLOCKS, block.path)

    def _residual(
        self, block: Unit, body: list[Unit], shortcut: Unit | None, signal: Signal
    ) -> Signal:
        chain, modulation = self._chain, block.find(names.MODULATION)
        leaves = [leaf for child in body for leaf in child.leaves()]
        sized = [leaf for leaf in leaves if leaf.width_out]
        norms = [leaf for leaf in leaves if leaf.type is Type.NORM]
        pre_activated = sized[0].type is Type.NORM or modulation is not None
        is_stream = pre_activated or (
            bool(norms) and all(norm.norms_each_position for norm in norms)
        )
        source = self._stream(signal) if is_stream else chain.activate(signal)
        chain.remember(source)
        end = 1 + max(
            i for i, child in enumerate(body) if child.width_out or child.type is Type.SCALE
        )
        with chain.branch():
            out = (
                self._line(block, body[:end], self._modulated(source, modulation, norms)) or source
            )
            skip = (shortcut and self._line(block, [shortcut], source)) or source
        node = self._scaled(out.node, own_scales(block)[:1], modulation, source)
        node = chain.add(ops.Add(), skip.node, node)
        result = Signal(node, out.width, grid=out.grid or signal.grid)
        # The sum of a branch that is wider inside, or ends in its activation, stays linear.
        widens = _main_layers(body)[-1].width_in > out.width
        ends_activated = isinstance(chain.nodes[out.node].op, ops.Function)
        if is_stream or widens or ends_activated or own_scales(block):
            return result
        after = [child for child in body[end:] if child.word in names.ANY_ACTIVATION]
        if any(child.kind == "Identity" for child in after):
            return result
        pending = next(filter(None, map(stated, body[end:])), chain.usual_activation)
        return result._replace(pending=pending, support=Support.NAMED if after else Support.HIDDEN)

    def _modulated(self, signal: Signal, modulation: Unit | None, norms: list[Unit]) -> Signal:
        """A condition scales a norm's output. That norm has no parameters, so it may not show."""
        if modulation is None or norms:
            return signal
        return Signal(self._chain.add(ops.Norm(ops.NormKind.LAYER), signal.node), signal.width)

    def _scaled(
        self, node: int, scales: list[StoredKey], modulation: Unit | None, source: Signal
    ) -> int:
        """A branch's output, times its LayerScale or the gate that a condition sets."""
        chain = self._chain
        for scale in scales:
            node = chain.add(ops.Multiply(), node, chain.tensor(scale))
        if modulation is not None:
            gate = self._sublayers.project(modulation, source.node)
            node = chain.add(ops.Multiply(), node, gate)
        return node

    def _transformer(self, block: Unit, plan: BlockPlan, signal: Signal) -> Signal:
        chain = self._chain
        stream = normed = Signal(signal.node, signal.width)
        for place in plan.places(chain.config, chain.guesses):
            if place.before is not None:
                normed = Signal(chain.norm(place.before, stream.node), signal.width)
            elif not place.shares_input:
                normed = self._modulated(stream, plan.modulation, plan.norms)
            node = self._sublayer(place.sublayer, normed)
            if place.inside is not None:
                node = chain.norm(place.inside, node)
            node = self._scaled(node, place.scales, plan.modulation, stream)
            node = chain.add(
                ops.Add(), stream.node, chain.scaled(node, implied_by(chain.config).branches)
            )
            stream = Signal(
                node if place.after is None else chain.norm(place.after, node), signal.width
            )
        return stream._replace(grid=signal.grid and not block.has_attention)

    def _sublayer(self, sublayer: Sublayer, signal: Signal) -> int:
        if sublayer.attention is not None:
            return self._sublayers.attention(sublayer.attention, sublayer.units, signal).node
        holder = sublayer.units[0].parent
        assert holder is not None
        first = sublayer.units[0]
        # A layer that mixes tokens has their number for its width.
        width = signal.width if first.takes(signal.width) else first.width_in or signal.width
        start = signal._replace(width=width)
        with self._chain.scope(holder):
            return (self._line(holder, sublayer.units, start) or signal).node
