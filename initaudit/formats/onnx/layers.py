"""Ops that hold weights: products, convolutions, tables, recurrent cells, attention and norms."""

from functools import partial

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.arithmetic import arithmetic, opaque
from initaudit.formats.onnx.moves import move
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import known_shape, known_size
from initaudit.model import ops
from initaudit.model.graph import Window, convolution
from initaudit.model.ops import Cell, NormKind


def _swapped(step: Step, slot: int, role: str) -> int:
    rank = len(step.value(slot).shape or (0, 0))
    perm = (*range(rank - 2), rank - 1, rank - 2)
    return step.add(ops.Transpose(perm), step.data(slot, role))


def _folded_norm(step: Step) -> bool:
    weight, bias = step.value(1).name, step.value(2).name if step.has(2) else ""
    if not step.translation.origin.has_folded_norm(step.node, weight, bias):
        return False
    if weight.endswith(".weight"):  # the dynamo exporter gives the fused node the norm's path
        step.module = weight.removesuffix(".weight")
    return True


def matmul(step: Step) -> int:
    """``MatMul`` and ``Gemm``, and their fused forms."""
    is_gemm, flipped = step.op_type.endswith("Gemm"), step.integer("transA")
    # A stored operand is a weight, unless it is a table such as rotary frequencies.
    roles = ["weight" if step.value(1 - slot).dynamic else "" for slot in (0, 1)]
    a = _swapped(step, 0, roles[0]) if flipped else step.data(0, roles[0])
    if is_gemm and step.integer("transB") and not step.value(1).dynamic:
        b = step.data(1, "weight")
        node = step.emit(ops.Linear(_folded_norm(step)), a, b)
    else:
        b = _swapped(step, 1, roles[1]) if step.integer("transB") else step.data(1, roles[1])
        inner = step.length(0, -2 if flipped else -1)
        node = step.emit(ops.MatMul(_folded_norm(step), inner), a, b)
    node = step.scaled(node, step.real("alpha", 1))
    if not step.has(2) or not step.real("beta", 1):
        return node
    return step.emit(ops.Add(), node, step.scaled(step.data(2, "bias"), step.real("beta", 1)))


def _einsum(step: Step) -> int:
    terms, result = shapes.einsum_terms(step)
    if len(terms) == 1:
        if set(terms[0]) == set(result):
            return step.emit(ops.Move(), step.data(0))
        return step.emit(ops.Reduce(ops.Reduction.SUM), step.data(0))
    if len(terms) > 2:
        return opaque(step)
    summed = [letter for letter in terms[0] if letter in terms[1] and letter not in result]
    if not summed:
        return arithmetic(ops.Multiply(), step)
    x, weight = (1, 0) if step.value(1).dynamic and not step.value(0).dynamic else (0, 1)
    operands = step.data(x), step.data(weight, "weight")
    if not step.value(weight).dynamic and list(terms[weight][1:]) == summed:
        return step.emit(ops.Linear(), *operands)
    lengths = shapes.einsum_lengths(step)
    inner = known_size(tuple(n for letter in summed for n in lengths.get(letter, (-1,))))
    return step.emit(ops.MatMul(inner=inner), *operands)


def conv(step: Step) -> int:
    groups, shape = step.integer("group", 1), step.value(1).shape
    kernel = step.integers("kernel_shape") if shape is None else shape[2:]
    rank = len(step.integers("kernel_shape") or kernel or ())
    strides, dilations = (step.integers(name) or (1,) * rank for name in ("strides", "dilations"))
    padding = (step.integers("pads") or (0,) * rank)[:rank]
    if str(step.attrs.get("auto_pad", "")).startswith("SAME"):
        padding = tuple(length // 2 for length in kernel or ())
    x, weight = step.data(0), step.data(1, "weight")
    op = convolution(
        Window(kernel or (), strides, padding, dilations),
        groups,
        step.op_type == "ConvTranspose",
        known_shape((step.value(0).shape or ())[2:]),
        _folded_norm(step),
    )
    if shape is not None and (len(shape) < 3 or (known_size(shape[:1]) and shape[0] % groups)):
        raise ValueError("its weight has no kernel, or its groups do not divide its channels")
    return step.biased(step.emit(op, x, weight), 2)


def _gather(step: Step) -> int:
    table, ids = step.value(0), step.value(1)
    if ids.shape == () and (index := step.array(1)) is not None:
        axis, count = step.integer("axis"), step.length(0, step.integer("axis"))
        start = int(index) % count if count else None
        bounds = None if start is None else (start, start + 1)
        return step.emit(ops.Slice(axis, bounds), step.data(0))
    is_table = not table.dynamic and len(table.shape or ()) == 2 and step.integer("axis") in (0, -2)
    if is_table and (ids.dynamic or step.is_parameter(0)):
        return step.emit(ops.Embedding(), step.data(1), step.data(0, "weight"))
    return move(step)


def _recurrent(step: Step) -> int:
    cell = {"LSTM": Cell.LSTM, "GRU": Cell.GRU}.get(step.op_type, Cell.TANH)
    if step.op_type == "RNN" and "Relu" in step.attrs.get("activations", ()):
        cell = Cell.RELU
    stack = step.translation.recurrent_layers.setdefault(step.module, {})
    layer = stack.setdefault(step.value(1).name or id(step.node), len(stack))
    roles = {1: "weight_ih", 2: "weight_hh", 3: "bias_ih"}
    weights = [
        step.data(slot, f"{role}_l{layer}") for slot, role in roles.items() if step.has(slot)
    ]
    if len(weights) < 2:
        raise ValueError("a weight is missing")
    return step.emit(ops.Recurrent(cell, forget_gate=2), step.data(0), *weights)


def attend(step: Step, parts: list[int], heads: int, width: int | None, tokens: int | None) -> int:
    """Attention on a query, key and value, where the query has this width over all heads."""
    head_size = width // heads if width and heads > 0 else None
    scale = step.real("scale", 0) or None
    return step.emit(ops.Attention(head_size, scale, tokens), *parts)


def _attention(step: Step) -> int:
    heads = 1 if len(step.value(0).shape or ()) == 4 else step.integer("q_num_heads")
    parts = [step.data(slot) for slot in range(3)]
    return attend(step, parts, heads, step.length(0, -1), step.length(1, -2))


def _batch_norm(step: Step) -> int:
    node = step.norm(step.data(0), NormKind.BATCH, None, 1, 2)
    step.key(3, "running_mean")
    step.key(4, "running_var")
    return node


def _layer_norm(kind: NormKind, step: Step) -> int:
    size = step.size(slice(step.integer("axis", -1), None))
    if size is None and step.has(1):
        size = known_size(step.value(1).shape)
    return step.norm(step.data(0), kind, size, 1, 2)


def _instance_norm(step: Step) -> int:
    return step.norm(step.data(0), NormKind.INSTANCE, step.size(slice(2, None)), 1, 2)


def group_norm(step: Step) -> int:
    size = step.size(slice(1, None))
    size = size and size // step.integer("num_groups", step.integer("groups", 1))
    return step.norm(step.data(0), NormKind.GROUP, size, 1, 2)


def _lp_norm(step: Step) -> int:
    if step.integer("p", 2) != 2:
        return opaque(step)
    size = step.length(0, step.integer("axis", -1))
    return step.emit(ops.Norm(NormKind.L2, 0.0, size), step.data(0))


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
