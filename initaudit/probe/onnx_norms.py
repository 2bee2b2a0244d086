"""Makes an ONNX graph's batch norms use the batch's statistics, as they do in training."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from initaudit.formats.onnx.reader import Parsed


def normalize_on_the_batch(
    proto: onnx.ModelProto, parsed: Parsed, folded: set[int]
) -> dict[str, str]:
    """``folded`` layers get their norm back. Returns the new names of their own outputs."""
    opset, values = parsed.walk.shared.opset, parsed.walk.values
    graph, renamed, nodes = parsed.walk.graph, {}, []
    for node in proto.graph.node:
        output = node.output[0] if node.output else ""
        value = values.get(output)
        # One row of plain features has no statistics.
        one_row = value and value.shape and value.shape[:1] + value.shape[2:] == (1,)
        if value is None or value.node is None or one_row:
            nodes.append(node)
            continue
        layer = (
            value.node if value.node in folded else next(iter(graph.nodes[value.node].inputs), None)
        )
        if node.op_type == "BatchNormalization" and len(node.output) == 1:
            eps = next((a.f for a in node.attribute if a.name == "epsilon"), 1e-5)
            nodes += _batch_norm(
                node.input[0], output, list(node.input[1:3]), eps, opset, _type(parsed, node)
            )
        elif layer in folded and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            node.output[0] = renamed[output] = f"{output}/before_norm"
            nodes += [
                node,
                *_batch_norm(renamed[output], output, [], 1e-5, opset, _type(parsed, node)),
            ]
        else:
            nodes.append(node)
    edited = onnx.GraphProto(node=nodes)
    del proto.graph.node[:]
    proto.graph.node.extend(edited.node)
    return renamed


def _type(parsed: Parsed, node: onnx.NodeProto) -> int:
    """The element type that a node computes in, which is that of its weight."""
    weight = parsed.walk.values.get(node.input[1])
    proto = weight.stored.proto if weight and weight.stored else None
    return int(proto["data_type"]) if proto else onnx.TensorProto.FLOAT


def _batch_norm(
    source: str, output: str, affine: list[str], eps: float, opset: int, kind: int
) -> list[onnx.NodeProto]:
    """Spelled out, in float32, since ``training_mode`` needs opset 14 and a fitting kernel."""
    nodes: list[onnx.NodeProto] = []

    def op(op_type: str, *inputs: str, **attrs: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{output}/norm_{len(nodes)}"], **attrs))
        return str(nodes[-1].output[0])

    def constant(value: Any, dtype: type = np.int64) -> str:
        return op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def as_float(name: str, shape: list[int]) -> str:
        return op("Reshape", op("Cast", name, to=onnx.TensorProto.FLOAT), constant(shape))

    def mean(name: str) -> str:
        if opset >= 18:
            return op("ReduceMean", name, constant([0, 2]))
        return op("ReduceMean", name, axes=[0, 2])

    x = as_float(source, [0, 0, -1])
    x = op("Sub", x, mean(x))
    x = op("Div", x, op("Sqrt", op("Add", mean(op("Mul", x, x)), constant(eps, np.float32))))
    for op_type, name in zip(("Mul", "Add"), affine, strict=False):
        x = op(op_type, x, as_float(name, [-1, 1]))
    op("Reshape", op("Cast", x, to=kind), op("Shape", source))
    nodes[-1].output[0] = output
    return nodes
