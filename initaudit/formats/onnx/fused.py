"""onnxruntime's fused ops (the ``com.microsoft`` domain), taken apart again."""

from functools import partial

from initaudit.formats.onnx import arithmetic, layers, moves
from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.rule import Rule, each
from initaudit.formats.onnx.values import Shape, known_size
from initaudit.model import ops
from initaudit.model.ops import NormKind


def _activated(call: Call, node: int, params: list[float]) -> int:
    op_type = str(call.attrs.get("activation", ""))
    if op_type == "Clip":
        return call.clamp(node, *params)
    if op_type not in arithmetic.FUNCTIONS:
        return call.emit(ops.Opaque(op_type), node) if op_type else node
    name, defaults = arithmetic.FUNCTIONS[op_type]
    given = (*params, *list(defaults.values())[len(params) :])[: len(defaults)]
    return call.function(name, node, *given)


def _fused_conv(call: Call) -> int:
    node = layers.conv(call)
    if call.has(3):
        node = call.emit(ops.Add(), node, call.data(3))
    return _activated(call, node, [float(p) for p in call.attrs.get("activation_params", ())])


def _fused_gemm(call: Call) -> int:
    names = [name for name in ("activation_alpha", "activation_beta") if name in call.attrs]
    return _activated(call, layers.matmul(call), [call.real(name, 0) for name in names])


def _gelu(call: Call) -> int:
    node = layers.matmul(call) if call.op_type == "GemmFastGelu" else call.biased(call.data(0), 1)
    return call.function("gelu", node)


def _skip_norm(kind: NormKind, call: Call) -> list[int]:
    """(input, skip, gain, [shift,] bias). The last output is the sum before the norm."""
    shift, bias = (3, 4) if kind is NormKind.LAYER else (len(call.inputs), 3)
    total = call.emit(ops.Add(), call.biased(call.data(0), bias), call.data(1))
    node = call.norm(total, kind, call.length(2, 0), 2, shift)
    return [node, node, node, total]


def _embed_and_norm(call: Call) -> list[int]:
    """(ids, segment ids, word table, position table, segment table, gain, shift, ...)."""
    total = call.emit(ops.Embedding(), call.data(0), call.data(2, "weight"))
    positions = call.data(8) if call.has(8) else call.add(ops.Constant())
    total = call.emit(
        ops.Add(), total, call.emit(ops.Embedding(), positions, call.data(3, "weight"))
    )
    if call.has(1) and call.has(4):
        segments = call.emit(ops.Embedding(), call.data(1), call.data(4, "weight"))
        total = call.emit(ops.Add(), total, segments)
    node = call.norm(total, NormKind.LAYER, call.length(5, 0), 5, 6)
    return [node, call.add(ops.Index(), call.data(0)), total]


def _embedded_shape(call: Call) -> Shape | None:
    ids, table = call.value(0).shape, call.value(2).shape
    return None if ids is None or table is None else ids + table[1:]


def _pieces(call: Call, node: int, widths: tuple[int, ...] | None) -> list[int]:
    if widths is None or known_size(widths) is None:
        return [call.add(ops.Slice(-1), node) for _ in range(3)]
    if len(widths) != 3:
        raise ValueError("it does not have a query, a key and a value")
    return call.pieces(node, widths)


def _attention(call: Call) -> int:
    """(input, weight, bias): the weight is (in, query + key + value)."""
    product = ops.MatMul(inner=call.length(1, 0))
    node = call.biased(call.add(product, call.data(0), call.data(1, "weight")), 2)
    total = call.length(1, 1)
    widths = call.integers("qkv_hidden_sizes") or (None if total is None else (total // 3,) * 3)
    parts, width = _pieces(call, node, widths), widths[0] if widths else None
    return layers.attend(call, parts, call.integer("num_heads"), width, call.length(0, 1))


def _projected_attention(call: Call) -> int:
    """(query, key, value, ...), or all three packed into the first."""
    heads, width = call.integer("num_heads"), call.length(0, -1)
    if call.op_type == "MultiHeadAttention" and call.has(3):
        call.key(3, "bias")
    if call.has(1):
        parts = [call.data(0), call.data(1), call.data(2 if call.has(2) else 1)]
        return layers.attend(call, parts, heads, width, call.length(1, 1))
    shared = call.integer("kv_num_heads", heads)
    if width is None or len(call.value(0).shape or ()) != 3:
        return layers.attend(call, _pieces(call, call.data(0), None), 1, width, call.length(0, 1))
    size = width // (heads + 2 * shared)
    parts = _pieces(call, call.data(0), (heads * size, shared * size, shared * size))
    return layers.attend(call, parts, 1, size, call.length(0, 1))


def _group_norm(call: Call) -> int:
    node = layers.group_norm(call)
    return call.function("silu", node) if call.integer("activation") else node


RULES: dict[str, Rule] = {
    **each("Gelu BiasGelu FastGelu", Rule(_gelu)),
    **each("MultiHeadAttention GroupQueryAttention", Rule(_projected_attention)),
    **{op: moves.RULES[op] for op in ("RotaryEmbedding", "QuantizeLinear", "DequantizeLinear")},
    "Attention": Rule(_attention),
    "BiasAdd": Rule(lambda call: call.emit(ops.Add(), call.biased(call.data(0), 1), call.data(2))),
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
