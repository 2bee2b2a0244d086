"""Writes a copy of an ONNX model with some weights replaced."""

import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from initaudit.errors import InitauditError
from initaudit.formats.onnx.reader import Parsed, parse
from initaudit.formats.onnx.schema import FLOAT_TYPES, field_number
from initaudit.formats.onnx.splice import Payload, Pieces, Splice, integer, sized, total_length
from initaudit.formats.onnx.tensors import DATA_FIELDS, Stored
from initaudit.formats.onnx.values import Site
from initaudit.formats.onnx.wire import Message, Reader
from initaudit.formats.output import copy_input, staged
from initaudit.formats.stored import StoredTensor, stored_parts
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor

_TYPE_CODES = {dtype: code for code, dtype in FLOAT_TYPES.items()}
_TENSOR_ATTRIBUTE = 4
#: The protobuf library parses no more than this.
_LARGEST_FILE = (1 << 31) - 1
#: The format asks for offsets that can be mapped.
_PAGE = 4096


def _message(kind: str, **fields: int | str | Pieces | tuple[int, ...]) -> Pieces:
    pieces: Pieces = []
    for name, content in fields.items():
        number = field_number(kind, name)
        for item in content if isinstance(content, tuple) else (content,):
            pieces += integer(number, item) if isinstance(item, int) else sized(number, item)
    return pieces


def _entry(key: str, value: object) -> Pieces:
    entry = _message("StringStringEntryProto", key=key, value=str(value))
    return _message("TensorProto", external_data=entry)


def write(model: Model, replacements: Mapping[str, Tensor], destination: Path) -> None:
    """Write the copy and its data files, all or none."""
    for source in {part.span.file for part in stored_parts(model.tensors.values())}:
        source.require_unchanged()
    parsed = parse(model.path)
    file = parsed.walk.storage.file
    with staged(destination, model.files) as target:
        # Nothing is written while the input is open, or a full disk would be blamed on it.
        with file.stream() as stream:
            splice = Splice(Reader(file, stream))
            copy = _Copy(parsed, splice, target)
            for stored in {parsed.walk.shared.weights.uses[key].stored: 0 for key in replacements}:
                copy.replace(stored, replacements)
            pieces = splice.pieces()
        if total_length(pieces) > max(_LARGEST_FILE, file.size):
            raise InitauditError(f"{destination} would exceed ONNX's 2 GiB: use external data.")
        copy.write_data()
        with target.open("wb") as output:
            for piece in pieces:
                if isinstance(piece, range):
                    output.writelines(file.part(piece.start, len(piece)).blocks())
                elif isinstance(piece, Payload):
                    piece.write(output)
                else:
                    output.write(piece)
        shutil.copymode(file.path, target)


class _Copy:
    """The edits that make the copy."""

    def __init__(self, parsed: Parsed, splice: Splice, target: Path) -> None:
        self._parsed, self._splice, self._target = parsed, splice, target
        self._storage, self._weights = parsed.walk.storage, parsed.walk.shared.weights
        self._holders = Counter(s.tensor.identity for s in parsed.walk.stored if s.tensor)
        sides = self._storage.side_files
        self._names = {
            location: f"{target.name}{f'.{number}' if number else ''}.data"
            for number, location in enumerate(sides)
        }
        self._ends = {location: side.size for location, side in sides.items()}
        #: What goes into the copies of the data files: (location, offset, values).
        self._data: list[tuple[str, int, Payload]] = []
        for proto, location in self._storage.external.values():
            for entry in proto["external_data"]:
                if entry.get("key") == "location":
                    splice.instead[entry["place"].first] = _entry("location", self._names[location])
                elif entry.get("key") == "checksum":  # of the whole file, so no longer true
                    splice.instead[entry["place"].first] = []

    def replace(self, stored: Stored, replacements: Mapping[str, Tensor]) -> None:
        assert stored.tensor is not None
        values = {key: replacements.get(key, stored.tensor) for key in stored.keys}
        kept = values.get(stored.name, values[stored.keys[0]])
        if not stored.other_uses and all(tensor is kept for tensor in values.values()):
            self._overwrite(stored, kept)
            return
        if values.get(stored.name, stored.tensor) is not stored.tensor:
            self._overwrite(stored, values[stored.name])
        claimed: dict[tuple[int, int], str] = {}
        for key, tensor in values.items():
            use = self._weights.uses[key]
            if any(claimed.setdefault((id(s.node), s.slot), key) != key for s in use.sites):
                raise self._inseparable(key)
            if key != stored.name:
                self._add(stored, key, tensor, [] if use.alias else use.sites)
                if use.alias:
                    self._splice.instead[use.alias["place"].first] = []
        if claimed.keys() & stored.other_uses.keys():
            raise self._inseparable(stored.name)
        if stored.other_uses:
            name = self._weights.fresh_name(stored.name)
            self._add(stored, name, stored.tensor, list(stored.other_uses.values()))

    def _inseparable(self, key: str) -> InitauditError:
        return InitauditError(
            f"{self._parsed.model.path} shares {key!r} inside a function or a branch, "
            "so it cannot be changed on its own."
        )

    def _add(self, stored: Stored, name: str, values: Tensor, sites: list[Site]) -> None:
        """Store values of their own beside the shared ones, and lead these uses to them."""
        holder = stored.node or stored.proto
        assert holder is not None
        added = self._splice.after[holder["place"].first]
        added += self._definition(stored, name, values)
        if stored.node is None and self._parsed.proto.get("ir_version", 4) < 4:
            # Until version 4 of the format, every initializer had to be an input too.
            dims = [_message("TensorShapeProto.Dimension", dim_value=n) for n in stored.shape]
            shape = [piece for dim in dims for piece in _message("TensorShapeProto", dim=dim)]
            kind = _message("TypeProto.Tensor", elem_type=holder["data_type"], shape=shape)
            info = _message(
                "ValueInfoProto", name=name, type=_message("TypeProto", tensor_type=kind)
            )
            added += _message("GraphProto", input=info)
        for node, slot in sites:
            if not node:
                raise self._inseparable(name)
            first = self._splice.fields(node["place"], field_number("NodeProto", "input"))[slot]
            self._splice.instead[first] = _message("NodeProto", input=name)

    def _location(self, proto: Message | None) -> str | None:
        external = self._storage.external.get(proto["place"].first) if proto else None
        return external[1] if external else None

    def _definition(self, stored: Stored, name: str, values: Tensor) -> Pieces:
        """An initializer or a ``Constant`` node, stored as the original is."""
        assert stored.tensor is not None
        payload = Payload(values, stored.tensor.dtype)
        code = _TYPE_CODES[payload.dtype]
        tensor = _message("TensorProto", dims=stored.shape, data_type=code, name=name)
        if (location := self._location(stored.proto)) is None:
            tensor += _message("TensorProto", raw_data=[payload])
        else:
            offset = self._ends[location] + -self._ends[location] % _PAGE
            self._ends[location] = offset + payload.length
            self._data.append((location, offset, payload))
            tensor += _entry("location", self._names[location]) + _entry("offset", offset)
            tensor += _entry("length", payload.length) + _message("TensorProto", data_location=1)
        if stored.node is None:
            return _message("GraphProto", initializer=tensor)
        value = _message("AttributeProto", name="value", t=tensor, type=_TENSOR_ATTRIBUTE)
        node = _message("NodeProto", output=name, op_type="Constant", attribute=value)
        return sized(self._splice.number_at(stored.node["place"]), node)

    def _overwrite(self, stored: Stored, values: Tensor) -> None:
        proto, tensor = stored.proto, stored.tensor
        assert tensor is not None
        payload, location = Payload(values, tensor.dtype), self._location(proto)
        if proto is None or (location is not None and self._holders[tensor.identity] > 1):
            holder = stored.node or proto
            assert holder is not None
            self._splice.instead[holder["place"].first] = self._definition(
                stored, stored.name, values
            )
        elif location is not None:
            assert isinstance(tensor, StoredTensor)
            self._data.append((location, tensor.span.offset, payload))
        elif payload.length:
            numbers = [field_number("TensorProto", name) for name in DATA_FIELDS if name in proto]
            places = [
                at for number in numbers for at in self._splice.fields(proto["place"], number)
            ]
            self._splice.instead.update({first: [] for first in places})
            self._splice.instead[places[0]] = _message("TensorProto", raw_data=[payload])

    def write_data(self) -> None:
        for location, side in self._storage.side_files.items():
            copy_input(side, self._target.with_name(self._names[location]))
        for location, offset, payload in self._data:
            with self._target.with_name(self._names[location]).open("r+b") as output:
                output.seek(offset)
                payload.write(output)
        for location, side in self._storage.side_files.items():
            shutil.copymode(side.path, self._target.with_name(self._names[location]))
