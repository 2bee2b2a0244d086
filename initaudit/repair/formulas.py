"""A repair as code that reads its sizes off the tensor, and so holds at any width and depth."""

import math
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import MODEST_STD, TEMPERED, healthy_std
from initaudit.analysis.layers import Kind, Layer, Role
from initaudit.analysis.reparametrized import Reparametrized
from initaudit.analysis.schemes import RELU_GAIN, stored_fans
from initaudit.repair.actions import Isometric, Normal, Repair, Rescale, Truncated

_NAMED_GAINS = {"relu": RELU_GAIN, "linear": 1.0}


class Formula(NamedTuple):
    """A call with ``{weight}`` for the tensor and, if it shrinks with depth, ``{branches}``."""

    call: str
    #: The std times the root of the fan-in, where it has one.
    gain: float | None = None

    @property
    def needs_depth(self) -> bool:
        return "{branches}" in self.call


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=2e-3)


def _fan_in(layer: Layer, transposed: bool) -> str | None:
    """Code for it. ``transposed`` says that an exporter turned torch's own (out, in) around."""
    shape = layer.tensor.shape[:: -1 if transposed else 1]
    if layer.inputs_first != transposed:
        return "{weight}.shape[-2]" if layer.kind is Kind.LINEAR else None
    if math.prod(shape[1:]) == layer.fan_in:
        return "{weight}[0].numel()"
    return "{weight}.shape[-1]" if shape[-1] == layer.fan_in else None


def _by_fan(fan: str, gain: float, form: str) -> Formula:
    named = next((name for name, value in _NAMED_GAINS.items() if _close(gain, value)), None)
    if named and fan == "{weight}[0].numel()":
        return Formula(f"nn.init.kaiming_{form}_({{weight}}, nonlinearity={named!r})", gain)
    if form == "normal":
        return Formula(f"nn.init.normal_({{weight}}, std={gain:.4g} / {fan} ** 0.5)", gain)
    bound = f"{gain * math.sqrt(3):.4g} / {fan} ** 0.5"
    return Formula(f"nn.init.uniform_({{weight}}, -{bound}, {bound})", gain)


def _of_table(facts: Facts, table: Layer, draw: Normal) -> Formula | None:
    if _close(draw.std, table.fan_out**-0.5):
        return _by_fan("{weight}.shape[-1]", 1.0, draw.form)._replace(gain=None)
    if _close(draw.std, MODEST_STD) and facts.tied_head(table) and draw.form == "normal":
        std = f"min({MODEST_STD}, {{weight}}.shape[-1] ** -0.5)"
        return Formula(f"nn.init.normal_({{weight}}, std={std})")
    return Formula(draw.code("{weight}", None)) if draw.std in (1.0, MODEST_STD) else None


def _of_draw(facts: Facts, layer: Layer, draw: Normal, scheme: str) -> Formula | None:
    if isinstance(draw, Truncated):
        return Formula(draw.code("{weight}", None))
    if scheme.startswith("xavier") or scheme.endswith("fan_out"):
        fan_in, fan_out = stored_fans(layer)
        if (fan_in, fan_out) != (layer.fan_in, layer.fan_out):
            return None
        if scheme.endswith("fan_out"):
            return _by_fan("{weight}[:, 0].numel()", draw.std * fan_out**0.5, draw.form)._replace(
                gain=None
            )
        gain = draw.std * math.sqrt((fan_in + fan_out) / 2)
        return Formula(f"nn.init.xavier_{draw.form}_({{weight}}, gain={gain:.4g})")
    if layer.kind is Kind.EMBEDDING:
        return _of_table(facts, layer, draw)
    fan = _fan_in(layer, layer.inputs_first and layer.name in facts.model.source_names)
    gain, depth = draw.std * math.sqrt(layer.fan_in), facts.topology.depth
    # A multiplier may depend on the width in a way that one size does not show.
    if fan is None or layer.multiplier != 1:
        return None
    shrunk = _close(gain, depth**-0.5) or _close(draw.std, healthy_std(facts, layer))
    ends = layer.role is Role.BRANCH_END and not layer.ahead.norm and layer.declared_gain is None
    if ends and shrunk and not scheme.startswith(("he", "lecun")):
        std = f"{gain * depth**0.5:.4g} / ({{branches}} * {fan}) ** 0.5"
        return Formula(f"nn.init.normal_({{weight}}, std={std})", gain)
    textbook = any(_close(gain, value) for value in (*_NAMED_GAINS.values(), TEMPERED))
    if textbook or scheme.startswith("he") or _close(draw.std, healthy_std(facts, layer)):
        return _by_fan(fan, gain, draw.form)
    return None


def formula_of(facts: Facts, repair: Repair, scheme: str = "auto") -> Formula | None:
    """None if it is right only at this size."""
    action, layer = repair.action, facts.layer_named.get(repair.tensor)
    if repair.region or isinstance(facts.tensors[repair.tensor], Reparametrized):
        return None
    if isinstance(action, Rescale):
        return _of_draw(facts, layer, Normal(action.std), scheme) if layer and action.std else None
    if isinstance(action, Normal) and layer:
        return _of_draw(facts, layer, action, scheme)
    by_channels = getattr(action, "groups", 1) > 1
    return (
        None
        if by_channels or isinstance(action, Isometric)
        else Formula(action.code("{weight}", None))
    )
