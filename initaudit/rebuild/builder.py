"""Emits the nodes of single modules, and keeps track of the signal that signals between them."""

import math
from collections.abc import Mapping
from typing import Any

from initaudit.model import ops
from initaudit.model.graph import Emitter
from initaudit.model.guesses import Guess, Guesses
from initaudit.model.hints import Hints, Structure
from initaudit.model.network import Model
from initaudit.model.ops import Cell, Function, NormKind, Source
from initaudit.model.tensor import Tensor
from initaudit.rebuild import names
from initaudit.rebuild.implied import implied_by
from initaudit.rebuild.signal import Signal
from initaudit.rebuild.tree import StoredKey, Type, Unit

#: By the number of gates.
CELLS = {cell.gates: cell for cell in (Cell.LSTM, Cell.GRU, Cell.TANH)}
#: Of the common activations, tanh is the least like the ReLU that is assumed.
OTHER_ACTIVATION = "tanh"
#: The values of a gain that are read to see where it is centred.
GAIN_SAMPLE = 64


def setting(sources: list[Mapping[str, Any]], keys: tuple[str, ...], kind: type) -> Any:
    """The first value of this type that attributes or a config give under one of the keys."""
    values = (source.get(key) for source in sources for key in keys)
    return next((v for v in values if type(v) is kind and (kind is bool or _sane(v))), None)


def _sane(value: Any) -> bool:
    return isinstance(value, str) or 0 < value < 1 << 40


def stated(unit: Unit) -> Function | None:
    """The activation that a module's class or name says it is."""
    if unit.type is not Type.ACTIVATION or not (name := names.activation(unit.kind or unit.name)):
        return None
    values = [unit.attrs.get(key) for key in names.ACTIVATION_PARAMS.get(name, ())]
    params = tuple(float(v) for v in values if isinstance(v, int | float) and abs(v) < 1e9)
    return Function(name, params if len(params) == len(values) else (), _source(unit))


def configured(source: Mapping[str, Any], origin: Source) -> Function | None:
    """The activation that a config or a module's attributes name."""
    said = setting([source], names.ACTIVATION_KEYS, str)
    name = said and names.activation(said)
    return Function(name, (), origin) if name else None


def _source(unit: Unit) -> Source:
    return Source.MODULE if unit.kind else Source.NAME


def _gains_near_zero(root: Unit, tensors: Mapping[str, Tensor]) -> dict[Unit, bool]:
    """If most norms without a shift have a gain near zero: those, and whether it is exactly so."""
    norms = [x for x in root.leaves() if x.type is Type.NORM and x.weight and not x.bias]
    found: dict[Unit, bool] = {}
    for index, norm in enumerate(norms):
        if 2 * (index - len(found)) >= len(norms):
            break
        assert norm.weight is not None
        values = tensors[norm.weight.key].first(GAIN_SAMPLE)
        if abs(values).max() < 0.5:
            found[norm] = not values.any()
    return found if 2 * len(found) > len(norms) else {}


def _zero_gains_in_blocks(root: Unit, tensors: Mapping[str, Tensor]) -> set[Unit]:
    norms = [x for x in root.leaves() if x.type is Type.NORM and x.bias and x.parent is not root]
    zero = {x for x in norms if x.weight and not tensors[x.weight.key].first(GAIN_SAMPLE).any()}
    return zero if len(zero) < len(norms) else set()


class Builder(Emitter):
    """The graph so far."""

    def __init__(
        self,
        model: Model,
        tensors: Mapping[str, Tensor],
        hints: Hints,
        guesses: Guesses,
        root: Unit,
    ) -> None:
        super().__init__()
        self.tensors, self.hints, self.guesses = tensors, hints, guesses
        self.outputs: list[int] = []
        self.config: Mapping[str, Any] = model.config
        #: For layers whose activation nothing nearer tells.
        self.usual_activation = Function("relu", (), Source.ASSUMED)
        if hints.activation:
            self.usual_activation = Function(hints.activation, (), Source.USER)
        self._small_gains = _gains_near_zero(root, tensors)
        self._zero_gains = _zero_gains_in_blocks(root, tensors)
        for unit in root.leaves():
            if unit.type is Type.ACTIVATION and (slopes := unit.tensors.get("weight")):
                unit.attrs = {"slope": float(tensors[slopes.key].first(ops.MOST_SLOPES).mean())}

    def tensor(self, stored: StoredKey) -> int:
        return self.stored(stored.key, stored.shape)

    def start(self, width: int) -> Signal:
        return Signal(self.add(ops.Input()), width)

    def end(self, signal: Signal | None) -> None:
        if signal is not None:
            self.outputs.append(signal.node)

    def apply_function(self, node: int, function: Function, unit: Unit | None = None) -> int:
        assumed = function.source is Source.ASSUMED
        guess = Guess.GATE_ACTIVATION if function.name == "silu" else Guess.ACTIVATION
        if assumed and not self.guesses.holds(guess, unit.path if unit else ""):
            function = Function(OTHER_ACTIVATION, (), Source.ASSUMED)
        return node if function.name == "none" else self.add(function, node)

    def activate(self, signal: Signal) -> Signal:
        """Apply the pending activation, if any."""
        if signal.pending is None:
            return signal
        node = self.apply_function(signal.node, signal.pending, signal.last)
        return Signal(node, signal.width, grid=signal.grid)

    def apply(self, unit: Unit, node: int, width: int = 0) -> int:
        """A linear layer or a convolution with its bias, on ``width`` channels."""
        out = node
        if unit.weight is not None:
            gain = unit.tensors.get(names.STANDARDIZED_GAIN) if unit.type is Type.CONV else None
            out = self._product(unit, unit.weight, node, width, gain is not None)
            out = self.affine(out, gain and self.tensor(gain), unit.bias and self.tensor(unit.bias))
        return out

    def _product(self, unit: Unit, stored: StoredKey, node: int, width: int, gained: bool) -> int:
        weight, shape, kind = self.tensor(stored), stored.shape, names.word(unit.kind)
        if gained or kind in names.STANDARDIZED_CLASS:
            weight = self.add(ops.Norm(NormKind.LAYER, 1e-8), weight)
            if gained or kind in names.SCALED_CLASS:
                scale = setting([unit.attrs], ("scale",), float)
                weight = self.scaled(weight, scale or math.prod(shape[1:]) ** -0.5)
        if unit.type is Type.LINEAR:
            return self.add(ops.MatMul() if unit.inputs_first else ops.Linear(), node, weight)
        groups = setting([unit.attrs], ("groups",), int) or max(width // unit.width_in, 1)
        stride = unit.attrs.get("stride")
        if not (isinstance(stride, tuple) and all(type(n) is int and _sane(n) for n in stride)):
            # Nearly every transposed convolution doubles the size.
            stride = tuple(2 if unit.inputs_first and n > 1 else 1 for n in shape[2:])
        groups = 1 if shape[0] % groups else groups
        return self.add(ops.Conv(False, groups, math.prod(stride), unit.inputs_first), node, weight)

    def _adds_one(self, unit: Unit) -> bool:
        """Whether a norm stores its gain minus one."""
        if unit not in self._small_gains:
            return False
        if self._small_gains[unit]:
            return self.guesses.holds(Guess.OFFSET_GAINS, unit.path)
        return not self.guesses.holds(Guess.PLAIN_GAINS, unit.path)

    def _is_bypassed(self, unit: Unit) -> bool:
        """Zero gains among ordinary ones mark skips. Adding one to them lets the signal past."""
        if unit not in self._zero_gains or self.hints.structure is Structure.CHAIN:
            return False
        return self.guesses.holds(Guess.ZERO_GAINS, unit.path)

    def norm(self, unit: Unit, node: int) -> int:
        sources = [unit.attrs, self.config]
        eps = setting(sources, names.EPS_KEYS, float)
        node = self.add(ops.Norm(unit.norm_kind, eps) if eps else ops.Norm(unit.norm_kind), node)
        gain = unit.weight and self.tensor(unit.weight)
        stated = setting(sources, names.OFFSET_NORM_KEYS, bool) or unit.attrs.get("offset") == 1
        stated = stated or implied_by(self.config).offset_gains
        if gain is not None and (stated or self._adds_one(unit) or self._is_bypassed(unit)):
            gain = self.affine(gain, None, self.number(1))
        return self.affine(node, gain, unit.bias and self.tensor(unit.bias))

    def recurrent(self, unit: Unit, node: int) -> int:
        """Every layer and direction of ``nn.LSTM``, ``nn.GRU``, ``nn.RNN`` or a cell."""
        suffixes = (
            [""] if "weight_ih" in unit.tensors else [f"_l{n}" for n in range(len(unit.tensors))]
        )
        for suffix in suffixes:
            found = [self._direction(unit, node, suffix + way) for way in ("", "_reverse")]
            ways = [way for way in found if way is not None]
            if not ways:
                break
            node = ways[0] if len(ways) == 1 else self.add(ops.Concat(), *ways)
        return node

    def _direction(self, unit: Unit, node: int, suffix: str) -> int | None:
        inputs, hidden, projection, *biases = (
            unit.tensors.get(name + suffix)
            for name in ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
        )
        if inputs is None or hidden is None or len(hidden.shape) != 2:
            return None
        units = ((projection or hidden).shape or (1,))[-1]
        cell = CELLS.get(hidden.shape[0] // units, Cell.TANH)
        if unit.attrs.get("nonlinearity") == "relu":
            cell = Cell.RELU
        operands = [self.tensor(tensor) for tensor in (inputs, hidden, *biases) if tensor]
        node = self.add(ops.Recurrent(cell), node, *operands)
        return self.add(ops.Linear(), node, self.tensor(projection)) if projection else node
