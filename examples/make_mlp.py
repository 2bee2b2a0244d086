"""Writes ``mlp.onnx``: 24 ReLU layers with Xavier weights, so that each halves the variance."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

DEPTH, WIDTH, CLASSES = 24, 48, 10


def build() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    nodes, weights, value = [], [], "input"
    for index in range(DEPTH + 1):
        last = index == DEPTH
        name, fan_out = ("head", CLASSES) if last else (f"layers.{index}", WIDTH)
        weight = random.normal(0, np.sqrt(2 / (WIDTH + fan_out)), (fan_out, WIDTH))
        weights.append(numpy_helper.from_array(weight.astype(np.float32), f"{name}.weight"))
        nodes.append(helper.make_node("Gemm", [value, f"{name}.weight"], [name], transB=1))
        if not last:
            value = f"{name}.relu"
            nodes.append(helper.make_node("Relu", [name], [value]))
    inputs = [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", WIDTH])]
    outputs = [helper.make_tensor_value_info("head", onnx.TensorProto.FLOAT, ["batch", CLASSES])]
    graph = helper.make_graph(nodes, "mlp", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_name("mlp.onnx"))
