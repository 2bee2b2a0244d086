"""Audits a model that several ranks hold.

The first rank runs the audit and the others serve it: each reduces the values that it holds, and
all are given the one result. So the ranks cannot disagree, or wait for different things.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from initaudit.probe.distributed.ranks import Ranks

T = TypeVar("T")


def collectively(
    models: Sequence[Any], example_inputs: Any, task: Callable[[Sequence[Ranks | None]], T]
) -> T:
    """Run ``task`` once for all the ranks that hold any of the modules or state dicts.

    It is given the ``Ranks`` of each, or None for one that is not distributed.
    """
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return task([None] * len(models))
    from initaudit.probe.distributed.ranks import Ranks, holders
    from initaudit.probe.distributed.team import Team

    held = [holders(model) for model in models]
    if not any(held):
        return task([None] * len(models))
    team = Team(tuple(sorted(set().union(*held))))
    ranks = [
        Ranks(team, model, example_inputs) if members else None
        for model, members in zip(models, held, strict=True)
    ]
    return team.run(lambda: task(ranks))
