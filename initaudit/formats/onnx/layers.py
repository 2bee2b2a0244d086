"""Ops that hold weights: products, convolutions, tables, recurrent cells, attention and norms."""

from __future__ import annotations

from functools import partial

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.arithmetic import arithmetic, opaque
from initaudit.formats.onnx.moves import move
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import known_size
from initaudit.model.graph import Op


def _swapped(step: Step, slot: int, role: str) -> int:
    rank = len(step.value(slot).shape or (0, 0))
    perm = (*range(rank - 2), rank - 1, rank - 2)
    return step.side(Op.TRANSPOSE, step.data(slot, role), perm=perm)


def _folded_norm(step: Step) -> bool | None:
    weight, bias = step.value(1).name, step.value(2).name if step.has(2) else ""
    if not step.translation.origin.has_folded_norm(step.node, weight, bias):
        return None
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
        node = step.emit(Op.LINEAR, a, step.data(1, "weight"), folded_norm=_folded_norm(step))
    else:
        b = _swapped(step, 1, roles[1]) if step.integer("transB") else step.data(1, roles[1])
        inner = step.length(0, -2 if flipped else -1)
        node = step.emit(Op.MATMUL, a, b, inner=inner, folded_norm=_folded_norm(step))
    node = step.scaled(node, step.number("alpha", 1))
    if not step.has(2) or not step.number("beta", 1):
        return node
    return step.emit(Op.ADD, node, step.scaled(step.data(2, "bias"), step.number("beta", 1)))


def _einsum(step: Step) -> int:
    terms, result = shapes.einsum_terms(step)
    if len(terms) == 1:
        if set(terms[0]) == set(result):
            return step.emit(Op.MOVE, step.data(0))
        return step.emit(Op.REDUCE, step.data(0), kind="sum")
    if len(terms) > 2:
        return opaque(step)
    summed = [letter for letter in terms[0] if letter in terms[1] and letter not in result]
    if not summed:
        return arithmetic(Op.MULTIPLY, step)
    x, weight = (1, 0) if step.value(1).dynamic and not step.value(0).dynamic else (0, 1)
    operands = step.data(x), step.data(weight, "weight")
    if not step.value(weight).dynamic and list(terms[weight][1:]) == summed:
        return step.emit(Op.LINEAR, *operands)
    lengths = shapes.einsum_lengths(step)
    inner = known_size(tuple(n for letter in summed for n in lengths.get(letter, (-1,))))
    return step.emit(Op.MATMUL, *operands, inner=inner)


def conv(step: Step) -> int:
    groups, shape = step.integer("group", 1), step.value(1).shape
    rank = len(step.integers("kernel_shape") or (shape or ())[2:])
    strides, dilations = (step.integers(name) or (1,) * rank for name in ("strides", "dilations"))
    if min((groups, *strides, *dilations)) < 1:
        raise ValueError("its groups, strides or dilations are not positive")
    if shape is not None and not 0 < len(shape) - 2 == rank == len(strides) == len(dilations):
        raise ValueError("its kernel, strides or dilations do not fit its weight")
    if shape is not None and known_size(shape[:1]) and shape[0] % groups:
        raise ValueError("its groups do not divide its channels")
    node = step.emit(
        Op.CONV,
        step.data(0),
        step.data(1, "weight"),
        groups=groups,
        stride=strides,
        padding=_padding(step, rank),
        dilation=dilations,
        transposed=step.op_type == "ConvTranspose" or None,
        folded_norm=_folded_norm(step),
    )
    return step.biased(node, 2)


def _padding(step: Step, rank: int) -> tuple[int, ...]:
    if str(step.attrs.get("auto_pad", "")).startswith("SAME"):
        return tuple(n // 2 for n in (step.value(1).shape or (0,) * (rank + 2))[2:])
    return (step.integers("pads") or (0,) * rank)[:rank]


def _gather(step: Step) -> int:
    table, ids = step.value(0), step.value(1)
    if ids.shape == () and (index := step.array(1)) is not None:
        axis, count = step.integer("axis"), step.length(0, step.integer("axis"))
        start = int(index) % count if count else None
        stop = None if start is None else start + 1
        return step.emit(Op.SLICE, step.data(0), axis=axis, start=start, stop=stop)
    is_table = not table.dynamic and len(table.shape or ()) == 2 and step.integer("axis") in (0, -2)
    if is_table and (ids.dynamic or step.is_parameter(0)):
        return step.emit(Op.EMBEDDING, step.data(1), step.data(0, "weight"))
    return move(step)


def _recurrent(step: Step) -> int:
    cell, gates = {"LSTM": ("lstm", "iofg"), "GRU": ("gru", "zrn")}.get(step.op_type, ("tanh", "h"))
    if step.op_type == "RNN" and "Relu" in step.attrs.get("activations", ()):
        cell = "relu"
    stack = step.translation.recurrent_layers.setdefault(step.module, {})
    layer = stack.setdefault(step.value(1).name or id(step.node), len(stack))
    roles = {1: "weight_ih", 2: "weight_hh", 3: "bias_ih"}
    weights = [
        step.data(slot, f"{role}_l{layer}") for slot, role in roles.items() if step.has(slot)
    ]
    if len(weights) < 2:
        raise ValueError("a weight is missing")
    return step.emit(Op.RECURRENT, step.data(0), *weights, cell=cell, gates=gates)


def attend(step: Step, parts: list[int], heads: int, width: int | None, tokens: int | None) -> int:
    """Attention on a query, key and value, where the query has this width over all heads."""
    head_size = width // heads if width and heads > 0 else None
    scale = step.number("scale", 0) or None
    return step.emit(Op.ATTENTION, *parts, scale=scale, head_size=head_size, tokens=tokens)


def _attention(step: Step) -> int:
    heads = 1 if len(step.value(0).shape or ()) == 4 else step.integer("q_num_heads")
    parts = [step.data(slot) for slot in range(3)]
    return attend(step, parts, heads, step.length(0, -1), step.length(1, -2))


def norm(step: Step, node: int, kind: str, size: int | None) -> int:
    return step.emit(Op.NORM, node, kind=kind, eps=step.number("epsilon", 1e-5), size=size)


def _batch_norm(step: Step) -> int:
    node = step.affine(norm(step, step.data(0), "batch", None), 1, 2)
    step.key(3, "running_mean")
    step.key(4, "running_var")
    return node


def _layer_norm(kind: str, step: Step) -> int:
    size = step.size(slice(step.integer("axis", -1), None))
    if size is None and step.has(1):
        size = known_size(step.value(1).shape)
    return step.affine(norm(step, step.data(0), kind, size), 1, 2)


def _instance_norm(step: Step) -> int:
    return step.affine(norm(step, step.data(0), "instance", step.size(slice(2, None))), 1, 2)


def group_norm(step: Step) -> int:
    size = step.size(slice(1, None))
    size = size and size // step.integer("num_groups", step.integer("groups", 1))
    return step.affine(norm(step, step.data(0), "group", size), 1, 2)


def _lp_norm(step: Step) -> int:
    if step.integer("p", 2) != 2:
        return opaque(step)
    return step.emit(
        Op.NORM, step.data(0), kind="l2", size=step.length(0, step.integer("axis", -1))
    )


RULES: dict[str, Rule] = {
    **each("MatMul Gemm", Rule(matmul)),
    **each("Conv ConvTranspose", Rule(conv)),
    **each("LSTM GRU RNN", Rule(_recurrent)),
    # onnxruntime writes the second into the standard domain.
    **each("RMSNormalization SimplifiedLayerNormalization", Rule(partial(_layer_norm, "rms"))),
    "Attention": Rule(_attention),
    "BatchNormalization": Rule(_batch_norm),
    "Einsum": Rule(_einsum),
    "Gather": Rule(_gather),
    "GroupNormalization": Rule(group_norm),
    "InstanceNormalization": Rule(_instance_norm),
    "LayerNormalization": Rule(partial(_layer_norm, "layer")),
    "LpNormalization": Rule(_lp_norm),
}
