"""A ``TensorProto`` as a lazy tensor: raw, typed or external data, in any float type."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from initaudit.formats import limits
from initaudit.formats.onnx import schema
from initaudit.formats.onnx.values import MAX_FOLDED, Shape, Site
from initaudit.formats.onnx.wire import Field, Message, Reader, decode_varints
from initaudit.formats.side_files import side_file
from initaudit.formats.source import InputFile, Span
from initaudit.formats.stored import StoredTensor, checked_shape
from initaudit.model.dtypes import Array, DType, decode
from initaudit.model.tensor import ArrayTensor, Tensor

DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
_VARINT_BLOCK = 1 << 17


@dataclasses.dataclass(eq=False, slots=True)
class Stored:
    """An initializer, or the result of a ``Constant`` or ``ConstantOfShape`` node."""

    name: str
    shape: Shape
    proto: Message | None = None
    #: The node that yields it, unless it is an initializer.
    node: Message | None = None
    tensor: Tensor | None = None
    #: The values of a small integer tensor.
    array: Array | None = None
    #: The floats of a complex or sparse tensor.
    floats: Tensor | None = None
    #: Why it cannot be judged, if it looks like a weight.
    unreadable: str = ""
    #: Its keys in ``Model.tensors``.
    keys: list[str] = dataclasses.field(default_factory=list)
    #: The operands that it is without being a parameter there, by node and slot.
    other_uses: dict[tuple[int, int], Site] = dataclasses.field(default_factory=dict)


class VarintTensor(Tensor):
    """Floats of 8 or 16 bits in ``int32_data``, where each bit pattern is one varint."""

    def __init__(self, span: Span, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype, (span.file.path, span.offset))
        self._span = span

    def _blocks(self, skip: int) -> Iterator[Array]:
        position = 0
        while size := min(_VARINT_BLOCK, self._span.size - position):
            raw = np.frombuffer(self._span.read(position, size), np.uint8)
            ends = np.flatnonzero(raw < 128)
            if not len(ends):
                return
            position += int(ends[-1]) + 1
            if skip < len(ends):
                bits = decode_varints(raw.tobytes())[skip:].astype(f"<u{self.dtype.itemsize}")
                yield decode(bits.view(np.uint8), self.dtype)
            skip = max(0, skip - len(ends))

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        blocks, ready = self._blocks(start), np.empty(0, np.float32)
        for first in range(start, stop, size):
            count, parts = min(size, stop - first), [ready]
            while sum(map(len, parts)) < count:
                if (block := next(blocks, None)) is None:
                    raise self._span.file.error("is corrupt: it claims more data than it holds")
                parts.append(block)
            ready = np.concatenate(parts)
            yield ready[:count]
            ready = ready[count:]


class Storage:
    """Finds the bytes of tensors, in the model's file or in the external files that it names."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.file = reader.file
        self.side_files: dict[str, InputFile] = {}
        #: Every tensor with external data, by where its message starts, and that file's name.
        self.external: dict[int, tuple[Message, str]] = {}

    def load(self, name: str, proto: Message) -> Stored:
        """Check that a tensor's data are there, and read them only if they are a few integers."""
        shape = checked_shape(proto.get("dims", []), self.file.path)
        limits.ELEMENTS.check(math.prod(filter(None, shape)), self.file.path)
        stored, code = Stored(name, shape, proto), proto.get("data_type", 0)
        span = self._bytes(proto)
        if code in schema.COMPLEX_TYPES:
            stored.floats = self._floats(proto, span, (*shape, 2), schema.COMPLEX_TYPES[code])
        if "segment" in proto:
            stored.unreadable = "split into segments"
        elif code in schema.FLOAT_TYPES:
            stored.tensor = self._floats(proto, span, shape, schema.FLOAT_TYPES[code])
        elif code in schema.UNREADABLE_TYPES and len(shape) > 1:
            stored.unreadable = schema.UNREADABLE_TYPES[code]
        elif code not in (*schema.UNREADABLE_TYPES, *schema.INTEGER_TYPES, schema.STRING):
            stored.unreadable = f"of the unknown data type {code}"
        elif code in schema.INTEGER_TYPES and math.prod(shape) <= MAX_FOLDED:
            stored.array = self._integers(proto, span, shape, schema.INTEGER_TYPES[code])
        return stored

    def _bytes(self, proto: Message) -> Span | None:
        """The tensor's raw data, if it has any."""
        if proto.get("data_location") != schema.EXTERNAL:
            return self._span(proto["raw_data"]) if "raw_data" in proto else None
        entries = {e.get("key"): e.get("value", "") for e in proto.get("external_data", ())}
        location = entries.get("location", "")
        if location not in self.side_files:
            self.side_files[location] = side_file(self.file.path, location)
        file = self.side_files[location]
        self.external[proto["place"].first] = proto, location
        try:
            offset = int(entries.get("offset") or 0)
            return file.part(offset, int(entries.get("length") or 0) or file.size - offset)
        except ValueError:
            raise self.file.error("is corrupt: an external offset or length is no number") from None

    def _span(self, field: Field) -> Span:
        return self.file.part(field.start, field.stop - field.start)

    def _joined(self, fields: list[Field]) -> bytes:
        limits.HEADER_BYTES.check(sum(f.stop - f.start for f in fields), self.file.path)
        return b"".join(self._reader.read(field.start, field.stop) for field in fields)

    def _floats(self, proto: Message, span: Span | None, shape: Shape, dtype: DType) -> Tensor:
        typed = {8: "double_data", 4: "float_data"}.get(dtype.itemsize, "int32_data")
        fields = proto.get(typed, [])
        if span is None and len(fields) == 1:
            span = self._span(fields[0])
            if dtype.itemsize < 4:
                span.require(0, math.prod(shape))
                return VarintTensor(span, shape, dtype)
        if span is not None:
            return StoredTensor(span, shape, dtype)
        # Protobuf allows a packed field to come in pieces, or value by value.
        data = self._joined(fields)
        if dtype.itemsize < 4:
            data = decode_varints(data).astype(f"<u{dtype.itemsize}").tobytes()
        raw = self._fitted(np.frombuffer(data, np.uint8), math.prod(shape) * dtype.itemsize)
        return ArrayTensor(decode(raw, dtype).reshape(shape), dtype)

    def _integers(self, proto: Message, span: Span | None, shape: Shape, kind: str) -> Array:
        size = math.prod(shape)
        if span is None:
            fields = [field for name in DATA_FIELDS[3:] for field in proto.get(name, ())]
            values = self._fitted(decode_varints(self._joined(fields)), size)
        else:
            count = size * np.dtype(kind).itemsize
            span.require(0, count)
            inside = span.file is self.file
            data = self._reader.read(span.offset, span.offset + count) if inside else None
            values = np.frombuffer(span.read(0, count) if data is None else data, kind)
        return values.astype(np.float64).reshape(shape)

    def _fitted(self, values: Array, size: int) -> Array:
        if len(values) != size:
            raise self.file.error("is corrupt: a tensor's data do not fit its shape")
        return values
