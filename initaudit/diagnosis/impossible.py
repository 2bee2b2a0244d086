"""Values that no working model holds: NaN, a negative variance, and most infinities."""

from collections.abc import Iterator

import numpy as np

from initaudit.analysis.facts import Facts
from initaudit.formats.weights import words_of
from initaudit.model.tensor import Tensor
from initaudit.statistics.summary import Stats

VARIANCES = ("running_var", "moving_variance", "exp_avg_sq")
STATISTICS = (*VARIANCES, "running_mean", "moving_mean", "exp_avg")
#: Words in the name of a running extreme, which starts infinite, and of a mask or a limit.
EXTREMES = {"min", "max", "best", "worst", "lowest", "highest", "loss", "score", "metric", "error"}
LIMITS = {"mask", "masked", "inf", "neg", "low", "high", "bound", "bounds", "boundaries", "limit"}
#: A causal mask hides under half of its places. Stray infinities are far fewer than this.
MASKED_SHARE = 0.25


def _has_positive_infinity(tensor: Tensor) -> bool:
    once = tensor.unexpanded()
    chunks = once.chunks(0, once.size, once.chunk_size)
    return any(np.isposinf(once.to_host(chunk)).any() for chunk in chunks)


def _is_mask(tensor: Tensor, stats: Stats) -> bool:
    """Minus infinity among equal values, or in a large part of a table such as ALiBi's."""
    is_table = len(tensor.shape) > 1 and stats.infinities >= MASKED_SHARE * stats.size
    plain = stats.low == stats.high or is_table
    return plain and stats.infinities < stats.size and not _has_positive_infinity(tensor)


def _may_be_infinite(facts: Facts, name: str, source: str, tensor: Tensor, stats: Stats) -> bool:
    if tensor.trainable or source.endswith(STATISTICS) or name in facts.layer_named:
        return False
    if len(tensor.shape) == 1 and source.rpartition(".")[2] in ("weight", "bias"):
        return name in facts.model.bounds and tensor.trainable is False
    words = words_of(".".join(source.split(".")[-2:]))
    if name in facts.model.bounds or words & LIMITS:
        return tensor.trainable is False or name not in facts.vectors
    if name in facts.tensors and facts.is_parameter(name) and tensor.trainable is None:
        return False
    unused = stats.infinities == stats.size
    return bool(words & EXTREMES and (unused or words & {"min", "max"})) or _is_mask(tensor, stats)


def impossible_values(facts: Facts) -> Iterator[tuple[str, Stats]]:
    """Each tensor of the model, or beside it, that holds one."""
    model = facts.model
    tensors = {**model.extras, **model.held, **facts.tensors}
    for name, stats in {**facts.stats, **facts.extra_stats}.items():
        source = model.source_names.get(name, name)
        negative = stats.low < 0 and source.endswith(VARIANCES)
        infinite = stats.infinities and not _may_be_infinite(
            facts, name, source, tensors[name], stats
        )
        if stats.nans or negative or infinite:
            yield name, stats
