"""Ops that hold weights: products, convolutions, tables, recurrent cells, attention and norms."""

from functools import partial

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.arithmetic import arithmetic, opaque
from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.moves import move
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.values import known_shape, known_size
from initaudit.model import ops
from initaudit.model.graph import Window, convolution
from initaudit.model.ops import Cell, NormKind


def _swapped(call: Call, slot: int, role: str) -> int:
    rank = len(call.value(slot).shape or (0, 0))
    perm = (*range(rank - 2), rank - 1, rank - 2)
    return call.add(ops.Transpose(perm), call.data(slot, role))


def _folded_norm(call: Call) -> bool:
    weight, bias = call.value(1).name, call.value(2).name if call.has(2) else ""
    if not call.translation.origin.has_folded_norm(call.node, weight, bias):
        return False
    if weight.endswith(".weight"):  # the dynamo exporter gives the fused node the norm's path
        call.module = weight.removesuffix(".weight")
    return True


def matmul(call: Call) -> int:
    """``MatMul`` and ``Gemm``, and their fused forms."""
    is_gemm, flipped = call.op_type.endswith("Gemm"), call.integer("transA")
    # A stored operand is a weight, unless it is a table such as rotary frequencies.
    roles = ["weight" if call.value(1 - slot).dynamic else "" for slot in (0, 1)]
    a = _swapped(call, 0, roles[0]) if flipped else call.data(0, roles[0])
    if is_gemm and call.integer("transB") and not call.value(1).dynamic:
        b = call.data(1, "weight")
        node = call.emit(ops.Linear(_folded_norm(call)), a, b)
    else:
        b = _swapped(call, 1, roles[1]) if call.integer("transB") else call.data(1, roles[1])
        inner = call.length(0, -2 if flipped else -1)
        node = call.emit(ops.MatMul(_folded_norm(call), inner), a, b)
    node = call.scaled(node, call.real("alpha", 1))
    if not call.has(2) or not call.real("beta", 1):
        return node
    return call.emit(ops.Add(), node, call.scaled(call.data(2, "bias"), call.real("beta", 1)))


def _einsum(call: Call) -> int:
    terms, result = shapes.einsum_terms(call)
    if len(terms) == 1:
        if set(terms[0]) == set(result):
            return call.emit(ops.Move(), call.data(0))
        return call.emit(ops.Reduce(ops.Reduction.SUM), call.data(0))
    if len(terms) > 2:
        return opaque(call)
    summed = [letter for letter in terms[0] if letter in terms[1] and letter not in result]
    if not summed:
        return arithmetic(ops.Multiply(), call)
    x, weight = (1, 0) if call.value(1).dynamic and not call.value(0).dynamic else (0, 1)
    operands = call.data(x), call.data(weight, "weight")
    if not call.value(weight).dynamic and list(terms[weight][1:]) == summed:
        return call.emit(ops.Linear(), *operands)
    lengths = shapes.einsum_lengths(call)
    inner = known_size(tuple(n for letter in summed for n in lengths.get(letter, (-1,))))
    return call.emit(ops.MatMul(inner=inner), *operands)


def conv(call: Call) -> int:
    groups, shape = call.integer("group", 1), call.value(1).shape
    kernel = call.integers("kernel_shape") if shape is None else shape[2:]
    rank = len(call.integers("kernel_shape") or kernel or ())
    strides, dilations = (call.integers(name) or (1,) * rank for name in ("strides", "dilations"))
    padding = (call.integers("pads") or (0,) * rank)[:rank]
    if str(call.attrs.get("auto_pad", "")).startswith("SAME"):
        padding = tuple(length // 2 for length in kernel or ())
    x, weight = call.data(0), call.data(1, "weight")
    op = convolution(
        Window(kernel or (), strides, padding, dilations),
        groups,
        call.op_type == "ConvTranspose",
        known_shape((call.value(0).shape or ())[2:]),
        _folded_norm(call),
    )
    if shape is not None and (len(shape) < 3 or (known_size(shape[:1]) and shape[0] % groups)):
        raise ValueError("its weight has no kernel, or its groups do not divide its channels")
    return call.biased(call.emit(op, x, weight), 2)


def _gather(call: Call) -> int:
    table, ids = call.value(0), call.value(1)
    if ids.shape == () and (index := call.array(1)) is not None:
        axis, count = call.integer("axis"), call.length(0, call.integer("axis"))
        start = int(index) % count if count else None
        bounds = None if start is None else (start, start + 1)
        return call.emit(ops.Slice(axis, bounds), call.data(0))
    is_table = not table.dynamic and len(table.shape or ()) == 2 and call.integer("axis") in (0, -2)
    if is_table and (ids.dynamic or call.is_parameter(0)):
        return call.emit(ops.Embedding(), call.data(1), call.data(0, "weight"))
    return move(call)


def _recurrent(call: Call) -> int:
    cell = {"LSTM": Cell.LSTM, "GRU": Cell.GRU}.get(call.op_type, Cell.TANH)
    if call.op_type == "RNN" and "Relu" in call.attrs.get("activations", ()):
        cell = Cell.RELU
    stack = call.translation.recurrent_layers.setdefault(call.module, {})
    layer = stack.setdefault(call.value(1).name or id(call.node), len(stack))
    roles = {1: "weight_ih", 2: "weight_hh", 3: "bias_ih"}
    weights = [
        call.data(slot, f"{role}_l{layer}") for slot, role in roles.items() if call.has(slot)
    ]
    if len(weights) < 2:
        raise ValueError("a weight is missing")
    # The one bias tensor holds both of the biases that are added.
    return call.emit(ops.Recurrent(cell, forget_gate=2), call.data(0), *weights, *weights[2:])


def attend(call: Call, parts: list[int], heads: int, width: int | None, tokens: int | None) -> int:
    """Attention on a query, key and value, where the query has this width over all heads."""
    head_size = width // heads if width and heads > 0 else None
    scale = call.real("scale", 0) or None
    return call.emit(ops.Attention(head_size, scale, tokens), *parts)


def _attention(call: Call) -> int:
    heads = 1 if len(call.value(0).shape or ()) == 4 else call.integer("q_num_heads")
    parts = [call.data(slot) for slot in range(3)]
    return attend(call, parts, heads, call.length(0, -1), call.length(1, -2))


def _batch_norm(call: Call) -> int:
    node = call.norm(call.data(0), NormKind.BATCH, None, 1, 2)
    call.key(3, "running_mean")
    call.key(4, "running_var")
    return node


def _layer_norm(kind: NormKind, call: Call) -> int:
    size = call.size(slice(call.integer("axis", -1), None))
    if size is None and call.has(1):
        size = known_size(call.value(1).shape)
    return call.norm(call.data(0), kind, size, 1, 2)


def _instance_norm(call: Call) -> int:
    x = call.data(0)
    # Exporters spell a group norm as this op, on channels that they have reshaped into groups.
    grouped = type(call.nodes[x].op) is ops.Move and len(call.value(0).shape or ()) in (0, 3)
    kind = NormKind.GROUP if grouped and call.is_filler(1, 1) else NormKind.INSTANCE
    return call.norm(x, kind, call.size(slice(2, None)), 1, 2)


def group_norm(call: Call) -> int:
    size = call.size(slice(1, None))
    size = size and size // call.integer("num_groups", call.integer("groups", 1))
    return call.norm(call.data(0), NormKind.GROUP, size, 1, 2)


def _lp_norm(call: Call) -> int:
    if call.integer("p", 2) != 2:
        return opaque(call)
    size = call.length(0, call.integer("axis", -1))
    return call.emit(ops.Norm(NormKind.L2, 0.0, size), call.data(0))


RULES: dict[str, Rule] = {
    **each("MatMul Gemm", Rule(matmul)),
    **each("Conv ConvTranspose", Rule(conv)),
    **each("LSTM GRU RNN", Rule(_recurrent)),
    # onnxruntime writes the second into the standard domain.
    **each(
        "RMSNormalization SimplifiedLayerNormalization", Rule(partial(_layer_norm, NormKind.RMS))
    ),
    "Attention": Rule(_attention),
    "BatchNormalization": Rule(_batch_norm),
    "Einsum": Rule(_einsum),
    "Gather": Rule(_gather),
    "GroupNormalization": Rule(group_norm),
    "InstanceNormalization": Rule(_instance_norm),
    "LayerNormalization": Rule(partial(_layer_norm, NormKind.LAYER)),
    "LpNormalization": Rule(_lp_norm),
}
