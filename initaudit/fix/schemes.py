"""The named schemes: for each, the repairs that draw a list of layers anew."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.analysis.schemes import expected_std, rectifies, scheme_std, stored_fans
from initaudit.fix.draws import isometric_spectrum
from initaudit.lint.remedies import MODEST_STD, healthy_std, orthogonal
from initaudit.lint.repairs import Action, Repair

#: How many layers the isometric and the hybrid scheme draw plainly before their own part.
ISOMETRIC_FROM = 10
HYBRID_FROM = 3
HYBRID_GAIN = 0.1


class Place(NamedTuple):
    """A layer, and what the schemes ask about the network around it."""

    facts: Facts
    layer: Layer
    #: Its position among the layers that are no embeddings, and their number.
    position: int
    depth: int
    #: The layers in its residual branch.
    siblings: int
    tau: float | None

    @property
    def fans(self) -> tuple[int, int]:
        layer = self.layer
        return stored_fans(layer) if layer.kind == "embedding" else (layer.fan_in, layer.fan_out)

    def draw(self, std: float, action: Action = "normal") -> list[Repair]:
        return [Repair(self.layer.name, action, std)]


def _he_gain(layer: Layer) -> float:
    if layer.declared_gain is not None:
        return layer.declared_gain
    if layer.activation.bounded and layer.role != "head":
        return 1 / math.sqrt(layer.activation.unit_power)
    return layer.activation.gain if rectifies(layer) else 1.0


def _textbook(
    place: Place, scheme: str, action: Action = "normal", fan_out: bool = False
) -> list[Repair]:
    first, second = reversed(place.fans) if fan_out else place.fans
    if scheme == "he":
        return place.draw(scheme_std(scheme, first, second, _he_gain(place.layer)), action)
    return place.draw(
        (place.layer.declared_gain or 1.0) * scheme_std(scheme, first, second), action
    )


_he = partial(_textbook, scheme="he")
_lecun = partial(_textbook, scheme="lecun")


def _orthogonal(place: Place) -> list[Repair]:
    return orthogonal(place.facts, place.layer)


def _transformer(place: Place) -> list[Repair]:
    layer = place.layer
    if layer.kind == "embedding":
        return place.draw(MODEST_STD, "truncated")
    if layer.role == "branch_end":
        return place.draw(1 / math.sqrt(layer.fan_in * place.facts.topology.depth))
    return _he(place)


def _fixup(place: Place) -> list[Repair]:
    layer, branches = place.layer, place.facts.topology.depth
    if layer.role == "branch_end":
        return place.draw(0.0, "fill")
    if layer.ahead.branch is None or place.siblings < 2:
        return _he(place)
    (repair,) = _he(place)
    return place.draw(repair.value * branches ** (-1 / (2 * place.siblings - 2)))


def _isometric(place: Place) -> list[Repair]:
    layer = place.layer
    if (
        place.position < ISOMETRIC_FROM
        or layer.kind in ("embedding", "depthwise")
        or len(layer.parts) > 1
    ):
        return _he(place)
    side = min(layer.tensor.shape[0], stored_fans(layer)[0])
    tau = place.tau or side / 2
    # The gain gives it the power of the layer's usual draw.
    gain = (
        expected_std(layer)
        * math.sqrt(layer.tensor.size)
        / np.linalg.norm(isometric_spectrum(side, tau))
    )
    return [Repair(layer.name, "isometric", float(gain), tau)]


def _hybrid(place: Place) -> list[Repair]:
    if place.position < HYBRID_FROM or place.layer.kind == "embedding":
        return _lecun(place)
    if place.position < place.depth - 1:
        return orthogonal(place.facts, place.layer, HYBRID_GAIN)
    return place.draw(scheme_std("he", *place.fans))


def _healthy(place: Place) -> list[Repair]:
    return place.draw(healthy_std(place.facts, place.layer))


_DRAWS: dict[str, Callable[[Place], list[Repair]]] = {
    "auto": _healthy,
    "xavier_normal": partial(_textbook, scheme="xavier"),
    "xavier_uniform": partial(_textbook, scheme="xavier", action="uniform"),
    "he_normal": _he,
    "he_uniform": partial(_he, action="uniform"),
    "he_normal_fan_out": partial(_he, fan_out=True),
    "he_uniform_fan_out": partial(_he, action="uniform", fan_out=True),
    "lecun": _lecun,
    "orthogonal": _orthogonal,
    "transformer": _transformer,
    "fixup": _fixup,
    "lsuv": _orthogonal,
    "isometric": _isometric,
    "hybrid": _hybrid,
}
SCHEMES = tuple(_DRAWS)


def redraw(
    facts: Facts, layers: Sequence[Layer], scheme: str, tau: float | None
) -> Iterator[Repair]:
    """The layers' weights by the scheme. An adapter stays the no-op that it is meant to be."""
    chain = [x for x in facts.layers if x.kind != "embedding" and x.role != "unused"]
    positions = {layer: index for index, layer in enumerate(chain)}
    siblings = Counter(layer.ahead.branch for layer in chain)
    for layer in layers:
        place = Place(
            facts, layer, positions.get(layer, 0), len(chain), siblings[layer.ahead.branch], tau
        )
        yield from _healthy(place) if layer.role == "adapter" else _DRAWS[scheme](place)
