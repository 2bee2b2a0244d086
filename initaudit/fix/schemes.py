"""The named schemes: for each, the repairs that draw a list of layers anew."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import MODEST_STD, healthy_std
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.analysis.schemes import expected_std, rectifies, scheme_std, stored_fans
from initaudit.lint.remedies import orthogonal
from initaudit.repair.actions import Fill, Isometric, Normal, Repair, Truncated, Uniform

#: How many layers the isometric and the hybrid scheme draw plainly before their own part.
ISOMETRIC_FROM = 10
HYBRID_FROM = 3
HYBRID_GAIN = 0.1


class Site(NamedTuple):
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
        return stored_fans(layer) if layer.kind is Kind.EMBEDDING else (layer.fan_in, layer.fan_out)

    def draw(self, std: float, form: type[Normal] = Normal) -> list[Repair]:
        return [Repair(self.layer.name, form(std) if std else Fill())]


def _he_gain(layer: Layer) -> float:
    if layer.declared_gain is not None:
        return layer.declared_gain
    if layer.activation.bounded and layer.role is not Role.HEAD:
        return 1 / math.sqrt(layer.activation.unit_power)
    return layer.activation.gain if rectifies(layer) else 1.0


def _textbook(
    site: Site, scheme: str, form: type[Normal] = Normal, fan_out: bool = False
) -> list[Repair]:
    first, second = reversed(site.fans) if fan_out else site.fans
    if scheme == "he":
        return site.draw(scheme_std(scheme, first, second, _he_gain(site.layer)), form)
    return site.draw((site.layer.declared_gain or 1.0) * scheme_std(scheme, first, second), form)


_he = partial(_textbook, scheme="he")
_lecun = partial(_textbook, scheme="lecun")


def _orthogonal(site: Site) -> list[Repair]:
    return orthogonal(site.facts, site.layer)


def _transformer(site: Site) -> list[Repair]:
    layer = site.layer
    if layer.kind is Kind.EMBEDDING:
        return site.draw(MODEST_STD, Truncated)
    if layer.role is Role.BRANCH_END:
        return site.draw(1 / math.sqrt(layer.fan_in * site.facts.topology.depth))
    return _he(site)


def _fixup(site: Site) -> list[Repair]:
    layer, branches = site.layer, site.facts.topology.depth
    if layer.role is Role.BRANCH_END:
        return site.draw(0.0)
    if layer.ahead.branch is None or site.siblings < 2:
        return _he(site)
    std = scheme_std("he", *site.fans, _he_gain(layer))
    return site.draw(std * branches ** (-1 / (2 * site.siblings - 2)))


def _isometric(site: Site) -> list[Repair]:
    layer = site.layer
    plain = layer.kind not in (Kind.EMBEDDING, Kind.DEPTHWISE) and len(layer.parts) == 1
    if site.position < ISOMETRIC_FROM or not plain:
        return _he(site)
    side = min(layer.tensor.shape[0], stored_fans(layer)[0])
    tau = site.tau or side / 2
    # The gain gives it the power of the layer's usual draw.
    gain = expected_std(layer) / Isometric(1.0, tau).rms(layer.tensor.shape)
    return [Repair(layer.name, Isometric(gain, tau))]


def _hybrid(site: Site) -> list[Repair]:
    if site.position < HYBRID_FROM or site.layer.kind is Kind.EMBEDDING:
        return _lecun(site)
    if site.position < site.depth - 1:
        return orthogonal(site.facts, site.layer, HYBRID_GAIN)
    return site.draw(scheme_std("he", *site.fans))


def _healthy(site: Site) -> list[Repair]:
    return site.draw(healthy_std(site.facts, site.layer))


_DRAWS: dict[str, Callable[[Site], list[Repair]]] = {
    "auto": _healthy,
    "xavier_normal": partial(_textbook, scheme="xavier"),
    "xavier_uniform": partial(_textbook, scheme="xavier", form=Uniform),
    "he_normal": _he,
    "he_uniform": partial(_he, form=Uniform),
    "he_normal_fan_out": partial(_he, fan_out=True),
    "he_uniform_fan_out": partial(_he, form=Uniform, fan_out=True),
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
    chain = [x for x in facts.layers if x.kind is not Kind.EMBEDDING and x.role is not Role.UNUSED]
    positions = {layer: index for index, layer in enumerate(chain)}
    siblings = Counter(layer.ahead.branch for layer in chain)
    for layer in layers:
        site = Site(
            facts, layer, positions.get(layer, 0), len(chain), siblings[layer.ahead.branch], tau
        )
        yield from _healthy(site) if layer.role is Role.ADAPTER else _DRAWS[scheme](site)
