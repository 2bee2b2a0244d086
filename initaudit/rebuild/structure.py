"""Walks the module tree and emits each module as what it most plausibly is."""

from collections import Counter
from collections.abc import Mapping

from initaudit.model import ops
from initaudit.model.guesses import Guess
from initaudit.model.hints import Structure
from initaudit.rebuild import names
from initaudit.rebuild.builder import stated
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.groups import is_block, is_excitation
from initaudit.rebuild.plans import BlockPlan
from initaudit.rebuild.residual import Blocks
from initaudit.rebuild.signal import Signal, Support
from initaudit.rebuild.sublayers import Sublayers, orient_stack
from initaudit.rebuild.tree import Type, Unit


class Walk:
    """Emits modules into a chain."""

    def __init__(self, chain: Chain, root: Unit, counts: Mapping[str, int]) -> None:
        self._chain = chain
        paths = ((path.split("."), count) for path, count in counts.items() if count)
        self._counts = {
            ".".join(x for x in path if x not in names.WRAPPERS): n for path, n in paths
        }
        self._sublayers = Sublayers(chain)
        self._blocks = Blocks(chain, self._sublayers, self.line, root)

    def emit(self, unit: Unit, signal: Signal | None) -> Signal | None:
        """The signal after a module, given the one before it, if there is any."""
        chain = self._chain
        if unit.type is not Type.GROUP:
            return chain.leaf(unit, signal)
        if unit.layers and unit.word in names.OWN_NETWORK and signal is not None:
            chain.leave(self.emit(unit, None))
            return signal
        for name, tensor in unit.tensors.items():
            if names.word(name) in names.POSITION_TABLE and len(tensor.shape) in (2, 3):
                chain.positions.setdefault(tensor.shape[-1], []).append(tensor)
        with chain.scope(unit):
            signal = self._group(unit, signal)
        # Without metadata, the end of a list hides its last parameterless modules too.
        hides = not (unit.is_sequence or (unit.is_list and unit.ordered))
        if not (signal and hides and unit.layers):
            return signal
        only_child = unit.is_list and [x.type is Type.GROUP for x in unit.children] == [False]
        return signal.supported_by(Support.SLOT if only_child else Support.HIDDEN)

    def _group(self, unit: Unit, signal: Signal | None) -> Signal | None:
        chain = self._chain
        if signal is not None and is_excitation(unit) and unit.takes(signal.width):
            return self._sublayers.excitation(unit, signal)
        if is_block(unit):
            return self._blocks.emit(unit, chain.fit(signal, unit))
        if unit.attends:
            signal = chain.activate(chain.fit(signal, unit))
            plan = BlockPlan(unit, signal.width)
            for norm in plan.norms[: plan.norm_leads]:
                signal = Signal(chain.norm(norm, signal.node), signal.width)
            return self._sublayers.attention(unit, plan.sublayers[0].units, signal)
        if (experts := unit.find(names.EXPERTS)) or (unit.word in names.EXPERTS and unit.layers):
            return self._mixture(unit, experts or unit, chain.activate(chain.fit(signal, unit)))
        listed = unit.word in names.SIDE_BY_SIDE and unit.is_list and not unit.has_slots
        if listed and signal and chain.guesses.holds(Guess.SIDE_BY_SIDE, unit.path):
            return self._side_by_side(unit, chain.activate(signal))
        if signal is not None and names.STATE_SPACE_DECAY in unit.tensors:
            mixed = self._sublayers.state_space(unit, signal)
            return mixed or self.line(unit, unit.children, signal)
        return self.line(unit, unit.children, signal)

    def _side_by_side(self, unit: Unit, signal: Signal) -> Signal:
        """Each entry of the list reads the signal, or some other, and none feeds the next."""
        for child in unit.children:
            self._chain.end(self.emit(child, signal if child.takes(signal.width) else None))
        return signal

    def _mixture(self, unit: Unit, experts: Unit, signal: Signal) -> Signal:
        chain, members = self._chain, [child for child in experts.children if child.layers]
        with chain.branch(), chain.scope(experts):
            if all(member.is_stack for member in members):
                orient_stack(experts, signal.width)
                found = [self.line(experts, experts.children, signal)]
            else:
                emitted = ([self.emit(x, signal)] * self._counts.get(x.path, 1) for x in members)
                found = [output for repeated in emitted for output in repeated]
            outputs = [output for output in found if output is not None]
            node = self._sublayers.routed(unit, [output.node for output in outputs], signal)
            for shared in unit.children if unit is not experts else ():
                is_shared = shared is not experts and shared.word not in names.ROUTER
                if is_shared and shared.layers > 1 and (output := self.emit(shared, signal)):
                    node = chain.add(ops.Add(), node, output.node)
        return Signal(node, outputs[0].width if outputs else signal.width)

    def line(self, unit: Unit, children: list[Unit], signal: Signal | None) -> Signal | None:
        """Some of a module's children, in order. One that only fits the last input runs beside."""
        chain, listed = self._chain, unit.is_list or unit.is_sequence
        unactivated = None if listed or (signal and signal.pending) else signal
        if unactivated and (out := self._sublayers.gated(children, unactivated)):
            return out
        # Where activations are entries of a list, a layer without one after it has none.
        explicit = listed and (unit.has_slots or unit.is_sequence)
        forks = set() if listed else _forks(children)
        source: Signal | None = None
        beside: list[Signal] = []
        begun = False
        for child in children if listed else _in_place(children, chain):
            if child.layers and signal and explicit and begun and signal.support is Support.USUAL:
                signal = signal.without_activation()
            if child.layers and signal and source and _runs_beside(child, source, signal):
                beside.append(signal)
                signal = source
            elif child.layers:
                signal, beside, source = signal and self._merge(beside, signal, child), [], None
                if child in forks:
                    source = signal = chain.activate(chain.fit(signal, child))
            begun = begun or bool(child.layers)
            if signal and self._has_skip(unit, child, signal):
                branch = self.emit(child, signal._replace(pending=chain.usual_activation)) or signal
                node = chain.add(ops.Add(), signal.node, branch.node)
                signal = Signal(node, signal.width, grid=branch.grid)
            else:
                signal = self.emit(child, signal)
        if signal and beside and signal.grid and unit.parent is not None:
            return chain.join([*beside, signal])
        for other in beside:
            chain.leave(other)
        return signal

    def _has_skip(self, unit: Unit, child: Unit, signal: Signal) -> bool:
        """Whether a layer of a plain list is read as ``x + layer(activation(x))``."""
        chain, square = self._chain, child.width_in == child.width_out == signal.width
        if not (child.in_row and square) or unit.is_sequence or chain.in_branch:
            return False
        if chain.hints.structure:
            return chain.hints.structure is Structure.RESIDUAL
        # A list that holds its activations as entries is run as it stands.
        between = unit.is_list and any(
            x.type is not Type.GROUP and x.has_slots for x in unit.children[:4]
        )
        return not (between or chain.guesses.holds(Guess.PLAIN_LIST, child.path))

    def _merge(self, beside: list[Signal], signal: Signal, child: Unit) -> Signal:
        """Branches are concatenated if that fits the next layer, and else all but one end."""
        if beside and child.width_in == sum(other.width for other in (*beside, signal)):
            return self._chain.join([*beside, signal])
        for other in beside:
            self._chain.end(other)
        return signal


def _forks(children: list[Unit]) -> set[Unit]:
    """The children whose input a sibling may take too."""
    layers = [
        c for c in children if c.layers and c.entry and c.entry.type in (Type.LINEAR, Type.CONV)
    ]
    layers = [c for c in layers if not c.has_blocks and c.entry and not c.entry.is_depthwise]
    layers = [child for child in layers if child.word not in names.OWN_NETWORK]
    # An upsampler halves the width, and the skip that joins it makes that whole again.
    layers = [child for child in layers if not child.is_upsampler]
    counts = Counter(c.width_in for c in layers if c.width_in != c.width_out)
    return {
        *(c for c in layers if counts[c.width_in] > 1 and c.width_in != c.width_out),
        *(c for c in children if c.layers and c.word in names.PARALLEL),
    }


def _runs_beside(child: Unit, source: Signal, signal: Signal) -> bool:
    if not child.width_in or not child.takes(source.width):
        return False
    return not child.takes(signal.width) or child.word in names.PARALLEL


def _in_place(children: list[Unit], chain: Chain) -> list[Unit]:
    """Without the activations that are only declared where they stand, and called elsewhere."""
    functions = [child for child in children if child.type in (Type.ACTIVATION, Type.SLOT)]
    one_each = len(functions) >= sum(
        child.layers for child in children if child.type is not Type.GROUP
    )
    remaining = sum(child.layers for child in children)
    kept, open_ended = [], False
    for child in children:
        if child.type in (Type.ACTIVATION, Type.SLOT):
            at_output = stated(child) not in (None, chain.usual_activation)
            if not open_ended or not (remaining or one_each or at_output):
                continue
            open_ended = child.type is Type.SLOT
        open_ended = open_ended or bool(child.layers) or child.type is Type.NORM
        remaining -= child.layers
        kept.append(child)
    return kept
