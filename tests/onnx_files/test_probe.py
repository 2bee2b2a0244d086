"""The probe through onnxruntime, against the torch module that the file was exported from."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from initaudit import formats
from initaudit.errors import ReadError, UsageError
from initaudit.model.tensor import ArrayTensor
from initaudit.probe.inputs import parse_inputs
from initaudit.probe.onnx_run import probe_onnx
from tests.gate.support import ROOT
from tests.helpers import check
from tests.onnx_files import agreement
from tests.onnx_files.graphs import make, node, normal, save


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.BatchNorm2d(16)),
        *(nn.Flatten(), nn.Linear(16 * 16, 32), nn.GELU(), nn.Linear(32, 10)),
    )


def hooked_rms(model, x):
    found = []
    for module in model.modules():
        if isinstance(module, (nn.Conv2d, nn.Linear)):
            module.register_forward_hook(
                lambda _, __, y: found.append(y.square().mean().sqrt().item())
            )
    model.train()(x)
    return found


def measured_rms(model):
    return [layer.measured_rms for layer in check(model).layers]


@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 13},
        {"opset_version": 18},
        {"export_modules_as_functions": {nn.Linear, nn.ReLU}},
    ],
)
def test_it_measures_what_hooks_see_in_training(tmp_path, options):
    model, x = network(), torch.randn(8, 3, 8, 8)
    path = agreement.export(model.eval(), x, tmp_path / "m.onnx", dynamo=False, **options)
    before = path.read_bytes()
    probed = probe_onnx(formats.read(path), (x,))
    assert measured_rms(probed) == pytest.approx(hooked_rms(model, x), rel=0.01)
    assert not probed.measurements.backward and "forward only" in probed.notes[0]
    assert probed.measurements.first_loss == pytest.approx(math.log(10), abs=0.1)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def two_layers(folder, shape):
    nodes = [node("Gemm", "x,w,b", "a"), node("Relu", "a", "h"), node("MatMul", "h,v", "y")]
    bias = np.r_[np.full(16, -50, "f"), np.zeros(48, "f")]
    weights = {"w": normal(64, 64) / 8, "b": bias, "v": normal(64, 10) / 8}
    return formats.read(save(folder / "m.onnx", make(nodes, weights, shape), external="m.data"))


@pytest.mark.parametrize("shape", [("batch", 64), (32, 64), (1, 64)])
def test_inputs_come_from_the_signature_and_signal_leaves_out_the_bias(tmp_path, shape):
    nodes = probe_onnx(two_layers(tmp_path, shape)).measurements.nodes.values()
    first = next(found for found in nodes if found.rms > 10)
    assert (first.rms, first.signal) == pytest.approx((25, 1), rel=0.15)
    assert [found.dead for found in nodes if found.dead] == [pytest.approx(0.25, abs=0.04)]


def test_it_runs_the_values_that_it_is_given(tmp_path):
    model = two_layers(tmp_path, ("batch", 64))
    tripled = replace(
        model, tensors=model.tensors | {"v": ArrayTensor(model.tensors["v"].read() * 3)}
    )
    before, after = (
        measured_rms(probe_onnx(m, parse_inputs(["x=16x64"]))) for m in (model, tripled)
    )
    assert after == pytest.approx([before[0], 3 * before[1]], rel=1e-4)


@pytest.mark.parametrize(
    ("inputs", "device", "error", "cause"),
    [
        (["4x63"], None, ReadError, "does not run in onnxruntime on x=4x63"),
        (["z=4x64"], None, UsageError, "takes these inputs: 'x'"),
        (["4x64", "4x64"], None, UsageError, "takes these inputs: 'x'"),
        ([], "mps", UsageError, "cannot run on the device 'mps'"),
    ],
)
def test_what_cannot_run_is_explained(tmp_path, inputs, device, error, cause):
    with pytest.raises(error, match=cause):
        probe_onnx(two_layers(tmp_path, ("batch", 64)), parse_inputs(inputs), device)


@pytest.mark.filterwarnings("ignore")
def test_the_provider_that_really_ran_is_reported(monkeypatch):
    import onnxruntime

    real, model = onnxruntime.InferenceSession, formats.read(ROOT / "examples/mlp.onnx")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *a, providers: real(*a, providers=providers[-1:])
    )
    probed = probe_onnx(model)
    assert probed.measurements.device == "cpu"
    assert "could not start its CUDA provider" in probed.notes[0]
    with pytest.raises(UsageError, match="could not start"):
        probe_onnx(model, device="cuda")
