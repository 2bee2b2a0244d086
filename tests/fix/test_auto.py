"""The default repair: it mends what is wrong, and touches nothing else."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import initaudit
from initaudit.errors import UsageError
from initaudit.fix.plan import make_plan
from initaudit.model.tensor import ArrayTensor
from initaudit.probe.live import read_state_dict
from initaudit.repair.actions import Fill, Normal, Orthogonal, Region, Repair, Rescale
from initaudit.repair.tensor import Repaired, Seed
from tests.corpus import faults, networks, train
from tests.corpus.scoring import labels

FAILING = [row["spec"] for row in labels() if row["outcome"] == "fails"]
#: Their repair would take weights that only another checkpoint has.
BEYOND_REPAIR = {"pretrained_backbone_reinitialised", "untrained_token_rows"}


def changes(model, example, **options):
    before = copy.deepcopy(model.state_dict())
    report = initaudit.reinitialize(model, (example,), **options)
    after = model.state_dict()
    return report, {k for k in after if after[k].numpy().tobytes() != before[k].numpy().tobytes()}


@pytest.mark.parametrize("spec", FAILING[::3])
def test_a_failing_network_passes_and_a_second_fix_changes_nothing(spec):
    net, example = networks.build(spec), networks.example_input(spec)
    report, changed = changes(net, example)
    assert report.ok and changed
    assert not changes(net, example)[1]


@pytest.mark.parametrize(
    "spec", ["mlp-relu-plain-d8-w128:uniform01", "mlp-tanh-plain-d20-w64:normal=1"]
)
def test_a_repaired_network_trains(spec):
    net = networks.build(spec)
    initaudit.reinitialize(net)
    assert train.train(net, "mlp", "adam", 2e-3, 150) > 0.9


@pytest.mark.parametrize("name", faults.CASES)
def test_only_the_culprits_change(name):
    case = faults.CASES[name]
    model, twin = case.build(), case.build(fixed=True).state_dict()
    culprits = {k for k, v in model.state_dict().items() if not torch.equal(v, twin[k])}
    # An adapter with two random factors may as well be a trained one.
    declared = {"fresh": sorted(culprits)} if name == "lora_both_factors_random" else {}
    report, changed = changes(model, case.example(), **declared)
    assert changed <= culprits
    assert report.ok == (name not in BEYOND_REPAIR)


def test_a_wrong_scale_keeps_the_draw():
    net = networks.build("mlp-relu-plain-d20-w64:xavier")
    before = net.body[3][0].weight.detach().clone()
    initaudit.reinitialize(net)
    assert torch.cosine_similarity(before.flatten(), net.body[3][0].weight.flatten(), 0) > 0.99999
    assert 0.2 < net.body(net.stem(torch.randn(64, 64))).square().mean().sqrt() < 5


def test_a_guessed_activation_is_left_alone():
    plan = make_plan(read_state_dict(networks.build("mlp-tanh-plain-d20-w64:xavier").state_dict()))
    assert not plan.replacements
    assert "--activation" in plan.left[0].unfixable


def test_trained_tensors_change_only_if_named():
    case = faults.CASES["untrained_token_rows"]
    model = case.build(fixed=True)
    model.lm_head.weight.data[0, 0] = torch.nan
    report, changed = changes(model, case.example())
    assert not changed and not report.ok
    report, changed = changes(model, case.example(), reinit=["lm_head"])
    assert changed == {"lm_head.weight"} and report.ok
    with pytest.raises(UsageError, match="matches no weight"):
        changes(model, case.example(), reinit=["lm_haed"])


def test_the_seed_decides_the_bytes_and_each_tensor_has_its_own_stream():
    def drawn(seed, depth):
        net = networks.build(f"mlp-relu-plain-d{depth}-w64:constant=0.1")
        initaudit.reinitialize(net, seed=seed)
        return net.body[0][0].weight, net.body[1][0].weight

    first, second = drawn(1, 3)
    assert torch.equal(first, drawn(1, 5)[0])
    assert not torch.equal(first, drawn(2, 3)[0])
    assert not torch.equal(first, second)


def test_weight_norm_is_redrawn_through_its_parts():
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    )
    nn.init.uniform_(model[2].weight)
    nn.utils.parametrizations.weight_norm(model[2])
    assert initaudit.reinitialize(model).ok
    assert model[2].weight.std().item() == pytest.approx((2 / 64) ** 0.5, rel=0.02)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([Normal(0.5), Fill(0.5), Rescale(3.0), Orthogonal(0.5)]),
    st.integers(0, 1),
    st.integers(0, 119),
    st.integers(1, 50),
)
def test_a_repair_reads_the_same_from_any_offset_and_stays_in_its_region(action, axis, start, size):
    old = np.arange(1, 121, dtype=np.float32).reshape(10, 12)
    tensor = Repaired(ArrayTensor(old), Repair("w", action, Region(axis, 2, 6)), Seed(0, "w", 0))
    new = tensor.read()
    assert np.array_equal(
        np.concatenate(list(tensor.chunks(start, 120, size))), new.reshape(-1)[start:]
    )
    assert np.flatnonzero((new != old).any(1 - axis)).tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_chain_reaches_unit_size_whatever_its_draw(seed):
    spec = f"mlp-relu-plain-d24-w48:normal=0.02@{seed}"
    net = networks.build(spec)
    initaudit.reinitialize(net)
    hidden = net.body(net.stem(networks.example_input(spec, 512)))
    assert 0.8 < hidden.square().mean().sqrt() < 1.25
    assert net.head.weight.std().item() == pytest.approx(48**-0.5, rel=0.01)


def test_biases_go_with_the_weights_only_where_they_drown_the_signal():
    for spec, drowned in (("tanh-plain-d50-w64", True), ("relu-plain-d20-w64", False)):
        net = networks.build(f"mlp-{spec}:default")
        _, changed = changes(net, torch.randn(8, 64))
        assert ("body.3.0.bias" in changed) == drowned
