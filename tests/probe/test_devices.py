"""What a GPU would meet, with stand-ins on the CPU."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import initaudit
from initaudit.errors import ModelCodeError, UsageError
from initaudit.probe import passes, randomness, tensors
from initaudit.probe.batch import Batch
from initaudit.probe.running import placed
from initaudit.probe.sandbox import RunOptions
from initaudit.statistics import threads
from tests.probe import zoo
from tests.probe.helpers import Lambda, chain, mlp

aten, META = torch.ops.aten, torch.device("meta")


@pytest.fixture
def drivers(monkeypatch):
    """Takes all weights for a device's, and collects the threads that use them."""
    seen = set()

    class Watched(tensors.DeviceTensor):
        def _chunk(self, values):
            seen.add(threading.get_ident())
            return values

    monkeypatch.setattr("initaudit.probe.live.view", Watched)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(8))
    return seen


def stds(report):
    return [layer.std for layer in report.layers]


def test_only_the_callers_thread_drives_a_device(drivers):
    model = nn.Sequential(chain(12, 1.4, 384), chain(3, 1.4, 10))
    report = initaudit.audit(model, exact_rank=True, compare=model.state_dict())
    assert drivers == {threading.get_ident()}
    expected = [x.std(correction=0).item() for x in model.parameters() if x.ndim > 1]
    assert stds(report) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [48, 256, 512])
def test_the_callers_autocast_does_not_reach_the_scan(drivers, dtype, width):
    weights = chain(3, 1e-4 * width**0.5, width).state_dict()
    with torch.autocast("cpu", dtype):
        under = initaudit.audit(weights)
    assert stds(under) == stds(initaudit.audit(weights))


def test_a_model_that_fails_on_the_default_device_runs_on_the_cpu(monkeypatch):
    model = Lambda(lambda m, x: m.net(x + torch.ones(16)), net=mlp())
    monkeypatch.setattr(passes, "choose_device", lambda *_: META)
    report = initaudit.audit(model, probe=True)
    assert "probed on cpu" in str(report)
    assert any(x.startswith("On meta") and "CPU instead" in x for x in report.outcome.result.notes)
    with pytest.raises(ModelCodeError):
        initaudit.audit(model, probe=True, device="meta")


def test_inputs_that_the_user_left_on_the_cpu_stay_there():
    x, lengths = torch.ones(2, 3), torch.tensor([3, 2])
    for given, moved in (((x, lengths), [True, True]), ((x.to(META), lengths), [True, False])):
        assert [y.is_meta for y in placed(Batch(given, {}), RunOptions(META)).args] == moved


class OffTheCpu(torch.Tensor):
    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert "pack" not in func.__name__, "lengths should be a CPU tensor"
        return super().__torch_function__(func, types, args, kwargs)


def test_packed_lengths_are_brought_back_to_the_cpu():
    def forward(m, x, lengths):
        return m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data

    inputs = torch.randn(5, 2, 8), torch.tensor([5, 3]).as_subclass(OffTheCpu)
    assert initaudit.audit(Lambda(forward, rnn=nn.GRU(8, 16)), inputs).ok


def test_ops_without_a_generator_get_seeded_draws_that_move_on(monkeypatch):
    default = torch.Generator().manual_seed(7)
    backend = SimpleNamespace(
        get_rng_state=lambda _: default.get_state(), set_rng_state=lambda x, _: default.set_state(x)
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    before, own, drawn = default.get_state(), torch.Generator().manual_seed(0), []
    for _ in range(2):
        with randomness.in_place_of_default(own, META):
            drawn.append(torch.rand(1, generator=default).item())
    assert drawn == torch.rand(2, generator=torch.Generator().manual_seed(0)).tolist()
    assert torch.equal(default.get_state(), before)


def described(model, *inputs):
    report = initaudit.audit(model, inputs)
    assert not report.outcome.result.unknown_ops
    return [(x.name, x.role, x.fan_in, x.activation, x.predicted_rms) for x in report.layers]


@pytest.fixture
def kernel():
    """Gives a device's op a CPU kernel for one test."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, function: library.impl(name, function, "CPU")


@pytest.mark.parametrize(
    ("op", "kind", "mode", "options"),
    [
        ("_cudnn_rnn", nn.LSTM, 2, {"proj_size": 4}),
        ("_cudnn_rnn", nn.GRU, 3, {"bias": False}),
        ("_cudnn_rnn", nn.RNN, 0, {"nonlinearity": "relu"}),
        ("miopen_rnn", nn.RNN, 1, {}),
        ("_lstm_mps", nn.LSTM, 2, {}),
    ],
)
def test_a_devices_recurrent_op_is_the_same_layer(kernel, op, kind, mode, options):
    rnn, x = kind(8, 16, 2, bidirectional=True, **options), torch.randn(5, 3, 8)
    out = rnn(x)[0].detach()
    kernel(op, lambda *_: tuple(out.clone() for _ in getattr(aten, op).default._schema.returns))

    def fused(m, x):
        weights, h = [*m.rnn.parameters()], torch.zeros(4, 3, 16)
        rest = (2, False, 0.0, True, True, [], None)
        arguments = {
            "_cudnn_rnn": (x, weights, len(weights) // 4, None, h, h, mode, 16, 0, *rest),
            "miopen_rnn": (x, weights, len(weights) // 4, h, h, mode, 16, *rest),
            "_lstm_mps": (x, [h, h], weights, True, 2, 0.0, True, True, False),
        }
        return m.head(getattr(aten, op)(*arguments[op])[0])

    parts = {"rnn": rnn, "head": nn.Linear(out.shape[-1], 5)}
    plain = Lambda(lambda m, x: m.head(m.rnn(x)[0]), **parts)
    assert described(Lambda(fused, **parts), x) == described(plain, x)


@pytest.mark.parametrize("form", ["attention_math_for_mps", "attention_math"])
def test_a_devices_attention_op_is_attention(kernel, form):
    attend = nn.functional.scaled_dot_product_attention
    kernel("_scaled_dot_product_attention_math_for_mps", lambda q, *_: (q.clone(), q.clone()))
    parts = {name: nn.Linear(16, 16) for name in "qkvo"}
    fused = getattr(aten, f"_scaled_dot_product_{form}")
    models = [
        Lambda(lambda m, x, f=f: m.o(f(m.q(x), m.k(x), m.v(x))), **parts)
        for f in (attend, lambda *qkv: fused(*qkv)[0])
    ]
    x = torch.randn(2, 6, 16)
    assert described(models[0], x) == described(models[1], x)


def test_cudas_fused_cell_is_no_unknown_op(kernel):
    kernel("_thnn_fused_gru_cell", lambda a, b, h, *_: (a[:, :16].tanh(), a.clone()))

    def forward(m, x):
        h = torch.zeros(len(x), 16)
        return m.head(aten._thnn_fused_gru_cell(m.a(x), m.b(h), h)[0])

    model = Lambda(forward, a=nn.Linear(8, 48), b=nn.Linear(16, 48), head=nn.Linear(16, 4))
    assert 0.05 < described(model, torch.randn(4, 8))[-1][-1] < 0.5


@pytest.mark.parametrize("place", ["disk", "cpu"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_offloaded_weights_are_read(tmp_path, place, name):
    import accelerate

    model, inputs = zoo.build(name)
    expected = initaudit.audit(model, inputs)
    cpu = torch.device("cpu")
    if place == "disk":
        accelerate.disk_offload(model, tmp_path, cpu)
    else:
        accelerate.cpu_offload(model, cpu)
    report = initaudit.audit(model, inputs)
    assert report.to_dict()["structure"] == "graph"
    assert stds(report) == stds(expected)
    assert [x[:2] for x in report.findings] == [x[:2] for x in expected.findings]
    assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.raises(UsageError, match="offloaded"):
        initaudit.audit(model, inputs, probe=True)


def test_a_fault_on_disk_behind_a_device_map_is_found(tmp_path):
    model = zoo.build("llama")[0]
    weight = next(x for name, x in model.named_parameters() if "1.mlp.up_proj" in name)
    weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path / "model")
    places = {name: "cpu" for name, _ in model.model.named_children()} | {"layers": "disk"}
    places = {f"model.{name}": to for name, to in places.items()} | {"lm_head": "cpu"}
    loaded = type(model).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path
    )
    (finding, *_) = initaudit.audit(loaded).findings
    assert (finding.rule, *finding.tensors) == ("non-finite", "model.layers.1.mlp.up_proj.weight")
