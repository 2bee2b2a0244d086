"""Ops that carry weights or mix positions: each expands into primitives."""

import math
from typing import Any

from initaudit.formats.aten.builder import Call, Table, Value
from initaudit.model import ops
from initaudit.model.graph import Window, convolution
from initaudit.model.ops import Cell, NormKind, Reduction

TABLE = Table()

RECURRENT_STACKS = "lstm gru rnn_tanh rnn_relu"
#: Those, and the forms that they take on a device, which are all that scripted code shows.
ALL_STACKS = frozenset(f"{RECURRENT_STACKS} lstm_mps cudnn_rnn miopen_rnn".split())
#: In the order of cuDNN's modes.
_CELLS = (Cell.RELU, Cell.TANH, Cell.LSTM, Cell.GRU)
#: The position of the dropout rate among each attention op's arguments.
_KERNELS = {"attention": 4, "flash_attention": 3, "flash_attention_for_cpu": 3}
_KERNELS |= {"efficient_attention": 5, "cudnn_attention": 5}
_KERNELS |= {"attention_math": 4, "attention_math_for_mps": 4, "fused_attention_overrideable": 4}
ATTENTIONS = {f"scaled_dot_product_{kernel}": place for kernel, place in _KERNELS.items()}


@TABLE.of("linear")
def _linear(call: Call) -> Value:
    product = call.emit(ops.Linear(), call.x, call.arg(1, "weight"))
    return call.affine(product, None, call.arg(2, "bias"))


@TABLE.of("matmul linalg_matmul mm bmm mv dot grouped_mm")
def _matmul(call: Call) -> Value:
    a, b = call.inputs[:2]
    bias = call.arg(3, "bias") if call.name == "grouped_mm" else None
    return call.affine(call.emit(ops.MatMul(inner=a.shape[-1]), a, b), None, bias)


@TABLE.of("addmm baddbmm addmv")
def _add_matmul(call: Call) -> Value:
    bias, a, b = call.inputs
    product = call.emit(ops.MatMul(inner=a.shape[-1]), a, b)
    scaled = call.scaled(product, call.kwargs.get("alpha", 1))
    beta = call.kwargs.get("beta", 1)
    if not beta:  # the first argument is ignored, even if it holds NaN
        return call.emit(ops.Move(), scaled)
    return call.emit(ops.Add(), scaled, call.scaled(bias, beta))


@TABLE.of("outer")
def _outer(call: Call) -> Value:
    return call.emit(ops.Multiply(), *call.inputs)


@TABLE.of("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def _convolution(call: Call) -> Value:
    weight = call.arg(1, "weight")
    kernel = weight.shape[2:]

    def per_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * len(kernel) if len(values) == 1 else values

    transposed = "transpose" in call.name
    dilation = per_axis(call.arg(7 if transposed else 5, "dilation", 1))
    general = call.name == "convolution"
    padding = call.arg(4, "padding", 0)
    if padding == "same":
        padding = [d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True)]
    stride, padding = call.arg(3, "stride", 1), 0 if padding == "valid" else padding
    op = convolution(
        Window(kernel, per_axis(stride), per_axis(padding), dilation),
        call.arg(8 if general else 6, "groups", 1),
        bool(call.arg(6, "transposed")) if general else transposed,
        call.x.shape[-len(kernel) :],
    )
    return call.affine(call.emit(op, call.x, weight), None, call.arg(2, "bias"))


@TABLE.of("embedding")
def _embedding(call: Call) -> Value:
    return call.emit(ops.Embedding(), call.arg(1, "indices"), call.x)


@TABLE.of("embedding_bag")
def _embedding_bag(call: Call) -> Value:
    ids = call.arg(1, "indices")
    rows = call.emit(ops.Embedding(), ids, call.x, shape=(ids.size, call.shape[-1]))
    kind = (Reduction.SUM, Reduction.MEAN, Reduction.MAX)[call.arg(4, "mode", 0)]
    return call.emit(ops.Reduce(kind, max(ids.size // max(call.shape[0], 1), 1)), rows)


@TABLE.of("layer_norm native_layer_norm")
def _layer_norm(call: Call) -> Value:
    size = math.prod(call.arg(1, "normalized_shape"))
    result = call.emit(ops.Norm(NormKind.LAYER, call.number(4, "eps", 1e-5), size), call.x)
    return call.affine(result, call.arg(2, "weight"), call.arg(3, "bias"))


@TABLE.of("rms_norm fused_rms_norm")
def _rms_norm(call: Call) -> Value:
    size = math.prod(call.arg(1, "normalized_shape"))
    result = call.emit(ops.Norm(NormKind.RMS, call.number(3, "eps", 2.0**-23), size), call.x)
    return call.affine(result, call.arg(2, "weight"), None)


@TABLE.of("group_norm")
def _group_norm(call: Call) -> Value:
    size = math.prod(call.shape[1:]) // call.arg(1, "num_groups")
    result = call.emit(ops.Norm(NormKind.GROUP, call.number(4, "eps", 1e-5), size), call.x)
    return call.affine(result, call.arg(2, "weight"), call.arg(3, "bias"))


@TABLE.of("native_group_norm")
def _native_group_norm(call: Call) -> Value:
    size = math.prod(call.shape[1:]) // call.arg(6, "group")
    result = call.emit(ops.Norm(NormKind.GROUP, call.number(7, "eps"), size), call.x)
    return call.affine(result, call.arg(1, "weight"), call.arg(2, "bias"))


@TABLE.of(
    """batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm native_batch_norm_legit
    native_batch_norm_legit_functional instance_norm"""
)
def _batch_norm(call: Call) -> Value:
    instance = call.name == "instance_norm"
    eps = call.number(7, "eps", 1e-5)
    if call.arg(5, "use_input_stats" if instance else "training", True):
        kind = NormKind.INSTANCE if instance else NormKind.BATCH
        size = math.prod(call.shape[2:]) * (1 if instance else call.shape[0])
        result = call.emit(ops.Norm(kind, eps, size), call.x)
    else:  # frozen by the model's own code, even in training
        variance = call.arg(4, "running_var")
        factor = call.function("rsqrt", call.emit(ops.Add(), variance, eps, shape=variance.shape))
        centred = call.emit(ops.Subtract(), call.x, call.arg(3, "running_mean"))
        result = call.emit(ops.Multiply(), centred, factor)
    return call.affine(result, call.arg(1, "weight"), call.arg(2, "bias"))


@TABLE.of("weight_norm weight_norm_interface")
def _weight_norm(call: Call) -> Value:
    direction, length = call.inputs
    size = direction.size // length.size
    norm = call.emit(ops.Reduce(Reduction.L2, size), direction, shape=length.shape)
    return call.emit(ops.Multiply(), call.emit(ops.Divide(), direction, norm), length)


@TABLE.of(
    " ".join(
        f"{adaptive}{kind}_pool{axes}d{indices}"
        for adaptive in ("", "adaptive_")
        for kind, indices in (("avg", ""), ("max", ""), ("max", "_with_indices"))
        for axes in (1, 2, 3)
    )
)
def _pool(call: Call) -> Value:
    if call.name.startswith("adaptive"):
        size = max(round(call.x.size / max(call.outputs[0].size, 1)), 1)
    else:
        kernel = call.arg(1, "kernel_size")
        kernel = (kernel,) if isinstance(kernel, int) else kernel
        axes = int(call.name.partition("_pool")[2][0])
        size = math.prod(kernel) if len(kernel) > 1 else kernel[0] ** axes
    return call.emit(
        ops.Pool(Reduction.MAX if "max" in call.name else Reduction.MEAN, size), call.x
    )


@TABLE.of(" ".join(ATTENTIONS))
def _attention(call: Call) -> Value:
    query, key, value = call.arg(0, "query"), call.arg(1, "key"), call.arg(2, "value")
    scale = None if call.kwargs.get("scale") is None else float(call.kwargs["scale"])
    return call.emit(ops.Attention(query.shape[-1], scale, key.shape[-2]), query, key, value)


def _cell(call: Call) -> Cell:
    return Cell[call.name.removeprefix("rnn_").partition("_")[0].upper()]


def _recurrent(call: Call, cell: Cell, x: Value, weights: list[Value]) -> Value:
    shape = (*x.shape[:-1], weights[0].shape[0] // cell.gates)
    return call.emit(ops.Recurrent(cell), x, *weights, shape=shape)


@TABLE.of("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _recurrent_cell(call: Call) -> Value:
    names = ("w_ih", "w_hh", "b_ih", "b_hh")
    weights = [call.arg(position, name) for position, name in enumerate(names, 2)]
    return _recurrent(
        call, _cell(call), call.x, [weight for weight in weights if weight is not None]
    )


@TABLE.of("thnn_fused_lstm_cell thnn_fused_gru_cell")
def _fused_cell(call: Call) -> list[Value]:
    """What is left of a cell on CUDA after its two products, as a gate on a candidate."""
    total = call.emit(ops.Add(), *call.args[:2], shape=call.x.shape)
    for bias in filter(None, call.args[3:]):
        total = call.emit(ops.Add(), total, bias, shape=total.shape)
    gate, candidate = (call.function(x, call.emit(ops.Move(), total)) for x in ("sigmoid", "tanh"))
    return [call.emit(ops.Multiply(), gate, candidate)] * len(call.outputs)


@TABLE.of(f"{RECURRENT_STACKS} lstm_mps")
def _recurrent_stack(call: Call) -> Value:
    packed = isinstance(call.args[1], Value) and not call.args[1].floating
    weights, _, layers, dropout, train, both = call.args[2 + packed : 8 + packed]
    return _stack(call, _cell(call), weights, layers, dropout * train, both)


@TABLE.of("cudnn_rnn miopen_rnn")
def _cudnn_stack(call: Call) -> Value:
    layers, _, dropout, train, both = call.args[-7:-2]
    mode = call.args[6 if call.name == "cudnn_rnn" else 5]
    return _stack(call, _CELLS[mode], call.args[1], layers, dropout * train, both)


def _stack(
    call: Call, cell: Cell, weights: list[Value], layers: int, dropout: float, both: bool
) -> Value:
    count = len(weights) // (layers * (1 + both))
    plain = count - count % 2  # two matrices and perhaps two biases, before a projection
    x = call.x
    for layer in range(layers):
        if layer and dropout:
            x = call.emit(ops.Dropout(float(dropout)), x, shape=x.shape)
        results = []
        for direction in range(1 + both):
            first = (layer * (1 + both) + direction) * count
            result = _recurrent(call, cell, x, weights[first : first + plain])
            if count > plain:
                projection = weights[first + plain]
                shape = (*x.shape[:-1], projection.shape[0])
                result = call.emit(ops.Linear(), result, projection, shape=shape)
            results.append(result)
        x = call.emit(ops.Concat(), *results) if both else results[0]
    return x


@TABLE.of("mkldnn_rnn_layer")
def _fused_lstm(call: Call) -> Value:
    weights = call.args[1 : 5 if call.args[12] else 3]
    return call.emit(ops.Recurrent(Cell.LSTM), call.x, *weights)
