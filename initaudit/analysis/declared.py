"""What the user's globs cover, and the states that ``--fresh`` and ``--pretrained`` declare."""

from collections.abc import Collection, Mapping

from initaudit.analysis.layers import State
from initaudit.analysis.reparametrized import Reparametrized
from initaudit.errors import UsageError
from initaudit.model.hints import Hints, T, matches
from initaudit.model.network import Model
from initaudit.model.record import Provenance, Written
from initaudit.model.tensor import Tensor


def covered(model: Model, names: Collection[str], glob: str) -> list[str]:
    """The names that a glob covers, also by their key in the source model."""
    return [n for n in names if matches(n, glob) or matches(model.source_names.get(n, n), glob)]


def matching(model: Model, names: Collection[str], glob: str, option: str) -> list[str]:
    """The same for a glob that must cover a weight, if only one that cannot be judged."""
    found = covered(model, names, glob)
    if not (found or covered(model, model.unread, glob)):
        raise UsageError(f"{option} {glob} matches no weight of {model.path}")
    return found


def under_own_keys(model: Model, hints: Hints) -> Hints:
    """The hints for single layers, also for those that an exporter has renamed."""

    def extended(pairs: tuple[tuple[str, T], ...]) -> tuple[tuple[str, T], ...]:
        renamed = (
            (n, value) for g, value in pairs for n in (g, *covered(model, model.source_names, g))
        )
        return tuple(renamed)

    return hints._replace(activations=extended(hints.activations), gains=extended(hints.gains))


def written(model: Model, tensors: Mapping[str, Tensor], name: str) -> Written | None:
    """What the record says of a tensor or, of a reparametrized one, of its direction."""
    tensor = tensors.get(name)
    key = tensor.key if isinstance(tensor, Reparametrized) else name
    return model.record.tensors.get(key) if model.record else None


def recorded_states(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, State]:
    """What was drawn is fresh. What was loaded may be either, so its values decide."""
    found = {name: written(model, tensors, name) for name in tensors if model.record}
    initial = (Provenance.DRAWN, Provenance.UNWRITTEN)
    return {name: State.FRESH for name, one in found.items() if one and one.provenance in initial}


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
