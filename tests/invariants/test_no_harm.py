"""A repair helps or does nothing, and an audit changes nothing."""

import copy
import os
import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

import initaudit
from tests.corpus import trained
from tests.invariants.generated import faulty, worst

SEEDS = range(int(os.environ.get("SEEDS", "19")))


def values(model):
    return {key: tensor.numpy().tobytes() for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize("route", ["live", "file"])
@pytest.mark.parametrize("seed", [*SEEDS, 42, 61, 209, 215, 236, 294, 750, 1033, 1454])
def test_a_trained_model_loses_nothing(seed, route, tmp_path):
    _, model = trained.build(seed)
    after = trained.accuracy(trained.repaired(model, route, tmp_path))
    assert after >= trained.accuracy(model) or trained.accuracy(model) <= trained.CHANCE


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fresh_model_gets_better_or_stays_as_it_is(seed):
    model, batch, choose = faulty(seed)
    scheme = choose.choice(("auto", "auto", "he_normal", "lecun", "hybrid"))
    old, before = values(model), initaudit.audit(model, (batch,))
    after = initaudit.reinitialize(model, (batch,), scheme)
    assert (values(model) != old) == bool(after.changes)
    assert worst(after) <= worst(before)
    failing = [{one.rule for one in x.findings if one.severity != "note"} for x in (before, after)]
    assert failing[1] <= failing[0]


class Tally:
    def __init__(self):
        self.calls, self.random = [[]], np.random.default_rng(0)


#: Each changes, during the forward pass, something that the user owns.
HABITS = [
    lambda model, x: model.tally.calls[0].append(1),
    lambda model, x: model.tally.random.random(),
    lambda model, x: model.nested["list"].append(torch.rand(1, generator=model.generator)),
    lambda model, x: model.nested["tensor"].add_(1),
    lambda model, x: model.array.fill(1),
    lambda model, x: next(model.parameters()).data.mul_(0.5),
    lambda model, x: x.mul_(2),
    lambda model, x: (random.random(), np.random.rand(), torch.rand(1)),
    lambda model, x: (random.seed(1), np.random.seed(1), torch.manual_seed(1)),
    lambda model, x: model.register_buffer("late", x.detach()),
    lambda model, x: 1 / 0,
]


def owned(model, batch):
    generators = (model.generator.get_state().tolist(), model.tally.random.bit_generator.state)
    shared = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    held = (model.tally.calls, repr(model.nested), model.array.tolist(), batch.tolist())
    parameters = [(id(p), p._version, p.grad) for p in model.parameters()]
    return copy.deepcopy((values(model), generators, shared, held, parameters, model.training))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_audit_changes_nothing(seed):
    model, batch, choose = faulty(seed)
    model.append(nn.Dropout()).train(choose.random() < 0.5)
    model.tally, model.generator, model.array = Tally(), torch.Generator(), np.zeros(3)
    model.nested = {"list": [], "tensor": torch.zeros(2)}
    habits = sorted(choose.sample(HABITS, 5), key=HABITS.index)
    model.register_forward_pre_hook(lambda own, args: [h(own, *args) for h in habits] and None)
    before = owned(model, batch)
    with suppress(initaudit.InitauditError):
        initaudit.audit(model, (batch,), probe=choose.random() < 0.5)
        initaudit.reinitialize(model, (batch,), dry_run=True)
    assert owned(model, batch) == before
