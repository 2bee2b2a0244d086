"""Audits a model that several ranks hold.

The first rank runs the audit and the others serve it: each reduces the values that it holds, and
all are given the one result. So the ranks cannot disagree, or wait for different things.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from initaudit.probe.distributed.ranks import Ranks

T = TypeVar("T")


def collectively(live: Any, example_inputs: Any, task: Callable[[Ranks | None], T]) -> T:
    """Run ``task`` once for all ranks that hold ``live``, or with None if it is not distributed."""
    distributed = sys.modules.get("torch.distributed")
    if live is not None and distributed and distributed.is_available():
        from initaudit.probe.distributed.ranks import Ranks, holders

        if members := holders(live):
            return Ranks(members, live, example_inputs).run(task)
    return task(None)
