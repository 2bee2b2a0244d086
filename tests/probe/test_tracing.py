"""The traced graph: complete on real architectures, and right on the awkward ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.jit._script import script

from initaudit.errors import ModelCodeError, UsageError
from initaudit.model import ops
from initaudit.probe.live import read_module
from tests.probe import zoo
from tests.probe.helpers import Lambda, ancestors, of_kind


def traced(function, *shapes, **parameters):
    inputs = tuple(torch.randn(shape) for shape in shapes)
    return read_module(Lambda(function, **parameters), inputs).graph


def ops_behind(graph):
    return [type(graph.nodes[node].op) for node in sorted(ancestors(graph))]


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_parameter_reaches_the_output_through_known_ops(name):
    module, inputs = zoo.build(name)
    model = read_module(module, inputs)
    reached = [model.graph.nodes[node] for node in ancestors(model.graph)]
    used = {model.tensors[n.op.name].identity for n in reached if type(n.op) is ops.Stored}
    # A bias on the logits is no input of an attention node.
    keys = [key for key, _ in module.named_parameters() if "relative_attention_bias" not in key]
    assert used == {model.tensors[key].identity for key in keys}
    assert {n.op.name for n in reached if type(n.op) is ops.Opaque} <= {"histc"}
    assert all(max(n.inputs, default=-1) < i for i, n in enumerate(model.graph.nodes))


@pytest.mark.parametrize("name", ["vit", "t5", "encoder", "lstm", "branching"])
def test_inputs_are_guessed_from_the_first_layer(name):
    model = read_module(zoo.build(name)[0])
    assert model.graph is not None
    assert "fits the first layer" in model.notes[0]


def test_the_tree_stands_in_where_no_guess_fits():
    layers = nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(4 * 49, 2)
    model = read_module(nn.Sequential(*layers))
    assert model.graph is None
    assert "module tree" in model.notes[0]
    assert "run on input 2x3x64x64:float32, raised RuntimeError" in model.notes[0]
    assert model.modules["1"].kind == "LeakyReLU"
    assert model.modules["1"].attrs["negative_slope"] == 0.2
    with pytest.raises(ModelCodeError, match="That input was a guess"):
        read_module(nn.Sequential(*layers), probe=True)


def test_a_shared_layer_appears_once_per_call():
    module, inputs = zoo.build("branching")
    layers = of_kind(read_module(module, inputs).graph, ops.Linear)
    assert [node.module for node in layers] == ["shared"] * 3 + ["head"]


def test_an_eval_model_is_traced_as_it_trains():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25)).eval()
    graph = read_module(module, (torch.randn(8, 4),)).graph
    assert of_kind(graph, ops.Norm)[0].op == ops.Norm(ops.NormKind.BATCH, 1e-5, 8)
    assert of_kind(graph, ops.Dropout)[0].op == ops.Dropout(0.25)


def test_a_tied_weight_takes_the_name_of_the_module_that_uses_it():
    module, inputs = zoo.build("gpt2")
    model = read_module(module, inputs)
    head = of_kind(model.graph, ops.Linear)[-1]
    assert model.graph.nodes[head.inputs[1]].op.name == "lm_head.weight"
    assert model.config["n_embd"] == 32


def test_in_place_ops_on_a_view_reach_its_base():
    def forward(_, x):
        x.view(-1).tanh_()
        x[:, :2] *= 3
        return x

    assert {ops.Function, ops.Multiply, ops.Select} <= set(ops_behind(traced(forward, (4, 4))))


def test_a_view_sees_later_writes_to_its_base():
    def forward(_, x):
        flat = x.view(-1)
        x.relu_()
        return flat

    assert ops.Function in ops_behind(traced(forward, (4, 4)))


def test_assigning_into_zeros_keeps_the_zeros():
    def forward(_, x):
        padded = torch.zeros(4, 8)
        padded[:, :4] = x
        return padded

    graph = traced(forward, (4, 4))
    zeros, x = (graph.nodes[node] for node in graph.nodes[graph.outputs[0]].inputs)
    assert (zeros.op, x.op) == (ops.Constant(0.0, 0.0), ops.Input())


def test_constants_are_folded_and_a_mask_keeps_its_finite_part():
    def forward(_, x):
        return x + torch.full((4, 4), -math.inf).triu(1) + torch.arange(4.0).mul(2)

    mask, ramp = of_kind(traced(forward, (4, 4)), ops.Constant)
    assert mask.op == ops.Constant(0.0, 0.0)
    assert vars(ramp.op) == pytest.approx({"mean": 3.0, "std": math.sqrt(5)})


def test_a_non_persistent_buffer_is_a_constant():
    module = Lambda(lambda self, x: x * self.factor)
    module.register_buffer("factor", torch.full((4,), 3.0), persistent=False)
    model = read_module(module, (torch.randn(2, 4),))
    assert not model.tensors
    assert of_kind(model.graph, ops.Constant)[0].op == ops.Constant(3.0, 0.0)


def test_stochastic_depth_is_dropout():
    def forward(_, x):
        return x * x.new_empty(len(x), 1).bernoulli_(0.75).div_(0.75)

    graph = traced(forward, (2, 4))
    assert ops_behind(graph) == [ops.Input, ops.Dropout]
    assert graph.nodes[-1].op == ops.Dropout(0.25)


@pytest.mark.parametrize(
    ("equation", "x", "w", "inner", "arranged"),
    [
        ("bi,io->bo", (2, 3), (3, 5), 3, (3, 5)),
        ("bi,oi", (2, 3), (5, 3), 3, (3, 5)),
        ("...i,eoi->...eo", (2, 7, 3), (4, 5, 3), 3, (3, 20)),
        ("bhd,hdm->bm", (2, 4, 3), (4, 3, 5), 12, (12, 5)),
        ("bei,eoi->beo", (2, 4, 3), (4, 5, 3), 3, (4, 3, 5)),
    ],
)
def test_einsum_lays_the_weight_out_as_matmul_reads_it(equation, x, w, inner, arranged):
    graph = traced(lambda self, x: torch.einsum(equation, x, self.w), x, w=torch.randn(w))
    (product,) = of_kind(graph, ops.MatMul)
    assert product.op.inner == inner
    assert graph.nodes[product.inputs[1]].shape == arranged


@pytest.mark.parametrize(
    ("function", "name", "params"),
    [
        (nn.ReLU6(), "relu6", None),
        (nn.SELU(inplace=True), "selu", None),
        (nn.LogSigmoid(), "logsigmoid", None),
        (lambda x: F.leaky_relu(x, 0.3, inplace=True), "leaky_relu", (0.3,)),
        (lambda x: F.elu(input=x, alpha=2), "elu", (2.0,)),
        (lambda x: x.clamp(min=0), "relu", None),
        (lambda x: F.glu(x), "sigmoid", None),
    ],
)
def test_activations(function, name, params):
    (node,) = of_kind(traced(lambda _, x: function(x), (2, 4)), ops.Function)
    assert (node.op.name, node.op.params or None) == (name, params)


def test_convolution_attributes():
    module = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding="same", dilation=2, groups=2),
        nn.ConvTranspose2d(8, 4, 4, stride=2, groups=4),
        nn.MaxPool2d(3),
    )
    graph = read_module(module, (torch.randn(2, 4, 8, 8),)).graph
    plain, transposed = (node.op for node in of_kind(graph, ops.Conv))
    assert (plain.groups, plain.coverage) == (2, pytest.approx((20 / 24) ** 2))
    assert transposed == ops.Conv(groups=4, stride=4, transposed=True)
    assert of_kind(graph, ops.Pool)[0].op == ops.Pool(ops.Reduction.MAX, 9)


def test_a_recurrent_stack_has_a_node_per_layer_and_direction():
    module = nn.GRU(4, 6, 2, bidirectional=True)
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4), [5, 4, 2])
    graph = read_module(module, (packed,)).graph
    names = [graph.nodes[n.inputs[2]].op.name for n in of_kind(graph, ops.Recurrent)]
    assert names == [f"weight_hh_l{i}{way}" for i in (0, 1) for way in ("", "_reverse")]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(4)), st.integers(1, 4))
def test_moved_axes_match_torch(order, count):
    source, destination = list(range(count)), list(order[:count])
    graph = traced(lambda _, x: x.movedim(source, destination), (2, 3, 4, 5))
    node = graph.nodes[-1]
    assert tuple((2, 3, 4, 5)[axis] for axis in node.op.perm) == node.shape


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(-6, 5), st.integers(1, 5))
def test_slices_match_torch(start, length):
    stop = min(start % 6 + length, 6)
    node = traced(lambda _, x: x[None, ..., start:stop], (2, 3, 6)).nodes[-1]
    assert node.op == ops.Slice(2, (start % 6, stop))


def test_a_scripted_submodule_is_traced():
    inner = script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    graph = read_module(nn.Sequential(inner, nn.Linear(4, 2)), (torch.randn(3, 4),)).graph
    names = {getattr(graph.nodes[node].op, "name", None) for node in ancestors(graph)}
    assert {"0.0.weight", "tanh", "1.weight"} <= names


@pytest.mark.parametrize(
    ("build", "reason"),
    [(lambda: nn.LazyLinear(3), "lazy"), (lambda: nn.Linear(4, 3, device="meta"), "meta")],
)
def test_parameters_without_values_are_named(build, reason):
    module = build()
    kind = type(module)
    model = read_module(module, (torch.randn(2, 4),))
    assert reason in model.unread["weight"]
    assert type(module) is kind
    with pytest.raises(UsageError, match="cannot be probed"):
        read_module(module, (torch.randn(2, 4),), probe=True)


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_are_named_and_the_rest_is_probed():
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    module = torch.ao.quantization.quantize_dynamic(module, {"0"})
    model = read_module(module, (torch.randn(8, 4),), probe=True)
    assert list(model.unread.values()) == ["quantized"]
    assert model.graph.outputs[0] in model.measurements.nodes
