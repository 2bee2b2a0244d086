"""What the nodes become."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.utils import parametrizations

from initaudit import formats
from initaudit.formats.onnx.reader import parse
from initaudit.model import ops
from tests.helpers import check
from tests.onnx_files import agreement
from tests.onnx_files.graphs import layers, make, node, nodes_of, normal, run, save, tensors, value


@pytest.mark.parametrize(
    ("architecture", "width", "options"),
    [
        (agreement.generator, agreement.NARROW, {"dynamo": False, "opset_version": 13}),
        (agreement.vit, agreement.NARROW, {"dynamo": False, "opset_version": 14}),
        (agreement.lstm, agreement.NARROW, {"dynamo": False}),
        (agreement.generator, agreement.WIDE, {"dynamo": True}),
    ],
)
def test_exports_agree_with_their_modules(tmp_path, architecture, width, options):
    model, example = agreement.build(architecture, width)
    path = agreement.export(model, example, tmp_path / "m.onnx", **options)
    count, wrong = agreement.disagreements(model, example, path)
    assert count > 5 and wrong == []


@pytest.mark.parametrize("dynamo", [False, True])
def test_only_a_batch_norm_counts_as_folded(tmp_path, dynamo):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(parametrizations.weight_norm(nn.Conv2d(8, 8, 3)), nn.ReLU()),
        *(parametrizations.weight_norm(nn.Conv2d(8, 8, 1, bias=False)), nn.ReLU()),
        nn.Conv2d(8, 8, 1),
    )
    path = agreement.export(model.eval(), agreement.images(), tmp_path / "m.onnx", dynamo=dynamo)
    convs = nodes_of(formats.read(path), ops.Conv)
    assert [conv.module for conv in convs] == ["0", "3", "6", "8", "10"]
    assert [conv.op.folded_norm for conv in convs] == [True, True, False, False, False]


def test_weights_get_their_source_names_back(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 6, bias=False)))
    path = agreement.export(model, torch.randn(2, 3, 4), tmp_path / "m.onnx", dynamo=False)
    read = formats.read(path)
    assert {read.source_names.get(key, key) for key in read.tensors} == set(model.state_dict())


def test_the_layers_of_a_recurrent_module_are_numbered(tmp_path):
    nodes = [node("RNN", f"x,onnx::w{i},onnx::r{i}", f"y{i}", name="/rnn/RNN") for i in range(2)]
    weights = {f"onnx::{role}{i}": normal(1, 4, 4) for role in "wr" for i in range(2)}
    read = formats.read(save(tmp_path / "m.onnx", make(nodes, weights, (3, 2, 4))))
    assert [read.source_names[f"onnx::w{i}"] for i in range(2)] == [
        "rnn.weight_ih_l0",
        "rnn.weight_ih_l1",
    ]


def test_each_use_of_a_merged_initializer_has_its_own_key(tmp_path):
    nodes = [
        node("Identity", "a.bias", "b.bias"),
        node("Gemm", "x,a.weight,a.bias", "h", name="/a/Gemm"),
        node("Gemm", "h,a.weight,b.bias", "i", name="/b/Gemm"),
        node("LayerNormalization", "i,gain,a.bias", "y", name="/norm/LayerNormalization"),
    ]
    weights = {"a.weight": normal(4, 4), "a.bias": np.zeros(4, "f"), "gain": np.ones(4, "f")}
    read = formats.read(save(tmp_path / "m.onnx", make(nodes, weights))).tensors
    assert list(read) == ["a.weight", "a.bias", "b.weight", "b.bias", "gain", "norm.bias"]
    assert read["a.bias"].identity == read["b.bias"].identity == read["norm.bias"].identity
    assert read["a.weight"].identity == read["b.weight"].identity != read["gain"].identity


@pytest.mark.parametrize("masked", [-np.inf, np.finfo("f").min, -1e4, -100])
def test_masks_and_scalars_are_no_parameters(tmp_path, masked):
    mask = np.triu(np.full((4, 4), masked, "f"), 1)
    nodes = [node("MatMul", "x,w", "a"), node("Mul", "a,half", "b"), node("Add", "b,mask", "y")]
    model = make(nodes, {"w": normal(4, 4), "half": np.float32(0.5), "mask": mask}, (4, 4))
    read = formats.read(save(tmp_path / "m.onnx", model))
    assert list(read.tensors) == ["w"] and not read.extras
    assert nodes_of(read, ops.Constant)[0].op == ops.Constant(0.5, 0.0)


def test_a_nan_is_found_in_an_initializer_that_nothing_uses(tmp_path):
    weights = {"w": normal(4, 4) / 2, "spare": np.full(3, np.nan, "f")}
    path = save(tmp_path / "m.onnx", make([node("MatMul", "x,w", "y")], weights))
    assert [finding.tensors for finding in check(formats.read(path)).findings] == [("spare",)]


def test_weights_in_constants_branches_loops_and_functions(tmp_path):
    def branch(weight, own):
        nodes = [node("MatMul", f"a,{weight}", f"{weight}_out")]
        return helper.make_graph(nodes, weight, [], [value(f"{weight}_out")], tensors(own))

    state = [value("i", (), TensorProto.INT64), value("go", (), TensorProto.BOOL), value("h")]
    steps = [node("MatMul", "h,looped", "p"), node("Tanh", "p", "q")]
    body = helper.make_graph(steps, "body", state, [state[1], value("q")])
    leaky = node("LeakyRelu", "product", "out")
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "alpha"
    inner = [node("MatMul", "in,weight", "product"), leaky]
    function = helper.make_function(
        "local", "Layer", ["in", "weight"], ["out"], inner, [], ["alpha"]
    )
    nodes = [
        node("Constant", "", "first", value=numpy_helper.from_array(normal(4, 5))),
        node("Layer", "x,first", "a", domain="local", alpha=0.25),
        node(
            "If",
            "flag",
            "b",
            then_branch=branch("outer", {}),
            else_branch=branch("own", {"own": normal(5, 6)}),
        ),
        node("Loop", "count,,b", "y", body=body),
    ]
    weights = {"outer": normal(5, 6, seed=1), "looped": normal(6, 6), "count": np.int64(3)}
    inputs = [value("x", (2, 4)), value("flag", (), TensorProto.BOOL)]
    path = save(tmp_path / "m.onnx", make(nodes, weights, inputs=inputs, functions=[function]))
    found = {name: (x.fan_in, x.activation.name) for name, x in layers(path).items()}
    assert found == {
        "first": (4, "leaky_relu"),
        "outer": (5, "none"),
        "own": (5, "none"),
        "looped": (6, "tanh"),
    }
    assert next(x.activation(np.array(-1.0)) for x in layers(path).values()) == -0.25


def test_weights_in_the_graph_of_an_unknown_op(tmp_path):
    ids = value("ids", (2, 5), TensorProto.INT32)
    steps = [node("Gather", "table,ids", "h"), node("MatMul", "h,head", "logits")]
    weights = {"table": normal(9, 4), "head": np.full((4, 9), np.nan, "f")}
    decoder = helper.make_graph(steps, "decoder", [ids], [value("logits")], tensors(weights))
    search = node("BeamSearch", "x", "y", domain="com.microsoft", decoder=decoder)
    model = make([search], {}, inputs=[value("x", (2, 5), TensorProto.INT32)])
    path = save(tmp_path / "m.onnx", model, external="m.data")
    assert layers(path)["head"].fan_in == 4
    assert ("head",) in [finding.tensors for finding in check(formats.read(path)).findings]
    (tmp_path / "out").mkdir()
    formats.write_copy(formats.read(path), {}, tmp_path / "out" / "copy.onnx")
    copied = onnx.load(tmp_path / "out" / "copy.onnx").graph.node[0].attribute[0].g
    assert np.array_equal(numpy_helper.to_array(copied.initializer[0]), weights["table"])


def test_an_empty_optional_and_a_type_from_the_future(tmp_path):
    empty = helper.make_node("Optional", [], ["none"], type=value("none").type)
    future = TensorProto(name="v", dims=[4, 4], data_type=99, raw_data=bytes(16))
    nodes = [empty, node("MatMul", "x,w", "a"), node("MatMul", "a,v", "y")]
    model = formats.read(save(tmp_path / "m.onnx", make(nodes, {"w": normal(4, 4), "v": future})))
    assert (list(model.tensors), model.unread) == (["w"], {"v": "of the unknown data type 99"})


def test_nodes_may_be_out_of_order(tmp_path):
    nodes = [node("MatMul", "b,v", "y"), node("Relu", "a", "b"), node("MatMul", "x,w", "a")]
    path = save(tmp_path / "m.onnx", make(nodes, {"w": normal(4, 5), "v": normal(5, 3)}))
    assert [(name, x.activation.name) for name, x in layers(path).items()] == [
        ("w", "relu"),
        ("v", "none"),
    ]


@pytest.mark.parametrize(("equation", "shape"), [("bi,io->bo", (4, 7)), ("oi,bi->bo", (7, 4))])
def test_einsum_tells_the_layout(tmp_path, equation, shape):
    operands = "x,w" if equation[0] == "b" else "w,x"
    model = make([node("Einsum", operands, "y", equation=equation)], {"w": normal(*shape)})
    layer = layers(save(tmp_path / "m.onnx", model))["w"]
    assert (layer.fan_in, layer.fan_out) == (4, 7)


def test_quantized_and_sparse_weights_are_named_as_unread(tmp_path):
    nodes = [
        node("DequantizeLinear", "q,scale", "w"),
        node("MatMul", "x,w", "a"),
        node("MatMul", "a,sparse", "b"),
        node("MatMul", "b,plain", "y"),
    ]
    weights = {"q": np.ones((4, 4), "i1"), "scale": np.float32(0.1), "plain": normal(4, 3) / 2}
    model = make(nodes, weights)
    parts = tensors({"sparse": np.ones(2, "f"), "at": np.array([0, 5])})
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4, 4]))
    read = formats.read(save(tmp_path / "m.onnx", model))
    assert read.unread == {"q": "quantized to int8", "sparse": "sparse"}
    assert list(read.tensors) == ["plain"] and check(read).ok


def test_what_onnxruntime_fuses_is_taken_apart(tmp_path):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.Conv2d(8, 8, 3), nn.LeakyReLU(0.3)),
        *(nn.Conv2d(8, 4, 3, 4), nn.SiLU(), nn.Flatten(), nn.Linear(196, 12), nn.Tanh()),
        *(nn.Unflatten(1, (2, 6)), nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 3)),
    )
    path = tmp_path / "m.onnx"
    agreement.export(model, agreement.images(), path, dynamo=False, opset_version=17)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(fused).graph.node}
    found = [(x.fan_in, x.activation.name) for x in layers(fused).values()]
    assert found == [
        (27, "relu6"),
        (72, "leaky_relu"),
        (72, "silu"),
        (196, "tanh"),
        (6, "gelu"),
        (16, "none"),
    ]


def test_fused_attention_is_predicted_as_onnxruntime_runs_it(tmp_path):
    fused = {"domain": "com.microsoft"}
    nodes = [
        node("Attention", "x,qkv,bias", "a", num_heads=4, **fused),
        node("SkipLayerNormalization", "a,x,gain,shift", "b", **fused),
        node("MatMul", "b,out", "y"),
    ]
    weights = {"qkv": normal(64, 192) / 8, "bias": np.zeros(192, "f"), "out": normal(64, 64) / 8}
    weights |= {"gain": np.full(64, 3, "f"), "shift": np.zeros(64, "f")}
    path = save(tmp_path / "m.onnx", make(nodes, weights, (8, 16, 64), output=None))
    assert nodes_of(formats.read(path), ops.Attention)[0].op == ops.Attention(16, None, 16)
    assert (layers(path)["qkv"].role, layers(path)["qkv"].fan_out) == ("qkv", 64)
    rms = np.sqrt(np.square(run(path, x=normal(8, 16, 64, seed=1))).mean())
    assert check(formats.read(path)).layers[-1].predicted_rms == pytest.approx(rms, rel=0.1)


def test_the_head_size_is_found_although_batch_and_length_are_not(tmp_path):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(24, 72)

        def forward(self, x):
            parts = (
                p.reshape(*x.shape[:2], 4, -1).transpose(1, 2) for p in self.qkv(x).split(24, -1)
            )
            return nn.functional.scaled_dot_product_attention(*parts)

    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "tokens"}}}
    path = agreement.export(
        Heads(), torch.randn(2, 5, 24), tmp_path / "m.onnx", dynamo=False, **free
    )
    read = formats.read(path)
    assert [product.op.inner for product in nodes_of(read, ops.MatMul)] == [24, 6, None]
    scales = [constant.op.mean for constant in nodes_of(read, ops.Constant)]
    assert np.prod(scales) == pytest.approx(6**-0.5)


small = st.integers(1, 3)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.sampled_from(["Conv", "ConvTranspose"]),
    small,
    small,
    small,
    st.integers(0, 2),
    st.integers(-9, 3),
    small,
)
def test_shapes_agree_with_onnxruntime(
    tmp_path_factory, kind, kernel, stride, dilation, pad, start, by
):
    window = {"strides": [stride, 1], "dilations": [dilation, 1], "pads": [pad, 0, 0, pad]}
    nodes = [
        node(kind, "x,w", "a", group=2, **window),
        node("Slice", "a,start,end,axis,by", "b"),
        node("Concat", "a,b", "c", axis=-2),
        node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=pad % 2),
        node("ReduceMean", "d", "e", axes=[-1], keepdims=by % 2),
        node("Flatten", "e", "y", axis=2),
    ]
    weights = {
        "w": normal(4, 2, kernel, 2),
        "start": [start],
        "end": [(1 << 63) - 1],
        "axis": [2],
        "by": [by],
    }
    path = save(tmp_path_factory.mktemp("shapes") / "m.onnx", make(nodes, weights, (2, 4, 17, 9)))
    assert parse(path).walk.values["y"].shape == run(path, x=normal(2, 4, 17, 9)).shape


POOL = {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1}
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (node("AveragePool", "x", "y", **POOL), {"x": (1, 3, 2, 2)}),
        (
            node("RNN", "x,w,r", "all,y", hidden_size=4, layout=1),
            {"x": (3, 5, 2), "w": (1, 4, 2), "r": (1, 4, 4)},
        ),
        (
            node("Attention", "x,k,v", "y", **HEADS),
            {"x": (2, 3, 8), "k": (2, 5, 4), "v": (2, 5, 6)},
        ),
    ],
    ids=["last window in the padding", "batch first", "wider values"],
)
def test_shapes_agree_with_the_reference_implementation(tmp_path, op, shapes):
    feed = {name: normal(*shape) for name, shape in shapes.items()}
    inputs = [value(name, shape) for name, shape in shapes.items()]
    model = make([op], {"some_weight": np.ones((2, 2), "i1")}, inputs=inputs, opset=23)
    (result,) = ReferenceEvaluator(model).run(["y"], feed)
    assert parse(save(tmp_path / "m.onnx", model)).walk.values["y"].shape == result.shape
