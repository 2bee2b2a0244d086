"""The probe's figures against plain hooks, autograd and float64 arithmetic."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from initaudit.errors import UsageError
from initaudit.model import ops
from initaudit.probe import passes
from initaudit.probe.live import read_module
from initaudit.probe.measuring import Meter
from initaudit.probe.watcher import Watcher
from tests.probe import zoo
from tests.probe.helpers import Lambda, by_module, mlp, rms, sizes


def probe(module, *inputs):
    return read_module(module, inputs, probe=True, device="cpu")


def measured_of(model, op):
    nodes = model.measurements.nodes
    return [
        nodes[i] for i, node in enumerate(model.graph.nodes) if type(node.op) is op and i in nodes
    ]


def hooked(module, *args, **kwargs):
    """The RMS of each layer's output and gradient in a plain pass, and the loss."""
    values, gradients = {}, {}

    def note(name, gradient):
        gradients.setdefault(name, rms(gradient))

    def watch(name, output):
        values[name] = rms(output)
        output = output.clone()  # an in-place op on a view would drop the hook
        output.register_hook(lambda gradient: note(name, gradient))
        return output

    for name, layer in module.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.Embedding)) or "Conv1D" in str(type(layer)):
            layer.register_forward_hook(lambda _, __, output, name=name: watch(name, output))
    output = module.train()(*args, **kwargs)
    logits = getattr(output, "logits", output).flatten(0, -2)
    labels = torch.randint(
        logits.shape[1], logits.shape[:1], generator=torch.Generator().manual_seed(0)
    )
    loss = F.cross_entropy(logits, labels)
    loss.backward()
    return values, gradients, loss.item()


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name != "lstm"])
def test_rms_and_gradients_agree_with_hooks(name):
    module, inputs = zoo.build(name)
    model = read_module(module, inputs, probe=True, device="cpu")
    torch.manual_seed(0)  # as the probe seeds its own generator
    values, gradients, loss = hooked(module, **inputs)
    found = by_module(model)
    assert len(values) >= 2
    assert {key: found[key].rms for key in values} == pytest.approx(values, rel=1e-4)
    if name != "encoder":  # which yields no logits
        assert model.measurements.first_loss == pytest.approx(loss, rel=1e-5)
        assert {k: found[k].gradient for k in gradients} == pytest.approx(gradients, rel=1e-3)


def test_a_model_that_computes_its_own_loss_has_a_first_loss_too():
    module, inputs = zoo.build("llama")
    labelled = inputs | {"labels": inputs["input_ids"]}
    own = read_module(module, labelled, probe=True, device="cpu").measurements
    assert own.first_loss == pytest.approx(module(**labelled).loss.item())


def test_every_layer_of_a_recurrent_stack_is_measured():
    torch.manual_seed(0)
    stack, first, x = nn.LSTM(8, 16, 2), nn.LSTM(8, 16), torch.randn(6, 4, 8)
    first.load_state_dict(stack.state_dict(), strict=False)
    layers = measured_of(probe(stack, x), ops.Recurrent)
    assert [layer.rms for layer in layers] == pytest.approx([rms(first(x)[0]), rms(stack(x)[0])])
    assert all(layer.gradient > 0 for layer in layers)


def test_a_gradient_survives_an_in_place_op_on_a_view():
    module, x = mlp(activation=lambda: nn.ReLU(inplace=True)), torch.randn(4, 3, 16)
    found = by_module(probe(module, x))
    assert found["0"].gradient == pytest.approx(hooked(module, x)[1]["0"], rel=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks(reentrant):
    def forward(self, x):
        return self.net[2:](checkpoint(self.net[1], self.net[0](x), use_reentrant=reentrant))

    net, x = mlp(), torch.randn(8, 16)
    found = by_module(probe(Lambda(forward, net=net), x))
    assert found["net.0"].gradient == pytest.approx(hooked(net, x)[1]["0"], rel=1e-4)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.integers(-30, 30), st.sampled_from([0, 1, 1e4]), st.sampled_from([np, torch]), st.booleans()
)
def test_no_scale_or_offset_spoils_the_arithmetic(exponent, offset, xp, on_device):
    x = ((np.random.default_rng(0).normal(size=(3, 8, 50)) + offset) * 10.0**exponent).astype("f4")
    meter = Meter(xp, on_device=on_device)
    meter.values(0, xp.asarray(x))
    meter.signal(0, xp.asarray(x), batch=8, outer=3)
    found, exact = meter.finish()[0], x.astype(np.float64)
    expected = exact.mean(), np.sqrt((exact**2).mean()), np.sqrt(exact.var(1, ddof=1).mean())
    assert found[:3] == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize("on_device", [False, True])
def test_overflow_reads_as_infinite(on_device):
    meter = Meter(np, on_device=on_device)
    meter.values(0, np.array([1, np.inf], np.float32))
    assert meter.finish()[0].rms == math.inf


def test_a_signal_below_float32_rounding_is_resolved():
    module, x = mlp(depth=24, width=32), torch.randn(16, 32)
    found = by_module(probe(module, x))["48"]
    exact = module.double()(x.double()).var(0).mean().sqrt().item()
    assert exact < 1e-8 * found.rms
    assert found.signal == pytest.approx(exact, rel=1e-3, abs=0)


def test_dropout_noise_is_no_signal():
    module, x = mlp(depth=8, activation=lambda: nn.Dropout(0.5)), torch.randn(32, 16)
    found = by_module(probe(module, x))["16"]
    assert found.signal == pytest.approx(module.eval()(x).var(0).mean().sqrt().item(), rel=1e-3)


def test_positions_are_no_signal_wherever_the_batch_axis_moves():
    def forward(self, x):
        x = (1e-3 * x + self.positions).transpose(0, 1).reshape(-1, 8)
        return self.head(x)

    module = Lambda(forward, positions=torch.randn(4, 8), head=nn.Linear(8, 8))
    assert 2e-4 < by_module(probe(module, torch.randn(4, 4, 8)))["head"].signal < 1e-3


@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.SiLU(inplace=True), nn.GELU()])
def test_dead_channels(activation):
    conv = nn.Conv2d(3, 8, 1)
    conv.bias.data = torch.tensor([-20.0] * 2 + [0.0] * 6)
    model = probe(nn.Sequential(conv, activation), torch.randn(4, 3, 5, 5))
    assert by_module(model)["1"].dead == 0.25


def test_saturated_values():
    x = 4 * torch.randn(64, 64)
    flat = (1 - x.tanh() ** 2 < 0.02).float().mean().item()
    assert by_module(probe(nn.Tanh(), x))[""].saturated == pytest.approx(flat, abs=0.01)


@pytest.mark.parametrize("fill", [None, -100, -1e9, -math.inf])
def test_attention_logits_leave_the_mask_out(fill):
    q, k = 1.2 * torch.randn(2, 2, 3, 8, 16, generator=torch.Generator().manual_seed(0))
    allowed = torch.ones(8, 8, dtype=torch.bool).tril()

    def forward(_, q, k):
        if fill is None:
            return F.scaled_dot_product_attention(q, k, k, is_causal=True)
        return (q @ k.mT / 4).masked_fill(~allowed, fill).softmax(-1) @ k

    (found,) = measured_of(probe(Lambda(forward), q, k), ops.Softmax if fill else ops.Attention)
    logits = q @ k.mT / 4
    entropy = torch.special.entr(logits.masked_fill(~allowed, -math.inf).softmax(-1)).sum(-1).mean()
    assert found.logit_std == pytest.approx(logits[..., allowed].std(correction=0).item(), rel=1e-4)
    assert found.entropy == pytest.approx(entropy.item() / (math.lgamma(9) / 8), rel=1e-4)


def test_rank_of_the_last_layers_input():
    module, x = mlp(), torch.randn(40, 16)
    hidden = module[:-1](x).detach().double()
    values = torch.linalg.svdvals(hidden - hidden.mean(0))
    found = by_module(probe(module, x))["5"]
    rank = torch.special.entr(values / values.sum()).sum().exp().item()
    assert found.rank == pytest.approx(rank, rel=2e-3)
    assert found.rank_limit == 16


def test_the_path_for_devices_agrees_and_fetches_no_more_for_more_layers(monkeypatch):
    def on_a_device(*arguments, on_device, **options):
        return Watcher(*arguments, on_device=True, **options)

    def counted(method):
        return lambda tensor: waits.append(method) or method(tensor)

    def fetches(module):
        waits.clear()
        return by_module(probe(module, x)), len(waits)

    x, waits = torch.randn(8, 16), []
    plain = by_module(probe(mlp(depth=6), x))
    monkeypatch.setattr(passes, "Watcher", on_a_device)
    for name in ("item", "cpu", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    (_, few), (found, many) = fetches(mlp(depth=2)), fetches(mlp(depth=6))
    assert 0 < few == many
    for path, measured in plain.items():
        assert sizes(found[path]) == pytest.approx(sizes(measured), rel=1e-4)


def limited(rows):
    def forward(self, x):
        if len(x) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.net(x)

    return Lambda(forward, net=mlp())


def test_out_of_memory_halves_the_batch():
    model = probe(limited(10), torch.randn(32, 16))
    assert model.graph.nodes[0].shape == (8, 16)
    assert model.notes == ["Out of memory on a batch of 32; it was cut to 8."]
    with pytest.raises(UsageError, match="out of memory even on input 2x16"):
        probe(limited(0), torch.randn(32, 16))


@pytest.mark.parametrize("device", ["gpu0", "cuda:99", "meta"])
def test_a_device_that_is_not_there(device):
    with pytest.raises(UsageError, match="cannot be used"):
        read_module(mlp(), probe=True, device=device)
