"""Follows the signal forward through the graph, and the gradient back, without any data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property

from initaudit.analysis.placement import SLOTS, Placement
from initaudit.analysis.propagation.moments import UNIT, Moments
from initaudit.analysis.propagation.transfer import Step, transfer
from initaudit.analysis.topology import Topology
from initaudit.model.graph import Node, Op
from initaudit.model.measurements import Measured

#: Below this share of the RMS, a measured signal may be float32 rounding.
ROUNDING = 1e-5
#: Constants beyond this are masks, which take no part in the signal.
MASK = 1e4

#: A stored tensor's moments, or those of its part with a label.
Values = Callable[[str, str], Moments]


def _source(node: Node, values: Values) -> Moments:
    attrs = node.attrs
    if node.op is Op.TENSOR:
        return values(attrs["name"], "")
    if node.op is Op.CONSTANT:
        mean, std = attrs.get("value", attrs.get("mean", 0.0)), attrs.get("std", 1.0)
        std = 0.0 if "value" in attrs else std
        return Moments(mean, std * std) if abs(mean) + std < MASK else Moments(0.0, float(std > 0))
    if node.op is Op.INDEX:
        return Moments(0.5, 0.0, 0.25)
    return UNIT


def _observe(step: Step, seen: Measured, node: Node, operands: list[Moments]) -> Step:
    """The step with every measured figure in the place of the predicted one."""
    known = {"dead": seen.dead, "saturated": seen.saturated, "logit_std": seen.logit_std}
    step = step._replace(**{key: v for key, v in known.items() if v is not None and v == v})  # type: ignore[arg-type]
    if not math.isfinite(seen.rms + seen.mean + (seen.signal or 0)):
        return step
    moments = step.moments
    share = moments.signal / moments.power if moments.power else 0.0
    signal = share * seen.rms * seen.rms
    if seen.signal is not None:
        blurred = seen.signal < ROUNDING * seen.rms
        signal = min(signal, (ROUNDING * seen.rms) ** 2) if blurred else seen.signal * seen.signal
    if node.op in (Op.POOL, Op.REDUCE) and operands[0].signal and signal:
        moments = moments._replace(
            dilution=operands[0].dilution * min(signal / operands[0].signal, 1)
        )
    fixed = max(seen.rms * seen.rms - seen.mean * seen.mean - signal, 0.0)
    return step._replace(moments=moments._replace(mean=seen.mean, fixed=fixed, signal=signal))


class Flow:
    """One pass for inputs of unit variance. Measurements, if given, overrule the prediction."""

    def __init__(
        self,
        topology: Topology,
        placement: Placement,
        values: Values,
        measured: Mapping[int, Measured] | None = None,
    ) -> None:
        self._topology = topology
        self.steps: list[Step] = []
        attentions = {attention.node: attention for attention in placement.attentions}
        for index, node in enumerate(topology.nodes):
            operands = [self.steps[i].moments for i in node.inputs]
            if index in attentions:
                for slot, layer in enumerate(attentions[index][1:]):
                    if isinstance(layer, int) or layer is None or len(layer.parts) == 1:
                        continue
                    fused, own = values(layer.name, ""), values(layer.name, SLOTS[slot])
                    operands[slot] = operands[slot].scaled(own.rms / (fused.rms or 1))
            if node.op is Op.NORM:
                node.attrs["on_signal"] = not topology.static[index]
            is_source = node.op is Op.INDEX or not node.inputs
            step = Step(_source(node, values), ()) if is_source else transfer(node, operands)
            if measured and index in measured and not topology.static[index]:
                step = _observe(step, measured[index], node, operands)
            moments = step.moments.clipped()
            if (
                node.op is not Op.EMBEDDING
                and (table := placement.layer_at.get(index))
                and table.kind == "embedding"
            ):
                moments = Moments(moments.mean, 0.0, moments.fixed + moments.signal)
            self.steps.append(step if moments is step.moments else step._replace(moments=moments))

    def __getitem__(self, index: int) -> Moments:
        return self.steps[index].moments

    @cached_property
    def gradients(self) -> list[float]:
        """By node, the RMS of the gradient when that at each output is one."""
        nodes = self._topology.nodes
        powers = [0.0] * len(nodes)
        for index in self._topology.outputs:
            powers[index] = 1.0
        for index in reversed(range(len(nodes))):
            for source, slope in zip(nodes[index].inputs, self.steps[index].slopes, strict=False):
                if slope and powers[index]:
                    powers[source] = min(1e200, powers[source] + powers[index] * slope)
        return [math.sqrt(power) for power in powers]
