"""All that is known of one piece of memory. It lasts as long as the memory does."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Hashable, MutableMapping
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from initaudit.model.record import Provenance, Unmatched
from initaudit.probe.recording.regions import Holes, Region
from initaudit.probe.recording.sites import Site

#: Values in the sample that stands for a distribution.
SAMPLE = 4096
#: A training loop inside a recording must not grow a history without bound.
MOST_WRITES = 64
MOST_PATCHES = 4096
#: Bytes at either end of a storage that show whether something wrote to it unseen.
SEAL = 16

#: For each parameter, the history of the memory that it was registered with.
FIRST_MEMORY: MutableMapping[torch.Tensor, History] = WeakIdKeyDictionary()
_HISTORIES: weakref.WeakKeyDictionary[torch.UntypedStorage, History] = weakref.WeakKeyDictionary()


class Content(NamedTuple):
    """What a region holds."""

    provenance: Provenance
    #: Values of the same distribution, or one value for a constant. None if it is not known.
    sample: torch.Tensor | None = None
    #: The kind of draw and the state of its generator.
    state: Hashable | None = None
    orthogonal: bool = False
    #: Tells a copy of a draw from another draw out of the same state.
    draw: object = None


UNWRITTEN, COMPUTED, LOADED = (
    Content(kind) for kind in (Provenance.UNWRITTEN, Provenance.COMPUTED, Provenance.LOADED)
)


class Write(NamedTuple):
    site: Site
    content: Content
    #: None for the whole storage.
    region: Region | None = None
    #: The old values took no part in it.
    replaces: bool = True
    in_place: bool = True
    #: It only gave a constructor something to make a parameter of.
    placeholder: bool = False


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    if not plain or special or torch.nn.parameter.is_lazy(tensor):
        return None
    return tensor.untyped_storage() if torch._C._has_storage(tensor) and tensor.numel() else None


def history_of(tensor: torch.Tensor) -> History | None:
    storage = storage_of(tensor) if _HISTORIES else None
    return None if storage is None else _HISTORIES.get(storage)


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _ends(storage: torch.UntypedStorage) -> bytes:
    size, device = storage.nbytes(), storage.device.type
    count = min(SEAL, size)
    if device == "cpu":  # ten times quicker than through tensors
        start = storage.data_ptr()
        return ctypes.string_at(start, count) + ctypes.string_at(start + size - count, count)
    if device == "meta":
        return b""
    return bytes(_bytes(storage)[:count].tolist() + _bytes(storage)[size - count :].tolist())


def _mark(storage: torch.UntypedStorage) -> None:
    count = min(SEAL, storage.nbytes())
    if storage.device.type == "cpu":
        ctypes.memset(storage.data_ptr() + storage.nbytes() - count, 0, count)
        ctypes.memmove(storage.data_ptr(), b"\1".ljust(count, b"\0"), count)
    else:
        marked = _bytes(storage)
        marked[:count], marked[-count:], marked[0] = 0, 0, 1


class History:
    """Making one registers it for the tensor's storage."""

    def __init__(self, tensor: torch.Tensor, born: tuple[Site, ...] = ()) -> None:
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self.itemsize, self.born = tensor.itemsize, born
        self.size = storage.nbytes() // self.itemsize
        self.content = COMPUTED
        #: What later writes put into parts of it.
        self.patches: list[tuple[Region, Content]] = []
        self.writes: list[Write] = []
        self.holes: Holes | None = None
        #: It was computed from these, and these were computed from it and then written to.
        self.sources: tuple[History, ...] = ()
        self.temporaries: list[History] = []
        self.read = self.registered = self.is_clone = False
        #: The last load that should have filled it, and did not.
        self.missed: Unmatched | None = None
        #: Its memory holds no values, and is never touched.
        self.hollow = False
        #: Something changed it unseen.
        self.tampered = False
        self._seal = b""
        _HISTORIES[storage] = self

    def region(self, view: torch.Tensor) -> Region | None:
        """None if the view covers all of it, or sees it as another type."""
        if view.itemsize != self.itemsize or (view.numel() == self.size and view.is_contiguous()):
            return None
        region = Region.of(view)
        return None if region.size >= self.size else region

    def allocate(self) -> None:
        """Leftover memory may hold anything, so its ends get a value that no init would leave."""
        self.content, self.holes, storage = UNWRITTEN, Holes(self.size), self.storage()
        if storage is not None and not self.hollow and storage.device.type != "meta":
            _mark(storage)
        self.seal()

    def seal(self) -> None:
        storage = self.storage()
        self._seal = b"" if storage is None or self.hollow else _ends(storage)

    def verify(self) -> None:
        """Forget what it held if NumPy, a kernel or code after the recording has changed it."""
        storage = self.storage()
        if storage is not None and not self.hollow and _ends(storage) != self._seal:
            self.content, self.patches, self.holes, self.writes = COMPUTED, [], None, []
            self.temporaries, self.tampered = [], True
            self.seal()

    def add(self, write: Write) -> None:
        self.writes = [*self.writes[-MOST_WRITES:], write]
        if write.region is None:
            self.content, self.patches = write.content, []
        elif len(self.patches) < MOST_PATCHES:
            self.patches.append((write.region, write.content))
        if write.replaces and write.region is None:
            self.holes, self.tampered = None, False
        elif write.replaces and write.region and self.holes:
            self.holes.fill(write.region)
        self.read = False

    def inherit(self, source: History) -> None:
        """Become an exact copy."""
        self.content, self.patches = source.content, [*source.patches]
        self.writes, self.temporaries = [*source.writes], [*source.temporaries]
        self.holes, self.tampered = source.holes and source.holes.copy(), source.tampered
        self.born, self.missed = source.born or self.born, source.missed

    def content_at(self, region: Region | None) -> Content:
        """A mixture, where several writes share the region."""
        if region and region.offset and self.content.state:  # another stretch of the same draw
            whole = self.content._replace(state=(self.content.state, region.offset))
        else:
            whole = self.content
        region = region or Region(0, (self.size,), (1,))
        patches = [patch for patch in self.patches if patch[0].may_overlap(region)]
        if not patches:
            return whole
        if patches[-1][0] == region:
            return patches[-1][1]
        positions = region.positions(SAMPLE)
        owners = torch.zeros_like(positions)
        for number, (area, _) in enumerate(patches, 1):
            owners[area.holds(positions)] = number
        contents = [whole, *(content for _, content in patches)]
        return mixture([(contents[n], owners == n) for n in owners.unique().tolist()])  # type: ignore[no-untyped-call]


def joint_provenance(contents: list[Content]) -> Provenance:
    kinds = {content.provenance for content in contents} - {Provenance.UNWRITTEN}
    if len(kinds) > 1:
        return Provenance.COMPUTED
    return kinds.pop() if kinds else Provenance.UNWRITTEN


def mixture(parts: list[tuple[Content, torch.Tensor]]) -> Content:
    """Each content with the places of the sample that it fills."""
    largest = max(parts, key=lambda part: int(part[1].sum()))[0]
    if len(parts) == 1:
        return largest
    provenance = joint_provenance([content for content, _ in parts])
    sample = torch.zeros(SAMPLE, device="cpu")
    for content, places in parts:
        if content.sample is None:
            return Content(provenance)
        sample = torch.where(places, content.sample.float(), sample)
    return Content(provenance, sample, largest.state, draw=largest.draw)
