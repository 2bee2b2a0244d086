"""One ONNX node while it is translated: its attributes and inputs, and the nodes it becomes."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from initaudit.formats.onnx.names import Origin
from initaudit.formats.onnx.tensors import Stored
from initaudit.formats.onnx.values import MAX_FOLDED, Shape, Site, Value, known_shape, known_size
from initaudit.formats.onnx.weights import Use, Weights, sample
from initaudit.formats.onnx.wire import Message
from initaudit.model import ops
from initaudit.model.dtypes import Array
from initaudit.model.graph import Emitter
from initaudit.model.ops import Op


class Translation:
    """What the calls of one file share."""

    def __init__(self, origin: Origin, opset: int) -> None:
        self.origin = origin
        self.opset = opset
        self.emitter = Emitter()
        self.weights = Weights(origin)
        self.unread: dict[str, str] = {}
        #: Torch exports each layer of a recurrent module as an op. By module: their numbers.
        self.recurrent_layers: dict[str, dict[Hashable, int]] = {}

    def skip(self, stored: Stored, reason: str) -> None:
        """Name a weight in the report as one that cannot be judged."""
        stored.floats, stored.tensor = stored.floats or stored.tensor, None
        stored.unreadable = self.unread[stored.name] = reason


class Call(Emitter):
    """An attribute of the wrong type raises ``TypeError`` or ``ValueError``."""

    def __init__(
        self,
        translation: Translation,
        node: Message,
        attrs: dict[str, Any],
        inputs: list[Value | None],
        module: str,
    ) -> None:
        super().__init__(translation.emitter, module)
        self.translation = translation
        self.node = node
        self.op_type: str = node.get("op_type", "")
        self.attrs = attrs
        self.inputs = inputs
        #: Of the first output.
        self.shape: Shape | None = None
        self._keyed: set[int] = set()

    def integer(self, name: str, default: int = 0) -> int:
        return int(self.attrs.get(name, default))

    def real(self, name: str, default: float) -> float:
        return float(self.attrs.get(name, default))

    def short(self, name: str) -> Any:
        """A list or a text that describes axes. Arithmetic on a long one could take hours."""
        if len(self.attrs[name]) > MAX_FOLDED:
            raise ValueError(f"its attribute {name} is too long")
        return self.attrs[name]

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def value(self, slot: int) -> Value:
        if slot >= len(self.inputs) or (value := self.inputs[slot]) is None:
            raise ValueError("an input is missing")
        return value

    def slots(self) -> list[int]:
        """The inputs that are given."""
        return [slot for slot, value in enumerate(self.inputs) if value is not None]

    def array(self, slot: int) -> Array | None:
        """An input's values, if they are few and known."""
        if not self.has(slot):
            return None
        value = self.value(slot)
        tensor = value.stored.tensor if value.stored else None
        if value.array is None and tensor is not None and tensor.size <= MAX_FOLDED:
            value.array = tensor.read().astype(np.float64)
        return value.array

    def integers(self, name: str, slot: int | None = None) -> tuple[int, ...] | None:
        """A list of integers that is an attribute, or since some opset an input."""
        if name in self.attrs:
            return tuple(map(int, self.short(name)))
        array = None if slot is None else self.array(slot)
        return None if array is None else tuple(map(int, array.flat))

    def scalar(self, name: str, slot: int, default: float) -> float | None:
        """Likewise one number. None if only a run would tell."""
        if not self.has(slot):
            return self.real(name, default)
        array = self.array(slot)
        return float(array.item()) if array is not None and array.size == 1 else None

    def is_parameter(self, slot: int) -> bool:
        value = self.value(slot)
        if value.stored is None or value.stored.tensor is None:
            return False
        return self.translation.weights.is_parameter(value.stored, value.name, self.op_type)

    def is_filler(self, slot: int, neutral: float) -> bool:
        """Whether a gain or shift is missing, or is only there because the op requires one."""
        if not self.has(slot):
            return True
        value, origin = self.value(slot), self.translation.origin
        if value.stored is None or value.stored.tensor is None:
            return False
        made_up = origin.from_torch and origin.is_generated(value.name)
        return made_up and bool((sample(value.stored.tensor) == neutral).all())

    def key(self, slot: int, role: str) -> str | None:
        """Enter an input in ``Model.tensors``, if it is a stored float tensor."""
        value = self.value(slot)
        if value.stored is None or value.stored.tensor is None:
            return None
        user: Hashable = self.module
        # Ops that only prepare a weight (a norm, then a division by it) share one key.
        if any(other is not None and other.dynamic for other in self.inputs):
            user = (self.module or id(value.site.node if value.site else self.node), role, slot)
        self._keyed.add(slot)
        site = value.site or Site(self.node, slot)
        owner = self.module or (self.node.get("name", "") if role.startswith("running") else "")
        source_name = f"{owner}.{role}" if owner and role else ""
        use = Use(value.stored, value.alias, [site])
        return self.translation.weights.key(use, value.name, user, source_name)

    def finish(self) -> None:
        """Note the stored operands that got no key: a repair must leave their values alone."""
        for slot, value in enumerate(self.inputs):
            if value is not None and value.stored is not None and slot not in self._keyed:
                site = value.site or Site(self.node, slot)
                value.stored.other_uses[id(site.node), site.slot] = site

    def data(self, slot: int, role: str = "") -> int:
        """Our node for an input. A ``role`` says that whatever is stored there is a parameter."""
        value = self.value(slot)
        if (role or self.is_parameter(slot)) and (key := self.key(slot, role)) is not None:
            return self.stored(key, value.shape)
        if value.node is None:
            value.node = self._constant(value)
        return value.node

    def _constant(self, value: Value) -> int:
        stored = value.stored
        if stored is not None and stored.unreadable:
            return self.add(ops.Opaque(f"{stored.name} ({stored.unreadable})"))
        values = sample(stored.tensor) if stored and stored.tensor else value.array
        constant = ops.Constant() if values is None else ops.Constant.of(values)
        return self.add(constant, shape=known_shape(value.shape))

    def emit(self, op: Op, *inputs: int) -> int:
        """Add a node that has this call's output shape."""
        return self.add(op, *inputs, shape=known_shape(self.shape))

    def biased(self, node: int, slot: int) -> int:
        return self.affine(node, None, self.data(slot, "bias") if self.has(slot) else None)

    def norm(self, node: int, kind: ops.NormKind, size: int | None, gain: int, shift: int) -> int:
        """A norm with the gain and the shift of these slots."""
        node = self.emit(ops.Norm(kind, self.real("epsilon", 1e-5), size), node)
        node = self.affine(node, None if self.is_filler(gain, 1) else self.data(gain, "weight"))
        return node if self.is_filler(shift, 0) else self.biased(node, shift)

    def length(self, slot: int, axis: int) -> int | None:
        """An input's length along one axis, if that is known."""
        shape = self.value(slot).shape
        return known_size((shape[axis],)) if shape and -len(shape) <= axis < len(shape) else None

    def size(self, axes: slice) -> int | None:
        """The first input's values along these axes, if their number is known."""
        shape = self.value(0).shape
        return None if shape is None else known_size(shape[axes])
