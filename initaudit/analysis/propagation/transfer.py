"""What each op does to the moments of its operands, in training mode, and to the gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from initaudit.analysis.activations import named
from initaudit.analysis.propagation.moments import (
    UNIT,
    Moments,
    activate,
    add,
    average,
    contract,
    mix,
    multiply,
)
from initaudit.model.graph import Node, Op

#: Stand-ins where the source gives no shapes: a 7x7 map, a short sequence, a common width.
USUAL_POSITIONS = 49
USUAL_TOKENS = 16
USUAL_WIDTH = 64
#: Enough for a recurrent state to settle.
RECURRENT_STEPS = 6


class Step(NamedTuple):
    """A node's output, and what else the rules ask about it."""

    moments: Moments
    #: For each operand, the factor on the gradient's power.
    slopes: Sequence[float] = (1.0,)
    dead: float = 0.0
    saturated: float = 0.0
    logit_std: float = 0.0


def _coverage(node: Node, taps: int) -> float:
    """The share of a kernel's taps that fall inside the zero-padded input."""
    source, kernel = node.attrs.get("shapes", (None, None))
    padding = node.attrs.get("padding")
    if (
        not (source and kernel and padding and node.shape)
        or node.attrs.get("transposed")
        or taps == 1
    ):
        return 1.0
    share, axes = 1.0, len(kernel) - 2
    for axis in range(-axes, 0):
        if min(len(source), len(node.shape), len(padding)) < -axis or not isinstance(
            padding[axis], int
        ):
            return 1.0
        stride, dilation = (
            (node.attrs.get(key) or (1,) * axes)[axis] for key in ("stride", "dilation")
        )
        count, inside = node.shape[axis], 0
        for tap in range(min(kernel[axis], 64)):
            first = tap * dilation - padding[axis]
            inside += max(
                min((source[axis] - 1 - first) // stride + 1, count) - max(-(first // stride), 0), 0
            )
        share *= inside / max(count * min(kernel[axis], 64), 1) or 1.0
    return share


def _linear(node: Node, operands: Sequence[Moments]) -> Step:
    a, b = operands
    kernel = node.attrs.get("shapes", (None, None))[1]
    inner = node.attrs.get("inner") or (math.prod(kernel[1:]) if kernel else USUAL_WIDTH)
    fan_in, fan_out = node.attrs.get("fans", (inner, inner))
    inside = _coverage(node, math.prod(kernel[2:])) if node.op is Op.CONV and kernel else 1.0
    out = contract(a, b, fan_in * inside)
    slopes = (fan_out * inside * b.power, fan_out * a.power)
    return Step(out if inside == 1 else out._replace(dilution=out.dilution * inside), slopes)


def _embedding(node: Node, operands: Sequence[Moments]) -> Step:
    ids, table = operands
    same_row = not (ids.fixed or ids.signal)
    return Step(
        table if same_row else Moments(table.mean, 0.0, table.fixed + table.signal), (0.0, 1.0)
    )


def _recurrent(node: Node, operands: Sequence[Moments]) -> Step:
    x, input_weight, hidden_weight, *biases = operands
    cell, (inputs, units) = node.attrs["cell"], node.attrs["fans"]
    drive = contract(x, input_weight, inputs)
    for bias in biases:
        drive = add(drive, bias)
    hidden = memory = Moments()
    for _ in range(RECURRENT_STEPS):
        before = add(drive, contract(hidden, hidden_weight, units))
        new, response = activate(before, named("relu" if cell == "relu" else "tanh"))
        if cell not in ("lstm", "gru"):
            hidden = new
            continue
        gate = activate(before, named("sigmoid"))[0]
        memory = add(multiply(gate, memory), multiply(gate, new))
        hidden = multiply(gate, activate(memory, named("tanh"))[0]) if cell == "lstm" else memory
    slope = hidden.signal / x.signal if x.signal else 0.0
    return Step(hidden._replace(chaos=x.chaos), (slope,), saturated=response.saturated)


def _concentration(logit_variance: float, count: int) -> float:
    """The expected sum of a softmax's squared weights: 1/count when flat, one when saturated."""
    peaked = logit_variance / (logit_variance + 3.3 * math.log(count + 1))
    return 1 / count + (1 - 1 / count) * peaked


def _attention(node: Node, operands: Sequence[Moments]) -> Step:
    query, key, value = operands
    size = node.attrs.get("head_size") or USUAL_WIDTH
    scale = node.attrs.get("scale") or size**-0.5
    variance = min(scale * scale * size * query.power * key.power, 1e200)
    tokens = max(node.attrs.get("tokens") or USUAL_TOKENS, 1)
    # Halfway, in logarithm, between every token and the few that a causal mask leaves.
    kept = _concentration(variance, max(round(tokens / math.sqrt(1 + math.log(tokens))), 1))
    out = average(value, kept)
    out = out._replace(shared=max(out.shared, 1 - kept))
    logits = scale * scale * size * value.signal * kept * (1 - kept)
    return Step(
        out, (logits * key.power, logits * query.power, kept), logit_std=math.sqrt(variance)
    )


def _norm(node: Node, operands: Sequence[Moments]) -> Step:
    (x,), kind = operands, node.attrs["kind"]
    if kind in ("batch", "instance") and (x.signal or node.attrs.get("on_signal")):
        x = x._replace(mean=0.0, fixed=0.0, dilution=1.0)
    elif kind not in ("rms", "l2"):
        x = x._replace(mean=0.0)
    if kind == "centre":
        return Step(x)
    count = node.attrs.get("size") or USUAL_WIDTH if kind == "l2" else 1
    power = count * x.power + node.attrs.get("eps", 1e-24 if kind == "l2" else 1e-5)
    factor = node.attrs.get("factor", 1.0) / math.sqrt(power) if power > 1e-300 else 0.0
    return Step(x.scaled(factor), (factor * factor,))


def _function(node: Node, operands: Sequence[Moments]) -> Step:
    (x,), function = operands, node.attrs["activation"]
    if function.slope is not None:
        return Step(add(x.scaled(function.slope), Moments(function.at_zero)), (function.slope**2,))
    spread = x.fixed + x.signal
    if function.name == "other" and 16 * x.mean * x.mean > spread > x.mean * x.mean / 25:
        # What feeds a root, a logarithm or an exponent has one sign, which a Gaussian's tail lacks.
        x = x.scaled(abs(x.mean) / 5 / math.sqrt(spread))._replace(mean=x.mean)
    out, response = activate(x, function)
    return Step(out, (response.slope_power,), response.dead, response.saturated)


def _add(node: Node, operands: Sequence[Moments]) -> Step:
    a, b = operands
    return Step(add(a, b if node.op is Op.ADD else b.scaled(-1)), (1.0, 1.0))


def _multiply(node: Node, operands: Sequence[Moments]) -> Step:
    a, b = operands
    if node.op is Op.DIVIDE:
        b = Moments(1 / b.rms if b.power > 1e-300 else 1.0)
    return Step(multiply(a, b), (b.power, a.power))


def _pool(node: Node, operands: Sequence[Moments]) -> Step:
    (x,), kind = operands, node.attrs["kind"]
    size = max(node.attrs.get("size") or (1 if kind == "sum" else USUAL_POSITIONS), 1)
    if kind == "mean":
        return Step(average(x, 1 / size), (1 / size,))
    if kind == "sum":
        return Step(contract(x, Moments(1.0), size))
    if kind == "max":
        # The largest of n normal values lies near sqrt(2 ln n) - 0.55 stds above their mean.
        lift = max(math.sqrt(2 * math.log(size)) - 0.55, 0) * math.sqrt(x.signal * (1 - x.shared))
        return Step(x._replace(mean=x.mean + lift))
    spread = x.fixed + x.signal
    level = {"variance": spread, "std": math.sqrt(spread), "l2": x.rms * math.sqrt(size)}[kind]
    return Step(Moments(level, 0.0, level * level / size * bool(x.signal), 0.0, 1 / size))


def _softmax(node: Node, operands: Sequence[Moments]) -> Step:
    (x,), count = operands, max(node.attrs.get("size") or USUAL_TOKENS, 1)
    variance = x.fixed + x.signal
    if node.attrs.get("log"):
        return Step(x._replace(mean=-math.log(count) - min(variance / 2, 2 * math.sqrt(variance))))
    excess = (_concentration(variance, count) - 1 / count) / count
    out = x.scaled(math.sqrt(excess / variance)) if variance else x
    return Step(out._replace(mean=1 / count), (count**-2,), logit_std=math.sqrt(variance))


def _dropout(node: Node, operands: Sequence[Moments]) -> Step:
    (x,), kept = operands, max(1 - node.attrs["p"], 1e-3)
    return Step(x._replace(fixed=x.fixed + x.power * (1 / kept - 1)), (1 / kept,))


def _merge(node: Node, operands: Sequence[Moments]) -> Step:
    """Concatenations, selections, and whatever else can only be taken to pass its input on."""
    shapes = node.attrs.get("shapes", ())
    if node.op is Op.CONCAT and shapes and all(shapes) and all(map(math.prod, shapes)):
        sizes = [float(math.prod(shape)) for shape in shapes]
    else:
        sizes = [float(operand.signal > 0) for operand in operands]
    if not operands:
        return Step(UNIT)
    sizes = sizes if any(sizes) else [1.0] + [0.0] * (len(operands) - 1)
    return Step(mix(operands, sizes), [float(size > 0) for size in sizes])


_TRANSFERS: dict[Op, Callable[[Node, Sequence[Moments]], Step]] = {
    Op.LINEAR: _linear,
    Op.MATMUL: _linear,
    Op.CONV: _linear,
    Op.EMBEDDING: _embedding,
    Op.RECURRENT: _recurrent,
    Op.ATTENTION: _attention,
    Op.NORM: _norm,
    Op.FUNCTION: _function,
    Op.ADD: _add,
    Op.SUBTRACT: _add,
    Op.MULTIPLY: _multiply,
    Op.DIVIDE: _multiply,
    Op.POOL: _pool,
    Op.REDUCE: _pool,
    Op.SOFTMAX: _softmax,
    Op.DROPOUT: _dropout,
}


def transfer(node: Node, operands: Sequence[Moments]) -> Step:
    """For any node that has operands."""
    return _TRANSFERS.get(node.op, _merge)(node, operands)
