"""Whatever a run shows counts, and a kernel outside torch does not cut the graph."""

import pytest
import torch
from torch import nn

import initaudit
from initaudit.probe.inputs import InputSpec
from initaudit.probe.live import read_module
from tests import forms
from tests.probe.helpers import Lambda, ancestors, mlp

X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
both = pytest.mark.parametrize("probe", [False, True])


def errors(model, probe=False, inputs=(X,)):
    found = initaudit.audit(model, inputs, probe).findings
    return {one.rule: one for one in found if one.severity == "error"}


def then(function, **parts):
    return nn.Sequential(mlp(), Lambda(function, **parts))


@both
@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda _, y: (y - 9).log().tanh(), "log"),
        (lambda _, y: (y + 500).exp().softmax(-1), "exp"),
        (lambda _, y: (y - 9).sqrt().argmax(-1), "sqrt"),
        (lambda _, y: y.masked_fill(y < 9, -torch.inf).softmax(-1), "softmax"),
        (lambda _, y: y.clone().div_(0), "div"),
    ],
)
def test_the_first_op_that_makes_nan_or_infinity_is_named(function, op, probe):
    assert f"the op {op} in 1 makes" in errors(then(function), probe)["non-finite"].message


@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_so_it_is_in_a_file_that_is_probed(form, tmp_path):
    path = forms.export(then(lambda _, y: (y - 9).log().tanh()), (X,), tmp_path)[form]
    assert "the op log " in errors(path, True, None)["non-finite"].message


@both
def test_masked_logits_and_a_swallowed_infinity_are_fine(probe):
    banned = torch.arange(5) == 2
    assert not errors(then(lambda _, y: y.masked_fill(banned, -torch.inf)), probe)
    assert not errors(then(lambda _, y: y + (y + 500).exp().detach().clamp(max=1)), probe)


@both
def test_nan_in_the_example_input_is_named(probe):
    assert "example input" in errors(mlp(), probe, (X * torch.nan,))["non-finite"].message


@both
def test_a_dummy_input_is_not_blamed_on_the_model(probe):
    model = nn.Sequential(Lambda(lambda _, x: x.log()), mlp())
    assert not errors(model, probe, (InputSpec((8, 16)),))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda m, y: y + (0 * y).sqrt(), "sqrt"),
        (lambda m, y: (y - 9) ** m.power, "pow"),
        (lambda m, y: y.where(y > -9, (y - 9).sqrt()), "sqrt"),
    ],
)
def test_a_gradient_that_is_not_finite(function, op):
    model = then(function, power=torch.tensor(2.0))
    assert not errors(model)
    assert f"backward pass of {op} in 1" in errors(model, probe=True)["non-finite"].message


def test_no_gradient():
    assert "No parameter" in errors(then(lambda _, y: y.detach()), True)["dead-output"].message


@both
@pytest.mark.parametrize(
    "function",
    [lambda m, y: m.head(m.query.expand(len(y), 5)), lambda m, y: m.head((y - 9).relu())],
)
def test_an_output_that_ignores_the_input(function, probe):
    model = then(function, head=nn.Linear(5, 3), query=torch.randn(5))
    for inputs in (X, X[:1]):
        assert not initaudit.audit(model, (inputs,), probe, select="dead-output").ok


def test_so_it_is_in_a_file(tmp_path):
    parts = {"head": nn.Linear(16, 3), "query": torch.randn(16)}
    model = Lambda(lambda m, x: m.head(m.query.expand(x.shape[0], 16)), **parts)
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "model.pt2")
    assert "dead-output" in errors(tmp_path / "model.pt2", inputs=None)


@both
def test_an_output_that_can_come_to_depend_on_the_input_passes(probe):
    zero_head, zero_gate = mlp(), then(lambda m, y: m.gate * y, gate=torch.zeros(5))
    nn.init.zeros_(zero_head[-1].weight)
    assert not errors(zero_head, probe)
    assert not errors(zero_gate, probe)


def kernel(function, allocate=torch.empty_like):
    """Computes in NumPy, and so as unseen as Triton does."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            values = function(x.detach().numpy())
            if allocate is None:
                return torch.from_numpy(values)
            output = allocate(x)
            output.view(-1).numpy()[:] = values.reshape(-1)
            return output

        @staticmethod
        def backward(_, gradient):
            return gradient

    return lambda: Lambda(lambda _, x: Kernel.apply(x))


def network(activation, gain, depth=24):
    model = mlp(depth, 64, activation, bias=False)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=gain / 8)
    return model, (torch.randn(16, 64),)


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, None])
def test_an_activation_in_a_kernel_is_known_by_its_values(allocate):
    report = initaudit.audit(*network(kernel(lambda x: x.clip(min=0), allocate), 2**0.5))
    assert report.ok
    assert {layer.activation for layer in report.layers[:-1]} == {"relu"}


@pytest.mark.parametrize(("gain", "ok"), [(0.3, False), (1.15, True), (4, False)])
@pytest.mark.parametrize("allocate", [torch.empty_like, None])
def test_any_other_kernel_is_measured(gain, ok, allocate):
    report = initaudit.audit(
        *network(kernel(lambda x: x.clip(min=0) - x[:, ::-1].clip(min=0) / 2, allocate), gain)
    )
    assert len(report.layers) == 25
    assert report.ok == ok
    assert "unknown ops" in str(report).partition("\n")[0]


def test_a_custom_op_that_fills_its_argument():
    @torch.library.custom_op("tests::fill", mutates_args=["out"])
    def fill(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(x.relu())

    def forward(_, x):
        fill(x.detach(), out := torch.empty_like(x))
        return out

    graph = read_module(mlp(2, activation=lambda: Lambda(forward)), (X,)).graph
    assert 0 in ancestors(graph)


def test_a_prediction_that_the_run_refutes_raises_nothing():
    """Each pair of layers undoes itself, which theory for independent draws cannot know."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(21)))
    for first, second in zip(model[::2], model[1::2], strict=False):
        nn.init.normal_(first.weight, std=1 / 8)
        second.weight.data = first.weight.data.inverse()
    options = {"select": ["exploding-signal", "scheme-mismatch"], "fresh": "*"}
    assert not initaudit.audit(model.state_dict(), activation="none", **options).ok
    report = initaudit.audit(model, (torch.randn(8, 64),), **options)
    assert report.ok
    assert "refuted" in str(report)
