"""The states that the user declares with ``--fresh`` and ``--pretrained``."""

from collections.abc import Collection, Mapping

from initaudit.analysis.layers import State
from initaudit.errors import UsageError
from initaudit.model.hints import Hints, matches
from initaudit.model.network import Model


def matching(model: Model, names: Collection[str], glob: str, option: str) -> list[str]:
    """The names that a glob covers, also by their key in the source model. It must cover one."""
    found = [n for n in names if matches(n, glob) or matches(model.source_names.get(n, n), glob)]
    if not found:
        raise UsageError(f"{option} {glob} matches no weight of {model.path}")
    return found


def declared_states(model: Model, names: Collection[str], hints: Hints) -> Mapping[str, State]:
    """Where both options name a tensor, the glob that covers fewer tensors wins."""
    claims: dict[str, tuple[int, State]] = {}
    for state, option, globs in (
        (State.FRESH, "fresh", hints.fresh),
        (State.TRAINED, "pretrained", hints.pretrained),
    ):
        for glob in globs:
            covered = matching(model, names, glob, option)
            for name in covered:
                count, claimed = claims.setdefault(name, (len(covered), state))
                if count == len(covered) and claimed is not state:
                    raise UsageError(f"{name} is declared both fresh and pretrained")
                claims[name] = min((count, claimed), (len(covered), state))
    return {name: state for name, (_, state) in claims.items()}
