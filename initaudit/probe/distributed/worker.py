"""What each rank does at the leader's request."""

import io
import pickle
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn

from initaudit.model.dtypes import Array
from initaudit.model.network import Model, Shard
from initaudit.model.tensor import Tensor
from initaudit.probe.distributed.channel import Channel
from initaudit.probe.distributed.pieces import Bounds, Piece, all_of, lengths, overlap
from initaudit.probe.live import read_module, read_state_dict
from initaudit.probe.tensors import LiveTensor, view
from initaudit.statistics.sums import Part, Partial, take

#: Each rank keeps its own, from its own batches.
RUNNING_STATISTICS = ("running_mean", "running_var")

Blocks = list[tuple[int, torch.Tensor]]


class _Trade(NamedTuple):
    """Columns to give away, and to take for a slab of whole rows."""

    slab: Piece | None
    sent: Blocks
    received: Blocks
    #: For each received block, its place in the slab.
    places: list[torch.Tensor]


def _unpack(data: bytes, pieces: Mapping[str, Piece]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Piece:
            return pieces[key]

    return Unpacker(io.BytesIO(data)).load()


class Worker:
    """Its public methods are the requests. Only ``reduce`` talks to other workers."""

    model: Model

    def __init__(self, channel: Channel, live: Any, example_inputs: Any) -> None:
        self._channel = channel
        self._live = live
        self._inputs = example_inputs
        self.pieces: dict[str, Piece] = {}
        self._backups: dict[str, Callable[[], None]] = {}
        self._trade = _Trade(None, [], [], [])

    def perform(self, method: str, arguments: bytes) -> Any:
        return getattr(self, method)(*_unpack(arguments, self.pieces))

    def survey(
        self, probe: bool, device: Any, replacements: Mapping[str, Tensor]
    ) -> dict[str, tuple[tuple[int, ...], Bounds]]:
        """Read the model; tell each tensor's shape, and the block that this rank holds.

        Every rank traces, in case the model's own code calls a collective.
        """
        if isinstance(self._live, nn.Module):
            self.model = read_module(
                self._live, self._inputs, probe, device, replacements, alone=False
            )
        else:
            self.model = read_state_dict(self._live)
        for key, tensor in self.model.tensors.items():
            if isinstance(tensor, LiveTensor):
                tensor = Piece(tensor.shape, all_of(tensor.shape), tensor.values, tensor.trainable)
            if isinstance(tensor, Piece):
                self.pieces[key] = tensor
        return {key: (piece.shape, piece.bounds) for key, piece in self.pieces.items()}

    def checksums(self, keys: list[str]) -> dict[str, int]:
        """Of those of the tensors that the ranks are meant to share."""
        ignored = {f"module.{name}" for name in getattr(self._live, "parameters_to_ignore", ())}
        if isinstance(self._live, nn.Module):
            ignored.update(name for name, _ in self._live.named_buffers(remove_duplicate=False))
        shared = (key for key in keys if not (key in ignored or key.endswith(RUNNING_STATISTICS)))
        return {key: self.pieces[key].checksum() for key in shared}

    def fetch(self, key: str, rows: Bounds, owners: list[int]) -> tuple[Bounds, Array] | None:
        piece = self.pieces[key]
        held = overlap(rows, piece.bounds) if self._channel.rank in owners else None
        return (held, view(piece.block(held)).read()) if held else None

    def backup(self, key: str) -> None:
        self._backups[key] = self.pieces[key].local.backup()

    def restore(self, key: str) -> None:
        self._backups.pop(key)()

    def overwrite(self, key: str, source: Tensor) -> None:
        self.pieces[key].overwrite(source)

    def stage(self, key: str, owners: list[Shard], slabs: list[Shard]) -> None:
        """Allocate all that trading columns for rows takes, so that no rank fails halfway."""
        piece, me = self.pieces[key], self._channel.rank
        like, mine = piece.local.values, dict(slabs).get(me)
        slab = Piece(piece.shape, mine, like.new_empty(lengths(mine))) if mine else None
        trade = self._trade = _Trade(slab, [], [], [])
        for owner, held in owners:
            for taker, rows in slabs:
                if not (block := overlap(held, rows)):
                    continue
                if slab and owner == taker == me:
                    slab.block(block).copy_(piece.block(block))
                elif slab and taker == me:
                    trade.received.append((owner, like.new_empty(lengths(block), device="cpu")))
                    trade.places.append(slab.block(block))
                elif owner == me:
                    trade.sent.append((taker, piece.block(block).cpu().contiguous()))

    def reduce(self, key: str, slabs: list[Shard], request: bytes) -> dict[Part, Partial]:
        """The sums over this rank's rows of each part."""
        trade, self._trade = self._trade, _Trade(None, [], [], [])
        self._channel.swap(trade.sent, trade.received)
        for place, (_, values) in zip(trade.places, trade.received, strict=True):
            place.copy_(values)
        if self._channel.rank not in dict(slabs):
            return {}
        piece = trade.slab or self.pieces[key]
        tensor, parts = _unpack(request, {key: piece})
        partials: dict[Part, Partial] = {}
        for rows, group in groupby(parts, lambda part: part.rows):
            band = list(group)
            low, high = (row * piece.width // band[0].width for row in piece.bounds[0])
            if held := range(max(low, rows.start), min(high, rows.stop)):
                partials.update(zip(band, take(tensor, band, held), strict=True))
        return partials
