"""One rank leads a task and the others answer its calls. All get its result, or the first error."""

import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from initaudit.errors import InitauditError
from initaudit.probe.distributed.channel import Channel, LostRankError

T = TypeVar("T")


def _as_shared(error: BaseException, rank: int) -> InitauditError:
    """An error in a form that pickles, and that tells every rank where it arose."""
    if isinstance(error, InitauditError):
        told = str(error).startswith("rank ")
        return type(error)(str(error) if told else f"rank {rank}: {error}")
    return InitauditError(f"rank {rank}: {type(error).__name__}: {error}")


class Team:
    """Every member makes one, offers the same services in the same order, and calls ``run``."""

    def __init__(self, members: tuple[int, ...]) -> None:
        self.channel = Channel(members)
        self._services: list[Callable[..., Any]] = []
        self._turn = threading.Lock()

    def offer(self, service: Callable[..., Any]) -> Callable[..., list[Any]]:
        """A function by which the leader calls it on every rank, for the answers in rank order."""
        number = len(self._services)
        self._services.append(service)
        return lambda *arguments: self._call(number, *arguments)

    def run(self, task: Callable[[], T]) -> T:
        channel = self.channel
        if channel.leads:
            try:
                result = task()
                packed = pickle.dumps(result)
            except LostRankError:
                raise
            except BaseException as error:
                channel.announce(("failed", _as_shared(error, channel.rank)))
                raise
            channel.announce(("done", packed))
            return result
        while (message := channel.announce())[0] not in ("done", "failed"):
            channel.collect(self._attempt(*message))
        if message[0] == "failed":
            raise message[1]
        shared: T = pickle.loads(message[1])
        return shared

    def _attempt(self, number: int, *arguments: Any) -> Any:
        try:
            return self._services[number](*arguments)
        except LostRankError:
            raise
        except Exception as error:
            return _as_shared(error, self.channel.rank)

    def _call(self, *message: Any) -> list[Any]:
        with self._turn:
            self.channel.announce(message)
            answers = self.channel.collect(self._attempt(*message))
        for answer in answers:
            if isinstance(answer, InitauditError):
                raise answer
        return answers
