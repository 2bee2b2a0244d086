"""A test for training that leaves each matrix looking random: neighbouring layers line up.

Flipping the signs of hidden units leaves any pair of independent draws as likely as it was. Over
those flips the size of the pair's product has a known mean and variance, and learning makes it
larger.
"""

import math
from collections.abc import Sequence

import numpy as np

from initaudit.analysis.layers import Kind, Weights
from initaudit.analysis.placement import Placement
from initaudit.model.dtypes import Array
from initaudit.statistics.distribution import Distribution

#: Only the last few pairs of layers are read again, since they change first and most.
PAIRS = 8
#: The units and the inputs that are used of each matrix, and the most values read for them.
LINES = 256
MOST_VALUES = 1 << 20
_TESTABLE = (Distribution.RANDOM, Distribution.IRREGULAR, Distribution.OUTLIERS)


def _is_plain(layer: Weights) -> bool:
    simple = layer.kind in (Kind.LINEAR, Kind.CONV) and layer.groups == len(layer.parts) == 1
    return simple and layer.distribution in _TESTABLE and layer.parts[0].width <= MOST_VALUES


def _gram(layer: Weights, outputs: bool) -> Array:
    """The inner products between the first output units, or between the first input channels."""
    tensor, width = layer.tensor, layer.tensor.size // layer.tensor.shape[0]
    count = min(tensor.shape[0], LINES, max(MOST_VALUES // width, 1)) * width
    values = tensor.first(count).reshape(-1, *tensor.shape[1:])
    values = np.moveaxis(values, int(outputs == layer.inputs_first), 0)[:LINES]
    values = values.reshape(len(values), -1)[:, :LINES].astype(np.float64) / layer.stats.rms
    return np.asarray(values @ values.T)


def _score(first: Weights, second: Weights) -> float:
    """How far the product exceeds its mean over the sign flips, in standard errors."""
    into, out_of = _gram(first, outputs=True), _gram(second, outputs=False)
    units = min(len(into), len(out_of))
    terms = np.triu(into[:units, :units] * out_of[:units, :units], 1)
    return float(terms.sum() / (np.linalg.norm(terms) or 1.0))


def scores(layers: Sequence[Weights], placement: Placement) -> list[float]:
    """Of the pairs near the output, the last first."""
    topology, layer_at, pairs = placement.topology, placement.layer_at, []
    applied = [layers[index] for index in sorted({*layer_at.values()})[-2 * PAIRS :]]
    for second in filter(_is_plain, reversed(applied)):
        behind = (
            () if second.node is None else topology.behind(topology.nodes[second.node].inputs[0])
        )
        first = next((layers[layer_at[i]] for i in behind if i in layer_at), None)
        if first and _is_plain(first) and first.stats.high != second.stats.high:
            units = first.tensor.shape[first.inputs_first]
            pairs += [(first, second)] * (units == second.tensor.shape[not second.inputs_first])
    return [_score(*pair) for pair in pairs[:PAIRS]]


def alignment(layers: Sequence[Weights], placement: Placement) -> float:
    """The largest score of a pair, or that of all pairs together."""
    found = scores(layers, placement)
    return max(*found, sum(found) / math.sqrt(len(found))) if found else 0.0
