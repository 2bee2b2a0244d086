"""Copies a protobuf file with a few fields changed, streaming everything else as it is."""

from bisect import bisect_left
from collections import defaultdict
from typing import BinaryIO, NamedTuple

from initaudit.formats.onnx.wire import SIZED, Field, Reader, encode_varint
from initaudit.model.dtypes import DType, encode
from initaudit.model.tensor import Tensor


class Payload(NamedTuple):
    """A tensor's bytes, made only as they are written."""

    values: Tensor
    dtype: DType

    @property
    def length(self) -> int:
        return self.values.size * self.dtype.itemsize

    def write(self, output: BinaryIO) -> None:
        for chunk in self.values.chunks(0, self.values.size, self.values.chunk_size):
            output.write(encode(self.values.to_host(chunk), self.dtype).data)


#: New bytes, a range of the original file, or values.
Pieces = list[bytes | range | Payload]


def total_length(pieces: Pieces) -> int:
    return sum(piece.length if isinstance(piece, Payload) else len(piece) for piece in pieces)


def sized(number: int, content: str | Pieces) -> Pieces:
    """A field that holds text, bytes or a message."""
    pieces: Pieces = [content.encode()] if isinstance(content, str) else content
    return [encode_varint(number << 3 | SIZED) + encode_varint(total_length(pieces)), *pieces]


def integer(number: int, value: int) -> Pieces:
    return [encode_varint(number << 3) + encode_varint(value)]


class Splice:
    """Edits, by where their field starts. The lengths of the messages around them follow."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.instead: dict[int, Pieces] = {}
        self.after: dict[int, Pieces] = defaultdict(list)

    def fields(self, message: Field, number: int) -> list[int]:
        """Where each field of this number starts, within a message."""
        found = self._reader.fields(message.start, message.stop)
        return [first for tag, first, *_ in found if tag >> 3 == number]

    def number_at(self, field: Field) -> int:
        """A field's number. A node has one in a graph, and another in a function."""
        return next(self._reader.fields(field.first, field.stop))[0] >> 3

    def pieces(self) -> Pieces:
        """The whole new file."""
        return self._edited(0, self._reader.file.size, sorted({*self.instead, *self.after}))

    def _edited(self, start: int, stop: int, edits: list[int]) -> Pieces:
        pieces: Pieces = []
        copied = start
        for tag, first, inside, end, _ in self._reader.fields(start, stop):
            within = edits[bisect_left(edits, first) : bisect_left(edits, end)]
            if not within:
                continue
            pieces.append(range(copied, first))
            if first in self.instead:
                pieces += self.instead[first]
            elif within == [first]:
                pieces.append(range(first, end))
            else:
                pieces += sized(tag >> 3, self._edited(inside, end, within))
            pieces += self.after.get(first, ())
            copied = end
        return [*pieces, range(copied, stop)]
