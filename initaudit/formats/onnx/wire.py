"""The protobuf wire format, read in place.

The protobuf library would copy every weight into memory and not say where in the file it lay.
Here bulk data is only ever a ``Field``, so a model's structure is read without its weights.
"""

import struct
from collections.abc import Iterator
from io import FileIO
from typing import Any, NamedTuple

import numpy as np

from initaudit.formats import limits
from initaudit.formats.onnx.schema import MESSAGES
from initaudit.formats.source import InputFile
from initaudit.model.dtypes import Array

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_WINDOW = 1 << 15
_LONGEST_HEADER = 20

Message = dict[str, Any]
#: A field's tag, the three numbers of its ``Field``, and its value if it is a varint.
Header = tuple[int, int, int, int, int]


class Field(NamedTuple):
    """Where a field lies: its tag is at ``first`` and its payload from ``start`` to ``stop``."""

    first: int
    start: int
    stop: int


def decode_varints(data: bytes) -> Array:
    """A run of whole varints, as int64."""
    raw = np.frombuffer(data, np.uint8)
    stops = np.flatnonzero(raw < 128) + 1
    lengths = np.diff(stops, prepend=0)
    values = np.zeros(len(stops), np.int64)
    for back in range(min(int(lengths.max(initial=0)), 10)):
        digits = raw.take(stops - 1 - back, mode="clip") & 127
        values = np.where(lengths > back, values << 7 | digits, values)
    return values


def encode_varint(value: int) -> bytes:
    """A number that is not negative."""
    digits = [value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])


class Reader:
    """Decodes the messages of ``schema.MESSAGES`` from an open file, through a small window."""

    def __init__(self, file: InputFile, stream: FileIO) -> None:
        self.file = file
        self._stream = stream
        self._window = b""
        self._base = 0
        self._fields = 0
        self._text = 0

    def _load(self, start: int, size: int, needed: int) -> None:
        self._stream.seek(start)
        self._base, self._window = start, self._stream.read(size)
        if len(self._window) < needed:
            raise EOFError

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for count, byte in enumerate(self._window[at : at + 10]):
            value |= (byte & 127) << 7 * count
            if byte < 128:
                return value & (1 << 64) - 1, at + count + 1
        raise self.file.error("is truncated or corrupt: a number in it has no end")

    def read(self, start: int, stop: int) -> bytes:
        """The bytes of a range."""
        if start < self._base or stop > self._base + len(self._window):
            self._load(start, max(stop - start, _WINDOW), stop - start)
        return self._window[start - self._base : stop - self._base]

    def _field(self, at: int, stop: int) -> Header:
        self._fields += 1
        if self._fields > limits.PROTOBUF_FIELDS.most:
            raise limits.PROTOBUF_FIELDS.error(self.file.path)
        here = at - self._base
        if not 0 <= here <= len(self._window) - _LONGEST_HEADER:
            self._load(at, _WINDOW, 1)
            here = 0
        window, base = self._window, self._base
        tag, after = window[here], here + 1
        if tag > 127:
            tag, after = self._varint(here)
        kind, start, value = tag & 7, base + after, 0
        if kind in (SIZED, VARINT):
            if after < len(window) and window[after] < 128:
                value, end = window[after], start + 1
            else:
                value, end = self._varint(after)
                end += base
            if kind == SIZED:
                start, end = end, end + value
        elif kind in (FIXED32, FIXED64):
            end = start + (4 if kind == FIXED32 else 8)
        else:
            raise self.file.error(f"is corrupt: byte {at:,} does not start a protobuf field")
        if end > stop or tag < 8:
            raise self.file.error(f"is truncated or corrupt: the field at byte {at:,} is cut off")
        return tag, at, start, end, value

    def fields(self, at: int, stop: int) -> Iterator[Header]:
        """The fields of a range, undecoded."""
        while at < stop:
            yield (header := self._field(at, stop))
            at = header[3]

    def decode(
        self, kind: str, place: Field, depth: int = 0, into: Message | None = None
    ) -> Message:
        """A message as a dict of the fields that it has, with its own place under "place"."""
        limits.NESTING.check(depth, self.file.path)
        schema = MESSAGES[kind]
        message = {} if into is None else into
        message["place"] = place
        self._fields += 1  # a message takes as long as another field
        value: Any
        _, stop, last = place
        while stop < last:
            tag, first, start, stop, value = self._field(stop, last)
            if (entry := schema.get(tag >> 3)) is None:
                continue
            name, form, repeated = entry
            wire_type = tag & 7
            if form == "text" and wire_type == SIZED:
                value = self._short(start, stop).decode("utf-8", "backslashreplace")
            elif form == "place":
                value = Field(first, start, stop)
            elif form == "int" and wire_type == VARINT:
                value -= value >> 63 << 64
            elif form == "float" and wire_type == FIXED32:
                (value,) = struct.unpack("<f", self.read(start, stop))
            elif wire_type != SIZED or (form in ("int", "float") and not repeated):
                raise self.file.error(f"is corrupt: the {name} of a {kind} has the wrong type")
            elif form in MESSAGES:
                # A message that is given twice is merged.
                earlier = None if repeated else message.get(name)
                value = self.decode(form, Field(first, start, stop), depth + 1, earlier)
            else:
                message.setdefault(name, []).extend(self._packed(form, start, stop))
                continue
            if not repeated:
                message[name] = value
            elif name in message:
                message[name].append(value)
            else:
                message[name] = [value]
        return message

    def _short(self, start: int, stop: int) -> bytes:
        self._text += stop - start
        if self._text > limits.TEXT_BYTES.most:
            limits.TEXT_BYTES.check(stop - start, self.file.path)
            limits.NAME_BYTES.check(self._text, self.file.path)
        return self.read(start, stop)

    def _packed(self, form: str, start: int, stop: int) -> list[Any]:
        data = self._short(start, stop)
        self._fields += len(data) // 4
        values = (
            decode_varints(data) if form == "int" else np.frombuffer(data, "<f4", len(data) // 4)
        )
        return list(values.tolist())
