"""The size that a healthy weight has in a given place."""

import math

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import ATTENTION_SLOTS, Kind, Layer, Role
from initaudit.analysis.schemes import expected_std

#: For tied tables, and tensors whose place in the network is unknown (Radford et al. 2018).
MODEST_STD = 0.02
#: A transformer ends 0.2 nats better in the language benchmark with its attention's inputs and the
#: ends of its branches at this share of unit size.
TEMPERED = 0.5


def _tempered(facts: Facts) -> float:
    return TEMPERED if facts.attentions else 1.0


def healthy_std(facts: Facts, layer: Layer) -> float:
    """The std that brings the layer's output, and a residual stream's sum, to unit size."""
    if layer.declared_gain is not None:
        return expected_std(layer)
    if layer.kind is Kind.EMBEDDING:
        if layer.multiplier > 1:
            return 1 / layer.multiplier
        tokens = (x for x in facts.layers if x.role is Role.TOKEN and layer.role is Role.POSITION)
        if table := next(tokens, None):  # positions that are larger than the tokens drown them
            return healthy_std(facts, table) * table.multiplier
        if facts.tied_head(layer):
            # A token's own logit grows with the width, not with its root.
            return min(MODEST_STD, 1 / math.sqrt(layer.fan_out))
        return 1 / math.sqrt(layer.fan_out) if facts.attentions else 1.0
    if layer.role is Role.ADAPTER and any(x.factors[0] == layer.name for x in facts.adapters):
        return 0.0
    if layer.role is Role.BRANCH_END and not layer.ahead.norm:
        return _tempered(facts) / math.sqrt(layer.fan_in * facts.topology.depth) / layer.multiplier
    return expected_std(layer) * (TEMPERED if layer.role in (Role.QKV, *ATTENTION_SLOTS) else 1)
