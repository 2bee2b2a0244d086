"""The record, held against what really happens to the memory."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import initaudit
from initaudit.model.record import Provenance
from initaudit.probe.recording.summary import record_of
from tests.probe.helpers import chain

#: Each takes a matrix of 8 by 6, and returns the one that the model keeps.
STEPS = [
    lambda w: w[:4].normal_()._base,
    lambda w: w[4:].fill_(1)._base,
    lambda w: w[:, ::2].uniform_()._base,
    lambda w: w.T[1::2].zero_()._base,
    lambda w: w.mul_(0.5),
    lambda w: w.index_fill_(0, torch.tensor([0, 7]), 2),
    lambda w: w.masked_fill_(torch.ones(8, 6, dtype=torch.bool).triu(), 3),
    lambda w: w.index_put_((torch.arange(1, 7),), torch.ones(6, 6, dtype=w.dtype)),
    lambda w: w.clone(),
    lambda w: w.double(),
    copy.deepcopy,
]


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def failing(report):
    return {(x.rule, *x.tensors) for x in report.findings if x.severity != "note"}


@pytest.mark.parametrize("seed", range(150))
def test_the_unwritten_share_is_the_one_that_depends_on_what_memory_held(seed):
    choose = random.Random(seed)
    steps = choose.choices(STEPS, k=choose.randrange(6))

    def build(weight):
        for step in steps:
            weight = step(weight)
        return weight

    truth = build(torch.full((8, 6), torch.nan)).isnan().double().mean().item()
    with initaudit.record():
        module = holding(w=build(torch.empty(8, 6)))
    assert record_of(module).tensors["w"].unwritten == pytest.approx(truth)


@pytest.mark.parametrize(
    "init",
    [
        nn.init.xavier_uniform_,
        nn.init.orthogonal_,
        lambda w: nn.init.trunc_normal_(w, 0, 1, -1.5, 1.5),
        lambda w: nn.init.trunc_normal_(w, 0, 1, 1, 3),
        lambda w: w.uniform_(-0.9, 0.9).erfinv_().mul_(0.1).clamp_(-0.1, 0.1),
        lambda w: w.copy_(torch.randn(300, 200) * torch.rand(300, 200) + 2),
        lambda w: (w[:100].normal_(0, 3), w[100:].zero_()),
        lambda w: w.exponential_(2),
    ],
)
@pytest.mark.parametrize("hollow", [False, True])
def test_the_law_is_that_of_the_real_values(init, hollow):
    from initaudit.probe.recording.building import build_hollow, build_real

    def build():
        init(weight := torch.empty(300, 200))
        return holding(w=weight)

    record = record_of((build_hollow if hollow else build_real)(build, "build"))
    law, values = record.tensors["w"].law, build().w
    assert record.hollow == hollow
    assert law.std == pytest.approx(values.std().item(), rel=0.05)
    assert law.mean == pytest.approx(values.mean().item(), abs=0.05 * law.std)


def test_recording_changes_no_value_and_no_random_state():
    import timm

    def build():
        torch.manual_seed(0)
        return timm.create_model("test_vit").state_dict(), torch.get_rng_state()

    plain, state = build()
    with initaudit.record():
        recorded, after = build()
    assert all(plain[key].equal(recorded[key]) for key in plain)
    assert state.equal(after)


def test_a_build_leaves_the_callers_generators_alone_beside_other_threads():
    def build():
        torch.manual_seed(random.randrange(9) + np.random.randint(9))
        return chain(3, 2**0.5)

    done, before = threading.Event(), (torch.get_rng_state().tolist(), random.getstate())
    threading.Thread(target=done.wait).start()
    first, second = initaudit.audit(build), initaudit.audit(build)
    done.set()
    assert first.layers == second.layers
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("value", [0, 1])
def test_a_write_that_the_dispatcher_does_not_see_is_not_missing(dtype, value):
    with initaudit.record():
        module = holding(
            **{name: torch.empty(40, dtype=dtype) for name in ("numpy", "later", "no")}
        )
        module.numpy.view(torch.uint8).numpy()[:] = value
    module.later.data.fill_(value)
    assert record_of(module).having(Provenance.UNWRITTEN) == ["no"]


def test_a_model_that_trained_since_is_not_called_fresh():
    from tests.corpus import trained

    with initaudit.record():
        model = trained.Classifier(3, 96, True, "relu", False)
        assert initaudit.audit(model).outcome.result.state == "fresh"
    assert initaudit.audit(trained.train(model)).outcome.result.state == "trained"
    with initaudit.record():
        model = trained.train(trained.Classifier(3, 96, True, "relu", False))
    assert initaudit.audit(model).outcome.result.state == "trained"


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain(3, 2**0.5)
        self.register_buffer("order", torch.empty(48, dtype=torch.int64), persistent=False)
        self.register_buffer("spare", torch.empty(4))

    def forward(self, x):
        return self.body(x[:, self.order])


def test_unwritten_memory_is_an_error_only_if_it_is_read():
    found = [
        (x.severity, x.tensors) for x in initaudit.audit(Indexed).findings if "memory" in x.rule
    ]
    assert found == [("error", ("order",)), ("note", ("spare",))]


def test_an_unwritten_layer_is_the_only_finding_and_is_repaired():
    with initaudit.record():
        model = chain(6, 2**0.5)
        model[4] = nn.utils.skip_init(nn.Linear, 48, 48)
    assert failing(initaudit.audit(model)) == {("unwritten-memory", "4.weight", "4.bias")}
    assert initaudit.reinitialize(model).ok
    assert model[4].weight.std().item() == pytest.approx((2 / 48) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    ("write", "lost"),
    [
        (lambda m: m.weight.data[[0, 1]].zero_(), True),
        (lambda m: m.weight.data.double().normal_(), True),
        (lambda m: nn.init.normal_(nn.utils.weight_norm(m).weight, std=0.2), True),
        (lambda m: m.weight.data.copy_(m.weight.data.double().normal_(0, 0.2)), False),
        (lambda m: setattr(m.weight, "data", m.weight.data.clone().normal_(0, 0.2)), False),
        (lambda m: m.weight.data[0].zero_(), False),
        (lambda m: nn.init.trunc_normal_(m.weight.data.double(), std=0.02), True),
        (lambda m: m.weight.detach().clone().zero_(), False),
        (lambda m: nn.init.normal_(copy.deepcopy(m).weight), False),
    ],
)
def test_an_init_is_lost_if_nothing_takes_it_up(write, lost):
    def build():
        write((model := chain(3, 2**0.5))[2])
        return model

    assert failing(initaudit.audit(build)) == ({("lost-init", "2.weight")} if lost else set())


@pytest.mark.parametrize(
    ("special", "undone"),
    [
        (lambda m: m.bias.data.fill_(-4.6), True),
        (lambda m: setattr(m.bias, "data", torch.ones(10) * -4.6), True),
        (lambda m: m.bias.data[:5].fill_(1), True),
        (lambda m: setattr(m.bias, "data", 0.1 * torch.ones(10)), False),
        (lambda m: setattr(m, "bias", nn.Parameter(torch.ones(10))), False),
    ],
)
def test_an_init_is_undone_if_it_was_meant_and_differs(special, undone):
    def build():
        special((model := chain(3, 2**0.5))[4])
        for layer in model[::2]:
            nn.init.constant_(layer.bias, 0.1)
        return model

    assert failing(initaudit.audit(build)) == ({("undone-init", "4.bias")} if undone else set())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("index", "severity"), [(2, "warning"), (4, "note")])
def test_loaded_weights_that_are_drawn_anew(assign, index, severity, tmp_path):
    torch.save(chain(3, 2**0.5).state_dict(), tmp_path / "saved.pt")
    with initaudit.record():
        model = chain(3, 1.0)
        model.load_state_dict(torch.load(tmp_path / "saved.pt"), assign=assign)
        nn.init.kaiming_normal_(model[index].weight)
    found = [x[1:3] for x in initaudit.audit(model).findings if x.rule == "overwritten-weights"]
    assert found == [(severity, (f"{index}.weight",))]


def test_layers_of_other_shapes_from_one_seed():
    def build():
        model = chain(2, 1.0)
        for layer in model[::2]:
            torch.manual_seed(7)
            nn.init.kaiming_normal_(layer.weight)
        return model

    assert failing(initaudit.audit(build)) == {("cloned-layers", "2.weight")}


def test_pieces_of_one_draw_are_no_clones():
    def build():
        model, draw = chain(3, 1.0), torch.randn(2, 48, 48) * 0.2
        model[0].weight.data.copy_(draw[0])
        model[2].weight.data.copy_(draw[1])
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(model.parameters()), model.parameters()
        )
        return model

    assert initaudit.audit(build).ok


def test_a_blanket_init_may_assign_its_values():
    def build():
        nn.init.constant_((model := chain(3, 2**0.5))[4].bias, -4.6)
        for layer in model[::2]:
            layer.bias.data = torch.zeros_like(layer.bias)
        return model

    assert failing(initaudit.audit(build)) == {("undone-init", "4.bias")}
