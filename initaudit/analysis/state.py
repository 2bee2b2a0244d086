"""Fresh or trained: for each layer, each vector and the model.

A matrix that fails the tests of independent draws may be trained or faulty, and one that passes
may be fresh or briefly trained. Biases and norms settle both, as training moves them at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import numpy as np

from initaudit.analysis.layers import Layer, Vector
from initaudit.model.dtypes import BFLOAT16
from initaudit.model.tensor import Tensor
from initaudit.statistics.distribution import ABSURD, SIGMAS, Distribution, irregularity, is_garbage
from initaudit.statistics.summary import SHOULDER, Stats

#: An optimizer step count from which on the weights are no longer an initialization.
TRAINED_STEPS = 10
#: Gains spread this far take more training than a matrix can undergo and still look random.
WELL_TRAINED_GAINS = 0.07
#: Smaller matrices pass or fail the tests mostly by chance.
TELLING_SIZE = 256
#: A shorter bias may stay within its initial bounds by chance.
TELLING_LENGTH = 32
#: From this size on, a well trained matrix does not pass them.
CONVINCING_SIZE = 2048
#: The kurtosis is 1.8 for a uniform draw, and near 1 after a few equal steps up or down.
FLATTEST_DRAW = 1.6
#: Orthogonal rows, rounded to bfloat16, still have a spread below this over their number.
EXACTLY_EQUAL = 1e-4

_LEARNED = (Distribution.IRREGULAR, Distribution.OUTLIERS, Distribution.PATCHY)


class Sign(Enum):
    """What a vector says about training."""

    #: Set to one value, or a few: untouched.
    EXACT = auto()
    #: A bias as torch's layers draw it.
    DEFAULT = auto()
    #: Random in another way that an initializer explains.
    DRAWN = auto()
    MOVED = auto()


def uniform_edge(stats: Stats) -> bool | None:
    """For a nearly uniform matrix, whether its edge is still sharp. Training blurs it at once."""
    shape = stats.sample
    if stats.size < TELLING_SIZE or shape.zero_share > 0.5 or shape.kurtosis > 2.2 or not stats.std:
        return None
    if shape.distinct < 128:  # so coarse a type has no edge to see
        return True
    noise = math.sqrt(SHOULDER / (shape.size * (1 - shape.zero_share)))
    return shape.core / (stats.high - stats.low) > 1 - SHOULDER - BFLOAT16.eps - SIGMAS * noise


def is_default_bias(stats: Stats, layer: Layer) -> bool:
    """Whether it fits torch's own U(-b, b) with b = 1/sqrt(fan-in)."""
    shape = layer.tensor.shape
    fans = {layer.fan_in, layer.tensor.size // shape[0]}
    for fan in {layer.fan_out} if layer.kind == "recurrent" else fans:
        share = stats.peak * math.sqrt(fan)
        spread = math.log(stats.rms * math.sqrt(3 * fan) or 1e-9) * math.sqrt(stats.size)
        if 1e-4 ** (1 / stats.size) <= share <= 1.005 and (stats.size < 8 or abs(spread) < 2.5):
            return True
    return False


def _follows_weights(values: Tensor, layer: Layer) -> float:
    """The correlation of biases and row sums, in standard errors.

    A unit's bias and its weights get the same gradient, times inputs that are rarely centred.
    """
    matrix = layer.part_stats[0].matrix
    if matrix is None or layer.inputs_first or len(layer.parts) > 1:
        return 0.0
    bias = values.to_host(next(values.chunks(0, values.size, len(matrix.row_sums)))).astype(
        np.float64
    )
    sums = matrix.row_sums[: len(bias)]
    return float(
        bias @ sums * math.sqrt(len(bias)) / (np.linalg.norm(bias) * np.linalg.norm(sums) or 1)
    )


def _one_round_draw(biases: Sequence[Stats]) -> bool:
    """Whether these could all be N(0, s) for one s that a person would type."""
    count = sum(stats.size for stats in biases)
    pooled = math.hypot(*(stats.rms * math.sqrt(stats.size / count) for stats in biases))
    if not all(1 / ABSURD < stats.rms < ABSURD for stats in biases):
        return False
    decade = 10 ** round(math.log10(pooled))
    for std in (decade, 0.02, 0.05, 0.2, 0.5, decade / math.sqrt(3), decade * 10 / math.sqrt(3)):
        errors = [abs(math.log(s.rms / std)) * math.sqrt(2 * s.size) for s in biases]
        errors += [abs(s.mean) / std * math.sqrt(s.size) for s in biases]
        overall = abs(math.log(pooled / std)) * math.sqrt(2 * count)
        if overall < 3 and max(errors) < 3 + math.log10(len(errors)):
            return True
    return False


def _bias_sign(stats: Stats, layer: Layer) -> Sign:
    if is_default_bias(stats, layer) and (stats.size >= TELLING_LENGTH or not _learned(layer)):
        return Sign.DEFAULT
    if _learned(layer):
        return Sign.MOVED
    # Training cannot move a bias further than its weights' size and leave them looking random.
    large = stats.rms > 1.5 * layer.stats.rms or layer.distribution is not Distribution.RANDOM
    return Sign.DRAWN if large or uniform_edge(layer.part_stats[0]) else Sign.MOVED


def read_signs(
    vectors: Mapping[str, Vector], stats: Mapping[str, Stats], tensors: Mapping[str, Tensor]
) -> dict[str, Sign]:
    """By name, for each vector that is finite and holds no garbage."""
    signs = {}
    for name, vector in vectors.items():
        own = stats[name]
        if (
            own.nans
            or own.infinities
            or is_garbage(own)
            or (own.size == 1 and own.high not in (0, 1))
        ):
            continue
        if own.sample.distinct <= min(4, max(own.size // 4, 1)):
            signs[name] = Sign.EXACT
        else:
            signs[name] = _bias_sign(own, vector.layer) if vector.layer else Sign.MOVED
    for name, vector in vectors.items():
        # Training would have moved the norm's shift, and its running statistics.
        running = stats.get(name.rpartition(".")[0] + ".running_var")
        unused = running is not None and running.constant and running.mean == 1
        if signs.get(name) is Sign.MOVED and (
            unused or signs.get(vector.partner or "") is Sign.EXACT
        ):
            signs[name] = Sign.DRAWN
    gains = [n for n, sign in signs.items() if sign is Sign.MOVED and vectors[n].role == "gain"]
    offsets = [stats[n]._replace(mean=stats[n].mean - round(stats[n].mean)) for n in gains]
    lone = gains and not any(vectors[name].partner for name in gains)
    if (
        lone
        and all(s.sample.kurtosis > FLATTEST_DRAW for s in offsets)
        and _one_round_draw(offsets)
    ):
        signs |= dict.fromkeys(gains, Sign.DRAWN)
    doubtful = {
        name: layer
        for name, sign in signs.items()
        if sign is Sign.MOVED
        and (layer := vectors[name].layer)
        and layer.distribution is Distribution.RANDOM
    }
    if (
        doubtful
        and all(uniform_edge(x.part_stats[0]) is None for x in doubtful.values())
        and all(irregularity(x.part_stats[0]) < 3.5 for x in doubtful.values())
        and _one_round_draw([stats[name] for name in doubtful])
    ):
        scores = [_follows_weights(tensors[name], layer) for name, layer in doubtful.items()]
        if max(*map(abs, scores), sum(scores) / math.sqrt(len(scores))) < 3.5:
            signs |= dict.fromkeys(doubtful, Sign.DRAWN)
    return signs


def _learned(layer: Layer) -> bool:
    stats = layer.stats
    if (
        layer.distribution is Distribution.NON_FINITE
        and 100 * (stats.nans + stats.infinities) < stats.size
    ):
        return irregularity(layer.part_stats[0]) > SIGMAS
    return layer.distribution in _LEARNED or uniform_edge(layer.part_stats[0]) is False


def saw_training(layers: Sequence[Layer], signs: Mapping[str, Sign], steps: int | None) -> bool:
    """Whether the model, or a large part of it, has been trained."""
    moved, exact = (list(signs.values()).count(sign) for sign in (Sign.MOVED, Sign.EXACT))
    telling = [layer for layer in layers if layer.tensor.size >= TELLING_SIZE]
    learned = [
        layer
        for layer in telling
        if _learned(layer) and layer.distribution is not Distribution.PATCHY
    ]
    exact += sum(
        bool(uniform_edge(x.stats)) and signs.get(b) is Sign.DEFAULT
        for x in telling
        for b in x.biases
    )
    if not exact:
        return bool(moved or 4 * len(learned) > len(telling) or (steps or 0) >= TRAINED_STEPS)
    if moved >= exact or any(signs.get(b) is Sign.MOVED for x in learned for b in x.biases):
        return True
    return 2 * len(learned) > len(telling) > 4 * exact


def _edges_tell_from(
    body: Sequence[Layer], vectors: Mapping[str, Vector], signs: Mapping[str, Sign]
) -> int:
    """The node from which on a sharp edge shows that a layer took no part in training.

    The first few steps leave most edges sharp. Then only what follows every sign of them is new.
    """
    inner = [x for x in body if x.role != "head" and x.tensor.size >= CONVINCING_SIZE]
    sharp = sum(bool(uniform_edge(x.part_stats[0])) for x in inner)
    if Sign.EXACT in signs.values() or 4 * sharp <= len(inner):
        return 0
    moved = [vectors[name].node for name, sign in signs.items() if sign is Sign.MOVED]
    return max([0, *moved, *(x.node or 0 for x in body if _learned(x))])


def _is_untouched(layer: Layer, signs: Mapping[str, Sign], clear: bool, blurs: bool) -> bool:
    """In a model that saw training. ``clear``: enough of it that it would show in the matrix."""
    own = {signs.get(name) for name in layer.biases}
    if not own <= {Sign.EXACT, Sign.DEFAULT}:
        return False
    if layer.distribution is Distribution.ORTHOGONAL:
        return all(
            min(x.rows.spread, x.columns.spread) < EXACTLY_EQUAL / x.side for x in layer.matrices
        )
    if own == {Sign.EXACT}:
        return not (_learned(layer) and layer.distribution is not Distribution.PATCHY)
    if layer.distribution is not Distribution.RANDOM or _learned(layer):
        return False
    stats = layer.part_stats[0]
    sharp = blurs and bool(uniform_edge(stats))
    if layer.role == "adapter":
        return sharp or (clear and irregularity(stats) < 4)
    if stats.size < CONVINCING_SIZE:
        return (
            sharp and layer.scheme is not None and (clear or (bool(own) and layer.role == "head"))
        )
    return sharp or (clear and not own and layer.scheme is not None and irregularity(stats) < 4)


def assign_states(
    layers: Sequence[Layer],
    vectors: Mapping[str, Vector],
    signs: Mapping[str, Sign],
    gains: Sequence[Stats],
    trained: bool,
) -> str:
    """Set each layer's state, and return the model's."""
    body = [x for x in layers if x.role != "adapter" and x.tensor.size >= TELLING_SIZE]
    clear = 2 * sum(x.distribution in _LEARNED for x in body) > len(body)
    if trained and not clear and gains:
        new_head = any(
            x.role == "head" and signs.get(b) is Sign.EXACT for x in layers for b in x.biases
        )
        clear = new_head and min(stats.std for stats in gains) > WELL_TRAINED_GAINS
    first = _edges_tell_from(body, vectors, signs) if trained and not clear else 0
    for layer in layers:
        learned = trained and not _is_untouched(layer, signs, clear, (layer.node or 0) >= first)
        if layer.distribution in (Distribution.NON_FINITE, Distribution.GARBAGE):
            # What is left of trained values is worth keeping.
            intact = layer.distribution is Distribution.NON_FINITE and layer.stats.std > 0
            layer.state = "trained" if intact and learned else "corrupt"
        elif layer.distribution is Distribution.CONSTANT:
            layer.state = "constant"
        elif layer.distribution is Distribution.STRUCTURED:
            layer.state = "structured"
        elif learned:
            layer.state = "trained"
        elif layer.distribution is Distribution.PATCHY:
            layer.state = "corrupt"
        elif layer.distribution is Distribution.IRREGULAR and layer.kind == "embedding":
            layer.state = "trained"
        else:
            layer.state = "fresh"
        layer.scheme = layer.scheme if layer.fresh else None
    states = {layer.state for layer in layers if layer.role != "unused" or len(layers) < 3}
    if "trained" not in states:
        return "mixed" if trained and layers else "trained" if trained else "fresh"
    idle = {x.state for x in layers if x.role not in ("unused", "position")}
    return "mixed" if "fresh" in idle else "trained"
