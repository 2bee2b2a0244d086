"""A module is after an audit exactly what it was before, also if it raises."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from initaudit.errors import ModelCodeError
from initaudit.model.tensor import ArrayTensor
from initaudit.probe.live import read_module
from tests.probe.helpers import by_module, mlp

#: A run copies what its hooks close over, but no globals.
DURING = []


class Unruly(nn.Module):
    """Changes everything about itself that a forward pass can."""

    def __init__(self, fails):
        super().__init__()
        self.table = nn.Embedding(10, 8, max_norm=0.5)
        self.norm = nn.BatchNorm1d(8)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)
        self.total, self.seen, self.calls, self.fails = torch.zeros(()), [], 0, fails

    def train(self, mode=True):
        self.head.bias.data += 1
        return super().train(mode)

    def forward(self, ids, x):
        x += self.table(ids) + random.random() + np.random.rand()
        self.head.weight.data.clamp_(-0.01, 0.01)
        self.norm.weight.data = 2 * self.norm.weight.data
        self.total += 1
        self.seen.append(x)
        self.calls += 1
        self.register_buffer("cache", x.detach())
        x = self.head(torch.dropout(self.spectral(self.norm(x)), 0.5, True))
        return x @ x if self.fails else x


def snapshot(module, inputs):
    tensors = [*module.state_dict(keep_vars=True).values(), module.total, *inputs]
    return {
        "tensors": [(id(x), x._version, x.requires_grad, x.tolist()) for x in tensors[:-3]],
        "others": [x.tolist() for x in tensors[-3:]],
        "gradients": [p.grad is None or p.grad.tolist() for p in module.parameters()],
        "modules": [
            (m.training, list(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in module.modules()
        ],
        "attributes": (len(module.seen), module.calls),
        "random": (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()),
    }


@pytest.mark.parametrize("probe", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes(probe, fails):
    module, inputs = Unruly(fails).eval(), (torch.arange(6), torch.randn(6, 8))
    module.spectral.train()
    module.head.weight.grad = torch.ones(3, 8)
    module.norm.bias.requires_grad = False
    before = snapshot(module, inputs)
    if fails:
        theirs = r"Unruly, run on input 6:int64, 6x8:float32, raised RuntimeError.*test_no_trace"
        with pytest.raises(ModelCodeError, match=theirs):
            read_module(module, inputs, probe)
    else:
        assert read_module(module, inputs, probe).graph
    assert snapshot(module, inputs) == before


def test_a_pending_backward_pass_still_runs():
    module = nn.Sequential(mlp(), nn.BatchNorm1d(5))
    twin, x = copy.deepcopy(module), torch.randn(8, 16)
    loss = module(x).square().sum()
    read_module(module, (x,), probe=True)
    loss.backward()
    twin(x).square().sum().backward()
    assert torch.equal(module[0][0].weight.grad, twin[0][0].weight.grad)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_backward_pass_runs_whatever_the_caller_turned_off(context):
    with context():
        model = read_module(mlp().requires_grad_(False), (torch.randn(8, 16),), probe=True)
        assert not torch.is_grad_enabled()
    assert by_module(model)["0"].gradient > 0


def test_replacements_are_run_but_not_kept():
    module, x = mlp(bias=False), (torch.randn(8, 16),)
    weight = module[0].weight.detach().clone()
    tripled = {"0.weight": ArrayTensor(3 * weight.numpy())}
    plain, swapped = read_module(module, x, True), read_module(module, x, True, None, tripled)
    assert by_module(swapped)["6"].rms == pytest.approx(3 * by_module(plain)["6"].rms, rel=1e-4)
    assert torch.equal(module[0].weight, weight)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrappers_are_looked_through(wrap):
    module, x = mlp(), (torch.randn(8, 16),)
    plain, wrapped = read_module(module, x, True), read_module(wrap(module), x, True)
    assert wrapped.measurements.nodes == plain.measurements.nodes


def test_a_diffusers_config_survives():
    from diffusers import AutoencoderKL

    module = AutoencoderKL(latent_channels=16)
    before = dict(module.config)
    read_module(module, (torch.randn(2, 3, 16, 16),), probe=True)
    assert dict(module.config) == before


def test_a_cache_among_the_inputs_stays_empty():
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    inputs = {"input_ids": torch.randint(50, (2, 8)), "past_key_values": DynamicCache()}
    assert read_module(module, inputs, probe=True).graph
    assert inputs["past_key_values"].get_seq_length() == 0


def test_two_threads_audit_one_module_and_its_optimizer_still_moves_it():
    module, x = mlp(), torch.randn(8, 16)
    optimizer, before = torch.optim.SGD(module.parameters(), 0.1), module[0].weight.clone()
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: read_module(module, (x,), probe=True), range(8)))
    assert all(model.measurements == models[0].measurements for model in models)
    module(x).sum().backward()
    optimizer.step()
    assert not module[0].weight.equal(before)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_what_another_thread_draws_meanwhile_is_not_drawn_again(draw):
    module, drawn = nn.Sequential(mlp(), nn.Dropout()), []
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        DURING.append(lambda: drawn.append(other.submit(draw).result()))
        module.register_forward_pre_hook(lambda *_: DURING[-1]())
        read_module(module, (torch.randn(8, 16),))
    assert drawn
    assert draw() not in drawn
