"""onnxruntime's fused ops (the ``com.microsoft`` domain), taken apart again."""

from functools import partial

from initaudit.formats.onnx import arithmetic, layers, moves
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.step import Step
from initaudit.formats.onnx.values import Shape, known_size
from initaudit.model import ops
from initaudit.model.ops import NormKind


def _activated(step: Step, node: int, params: list[float]) -> int:
    op_type = str(step.attrs.get("activation", ""))
    if op_type == "Clip":
        return step.clamp(node, *params)
    if op_type not in arithmetic.FUNCTIONS:
        return step.emit(ops.Opaque(op_type), node) if op_type else node
    name, defaults = arithmetic.FUNCTIONS[op_type]
    given = (*params, *list(defaults.values())[len(params) :])[: len(defaults)]
    return step.function(name, node, *given)


def _fused_conv(step: Step) -> int:
    node = layers.conv(step)
    if step.has(3):
        node = step.emit(ops.Add(), node, step.data(3))
    return _activated(step, node, [float(p) for p in step.attrs.get("activation_params", ())])


def _fused_gemm(step: Step) -> int:
    names = [name for name in ("activation_alpha", "activation_beta") if name in step.attrs]
    return _activated(step, layers.matmul(step), [step.real(name, 0) for name in names])


def _gelu(step: Step) -> int:
    node = layers.matmul(step) if step.op_type == "GemmFastGelu" else step.biased(step.data(0), 1)
    return step.function("gelu", node)


def _skip_norm(kind: NormKind, step: Step) -> list[int]:
    """(input, skip, gain, [shift,] bias). The last output is the sum before the norm."""
    shift, bias = (3, 4) if kind is NormKind.LAYER else (len(step.inputs), 3)
    total = step.emit(ops.Add(), step.biased(step.data(0), bias), step.data(1))
    node = step.norm(total, kind, step.length(2, 0), 2, shift)
    return [node, node, node, total]


def _embed_and_norm(step: Step) -> list[int]:
    """(ids, segment ids, word table, position table, segment table, gain, shift, ...)."""
    total = step.emit(ops.Embedding(), step.data(0), step.data(2, "weight"))
    positions = step.data(8) if step.has(8) else step.add(ops.Constant())
    total = step.emit(
        ops.Add(), total, step.emit(ops.Embedding(), positions, step.data(3, "weight"))
    )
    if step.has(1) and step.has(4):
        segments = step.emit(ops.Embedding(), step.data(1), step.data(4, "weight"))
        total = step.emit(ops.Add(), total, segments)
    node = step.norm(total, NormKind.LAYER, step.length(5, 0), 5, 6)
    return [node, step.add(ops.Index(), step.data(0)), total]


def _embedded_shape(step: Step) -> Shape | None:
    ids, table = step.value(0).shape, step.value(2).shape
    return None if ids is None or table is None else ids + table[1:]


def _pieces(step: Step, node: int, widths: tuple[int, ...] | None) -> list[int]:
    if widths is None or known_size(widths) is None:
        return [step.add(ops.Slice(-1), node) for _ in range(3)]
    if len(widths) != 3:
        raise ValueError("it does not have a query, a key and a value")
    return step.pieces(node, widths)


def _attention(step: Step) -> int:
    """(input, weight, bias): the weight is (in, query + key + value)."""
    product = ops.MatMul(inner=step.length(1, 0))
    node = step.biased(step.add(product, step.data(0), step.data(1, "weight")), 2)
    total = step.length(1, 1)
    widths = step.integers("qkv_hidden_sizes") or (None if total is None else (total // 3,) * 3)
    parts, width = _pieces(step, node, widths), widths[0] if widths else None
    return layers.attend(step, parts, step.integer("num_heads"), width, step.length(0, 1))


def _projected_attention(step: Step) -> int:
    """(query, key, value, ...), or all three packed into the first."""
    heads, width = step.integer("num_heads"), step.length(0, -1)
    if step.op_type == "MultiHeadAttention" and step.has(3):
        step.key(3, "bias")
    if step.has(1):
        parts = [step.data(0), step.data(1), step.data(2 if step.has(2) else 1)]
        return layers.attend(step, parts, heads, width, step.length(1, 1))
    shared = step.integer("kv_num_heads", heads)
    if width is None or len(step.value(0).shape or ()) != 3:
        return layers.attend(step, _pieces(step, step.data(0), None), 1, width, step.length(0, 1))
    size = width // (heads + 2 * shared)
    parts = _pieces(step, step.data(0), (heads * size, shared * size, shared * size))
    return layers.attend(step, parts, 1, size, step.length(0, 1))


def _group_norm(step: Step) -> int:
    node = layers.group_norm(step)
    return step.function("silu", node) if step.integer("activation") else node


RULES: dict[str, Rule] = {
    **each("Gelu BiasGelu FastGelu", Rule(_gelu)),
    **each("MultiHeadAttention GroupQueryAttention", Rule(_projected_attention)),
    **{op: moves.RULES[op] for op in ("RotaryEmbedding", "QuantizeLinear", "DequantizeLinear")},
    "Attention": Rule(_attention),
    "BiasAdd": Rule(lambda step: step.emit(ops.Add(), step.biased(step.data(0), 1), step.data(2))),
    "EmbedLayerNormalization": Rule(_embed_and_norm, _embedded_shape),
    "FusedConv": Rule(_fused_conv),
    "FusedGemm": Rule(_fused_gemm),
    "FusedMatMul": Rule(layers.matmul),
    "GemmFastGelu": Rule(_gelu, None),
    "GroupNorm": Rule(_group_norm),
    "QuickGelu": Rule(partial(arithmetic.swish, default=1.702)),
    "SkipLayerNormalization": Rule(partial(_skip_norm, NormKind.LAYER)),
    "SkipSimplifiedLayerNormalization": Rule(partial(_skip_norm, NormKind.RMS)),
}
