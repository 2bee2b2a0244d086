"""Connects leaves one after another, as far as their shapes chain."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from initaudit.model import ops
from initaudit.model.guesses import Guess
from initaudit.model.ops import Function, Reduction, Source
from initaudit.rebuild import names
from initaudit.rebuild.builder import Builder, configured, setting, stated
from initaudit.rebuild.implied import implied_by
from initaudit.rebuild.signal import Signal, Support
from initaudit.rebuild.tree import StoredKey, Type, Unit

#: The values in a 2x2 patch: a pool's usual window, and what moves into or out of channels.
PATCH = 4


class Chain(Builder):
    """Emits leaves, and holds what one part of the network leaves for a later one."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The latest signal of each width, for a concatenation to reach back to.
        self._earlier: dict[int, Signal] = {}
        #: Position tables that wait for a signal of their width.
        self.positions: dict[int, list[StoredKey]] = {}
        #: The last token table.
        self.table: Unit | None = None
        #: An encoder's output, for cross-attention.
        self.memory: Signal | None = None
        self.in_branch = False
        #: Some attention does not scale its logits. Such models scale a tied head's input instead.
        self.unscaled_logits = False

    @contextmanager
    def scope(self, unit: Unit) -> Iterator[None]:
        """Within a module, its own activation and its own part of the config count."""
        outer = self.usual_activation, self.config
        part = self.config.get(f"{unit.name.partition('_')[0]}_config")
        if isinstance(part, dict):
            self.config = part
        if isinstance(part, dict) or unit.parent is None:
            self.usual_activation = configured(self.config, Source.CONFIG) or self.usual_activation
        self.usual_activation = _own_activation(unit) or self.usual_activation
        try:
            yield
        finally:
            self.usual_activation, self.config = outer

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Within a residual branch."""
        outer, self.in_branch = self.in_branch, True
        try:
            yield
        finally:
            self.in_branch = outer

    def remember(self, signal: Signal) -> None:
        self._earlier[signal.width] = signal

    def join(self, signals: list[Signal]) -> Signal:
        """The concatenation of some signals."""
        parts = [self.activate(signal) for signal in signals]
        widths = tuple(part.width for part in parts)
        node = self.add(ops.Concat(widths if all(widths) else None), *(part.node for part in parts))
        return Signal(node, sum(widths), grid=parts[-1].grid)

    def fit(self, signal: Signal | None, unit: Unit) -> Signal:
        """The signal that a unit takes: this one, reshaped or joined if need be, or a new input."""
        leaf = unit.entry
        if leaf is None or leaf.type is Type.EMBEDDING:
            return signal or self.start(unit.width_in)
        is_conv = leaf.type is Type.CONV
        # One input channel is a grey image at the start, and a depthwise kernel anywhere else.
        width = leaf.width_out if leaf.is_depthwise and self.nodes else leaf.width_in
        if signal is None:
            return self.start(leaf.width_in if "groups" in leaf.attrs else width)
        if unit.takes(signal.width):
            return signal
        other = self._earlier.get(width - signal.width)
        if other is not None and signal.grid and leaf.type is not Type.LINEAR:
            return self.join([other, signal])
        if not is_conv and (
            width == PATCH * signal.width or (signal.grid and not width % signal.width)
        ):
            return Signal(self.activate(signal).node, width)
        if is_conv and signal.grid and signal.width == PATCH * width and not leaf.is_pointwise:
            return signal._replace(node=self.add(ops.PixelShuffle(), signal.node), width=width)
        if self.in_branch:  # it mixes tokens, or gates; either way the block bounds the error
            return signal._replace(width=width)
        self.leave(signal)
        self.guesses.unconnected.append(leaf.path)
        return self.start(width)._replace(grid=is_conv)

    def leave(self, signal: Signal | None) -> None:
        """End a chain. A last layer feeds no activation, unless a norm and a module follow it."""
        if signal is not None:
            normed = signal.last is not None and signal.last.type is Type.NORM
            self.end(self.activate(signal) if normed and signal.support >= Support.SLOT else signal)
        self._earlier.clear()

    def with_positions(self, signal: Signal) -> Signal:
        for table in self.positions.pop(signal.width, ()):
            node = self.tensor(table)
            if table.key.endswith("weight") and len(table.shape) == 2:
                node = self.add(ops.Embedding(), self.add(ops.Constant()), node)
            signal = self.activate(signal) if signal.support is Support.NAMED else signal
            signal = Signal(self.add(ops.Add(), signal.node, node), signal.width, last=signal.last)
        return signal

    def leaf(self, unit: Unit, signal: Signal | None) -> Signal | None:
        if unit.type is Type.EMBEDDING:
            return self._embedding(unit, signal)
        if unit.layers:
            return self._layer(unit, self.fit(signal, unit))
        if unit.type is Type.NORM and (signal is not None or unit.width_in):
            return self._norm(unit, self.fit(signal, unit))
        if signal is None:
            return None
        if unit.type is Type.SCALE and unit.weight is not None:
            return signal._replace(
                node=self.add(ops.Multiply(), signal.node, self.tensor(unit.weight))
            )
        if function := stated(unit):
            return self.activate(signal._replace(pending=function))
        if unit.type is Type.SLOT and signal.pending is not None:
            named = unit.word in names.ANY_ACTIVATION
            return signal.supported_by(Support.NAMED if named else Support.SLOT)
        return self._passive(unit, signal)

    def _passive(self, unit: Unit, signal: Signal) -> Signal:
        if unit.kind == "Identity":
            return signal.without_activation() if unit.word in names.ANY_ACTIVATION else signal
        if unit.is_a(names.PIXEL_SHUFFLE) and signal.grid:
            spread = (setting([unit.attrs], ("upscale_factor",), int) or 2) ** 2
            if not signal.width % spread:
                node = self.add(ops.PixelShuffle(), signal.node)
                return signal._replace(node=node, width=signal.width // spread)
        in_line = unit.parent is not None and unit.parent.is_sequence
        if unit.is_a(names.DROPOUT) and in_line and (p := setting([unit.attrs], ("p",), float)):
            return signal._replace(node=self.add(ops.Dropout(min(p, 0.99)), signal.node))
        side = setting([unit.attrs], ("kernel_size",), int)
        is_max, is_mean = unit.is_a(names.MAX_POOL), unit.is_a(names.MEAN_POOL)
        # A global pool is added by the linear layer that needs it.
        is_global = unit.is_a(names.GLOBAL_POOL) and not side
        if not signal.grid or not (is_max or is_mean) or is_global:
            return signal
        size = side * side if side and not unit.kind.endswith("1d") else side or PATCH
        node = self.add(ops.Pool(Reduction.MEAN if is_mean else Reduction.MAX, size), signal.node)
        return signal._replace(node=node, last=signal.last if signal.pending else None)

    def _embedding(self, unit: Unit, signal: Signal | None) -> Signal | None:
        assert unit.weight is not None
        last = signal.last if signal else None
        if unit.word in names.POSITION_TABLE:
            self.positions.setdefault(unit.width_out, []).append(unit.weight)
            return signal and self.with_positions(signal)
        tables = signal if last is not None and last.type is Type.EMBEDDING else None
        if tables and self._is_tied(unit, last):
            return signal
        node = self.add(ops.Embedding(), self.start(0).node, self.tensor(unit.weight))
        scale = setting([unit.attrs], names.EMBEDDING_SCALE_KEYS, float)
        node = self.scaled(node, scale or implied_by(self.config, unit.width_out).tokens)
        own = Signal(node, unit.width_out, last=unit)
        if tables and tables.width == unit.width_out:
            return own._replace(node=self.add(ops.Add(), tables.node, node))
        self.table = unit
        if tables:
            return self.join([tables, own])._replace(last=unit)
        self.leave(signal)
        self.memory = signal or self.memory
        return self.with_positions(own)

    def before_tied_head(self, signal: Signal) -> int:
        return self.scaled(signal.node, signal.width**-0.5) if self.unscaled_logits else signal.node

    def _is_tied(self, unit: Unit, other: Unit | None) -> bool:
        if other is None or other.weight is None or unit.weight is None:
            return False
        return self.tensors[unit.weight.key].identity == self.tensors[other.weight.key].identity

    def _layer(self, unit: Unit, signal: Signal) -> Signal:
        if unit.is_pointwise and signal.support < Support.SLOT and signal.depthwise:
            signal = signal.without_activation()  # the two are one separable convolution
        signal = self.activate(signal)
        if signal.grid and unit.type is Type.LINEAR and not self.in_branch:
            signal = Signal(self.add(ops.Pool(Reduction.MEAN), signal.node), signal.width)
        self.remember(signal)
        if unit.type is Type.RECURRENT:
            return Signal(self.recurrent(unit, signal.node), unit.width_out, last=unit)
        node = self.before_tied_head(signal) if self._is_tied(unit, self.table) else signal.node
        node = self.apply(unit, node, signal.width)
        named = unit.parent if unit.word in names.ONLY_LAYER and unit.parent else unit
        projects = named.word in names.PROJECTION and self.guesses.holds(
            Guess.PROJECTION, unit.path
        )
        pending = None if projects or unit.weight is None else self.usual_activation
        depthwise, is_conv = unit.is_depthwise and signal.width > 1, unit.type is Type.CONV
        return Signal(node, unit.width_out, pending, last=unit, depthwise=depthwise, grid=is_conv)

    def _norm(self, unit: Unit, signal: Signal) -> Signal:
        last, per_position = signal.last, unit.norms_each_position
        after_conv = last is not None and last.type is Type.CONV
        if per_position and after_conv and signal.support is not Support.NAMED:
            # A module between a convolution and a layer norm only permutes the axes.
            permuted = signal.support is Support.SLOT
            signal = signal.without_activation() if permuted or signal.depthwise else signal
        elif signal.support >= Support.SLOT or (last is not None and last.type is Type.NORM):
            signal = self.activate(signal)
        if signal.last is None and signal.pending is None and not per_position:
            # Not after a layer, so before one: it opens a pre-activation unit.
            op = self.nodes[signal.node].op
            opens = not isinstance(op, ops.Input) and (
                not isinstance(op, Function) or self.in_branch
            )
            signal = signal._replace(pending=self.usual_activation if opens else None)
        signal = signal._replace(node=self.norm(unit, signal.node), last=unit, depthwise=False)
        for child in unit.children:
            # Without its class, the activation inside a norm may as well be an identity.
            signal = (self.leaf(child, signal) if child.kind else signal) or signal
        return signal


def _own_activation(unit: Unit) -> Function | None:
    """The activation that a custom module declares, and so presumably calls between its layers."""
    if unit.is_list or unit.is_sequence:
        return None
    found = [(child, function) for child in unit.children if (function := stated(child))]
    # A sigmoid that is declared last belongs to the output.
    if found and found[0][0] is unit.children[-1] and found[0][1].name.endswith("sigmoid"):
        found = []
    fixed = names.FIXED_ACTIVATION.get(unit.word)
    own = found[0][1] if found else configured(unit.attrs, Source.MODULE)
    return own or (Function(fixed, (), Source.NAME) if fixed else None)
