"""The standard ONNX ops, each as primitives of our graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import Shape, known_size
from initaudit.model.graph import Op


class Rule(NamedTuple):
    """How to translate an op, and how to find its shape where ``shapes.RULES`` does not say."""

    #: Returns the node of each output, or one node that stands for all of them.
    translate: Callable[[Step], int | list[int]]
    shape: Callable[[Step], Shape | None] | None = shapes.same


#: By op type: the function's name, and its parameters with ONNX's defaults.
FUNCTIONS: dict[str, tuple[str, dict[str, float]]] = {
    **{
        op_type: (op_type.lower(), {})
        for op_type in [
            "Abs",
            "Cos",
            "Erf",
            "Exp",
            "Gelu",
            "HardSwish",
            "Log",
            "Mish",
            "Neg",
            "Reciprocal",
            "Relu",
            "Selu",
            "Sigmoid",
            "Sign",
            "Sin",
            "Softplus",
            "Softsign",
            "Sqrt",
            "Tanh",
        ]
    },
    "Celu": ("celu", {"alpha": 1.0}),
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hardsigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
}


def attempt(question: Callable[[Step], Any], step: Step) -> Any:
    """The answer to a question about shapes, or None if the file does not tell."""
    try:
        return question(step)
    except shapes.FAILURES:
        return None


def _function(step: Step) -> int:
    name, defaults = FUNCTIONS[step.op_type]
    params = tuple(step.number(key, default) for key, default in defaults.items())
    return step.emit(Op.FUNCTION, step.data(0), name=name, params=params or None)


def clamp(step: Step, node: int, low: float, high: float) -> int:
    if low == 0 and (high == 6 or high > 1e30):
        return step.emit(Op.FUNCTION, node, name="relu6" if high == 6 else "relu")
    return step.emit(Op.FUNCTION, node, name="hardtanh", params=(low, high))


def _clip(step: Step) -> int:
    low, high = step.scalar("min", 1, -math.inf), step.scalar("max", 2, math.inf)
    if low is not None and high is not None:
        return clamp(step, step.data(0), low, high)
    node = step.data(0)
    for slot in step.slots()[1:]:
        node = step.emit(Op.MAXIMUM if slot == 1 else Op.MINIMUM, node, step.data(slot))
    return node


def swish(step: Step, default: float = 1.0) -> int:
    x, alpha = step.data(0), step.number("alpha", default)
    if alpha == 1:
        return step.emit(Op.FUNCTION, x, name="silu")
    return step.emit(Op.MULTIPLY, x, step.emit(Op.FUNCTION, step.scaled(x, alpha), name="sigmoid"))


def _prelu(step: Step) -> int:
    slopes = step.array(1)
    step.key(1, "weight")
    mean = float(slopes.mean()) if slopes is not None and slopes.size else math.nan
    params = (mean,) if math.isfinite(mean) else None
    return step.emit(Op.FUNCTION, step.data(0), name="prelu", params=params)


def _arithmetic(op: Op, step: Step) -> int:
    operands = [step.data(slot) for slot in step.slots()]
    node = reduce(lambda a, b: step.emit(op, a, b), operands)
    return step.scaled(node, 1 / len(operands)) if step.op_type == "Mean" else node


def _add(step: Step) -> int:
    """A linear layer's bias keeps its name where the weight lost it, and so gives it back."""
    shared = step.translation
    for bias, product in ((0, 1), (1, 0)):
        name, node = step.stored_name(bias) or "", step.value(product).node
        if (
            node is None
            or not name.endswith("bias")
            or shared.graph.nodes[node].op is not Op.MATMUL
        ):
            continue
        weight = shared.graph.nodes[shared.graph.nodes[node].inputs[1]]
        # The dynamo exporter may have merged this bias with another layer's.
        if weight.op is Op.TENSOR:
            key = weight.attrs["name"]
            if shared.origin.is_generated(key) and not (
                shared.origin.state and key in shared.weights.source_names
            ):
                shared.weights.name_source(key, f"{name.removesuffix('bias')}weight")
            return step.biased(node, bias)
    return _arithmetic(Op.ADD, step)


def _swapped(step: Step, slot: int, role: str) -> int:
    rank = len(step.value(slot).shape or (0, 0))
    perm = (*range(rank - 2), rank - 1, rank - 2)
    return step.side(Op.TRANSPOSE, step.data(slot, role), perm=perm)


def _folded_norm(step: Step) -> bool | None:
    weight, bias = step.stored_name(1) or "", step.stored_name(2)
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
        return _arithmetic(Op.MULTIPLY, step)
    x, weight = (1, 0) if step.value(1).dynamic and not step.value(0).dynamic else (0, 1)
    operands = step.data(x), step.data(weight, "weight")
    if not step.value(weight).dynamic and list(terms[weight][1:]) == summed:
        return step.emit(Op.LINEAR, *operands)
    lengths = shapes.einsum_lengths(step)
    inner = known_size(tuple(n for letter in summed for n in lengths.get(letter, (-1,))))
    return step.emit(Op.MATMUL, *operands, inner=inner)


def conv(step: Step) -> int:
    rank = len(step.integers("kernel_shape") or (step.value(1).shape or ())[2:])
    groups, strides = step.integer("group", 1), step.integers("strides") or (1,) * rank
    shape = step.value(1).shape
    if groups < 1 or min(strides, default=1) < 1 or (shape is not None and len(shape) < 3):
        raise ValueError("its groups, strides or kernel are impossible")
    if shape is not None and known_size(shape[:1]) and shape[0] % groups:
        raise ValueError("its groups do not divide its channels")
    node = step.emit(
        Op.CONV,
        step.data(0),
        step.data(1, "weight"),
        groups=groups,
        stride=strides,
        padding=_padding(step, rank),
        dilation=step.integers("dilations") or (1,) * rank,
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
    return _move(step)


def _recurrent(step: Step) -> int:
    cell, gates = {"LSTM": ("lstm", "iofg"), "GRU": ("gru", "zrn")}.get(step.op_type, ("tanh", "h"))
    if step.op_type == "RNN" and "Relu" in step.attrs.get("activations", ()):
        cell = "relu"
    taken = step.translation.weights.source_names.values()
    layer = (
        sum(name.startswith(f"{step.module}.weight_ih_l") for name in taken) if step.module else 0
    )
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


def _size(step: Step, axes: slice) -> int | None:
    shape = step.value(0).shape
    return None if shape is None else known_size(shape[axes])


def _batch_norm(step: Step) -> int:
    node = step.affine(norm(step, step.data(0), "batch", None), 1, 2)
    step.key(3, "running_mean")
    step.key(4, "running_var")
    return node


def layer_norm(kind: str, step: Step) -> int:
    size = _size(step, slice(step.integer("axis", -1), None))
    if size is None and step.has(1):
        size = known_size(step.value(1).shape)
    return step.affine(norm(step, step.data(0), kind, size), 1, 2)


def _instance_norm(step: Step) -> int:
    return step.affine(norm(step, step.data(0), "instance", _size(step, slice(2, None))), 1, 2)


def group_norm(step: Step) -> int:
    size = _size(step, slice(1, None))
    size = size and size // step.integer("num_groups", step.integer("groups", 1))
    return step.affine(norm(step, step.data(0), "group", size), 1, 2)


def _lp_norm(step: Step) -> int:
    if step.integer("p", 2) != 2:
        return opaque(step)
    return step.emit(
        Op.NORM, step.data(0), kind="l2", size=step.length(0, step.integer("axis", -1))
    )


def _reduce(kind: str, step: Step) -> int:
    axes, shape = attempt(shapes.reduced_axes, step), step.value(0).shape
    size = None if axes is None or shape is None else known_size(tuple(shape[i] for i in axes))
    node = step.data(0)
    if step.op_type == "ReduceSumSquare":
        node = step.side(Op.FUNCTION, node, shape=shape, name="square")
    return step.emit(Op.REDUCE, node, kind=kind, size=size)


def _pool(kind: str, step: Step) -> int:
    kernel = step.integers("kernel_shape")
    size = known_size(kernel) if kernel else _size(step, slice(2, None))
    return step.emit(Op.POOL, step.data(0), kind=kind, size=size)


def _softmax(step: Step) -> int:
    if step.translation.opset < 13:  # then it flattened everything from the axis on
        size = _size(step, slice(step.integer("axis", 1), None))
    else:
        size = step.length(0, step.integer("axis", -1))
    return step.emit(Op.SOFTMAX, step.data(0), size=size, log=step.op_type == "LogSoftmax" or None)


def _dropout(step: Step) -> int:
    ratio = step.scalar("ratio", 1, 0.5)
    return step.emit(Op.DROPOUT, step.data(0), p=ratio if ratio and 0 < ratio < 1 else 0.0)


def _move(step: Step) -> int:
    shuffle = step.integer("blocksize") ** 2 if step.op_type == "DepthToSpace" else None
    return step.emit(Op.MOVE, step.data(0), shuffle=shuffle)


def _transpose(step: Step) -> int:
    perm, shape = step.integers("perm"), step.value(0).shape
    if perm is not None and sorted(perm) != list(range(len(perm if shape is None else shape))):
        raise ValueError("its perm is no permutation of the axes")
    role = "weight" if len(shape or ()) == 2 and step.is_parameter(0) else ""
    return step.emit(Op.TRANSPOSE, step.data(0, role), perm=perm)


def _slice(step: Step) -> int:
    shape, ranges = step.value(0).shape or (), attempt(shapes.slice_ranges, step)
    cuts = [(axis, kept) for axis, kept in (ranges or {}).items() if kept != range(shape[axis])]
    if ranges is not None and not cuts:
        return _move(step)
    if len(cuts) != 1 or cuts[0][1].step != 1 or known_size((cuts[0][1].stop,)) is None:
        return step.emit(Op.SLICE, step.data(0))
    axis, kept = cuts[0]
    return step.emit(Op.SLICE, step.data(0), axis=axis, start=kept.start, stop=kept.stop)


def _split(step: Step) -> list[int]:
    count, axis, x = len(step.node["output"]), step.integer("axis"), step.data(0)
    pieces = attempt(shapes.split_shapes, step) or []
    sizes = [shape[axis] for shape in pieces] or attempt(lambda s: s.integers("split", 1), step)
    if not sizes or len(sizes) != count or known_size(tuple(sizes)) is None:
        return [step.side(Op.SLICE, x, axis=axis, pieces=count) for _ in range(count)]
    return [
        step.side(Op.SLICE, x, shape=shape, axis=axis, start=stop - size, stop=stop, pieces=count)
        for size, stop, shape in zip(
            sizes, accumulate(sizes), pieces or [None] * count, strict=True
        )
    ]


def _gathering(op: Op, slots: slice, step: Step) -> int:
    return step.emit(op, *(step.data(slot) for slot in step.slots()[slots]))


def opaque(step: Step) -> int:
    """An op without a translation. Its stored operands are still checked."""
    inputs = [step.data(slot) for slot in step.slots()]
    return step.emit(Op.OPAQUE, *inputs, name=step.op_type)


def _dequantize(step: Step) -> int:
    value = step.value(0)
    if value.stored is not None and len(value.stored.shape) > 1 and value.stored.tensor is not None:
        value.stored.unreadable = f"quantized to {value.stored.tensor.dtype.name}"
        value.stored.tensor = None
        step.translation.unread[value.stored.name] = value.stored.unreadable
    return _move(step)


def _each(op_types: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(op_types.split(), rule)


_ARITHMETIC = {"Sub": Op.SUBTRACT, "Mul": Op.MULTIPLY, "Div": Op.DIVIDE, "Pow": Op.POWER}
_ARITHMETIC |= {"Sum": Op.ADD, "Mean": Op.ADD, "Max": Op.MAXIMUM, "Min": Op.MINIMUM}
_REDUCTIONS = {"Mean": "mean", "Sum": "sum", "SumSquare": "sum", "Max": "max", "L2": "l2"}

RULES: dict[str, Rule] = {
    **dict.fromkeys(FUNCTIONS, Rule(_function)),
    **{k: Rule(partial(_arithmetic, op), shapes.elementwise) for k, op in _ARITHMETIC.items()},
    **{f"Reduce{k}": Rule(partial(_reduce, v), shapes.reduction) for k, v in _REDUCTIONS.items()},
    **_each("MatMul Gemm", Rule(matmul)),
    **_each("Conv ConvTranspose", Rule(conv)),
    **_each("LSTM GRU RNN", Rule(_recurrent)),
    **_each("Softmax LogSoftmax", Rule(_softmax)),
    **_each("MaxPool GlobalMaxPool", Rule(partial(_pool, "max"))),
    **_each("AveragePool GlobalAveragePool", Rule(partial(_pool, "mean"))),
    **_each("Cast CastLike Trilu QuantizeLinear RotaryEmbedding ReverseSequence", Rule(_move)),
    **_each(
        "Reshape Flatten Squeeze Unsqueeze Expand Tile Pad Resize Upsample DepthToSpace TopK "
        "SpaceToDepth GatherElements GatherND Compress CenterCropPad GridSample Col2Im "
        "SplitToSequence ConcatFromSequence Optional OptionalGetElement",
        Rule(_move, None),
    ),
    **_each(
        "ScatterND ScatterElements Scatter", Rule(partial(_gathering, Op.SELECT, slice(0, 3, 2)))
    ),
    **_each("Concat SequenceConstruct", Rule(partial(_gathering, Op.CONCAT, slice(None)), None)),
    **_each("Floor Ceil Round CumSum LRN Hardmax Shrink ThresholdedRelu", Rule(opaque)),
    **_each("ReduceMin ReduceProd ReduceL1 ReduceLogSumExp", Rule(opaque, shapes.reduction)),
    **_each("And Or Xor Not Mod IsNaN IsInf", Rule(opaque, shapes.elementwise)),
    **_each("Equal Greater GreaterOrEqual Less LessOrEqual", Rule(opaque, shapes.elementwise)),
    "Add": Rule(_add, shapes.elementwise),
    "Attention": Rule(_attention),
    "BatchNormalization": Rule(_batch_norm),
    "Clip": Rule(_clip),
    "DequantizeLinear": Rule(_dequantize),
    "Dropout": Rule(_dropout),
    "Einsum": Rule(_einsum),
    "Gather": Rule(_gather),
    "GroupNormalization": Rule(group_norm),
    "InstanceNormalization": Rule(_instance_norm),
    "LayerNormalization": Rule(partial(layer_norm, "layer")),
    "LpNormalization": Rule(_lp_norm),
    "PRelu": Rule(_prelu),
    "RMSNormalization": Rule(partial(layer_norm, "rms")),
    "SequenceAt": Rule(partial(_gathering, Op.SLICE, slice(1)), None),
    "SequenceInsert": Rule(partial(_gathering, Op.CONCAT, slice(2)), None),
    # onnxruntime writes this one into the standard domain.
    "SimplifiedLayerNormalization": Rule(partial(layer_norm, "rms")),
    "Slice": Rule(_slice),
    "Split": Rule(_split, None),
    "Swish": Rule(swish),
    "Transpose": Rule(_transpose),
    "Where": Rule(partial(_gathering, Op.SELECT, slice(1, 3)), shapes.elementwise),
}
