"""Ranges of bytes in input files, stored or deflated, read by position from any thread."""

from __future__ import annotations

import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from initaudit.errors import ReadError
from initaudit.formats.limits import MIB, Limit

#: Fills a writable buffer of bytes from a position, completely.
ReadInto = Callable[[Any, int], None]


class Span:
    """``size`` bytes of a file, from ``offset``. No descriptor is held between reads."""

    __slots__ = ("archive", "file", "offset", "size")

    #: The most bytes that a jump to a position can cost.
    seek_cost = 0

    def __init__(self, file: InputFile, offset: int, size: int) -> None:
        self.file = file
        self.offset = offset
        self.size = size
        #: The zip archive that this is (part of) a member of, and whose checksums cover it.
        self.archive: Span | None = None

    def require(self, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > self.size:
            raise self.file.error("is truncated or corrupt: it claims more data than it holds")

    def part(self, start: int, size: int) -> Span:
        """A range within this one, which must not be deflated."""
        self.require(start, size)
        part = Span(self.file, self.offset + start, size)
        part.archive = self.archive
        return part

    @contextmanager
    def open(self) -> Iterator[ReadInto]:
        """A reader with a descriptor of its own, for one thread."""
        with self.file.stream() as stream:
            yield lambda buffer, position: read_exactly(stream, buffer, self.offset + position)

    def read(self, start: int, size: int) -> bytes:
        self.require(start, size)
        buffer = bytearray(size)
        with self.open() as read_into:
            read_into(buffer, start)
        return bytes(buffer)

    def read_all(self, limit: Limit) -> bytes:
        limit.check(self.size, self.file.path)
        return self.read(0, self.size)

    def blocks(self) -> Iterator[memoryview]:
        """All bytes, a block at a time. Each is valid until the next."""
        buffer = memoryview(bytearray(min(self.size, MIB)))
        with self.open() as read_into:
            for start in range(0, self.size, MIB):
                block = buffer[: self.size - start]
                read_into(block, start)
                yield block


class InputFile(Span):
    """A whole file. Reading fails once it is no longer the file that was first seen."""

    __slots__ = ("_version", "inode", "path")

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise self.error("does not exist") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise self.error("is not a regular file")
        self._version = _version(status)
        self.inode = status.st_dev, status.st_ino
        super().__init__(self, 0, status.st_size)

    def error(self, predicate: str) -> ReadError:
        """A sentence with this file as its subject."""
        return ReadError(f"{self.path} {predicate}.")

    def require_unchanged(self) -> None:
        self.read(0, 0)

    @contextmanager
    def stream(self) -> Iterator[FileIO]:
        """The open file. An ``OSError`` in the block is taken for a failure to read it."""
        try:
            with FileIO(self.path) as stream:
                if _version(os.fstat(stream.fileno())) != self._version:
                    raise self.error("changed while it was being read")
                yield stream
        except EOFError:
            raise self.error("shrank while it was being read") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None


def total_size(files: Iterable[InputFile]) -> int:
    """Their bytes on disk. A file counts once, under however many names or links it comes."""
    return sum({file.inode: file.size for file in files}.values())


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_exactly(stream: Any, buffer: Any, position: int) -> None:
    stream.seek(position)
    done = stream.readinto(buffer)
    while done < len(buffer):
        count = stream.readinto(memoryview(buffer)[done:])
        if not count:
            raise EOFError
        done += count


class DeflatedSpan(Span):
    """Bytes that are stored as a raw deflate stream, and inflated as they are read."""

    __slots__ = ("bookmarks", "packed", "seek_cost")

    def __init__(self, packed: Span, size: int) -> None:
        super().__init__(packed.file, packed.offset, size)
        self.packed = packed
        self.seek_cost = max(4 * MIB, size // 64)
        #: The inflater (40 KiB) and the packed bytes it has used, at multiples of ``seek_cost``.
        self.bookmarks: dict[int, tuple[Any, int]] = {}

    @contextmanager
    def open(self) -> Iterator[ReadInto]:
        with self.packed.open() as read_packed:
            yield _Inflater(self, read_packed).read_into


class _Inflater:
    """One reader's place in a deflate stream."""

    def __init__(self, span: DeflatedSpan, read_packed: ReadInto) -> None:
        self._span = span
        self._read_packed = read_packed
        self._resume(0)

    def _resume(self, mark: int) -> None:
        state, self._used = self._span.bookmarks.get(mark, (None, 0))
        self._state = state.copy() if state else zlib.decompressobj(-zlib.MAX_WBITS)
        self._position = mark

    def _inflate(self, most: int) -> bytes:
        span = self._span
        most = min(most, MIB, span.seek_cost - self._position % span.seek_cost)
        packed = bytearray(min(most + 64, 1 << 16, span.packed.size - self._used))
        self._read_packed(packed, self._used)
        try:
            data = self._state.decompress(packed, most)
        except zlib.error:
            raise span.file.error("is corrupt: its compressed data do not inflate") from None
        if not data and (self._state.eof or not packed):
            raise span.file.error("is corrupt: its compressed data end early")
        self._used += len(packed) - len(self._state.unconsumed_tail)
        self._position += len(data)
        if data and self._position % span.seek_cost == 0:
            span.bookmarks[self._position] = self._state.copy(), self._used
        return data

    def read_into(self, buffer: Any, position: int) -> None:
        mark = position - position % self._span.seek_cost
        while mark and mark not in self._span.bookmarks:
            mark -= self._span.seek_cost
        if not mark <= self._position <= position:
            self._resume(mark)
        while self._position < position:
            self._inflate(position - self._position)
        rest = memoryview(buffer)
        while rest:
            data = self._inflate(len(rest))
            rest[: len(data)] = data
            rest = rest[len(data) :]
