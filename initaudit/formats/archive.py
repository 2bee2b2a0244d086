"""The index of a zip archive: where each member's bytes and checksums lie.

``zipfile`` cannot bound a directory, does not say where data start, and rejects the zero
checksums that torch may write. The layout is that of PKWARE's APPNOTE.TXT, section 4.3.
"""

import struct
from typing import NamedTuple

from initaudit.formats import limits
from initaudit.formats.source import DeflatedSpan, ReadInto, Span

LOCAL_MAGIC, DESCRIPTOR_MAGIC = b"PK\3\4", b"PK\7\x08"
END = struct.Struct("<4s8xIIH")
END64_LOCATOR = struct.Struct("<4s4xQ4x")
END64 = struct.Struct("<4s36xQQ")
ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
LOCAL = struct.Struct("<4s22xHH")
STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR = 1, 8
IN_ZIP64 = 0xFFFFFFFF


class Member(NamedTuple):
    """One member. ``header`` and ``entry`` are offsets in the file that holds the archive."""

    data: Span
    crc: int
    flags: int
    header: int
    entry: int


class Archive:
    """A zip archive that fills a span. ``members`` is keyed by full name, in stored order."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.members: dict[str, Member] = {}
        try:
            start, size = self._find_directory()
            directory = span.part(start, size).read_all(limits.HEADER_BYTES)
            with span.open() as read_into:
                at = 0
                while at < size:
                    at = self._add_member(directory, start, at, read_into)
                    limits.TENSORS.check(len(self.members), span.file.path)
        except struct.error:
            raise span.file.error("is corrupt: its zip directory is damaged") from None

    def root_of(self, name: str) -> str | None:
        """The top folder, with its slash, that holds a member of this name. Torch's varies."""
        for full in self.members:
            root, slash, rest = full.partition("/")
            if rest == name:
                return root + slash
        return None

    def __getitem__(self, name: str) -> Span:
        if name not in self.members:
            raise self.span.file.error(f"is corrupt: its member {name[:200]!r} is missing")
        return self.members[name].data

    def _find_directory(self) -> tuple[int, int]:
        span = self.span
        for reach in (128, 128 + 0xFFFF):  # a comment may follow the end record
            tail = span.read(max(0, span.size - reach), min(span.size, reach))
            at = tail.rfind(b"PK\5\6", 0, len(tail) - END.size + 4)
            if at >= END64_LOCATOR.size:
                break
        else:
            raise span.file.error("is truncated: it starts as a zip archive but has no directory")
        _, size, start, _ = END.unpack_from(tail, at)
        magic, end64 = END64_LOCATOR.unpack_from(tail, at - END64_LOCATOR.size)
        if magic == b"PK\6\7":
            _, size, start = END64.unpack(span.read(end64, END64.size))
        return start, size

    def _add_member(self, directory: bytes, start: int, at: int, read_into: ReadInto) -> int:
        """Index the directory's entry at ``at``, and return the place of the next."""
        span = self.span
        magic, flags, method, crc, packed, size, name_size, extra_size, comment_size, header = (
            ENTRY.unpack_from(directory, at)
        )
        extra = at + ENTRY.size + name_size
        name = directory[at + ENTRY.size : extra].decode(errors="surrogateescape")
        if IN_ZIP64 in (size, packed, header):
            size, packed, header = _widen(
                directory[extra : extra + extra_size], size, packed, header
            )
        span.require(header, LOCAL.size)
        local = bytearray(LOCAL.size)
        read_into(local, header)
        local_magic, *skipped = LOCAL.unpack(local)
        if (magic, local_magic) != (b"PK\1\2", LOCAL_MAGIC) or name in self.members:
            raise span.file.error("is corrupt: its zip directory is damaged")
        if flags & ENCRYPTED or method not in (STORED, DEFLATED):
            raise span.file.error("is a zip archive that is encrypted, or packed but not deflated")
        data = span.part(header + LOCAL.size + sum(skipped), packed)
        if method == DEFLATED:
            data = DeflatedSpan(data, size)
        data.archive = span
        self.members[name] = Member(
            data, crc, flags, span.offset + header, span.offset + start + at
        )
        return int(extra + extra_size + comment_size)


def _widen(extra: bytes, *fields: int) -> list[int]:
    """The fields, with each that overflowed taken from the zip64 extra field."""
    at = 0
    while (head := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + head[1]
    wide = iter(struct.unpack_from(f"<{fields.count(IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if field == IN_ZIP64 else field for field in fields]
