"""Which stored values are parameters, and the key that each use of one gets."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from initaudit.formats.onnx.names import Origin
from initaudit.formats.onnx.tensors import Stored
from initaudit.formats.onnx.values import Site
from initaudit.formats.onnx.wire import Message
from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor

#: Enough of a constant to tell a mask, and to describe it.
SAMPLE = 1 << 16
#: Swin masks with -100, and others with -10,000 or less.
MASKED = -100.0
#: Ops that only hand a value on, whatever it holds.
_HANDING_ON = frozenset({"Transpose", "Cast", "CastLike", "Split", "ReduceL2"})


class Use(NamedTuple):
    """How the graph reaches a key's values, which is what un-sharing them has to change."""

    stored: Stored
    alias: Message | None
    sites: list[Site]


def sample(tensor: Tensor) -> Array:
    """The first values, without those that only repeat."""
    once = tensor.unexpanded()
    return once.first(SAMPLE).astype(np.float64) if once.size else np.zeros(1)


def _is_mask(values: Array, folded: bool) -> bool:
    """Masked places hold one very negative number. An exporter may fold a bias into the rest."""
    low = values <= MASKED
    if not low.any() or np.isnan(values).any() or np.ptp(values[low].clip(10 * MASKED)) > 1:
        return False
    return bool(np.abs(values[~low]).max(initial=0) <= (-MASKED / 2 if folded else 0))


class Weights:
    """The ``Model.tensors`` of one file, as it is gathered."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self.tensors: dict[str, Tensor] = {}
        self.uses: dict[str, Use] = {}
        self.source_names: dict[str, str] = {}
        #: Every name that the file uses. A made-up key must be none of them.
        self.taken: set[str] = set()
        self._keys: dict[Hashable, str] = {}
        self._serial: Counter[str] = Counter()

    def is_parameter(self, stored: Stored, name: str, op_type: str) -> bool:
        """For a use in which a plain constant could stand too: an addend, a factor, a slice."""
        assert stored.tensor is not None
        origin, varying = self._origin, sum(length > 1 for length in stored.shape)
        if origin.state.get(name):
            return True
        # Torch keeps parameters, and what it folds from them, in initializers.
        if origin.from_torch and stored.node is not None and not stored.keys:
            return False
        generated = origin.is_generated(name)
        if not varying:
            is_bias = op_type == "Add" and bool(stored.shape)
            return not generated and not origin.state and (origin.from_torch or is_bias)
        if op_type in _HANDING_ON:
            return True
        if op_type in ("Sub", "Div", "Where") and (generated or not origin.from_torch):
            return False
        if varying == 1 and stored.shape[-1:] == (stored.tensor.size,) and not generated:
            return True
        values = sample(stored.tensor)
        if _is_mask(values, generated):
            return False
        # A gain varies along one axis; a rotary table or a mask of zeros, along several.
        return varying == 1 or not generated or not (op_type == "Mul" or np.ptp(values) == 0)

    def key(self, use: Use, name: str, user: Hashable, source_name: str) -> str:
        """The key for one use. Exporters merge equal tensors, so each ``user`` gets its own."""
        stored = use.stored
        assert stored.tensor is not None
        if (key := self._keys.get((stored, name, user))) is not None:
            self.uses[key].sites.extend(use.sites)
            return key
        key = name
        if key in self.tensors:
            is_free = source_name and source_name not in self.taken
            key = source_name if is_free else self.fresh_name(name)
            use = use._replace(alias=None)
        elif self._origin.is_generated(name) or source_name.endswith(("_mean", "_var")):
            self.name_source(key, source_name)
        self._keys[stored, name, user] = key
        self.taken.add(key)
        self.tensors[key], self.uses[key] = stored.tensor, use
        stored.keys.append(key)
        return key

    def fresh_name(self, name: str) -> str:
        while True:
            self._serial[name] += 1
            if (key := f"{name}#{self._serial[name] + 1}") not in self.taken:
                return key

    def name_source(self, key: str, source_name: str) -> None:
        state = self._origin.state
        if source_name and source_name != key and (not state or source_name in state):
            self.source_names[key] = source_name

    def certain_source_names(self) -> dict[str, str]:
        """Without the guesses that came out the same for two tensors."""
        claims = Counter([*self.source_names.values(), *self.tensors])
        return {key: name for key, name in self.source_names.items() if claims[name] == 1}
