"""The repairs that rules share: what a healthy tensor in a given place looks like."""

from __future__ import annotations

import math

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.schemes import expected_std
from initaudit.lint.repairs import Region, Repair

#: For tensors whose place in the network is unknown.
MODEST_STD = 0.02


def healthy_std(facts: Facts, layer: Layer) -> float:
    """The std that brings the layer's output, and a residual stream's sum, to unit size."""
    if layer.declared_gain is not None:
        return expected_std(layer)
    if layer.kind == "embedding":
        if layer.multiplier > 1:
            return 1 / layer.multiplier
        return layer.fan_out**-0.5 if facts.attentions or facts.tied_head(layer) else 1.0
    if layer.role == "adapter" and layer.ahead.ends is not None:
        return 0.0
    if layer.role == "branch_end" and not layer.ahead.norm:
        return 1 / math.sqrt(layer.fan_in * len(facts.topology.branches)) / layer.multiplier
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


def moments_after(facts: Facts, repair: Repair) -> Moments:
    """Of a whole tensor that is filled, drawn or rescaled."""
    if repair.action == "fill":
        return Moments(repair.value + (repair.tensor in facts.offsets))
    return Moments(0.0, repair.value * repair.value)
