"""The copy of one file in which tensors are overwritten, with its zip checksums kept right."""

import threading
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from io import BufferedRandom, FileIO
from pathlib import Path
from typing import Any

from initaudit.formats import limits
from initaudit.formats.archive import DESCRIPTOR_MAGIC, HAS_DESCRIPTOR, LOCAL, Archive, Member
from initaudit.formats.source import DeflatedSpan, InputFile, Span
from initaudit.formats.stored import StoredTensor
from initaudit.model.tensor import Tensor

#: torch starts every member at a multiple of this, so that it can be mapped into memory.
ALIGNMENT = 64
#: Where the checksum lies in a local header and in a directory entry.
LOCAL_CRC, ENTRY_CRC = 14, 16


class _Output(BufferedRandom):
    """An open copy that sums up what is written to it, and gives up when it is told to."""

    def __init__(self, path: Path, stop: threading.Event, summed: bool) -> None:
        super().__init__(FileIO(path, "r+"))
        self.crc = 0
        self._stop, self._summed = stop, summed

    def write(self, data: Any, /) -> int:
        if self._stop.is_set():
            raise InterruptedError
        if self._summed:
            self.crc = zlib.crc32(data, self.crc)
        return super().write(data)


class FileCopy:
    """Made with all the views that will change; then ``overwrite`` each, and ``finish``."""

    def __init__(self, source: InputFile, path: Path, changing: list[StoredTensor]) -> None:
        self._path = path
        self._moved: dict[int, int] = {}
        self._known_crcs: dict[tuple[int, int], int] = {}
        self._views = Counter(part.span.offset for part in changing)
        spans = {
            part.span.archive.offset: part.span.archive for part in changing if part.span.archive
        }
        archives = [Archive(span) for span in spans.values()]
        if any(part.span.seek_cost for part in changing):
            if archives[0].span.size != source.size:
                raise source.error("holds compressed chunks, which cannot be repaired")
            archives = [self._inflate(archives[0])]
        else:
            self._copy_around(source, changing)
        self._members = [member for archive in archives for member in archive.members.values()]

    def _copy_around(self, source: InputFile, changing: list[StoredTensor]) -> None:
        """Copy all but the bytes that are sure to be overwritten."""
        whole = ((part.span.offset, part.reach) for part in changing if part.contiguous)
        holes = sorted((base + reach.start, base + reach.stop) for base, reach in whole)
        with self._path.open("wb") as copy:
            done = 0
            for start, stop in [*holes, (source.size, source.size)]:
                if start > done:
                    copy.seek(done)
                    copy.writelines(source.part(done, start - done).blocks())
                done = max(done, stop)
            copy.truncate(source.size)

    def _inflate(self, archive: Archive) -> Archive:
        """Write the archive as torch would have: uncompressed and aligned."""
        import zipfile

        source = archive.span.file
        total = sum(member.data.size for member in archive.members.values())
        limits.check_claim(total, source.size, source.path)
        with self._path.open("wb") as copy, zipfile.ZipFile(copy, "w") as inflated:
            for name, member in archive.members.items():
                if not name.isprintable():
                    raise source.error("is corrupt: a member's name is not text")
                info = zipfile.ZipInfo(name)
                # The local header also gets a zip64 field of 20 bytes, and this one's own 4.
                used = copy.tell() + LOCAL.size + len(name.encode()) + 24
                padding = -used % ALIGNMENT
                info.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
                with inflated.open(info, "w", force_zip64=True) as data:
                    self._moved[member.data.offset] = copy.tell()
                    data.writelines(member.data.blocks())
        return Archive(InputFile(self._path))

    def _offset(self, span: Span) -> int:
        return self._moved.get(span.offset, span.offset)

    def overwrite(self, part: StoredTensor, values: Tensor, stop: threading.Event) -> None:
        """Safe from several threads for contiguous views."""
        span = part.span
        # Most tensors fill their member, whose checksum then needs no second pass.
        fills = part.contiguous and len(part.reach) == span.size and self._views[span.offset] == 1
        with _Output(self._path, stop, summed=fills and span.archive is not None) as copy:
            part.overwrite(copy, values, self._offset(span))
        if fills:
            self._known_crcs[self._offset(span), span.size] = copy.crc

    def reread(self, part: StoredTensor) -> StoredTensor:
        """The same view, of the copy."""
        span = InputFile(self._path).part(self._offset(part.span), part.span.size)
        return part.box((0,) * len(part.shape), part.shape, span)

    def finish(self) -> None:
        """Write the checksums of members that changed, and of those that were saved without."""
        touched = sorted(self._moved.get(offset, offset) for offset in self._views)
        written, crcs = InputFile(self._path), []
        for member in self._members:
            data = member.data
            if isinstance(data, DeflatedSpan):
                continue
            crc = self._known_crcs.get((data.offset, data.size))
            changed = bisect_left(touched, data.offset) < bisect_left(
                touched, data.offset + data.size
            )
            if crc is None and (changed or (data.size and not member.crc)):
                crc = _crc(written.part(data.offset, data.size).blocks())
            if crc is not None:
                crcs.append((member, crc))
        with self._path.open("r+b") as copy:
            for member, crc in crcs:
                for place in _crc_places(member, copy):
                    copy.seek(place)
                    copy.write(crc.to_bytes(4, "little"))


def _crc(blocks: Iterable[memoryview]) -> int:
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return crc


def _crc_places(member: Member, copy: BufferedRandom) -> tuple[int, int]:
    if not member.flags & HAS_DESCRIPTOR:
        return member.entry + ENTRY_CRC, member.header + LOCAL_CRC
    end = member.data.offset + member.data.size
    copy.seek(end)
    return member.entry + ENTRY_CRC, end + 4 * (copy.read(4) == DESCRIPTOR_MAGIC)
