"""The repairs that rules share: what a healthy tensor in a given place looks like."""

from __future__ import annotations

import math

from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import forget_gates, is_deliberate, sets_step_sizes
from initaudit.analysis.layers import Layer
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.schemes import expected_std
from initaudit.lint.repairs import Region, Repair

#: For tied tables, and tensors whose place in the network is unknown.
MODEST_STD = 0.02


def healthy_std(facts: Facts, layer: Layer) -> float:
    """The std that brings the layer's output, and a residual stream's sum, to unit size."""
    if layer.declared_gain is not None:
        return expected_std(layer)
    if layer.kind == "embedding":
        if layer.multiplier > 1:
            return 1 / layer.multiplier
        if facts.tied_head(layer):
            # A token's own logit grows with the width, not with its root.
            return min(MODEST_STD, layer.fan_out**-0.5)
        return layer.fan_out**-0.5 if facts.attentions else 1.0
    if layer.role == "adapter" and layer.ahead.ends is not None:
        return 0.0
    if layer.role == "branch_end" and not layer.ahead.norm:
        return 1 / math.sqrt(layer.fan_in * facts.topology.depth) / layer.multiplier
    return expected_std(layer)


def region_of(layer: Layer, index: int) -> Region | None:
    """Where a piece of a fused matrix lies in the stored tensor."""
    if len(layer.parts) == 1 or layer.tensor.shape[0] != layer.parts[-1].rows.stop:
        return None
    part = layer.parts[index]
    axis, span = (1, part.columns) if len(part.columns) < part.width else (0, part.rows)
    return Region(axis, span.start, span.stop)


def rescale(layer: Layer, std: float, part: int | None = None) -> Repair:
    """Keep the draw, and change only its size."""
    region = None if part is None else region_of(layer, part)
    stats = layer.stats if region is None or part is None else layer.part_stats[part]
    if not stats.std or not std:
        return Repair(layer.name, "normal" if std else "fill", std, region=region)
    return Repair(layer.name, "rescale", std, std / stats.std, region)


def rescale_to_health(facts: Facts, layer: Layer) -> Repair:
    return rescale(layer, healthy_std(facts, layer))


def reset(facts: Facts, name: str) -> Repair:
    """Draw or fill any tensor anew, as its place calls for."""
    if layer := facts.layer_named.get(name):
        std = healthy_std(facts, layer)
        return Repair(name, "normal" if std else "fill", std)
    if vector := facts.vectors.get(name):
        return Repair(name, "fill", 1 - vector.offset if vector.role in ("gain", "scale") else 0.0)
    if name.endswith(("running_var", "running_mean")):
        return Repair(name, "fill", float(name.endswith("var")))
    if len(facts.tensors[name].shape) < 2 and name.endswith(("bias", "weight")):
        return Repair(name, "fill", float(name.endswith("weight")))
    return Repair(name, "normal", MODEST_STD)


def set_forget_gates(facts: Facts, name: str, level: float) -> list[Repair]:
    """Where one tensor holds both of a cell's biases, each gets its share."""
    gates, axis = forget_gates(facts, name), len(facts.tensors[name].shape) - 1
    return [
        Repair(name, "fill", level / len(gates), region=Region(axis, g.start, g.stop))
        for g in gates
    ]


def bias_start(facts: Facts, name: str, keep: bool) -> list[Repair]:
    """Zero, but for forget gates and step sizes. ``keep`` leaves a bias that is right already."""
    layer = facts.vectors[name].layer
    if layer and sets_step_sizes(facts, layer):
        return [] if keep and is_deliberate(facts, name) else [Repair(name, "step_sizes")]
    gates = set_forget_gates(facts, name, 1.0) if layer and name == layer.biases[-1] else []
    if (
        keep
        and not gates
        and (
            facts.stats[name].zero
            or (layer and layer.role == "head" and is_deliberate(facts, name))
        )
    ):
        return []
    return [Repair(name, "fill"), *gates]


def orthogonal(facts: Facts, layer: Layer, gain: float | None = None) -> list[Repair]:
    """Each part on its own. A kernel that sees every position gets a delta (Xiao et al. 2018)."""
    gain = gain or layer.declared_gain or (1.0 if layer.role == "head" else layer.activation.gain)
    if layer.taps > 1 and layer.node is not None and layer.kind != "transposed_conv":
        strides = facts.topology.nodes[layer.node].attrs.get("stride", ())
        if all(length % 2 for length in layer.tensor.shape[2:]) and math.prod(strides) == 1:
            return [Repair(layer.name, "delta", gain, layer.groups)]
    if layer.kind == "linear" and len(layer.tensor.shape) == 3:
        regions = [Region(0, index, index + 1) for index in range(layer.tensor.shape[0])]
        return [Repair(layer.name, "orthogonal", gain, region=region) for region in regions]
    parts = dict.fromkeys(region_of(layer, index) for index in range(len(layer.parts)))
    return [Repair(layer.name, "orthogonal", gain, region=region) for region in parts]


def moments_after(facts: Facts, repair: Repair) -> Moments:
    """Of a whole tensor that is filled, drawn or rescaled."""
    if repair.action == "fill":
        return Moments(repair.value + (repair.tensor in facts.offsets))
    return Moments(0.0, repair.value * repair.value)
