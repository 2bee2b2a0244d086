"""Detects brief training that leaves each matrix looking random: neighbours line up.

Independent draws have a product of predictable size. Learning any function makes it larger.
"""

from __future__ import annotations

import math

import numpy as np

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.model.dtypes import Array
from initaudit.statistics.distribution import SIGMAS, Distribution

#: Only the last few pairs of small layers are read again; they change first and most.
PAIRS = 8
LARGEST = 1 << 19
#: Inputs and outputs used of each.
LINES = 256


def _is_plain(layer: Layer) -> bool:
    simple = layer.kind in ("linear", "conv") and layer.groups == len(layer.parts) == 1
    return simple and layer.distribution is Distribution.RANDOM and layer.tensor.size <= LARGEST


def _by_unit(layer: Layer, outputs: bool) -> Array:
    """The weights with one row for each output, or for each input channel."""
    values = layer.tensor.read().astype(np.float64) / layer.stats.rms
    values = np.moveaxis(values, int(outputs == layer.inputs_first), 0)
    return values.reshape(len(values), -1)[:, :LINES]


def _excess(first: Layer, second: Layer) -> float:
    """In standard errors."""
    into, out_of = _by_unit(first, outputs=True), _by_unit(second, outputs=False)
    if len(into) != len(out_of):
        return 0.0
    product = out_of.T @ into
    expected = np.square(into).sum(1) @ np.square(out_of).sum(1)
    return math.log(np.square(product).sum() / expected + 1e-9) * math.sqrt(product.size / 2)


def aligned(facts: Facts) -> bool:
    """Whether some layer near the output lines up with the one that feeds it."""
    pairs = []
    for second in filter(_is_plain, facts.layers[: -2 * PAIRS - 1 : -1]):
        if second.node is not None:
            behind = facts.topology.behind(facts.topology.nodes[second.node].inputs[0])
            first = next(filter(None, map(facts.placement.layer_at.get, behind)), None)
            if first and _is_plain(first) and first.stats.high != second.stats.high:
                pairs.append((first, second))
    scores = [_excess(*pair) for pair in pairs[:PAIRS]]
    return bool(scores) and max(*scores, sum(scores) / math.sqrt(len(scores))) > SIGMAS
