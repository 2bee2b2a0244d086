"""Follows the signal forward through the graph, and the gradient back, without any data."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property

from initaudit.analysis.layers import ATTENTION_SLOTS, Kind
from initaudit.analysis.placement import Placement
from initaudit.analysis.propagation.moments import UNIT, Moments
from initaudit.analysis.propagation.transfer import Operands, Prediction, transfer
from initaudit.model import ops
from initaudit.model.measurements import Measured

#: Below this share of the RMS, a measured signal may be float32 rounding.
ROUNDING = 1e-5

#: A stored tensor's moments, or those of its part with a label.
Values = Callable[[str, str], Moments]


def _source(op: ops.Op, values: Values) -> Moments:
    if isinstance(op, ops.Stored):
        return values(op.name, "")
    if isinstance(op, ops.Constant):
        masks = not abs(op.mean) + op.std < -ops.MASKED
        return Moments(0.0, float(op.std > 0)) if masks else Moments(op.mean, op.std * op.std)
    return Moments(0.5, 0.0, 0.25) if isinstance(op, ops.Index) else UNIT


def _observe(step: Prediction, seen: Measured, op: ops.Op, operands: list[Moments]) -> Prediction:
    """The prediction with every measured figure in the place of the predicted one."""
    known = {"dead": seen.dead, "saturated": seen.saturated, "logit_std": seen.logit_std}
    step = step._replace(**{key: v for key, v in known.items() if v is not None and v == v})  # type: ignore[arg-type]
    if not math.isfinite(seen.rms + seen.mean + (seen.signal or 0)):
        return step
    moments = step.moments
    share = moments.signal / moments.power if moments.power else 0.0
    signal = share * seen.rms * seen.rms
    if seen.signal is not None:
        step_size = ROUNDING * seen.rms
        blurred = seen.signal < step_size
        signal = min(signal, step_size * step_size) if blurred else seen.signal * seen.signal
    if isinstance(op, ops.Reduce) and operands[0].signal and signal:
        moments = moments._replace(
            dilution=operands[0].dilution * min(signal / operands[0].signal, 1)
        )
    fixed = max(seen.rms * seen.rms - seen.mean * seen.mean - signal, 0.0)
    return step._replace(moments=moments._replace(mean=seen.mean, fixed=fixed, signal=signal))


class Flow:
    """One pass for inputs of unit variance. Measurements, if given, overrule the prediction."""

    def __init__(
        self, placement: Placement, values: Values, measured: Mapping[int, Measured]
    ) -> None:
        self._topology = topology = placement.topology
        self.steps: list[Prediction] = []
        uses, places = placement.uses, placement.places
        for index, (op, inputs, *_) in enumerate(topology.nodes):
            operands, varies = [self.steps[i].moments for i in inputs], not topology.static[index]
            for slot, source in enumerate(placement.attentions.get(index, ())):
                if source is not None and len(places[source].parts) > 1:
                    name = places[source].name
                    fused, own = values(name, ""), values(name, ATTENTION_SLOTS[slot])
                    operands[slot] = operands[slot].scaled(own.rms / (fused.rms or 1))
            if not inputs or isinstance(op, ops.Index):
                step = Prediction(_source(op, values), ())
            else:
                step = transfer(op, Operands(operands, uses.fans.get(index), varies))
            if varies and index in measured:
                step = _observe(step, measured[index], op, operands)
            moments, layer = step.moments.clipped(), placement.layer_at.get(index)
            is_table = layer is not None and places[layer].kind is Kind.EMBEDDING
            if is_table and not isinstance(op, ops.Embedding):  # it is added whole, row by position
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
