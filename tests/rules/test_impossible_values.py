"""Which values are impossible, in the kinds of tensor that are not judged otherwise."""

import warnings

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, save
from safetensors.torch import save_file
from torch import nn

import initaudit
from tests.probe.helpers import mlp

INF = torch.inf
CAUSAL = torch.full((8, 8), -INF).triu(1)


def blamed(subject):
    found = initaudit.audit(subject).findings
    return [name for one in found if one.rule == "non-finite" for name in one.tensors]


@pytest.fixture(params=["live", "file"])
def with_entries(request, tmp_path):
    def check(**entries):
        weights = mlp().state_dict() | {f"part.{key}": value for key, value in entries.items()}
        with warnings.catch_warnings(action="ignore"):
            torch.save(weights, tmp_path / "model.pt")
        return blamed(weights if request.param == "live" else tmp_path / "model.pt")

    return check


@pytest.mark.parametrize(
    "entries",
    [
        {"causal": CAUSAL},
        {"alibi": CAUSAL - torch.rand(4, 1, 8)},
        {"masked_bias": torch.tensor(-INF)},
        {"suppressed": torch.zeros(50).index_fill(0, torch.tensor(3), -INF)},
        {"min_val": torch.full((4,), INF), "max_val": torch.full((4,), -INF)},
        {"best_loss": torch.tensor(INF)},
    ],
    ids=str,
)
def test_masks_and_running_extremes_may_be_infinite(with_entries, entries):
    assert not with_entries(**entries)


def quantized(scale):
    with warnings.catch_warnings(action="ignore"):
        return torch._make_per_tensor_quantized_tensor(torch.ones(4, 4, dtype=torch.int8), scale, 0)


@pytest.mark.parametrize(
    "entries",
    [
        {"running_var": -torch.ones(16)},
        {"running_mean": torch.zeros(16).index_fill(0, torch.tensor(3), -INF)},
        {"logit_scale": torch.tensor(INF)},
        {"causal": -CAUSAL},
        {"mask": CAUSAL * 0},
        {"weight": torch.full((4, 4), complex(1, torch.nan))},
        {"weight": torch.full((4, 4), complex(INF, 1), dtype=torch.cdouble).T},
        {"weight": (torch.eye(4) * torch.nan).to_sparse()},
        {"weight": (torch.eye(4) * torch.nan).to_sparse_csr()},
        {"weight": quantized(torch.nan)},
        {
            "weight": (torch.ones(4, 4) * torch.nan).to(torch.float8_e5m2),
            "weight_scale": torch.ones(1),
        },
    ],
)
def test_the_rest_may_not(with_entries, entries):
    assert with_entries(**entries) == [f"part.{next(iter(entries))}"]


def test_an_infinite_scale_of_quantized_weights(with_entries):
    codes = torch.ones(4, 4).to(torch.float8_e4m3fn)
    assert "part.weight_scale" in with_entries(weight_scale=torch.tensor(INF), weight=codes)


def test_complex_values_in_safetensors(tmp_path):
    values = torch.ones(4, 4, dtype=torch.cfloat)
    values[3, 3] = complex(0, torch.nan)
    save_file(mlp().state_dict() | {"filter.weight": values}, tmp_path / "model.safetensors")
    assert blamed(tmp_path / "model.safetensors") == ["filter.weight"]


def test_a_limit_that_a_run_shows_to_be_harmless_may_be_infinite():
    model = mlp()
    model.edges = torch.tensor([-INF, -1, 0.5, 2, INF])
    model.register_forward_hook(lambda m, _, y: y + torch.bucketize(y, m.edges))
    assert not blamed(model)
    model.idle = model.edges.clone()
    assert blamed(model) == ["idle"]


@pytest.mark.parametrize(
    ("op", "value", "fine"),
    [
        ("Max", -np.inf, True),
        ("Min", np.inf, True),
        ("Max", np.nan, False),
        ("Mul", np.inf, False),
        ("Add", np.inf, False),
    ],
)
@pytest.mark.parametrize("attribute", ["value", "value_float"])
def test_onnx_constants(op, value, fine, attribute, tmp_path):
    stored = numpy_helper.from_array(np.array(value, "f")) if attribute == "value" else value
    nodes = [
        helper.make_node("Constant", [], ["c"], **{attribute: stored}),
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node(op, ["h", "c"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 16]) for name in "xy")
    weight = numpy_helper.from_array(nn.Linear(16, 16).weight.detach().numpy(), "w")
    save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], [weight])), tmp_path / "m.onnx")
    assert blamed(tmp_path / "m.onnx") == ([] if fine else ["c"])
