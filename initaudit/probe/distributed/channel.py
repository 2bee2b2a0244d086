"""Messages between the ranks, on a gloo group of their own beside the training's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from initaudit.errors import InitauditError

#: By default group, since they end with it. Making a group is itself a collective, and slow.
_groups: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


class LostRankError(InitauditError):
    """A rank's process ended, or did not answer in time."""


def _timeout() -> timedelta | None:
    """That of the default group, which torch has no public way to tell."""
    world: Any = dist.group.WORLD
    with suppress(AttributeError, LookupError, RuntimeError):
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return None


class Channel:
    """Ranks are named by their number in the default group. The lowest leads."""

    def __init__(self, members: tuple[int, ...]) -> None:
        self.members = members
        self.rank = dist.get_rank()
        self.leads = self.rank == members[0]
        self._known = _groups.setdefault(dist.group.WORLD, {})
        if members not in self._known:
            some = len(members) < dist.get_world_size()
            with self._guarded():
                group = dist.new_group(
                    list(members), _timeout(), backend="gloo", use_local_synchronization=some
                )
            self._known[members] = group

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = re.sub(r"^\[.*?\] |(\. |\n)(?s:.*)", "", str(error))  # without gloo's advice
            error.__traceback__ = None  # its frames would keep the group's sockets open
            if self.members in self._known:  # closing them frees whoever waits for this rank
                dist.destroy_process_group(self._known.pop(self.members))
            raise LostRankError(f"a rank was lost during the audit: {cause}") from None

    @property
    def _group(self) -> Any:
        if self.members not in self._known:
            raise LostRankError("a rank was lost during the audit")
        return self._known[self.members]

    def announce(self, message: Any = None) -> Any:
        """The leader's message."""
        box = [message]
        with self._guarded():
            dist.broadcast_object_list(box, self.members[0], self._group)
        return box[0]

    def collect(self, answer: Any) -> list[Any]:
        """On the leader, every rank's answer."""
        answers = [None] * len(self.members) if self.leads else None
        with self._guarded():
            dist.gather_object(answer, answers, self.members[0], self._group)
        return answers or []

    def swap(
        self, sent: Sequence[tuple[int, torch.Tensor]], received: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        """Send CPU tensors to ranks, and fill others from ranks."""
        with self._guarded():
            pending = [dist.irecv(tensor, rank, self._group) for rank, tensor in received]
            pending += [dist.isend(tensor, rank, self._group) for rank, tensor in sent]
            for work in filter(None, pending):
                work.wait()
