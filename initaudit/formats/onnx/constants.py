"""The values that a file stores: initializers, and the nodes that hold or fill a tensor."""

import math

import numpy as np

from initaudit.formats import limits
from initaudit.formats.onnx.call import Call, Translation
from initaudit.formats.onnx.tensors import Storage, Stored
from initaudit.formats.onnx.values import MAX_FOLDED, Value, known_size
from initaudit.formats.onnx.wire import Message
from initaudit.model.tensor import ArrayTensor


class Constants:
    """Makes the stored values of one file, and lists them in ``stored``."""

    def __init__(self, storage: Storage, shared: Translation) -> None:
        self._storage, self._shared = storage, shared
        self._seen: dict[int, Value] = {}
        self.stored: list[Stored] = []

    def initializers(self, graph: Message) -> dict[str, Value | None]:
        values: dict[str, Value | None] = {}
        for proto in graph.get("initializer", ()):
            name = proto.get("name", "")
            values[name] = self._keep(self._storage.load(name, proto))
        for proto in graph.get("sparse_initializer", ()):
            name = proto.get("values", {}).get("name", "")
            values[name] = self._sparse(name, proto)
        return values

    def constant(self, call: Call) -> Value:
        """The result of a ``Constant`` node."""
        name, ((kind, content),) = call.node["output"][0], call.attrs.items()
        if kind in ("value", "sparse_value") and not isinstance(content, dict):
            raise ValueError("its value is no tensor")
        if kind == "value":
            # Each call of a function meets the same constant again.
            if (first := content["place"].first) not in self._seen:
                self._seen[first] = self._keep(self._storage.load(name, content), call.node)
            return self._seen[first]
        if kind == "sparse_value":
            return self._sparse(name, content, call.node)
        if kind.startswith("value_string"):
            return Value(integer=True)
        array = np.array(content, np.float64)
        if not np.isfinite(array).all():
            return self._keep(Stored(name, array.shape, tensor=ArrayTensor(array)), call.node)
        return Value(array.shape, integer=kind.startswith("value_int"), array=array)

    def filled(self, call: Call) -> Value:
        """The result of a ``ConstantOfShape`` node, which is never expanded."""
        name, proto = call.node["output"][0], call.attrs.get("value")
        if proto is not None and not isinstance(proto, dict):
            raise ValueError("its value is no tensor")
        fill = self._storage.load(name, proto) if proto else None
        tensor = fill.tensor if fill else ArrayTensor(np.zeros(1, np.float32))
        if fill is not None and math.prod(fill.shape) != 1:
            raise ValueError("its value is not one number")
        array = tensor.read() if tensor else fill.array if fill else None
        size = known_size(call.shape)
        if array is None:
            return Value(call.shape)
        if size is None or call.shape is None or (tensor is None and size > MAX_FOLDED):
            return Value(call.shape, integer=tensor is None, array=array.reshape(1, 1, -1))
        limits.ELEMENTS.check(math.prod(filter(None, call.shape)), self._storage.file.path)
        stored, values = Stored(name, call.shape), np.broadcast_to(array.reshape(()), call.shape)
        if tensor is None:
            stored.array = values
        else:
            stored.tensor = ArrayTensor(values, tensor.dtype)
        return self._keep(stored, call.node)

    def _keep(self, stored: Stored, node: Message | None = None) -> Value:
        stored.node = node
        self.stored.append(stored)
        limits.TENSORS.check(len(self.stored), self._storage.file.path)
        if stored.unreadable:
            self._shared.skip(stored, stored.unreadable)
        integer = stored.tensor is None and not stored.unreadable
        return Value(stored.shape, integer=integer, array=stored.array, stored=stored)

    def _sparse(self, name: str, proto: Message, node: Message | None = None) -> Value:
        parts = [self._storage.load(name, proto[x]) for x in ("values", "indices") if x in proto]
        floats = next((part.tensor for part in parts), None)
        stored = Stored(name, tuple(proto.get("dims", ())), floats=floats, unreadable="sparse")
        return self._keep(stored, node)
