"""Corrects a rescaling for the draw at hand.

The expected std keeps the signal level on average. In a narrow, deep chain one draw drifts away
from that, like a random walk (Sussillo and Abbott 2014), so noise is sent through the real weights.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.repair.actions import Repair, Rescale
from initaudit.repair.tensor import Seed

#: The sum of 1/width from which on a ReLU chain's size is typically off by half.
NARROW = 0.15
DEEP = 8
#: The correction of each layer stays within what scheme-mismatch tolerates.
LIMIT = 0.06
LARGEST = 1 << 18
BATCH = 128
BISECTIONS = 7


def _is_link(layer: Layer) -> bool:
    plain = layer.kind is Kind.LINEAR and layer.role is Role.HIDDEN and len(layer.parts) == 1
    small = len(layer.tensor.shape) == 2 and layer.tensor.size <= LARGEST
    free = not layer.ahead.shielded and layer.declared_gain is None
    return plain and small and free and layer.multiplier == 1


def _chains(facts: Facts, factors: Mapping[str, float]) -> Iterator[list[Layer]]:
    chain: list[Layer] = []
    for layer in facts.layers:
        fits = layer.name in factors and _is_link(layer)
        if chain and not (fits and layer.fan_in == chain[-1].fan_out):
            yield chain
            chain = []
        chain += [layer] * fits
    yield chain


def _correction(chain: Sequence[Layer], factors: Mapping[str, float]) -> float:
    """The factor on every layer that brings the chain's output closest to unit size."""
    noise = Seed(0, "", 0).generator(0).standard_normal((BATCH, chain[0].fan_in))
    low, high = -LIMIT, LIMIT
    for _ in range(BISECTIONS):
        middle, signal = (low + high) / 2, noise
        for layer in chain:
            weight = layer.tensor.read().astype(np.float64) * factors[layer.name] * math.exp(middle)
            signal = layer.activation(signal @ (weight if layer.inputs_first else weight.T))
        low, high = (middle, high) if np.square(signal).mean() < 1 else (low, middle)
    return math.exp((low + high) / 2)


def without_drift(facts: Facts, repairs: Sequence[Repair]) -> list[Repair]:
    """The same repairs, with one more factor on the rescalings of each narrow chain."""
    whole = (repair for repair in repairs if not repair.region)
    factors = {name: action.factor for name, action, _ in whole if isinstance(action, Rescale)}
    corrections: dict[str, float] = {}
    for chain in _chains(facts, factors):
        if len(chain) >= DEEP and sum(1 / layer.fan_out for layer in chain) >= NARROW:
            corrections |= dict.fromkeys((x.name for x in chain), _correction(chain, factors))
    return [
        r._replace(action=Rescale(r.action.factor * corrections[r.tensor], r.action.std))
        if isinstance(r.action, Rescale) and r.tensor in corrections
        else r
        for r in repairs
    ]
