"""The ranks that hold a model, as the leader sees them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from initaudit.errors import UsageError
from initaudit.model.dtypes import Array
from initaudit.model.network import Model, Shard
from initaudit.model.tensor import ArrayTensor, Tensor
from initaudit.probe.distributed.pieces import Bounds, Piece, all_of, lengths, rows_around, within
from initaudit.probe.distributed.team import Team
from initaudit.probe.distributed.worker import Worker
from initaudit.probe.tensors import is_sharded
from initaudit.statistics.scan import Progress, Request, scan
from initaudit.statistics.summary import Stats, condense
from initaudit.statistics.sums import merge
from initaudit.statistics.threads import require_callers_thread


def holders(live: Any) -> tuple[int, ...]:
    """The ranks that hold a module or state dict together; none if this process holds it alone."""
    if live is None:
        return ()
    modules = list(live.modules()) if isinstance(live, nn.Module) else []
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise UsageError("FSDP1 hides its shards; audit before wrapping, or use fully_shard")
    tensors: Any = live.parameters() if modules else live.values()
    meshes = {tensor.device_mesh for tensor in tensors if is_sharded(tensor)}
    members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            members.update(dist.get_process_group_ranks(module.process_group))
        elif hasattr(module, "reshard"):  # after a forward pass, FSDP2 may show whole parameters
            module.reshard()  # type: ignore[operator]
            members.update(holders(dict(module.named_parameters())))
    return tuple(sorted(members))


class Spread(Tensor):
    """A whole tensor, whose values the leader fetches from their owners as they are read."""

    def __init__(self, ranks: Ranks, key: str, own: Piece, owners: list[Shard]) -> None:
        super().__init__(own.shape, own.dtype, own.identity, own.trainable)
        self._ranks = ranks
        self.key = key
        self.own = own
        #: One rank for each distinct block, in the order of the blocks.
        self.owners = owners

    @property
    def is_at_hand(self) -> bool:
        """Whether the leader holds all of it."""
        return self.own.bounds == all_of(self.own.axes)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        if self.is_at_hand:
            yield from map(self.own.to_host, self.own.chunks(start, stop, size))
            return
        for first in range(start, stop, size):
            rows, wanted = rows_around(self.own.axes, first, min(first + size, stop))
            blocks = self._ranks.call("fetch", self.key, rows, [rank for rank, _ in self.owners])
            found = [block for block in blocks if block]
            values = np.empty(lengths(rows), found[0][1].dtype)
            for bounds, block in found:
                values[within(bounds, rows)] = block
            yield values.reshape(-1)[wanted]

    def backup(self) -> Callable[[], object]:
        self._ranks.call("backup", self.key)
        return lambda: self._ranks.call("restore", self.key)

    def overwrite(self, source: Tensor) -> None:
        self._ranks.call("overwrite", self.key, source)


class _Packer(pickle.Pickler):
    """Sends a model's tensor as its key, so that each rank puts its own piece in its place."""

    def __init__(self, message: Any) -> None:
        self.buffer = io.BytesIO()
        self.tensors: dict[str, Spread] = {}
        super().__init__(self.buffer)
        self.dump(message)

    def persistent_id(self, obj: Any) -> str | None:
        return self.tensors.setdefault(obj.key, obj).key if isinstance(obj, Spread) else None


def _slabs(tensor: Spread) -> list[Shard]:
    """Whole rows for each owner to reduce: its own, or an even share if it holds columns."""
    rest = all_of(tensor.own.axes[1:])
    if all(bounds[1:] == rest for _, bounds in tensor.owners):
        return tensor.owners
    cuts = np.linspace(0, tensor.own.axes[0], len(tensor.owners) + 1).astype(int).tolist()
    spans = zip(tensor.owners, pairwise(cuts), strict=True)
    return [Shard(rank, (span, *rest)) for (rank, _), span in spans if span[0] < span[1]]


def _at_hand(tensor: Tensor) -> Tensor:
    """A tensor that the leader holds whole is read on its device."""
    return tensor.own if isinstance(tensor, Spread) and tensor.is_at_hand else tensor


class Ranks:
    """Every member makes one for each distributed model. Only the leader calls its methods."""

    def __init__(self, team: Team, live: Any, example_inputs: Any) -> None:
        self._members = team.channel.members
        self._worker = Worker(team.channel, live, example_inputs)
        self._perform = team.offer(self._worker.perform)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Run a method of every rank's ``Worker``, and return the answers in rank order."""
        require_callers_thread()
        return self._perform(method, _Packer(arguments).buffer.getvalue())

    def read(self, probe: bool, device: Any, replacements: Mapping[str, Tensor]) -> Model:
        """The whole model, with the graph that the leader traced."""
        model, replicated, surveys = self._survey(probe, device, replacements)
        model.diverged = self._diverged(replicated, surveys)
        model.notes.append(f"Audited together by {len(surveys)} ranks.")
        return model

    def tensors(self) -> dict[str, Tensor]:
        """The weights alone. No replica is read to compare it with the others."""
        return self._survey(False, None, {})[0].tensors

    def _survey(
        self, probe: bool, device: Any, replacements: Mapping[str, Tensor]
    ) -> tuple[Model, list[str], list[Any]]:
        """The model, the keys that several ranks hold alike, and what each rank answered."""
        surveys = self.call("survey", probe, device, dict(replacements))
        shapes = [{key: shape for key, (shape, _) in survey.items()} for survey in surveys]
        for rank, found in zip(self._members, shapes, strict=True):
            if odd := sorted(found.items() ^ shapes[0].items()):
                raise UsageError(f"rank {rank} holds another model than the first: see {odd[0][0]}")
        model, replicated = self._worker.model, []
        for key, piece in self._worker.pieces.items():
            holding: dict[Bounds, list[int]] = {}
            for rank, survey in zip(self._members, surveys, strict=True):
                if all(lengths(bounds := survey[key][1])):
                    holding.setdefault(bounds, []).append(rank)
            owners = [Shard(holding[bounds][0], bounds) for bounds in sorted(holding)]
            model.tensors[key] = replacements.get(key) or Spread(self, key, piece, owners)
            if len(owners) > 1:
                model.shards[key] = owners
            if any(len(ranks) > 1 for ranks in holding.values()):
                replicated.append(key)
        return model, replicated, surveys

    def _diverged(self, keys: list[str], surveys: list[Any]) -> list[str]:
        answers = self.call("checksums", keys)
        diverged = []
        for key in answers[0]:
            seen = {
                (survey[key][1], sums.get(key))
                for survey, sums in zip(surveys, answers, strict=True)
            }
            if len(seen) > len(dict(seen)):
                diverged.append(key)
        return diverged

    def scan(self, requests: Sequence[Request], progress: Progress | None) -> list[list[Stats]]:
        """A ``Scanner`` that reduces each tensor where its values lie."""
        results = {i: self._scan_shards(request) for i, request in enumerate(requests)}
        rest = [i for i, stats in results.items() if stats is None]
        local = [Request(_at_hand(requests[i].tensor), requests[i].parts) for i in rest]
        results.update(zip(rest, scan(local, progress), strict=True))
        return [stats or [] for stats in results.values()]

    @staticmethod
    def nearby(tensor: Tensor) -> Tensor:
        """The same values for reading many times: the leader's own, or else a fetched copy."""
        own = _at_hand(tensor)
        return ArrayTensor(tensor.read(), tensor.dtype) if own is tensor else own

    def _scan_shards(self, request: Request) -> list[Stats] | None:
        """None unless the tensor is sharded, or computed value by value from one that is."""
        sources = list(_Packer(request.tensor).tensors.values())
        if len(sources) != 1 or len(sources[0].owners) < 2:
            return None
        source, slabs = sources[0], _slabs(sources[0])
        if any(source.own.width % part.width for part in request.parts):
            return None
        if slabs is not source.owners:
            self.call("stage", source.key, source.owners, slabs)
        answers = self.call("reduce", source.key, slabs, _Packer(request).buffer.getvalue())
        by_rank = dict(zip(self._members, answers, strict=True))
        found = [by_rank[rank] for rank, _ in slabs]
        return [
            condense([merge([partials[part] for partials in found if part in partials])])[0]
            for part in request.parts
        ]
