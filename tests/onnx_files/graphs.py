"""Small ONNX files, written with the onnx package."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from initaudit import formats
from initaudit.analysis.pipeline import analyse


def node(op_type, inputs, outputs, **attrs):
    return helper.make_node(op_type, inputs.split(","), outputs.split(","), **attrs)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def value(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def tensors(arrays):
    return [
        array
        if isinstance(array, TensorProto)
        else numpy_helper.from_array(np.asarray(array), name)
        for name, array in arrays.items()
    ]


def make(nodes, weights, shape=(2, 4), *, inputs=None, output=("n", "m"), opset=17, **options):
    """A model from the input ``x`` to the output ``y``."""
    inputs = inputs or [value("x", shape)]
    graph = helper.make_graph(nodes, "test", inputs, [value("y", output)], tensors(weights))
    domains = {"": opset, "com.microsoft": 1, "local": 1}
    opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, **{"ir_version": 10} | options)


def save(path, model, external=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"save_as_external_data": True, "location": external, "size_threshold": 0}
    onnx.save(model, path, **options if external else {})
    return path


def linear(weight=None):
    weight = normal(3, 4) if weight is None else weight
    return make([node("Gemm", "x,w", "y", transB=1)], {"w": weight})


def layers(path):
    return {layer.name: layer for layer in analyse(formats.read(path)).layers}


def run(path, **feed):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, feed)[0]


def nodes_of(model, op):
    return [node for node in model.graph.nodes if type(node.op) is op]
