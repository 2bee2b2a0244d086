"""What each op does to the moments of its operands, in training mode, and to the gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from initaudit.analysis.activations import Elementwise, named
from initaudit.analysis.propagation import moments
from initaudit.analysis.propagation.moments import UNIT, Moments, activate, add, contract, multiply
from initaudit.model import ops
from initaudit.model.ops import USUAL_HEAD_SIZE, Cell, NormKind, Reduction

#: Stand-ins where the source gives no shapes: a 7x7 map, a short sequence, a common width.
USUAL_POSITIONS = 49
USUAL_TOKENS = 16
USUAL_WIDTH = 64
#: Enough for a recurrent state to settle.
RECURRENT_STEPS = 6
#: Only an exponential enlarges a signal this much.
OVERFLOWING = 1e12


class Prediction(NamedTuple):
    """A node's output, and what else the rules ask about it."""

    moments: Moments
    #: For each operand, the factor on the gradient's power.
    slopes: Sequence[float] = (1.0,)
    dead: float = 0.0
    saturated: float = 0.0
    logit_std: float = 0.0


class Operands(NamedTuple):
    """What an op is applied to."""

    moments: Sequence[Moments]
    #: The true fans of a layer; those of a recurrent one are its input's and its state's width.
    fans: tuple[int, int] | None
    #: Whether any of it depends on the model's input.
    varies: bool


def _product(op: ops.Product, operands: Operands) -> Prediction:
    a, b = operands.moments
    inner = (op.inner if isinstance(op, ops.MatMul) else None) or USUAL_WIDTH
    fan_in, fan_out = operands.fans or (inner, inner)
    inside = op.coverage if isinstance(op, ops.Conv) else 1.0
    out = contract(a, b, fan_in * inside)
    slopes = (fan_out * inside * b.power, fan_out * a.power)
    return Prediction(out._replace(dilution=out.dilution * inside), slopes)


def _embedding(op: ops.Embedding, operands: Operands) -> Prediction:
    ids, table = operands.moments
    same_row = not (ids.fixed or ids.signal)
    return Prediction(
        table if same_row else Moments(table.mean, 0.0, table.fixed + table.signal), (0.0, 1.0)
    )


def _recurrent(op: ops.Recurrent, operands: Operands) -> Prediction:
    x, input_weight, hidden_weight, *biases = operands.moments
    cell, (inputs, units) = op.cell, operands.fans or (USUAL_WIDTH, USUAL_WIDTH)
    drive = contract(x, input_weight, inputs)
    for bias in biases:
        drive = add(drive, bias)
    hidden = memory = Moments()
    for _ in range(RECURRENT_STEPS):
        before = add(drive, contract(hidden, hidden_weight, units))
        new, response = activate(before, named("relu" if cell is Cell.RELU else "tanh"))
        if cell.gates == 1:
            hidden = new
            continue
        gate = activate(before, named("sigmoid"))[0]
        memory = add(multiply(gate, memory), multiply(gate, new))
        hidden = multiply(gate, activate(memory, named("tanh"))[0]) if cell is Cell.LSTM else memory
    slope = hidden.signal / x.signal if x.signal else 0.0
    return Prediction(hidden._replace(chaos=x.chaos), (slope,), saturated=response.saturated)


def _concentration(logit_variance: float, count: int) -> float:
    """The expected sum of a softmax's squared weights: 1/count when flat, one when saturated."""
    peaked = logit_variance / (logit_variance + 3.3 * math.log(count + 1))
    return 1 / count + (1 - 1 / count) * peaked


def _attention(op: ops.Attention, operands: Operands) -> Prediction:
    query, key, value = operands.moments
    size = op.head_size or USUAL_HEAD_SIZE
    scale = op.scale or size**-0.5
    variance = min(scale * scale * size * query.power * key.power, 1e200)
    tokens = max(op.tokens or USUAL_TOKENS, 1)
    # Halfway, in logarithm, between every token and the few that a causal mask leaves.
    kept = _concentration(variance, max(round(tokens / math.sqrt(1 + math.log(tokens))), 1))
    out = moments.average(value, kept)
    out = out._replace(shared=max(out.shared, 1 - kept))
    logits = scale * scale * size * value.signal * kept * (1 - kept)
    return Prediction(
        out, (logits * key.power, logits * query.power, kept), logit_std=math.sqrt(variance)
    )


def _norm(op: ops.Norm, operands: Operands) -> Prediction:
    (x,), kind = operands.moments, op.kind
    if kind in (NormKind.BATCH, NormKind.INSTANCE) and operands.varies:
        x = x._replace(mean=0.0, fixed=0.0, dilution=1.0)
    elif kind not in (NormKind.RMS, NormKind.L2):
        x = x._replace(mean=0.0)
    if kind is NormKind.CENTRE:
        return Prediction(x)
    count = op.size or USUAL_WIDTH if kind is NormKind.L2 else 1
    power = count * x.power + op.eps
    factor = op.factor / math.sqrt(power) if power > 1e-300 else 0.0
    return Prediction(x.scaled(factor), (factor * factor,))


def _function(op: Elementwise, operands: Operands) -> Prediction:
    (x,), function = operands.moments, op.activation
    if function.slope is not None:
        return Prediction(
            add(x.scaled(function.slope), Moments(function.at_zero)), (function.slope**2,)
        )
    spread = x.fixed + x.signal
    if function.name == "other" and 16 * x.mean * x.mean > spread > x.mean * x.mean / 25:
        # What feeds a root, a logarithm or an exponent has one sign, which a Gaussian's tail lacks.
        x = x.scaled(abs(x.mean) / 5 / math.sqrt(spread))._replace(mean=x.mean)
    out, response = activate(x, function)
    if function.name == "other" and operands.varies and out.rms > OVERFLOWING * max(x.rms, 1):
        # A wide exponent is one that the model keeps negative, as in a decay or a softmax.
        out, response = activate(x.scaled(1 / 5)._replace(mean=-x.rms), function)
    return Prediction(out, (response.slope_power,), response.dead, response.saturated)


def _add(op: ops.Binary, operands: Operands) -> Prediction:
    a, b = operands.moments
    return Prediction(add(a, b if isinstance(op, ops.Add) else b.scaled(-1)), (1.0, 1.0))


def _multiply(op: ops.Binary, operands: Operands) -> Prediction:
    a, b = operands.moments
    if isinstance(op, ops.Divide):
        b = Moments(1 / b.rms if b.power > 1e-300 else 1.0)
    return Prediction(multiply(a, b), (b.power, a.power))


def _reduce(op: ops.Reduce, operands: Operands) -> Prediction:
    (x,), kind = operands.moments, op.kind
    size = max(op.size or (1 if kind is Reduction.SUM else USUAL_POSITIONS), 1)
    if kind is Reduction.MEAN:
        return Prediction(moments.average(x, 1 / size), (1 / size,))
    if kind is Reduction.SUM:
        return Prediction(contract(x, Moments(1.0), size))
    if kind is Reduction.MAX:
        # The largest of n normal values lies near sqrt(2 ln n) - 0.55 stds above their mean.
        lift = max(math.sqrt(2 * math.log(size)) - 0.55, 0) * math.sqrt(x.signal * (1 - x.shared))
        return Prediction(x._replace(mean=x.mean + lift))
    spread = x.fixed + x.signal
    levels = {Reduction.VARIANCE: spread, Reduction.STD: math.sqrt(spread)}
    level = levels.get(kind, x.rms * math.sqrt(size))
    return Prediction(Moments(level, 0.0, level * level / size * bool(x.signal), 0.0, 1 / size))


def _softmax(op: ops.Softmax, operands: Operands) -> Prediction:
    (x,), count = operands.moments, max(op.size or USUAL_TOKENS, 1)
    variance = x.fixed + x.signal
    if op.log:
        return Prediction(
            x._replace(mean=-math.log(count) - min(variance / 2, 2 * math.sqrt(variance)))
        )
    excess = (_concentration(variance, count) - 1 / count) / count
    out = x.scaled(math.sqrt(excess / variance)) if variance else x
    return Prediction(out._replace(mean=1 / count), (count**-2,), logit_std=math.sqrt(variance))


def _dropout(op: ops.Dropout, operands: Operands) -> Prediction:
    (x,), kept = operands.moments, max(1 - op.rate, 1e-3)
    return Prediction(x._replace(fixed=x.fixed + x.power * (1 / kept - 1)), (1 / kept,))


def _merge(op: ops.Op, operands: Operands) -> Prediction:
    """Concatenations, selections, and whatever else can only be taken to pass its input on."""
    parts = operands.moments
    if not parts:
        return Prediction(UNIT)
    sizes = [float(part.signal > 0) for part in parts]
    if isinstance(op, ops.Concat) and op.sizes:
        sizes = [*map(float, op.sizes)]
    sizes = sizes if any(sizes) else [1.0] + [0.0] * (len(parts) - 1)
    return Prediction(moments.mix(parts, sizes), [float(size > 0) for size in sizes])


_TRANSFERS: dict[type[ops.Op], Callable[[Any, Operands], Prediction]] = {
    **dict.fromkeys((ops.Linear, ops.MatMul, ops.Conv), _product),
    **dict.fromkeys((ops.Add, ops.Subtract), _add),
    **dict.fromkeys((ops.Multiply, ops.Divide), _multiply),
    **dict.fromkeys((ops.Reduce, ops.Pool), _reduce),
    ops.Embedding: _embedding,
    ops.Recurrent: _recurrent,
    ops.Attention: _attention,
    ops.Norm: _norm,
    ops.Softmax: _softmax,
    ops.Dropout: _dropout,
    Elementwise: _function,
}


def transfer(op: ops.Op, operands: Operands) -> Prediction:
    """For any op that has operands."""
    return _TRANSFERS.get(type(op), _merge)(op, operands)
