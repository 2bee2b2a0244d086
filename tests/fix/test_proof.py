"""What a repair refuses, what gets past that, and what it does when it fails."""

import pytest
import torch
from torch import nn

import initaudit
from initaudit.probe.tensors import LiveTensor
from tests.corpus import trained
from tests.invariants.test_no_harm import values
from tests.probe.helpers import chain


def test_a_slight_rescale_needs_the_users_word():
    _, model = trained.build(215)
    report = initaudit.reinitialize(model)
    assert (report.ok, report.changes) == (False, [])
    assert "--fresh" in str(report)
    assert initaudit.reinitialize(model, fresh="*").ok


@pytest.mark.parametrize("seed", [14, 15, 17, 35])
def test_a_named_scheme_spares_compressed_layers_unless_they_are_named(seed):
    _, model = trained.build(seed)
    before = values(model)
    initaudit.reinitialize(model, scheme="he_normal")
    assert values(model) == before
    initaudit.reinitialize(model, scheme="he_normal", reinit="*")
    assert values(model)["layers.1.weight"] != before["layers.1.weight"]


def test_a_scheme_that_would_bring_a_new_finding_changes_nothing():
    model = chain(24, 2**0.5)
    before, report = values(model), initaudit.reinitialize(model, scheme="lecun")
    assert values(model) == before
    assert not report.ok
    assert "would have a new" in report.to_dict()["fix"]["refusal"]


def test_a_repair_that_a_run_shows_to_explode_is_not_made():
    from torch_geometric.nn import GIN

    model, inputs = GIN(32, 64, 8, 7), (torch.randn(200, 32), torch.randint(200, (2, 3000)))
    before = model(*inputs).std()
    initaudit.reinitialize(model, inputs)
    assert model(*inputs).std() <= before


def test_an_interrupted_repair_is_undone(monkeypatch):
    model, overwrite, calls = chain(24, 1.0), LiveTensor.overwrite, iter(range(999))

    def failing(*arguments):
        overwrite(*arguments)
        if next(calls) == 5:
            raise KeyboardInterrupt

    before = values(model)
    monkeypatch.setattr(LiveTensor, "overwrite", failing)
    with pytest.raises(KeyboardInterrupt):
        initaudit.reinitialize(model)
    assert values(model) == before


def test_a_healthy_adalora_can_still_train():
    from peft import AdaLoraConfig, get_peft_model

    base = trained.train(trained.Classifier(3, 96, True, "relu", False))
    config = AdaLoraConfig(target_modules=r"layers\.\d", total_step=10)
    model = get_peft_model(base, config)
    before = values(model)
    initaudit.reinitialize(model, (trained.digits()[0][:64],))
    assert values(model) == before


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain(2, 2**0.5)
        self.shift = nn.Parameter(torch.zeros(4, 48))
        self.magnitude = nn.Parameter(torch.ones(10))

    def forward(self, x):
        return self.body(x + self.shift) * self.magnitude


def test_a_lost_addend_becomes_zero_and_a_lost_factor_gets_no_draw():
    model, x = Bare(), torch.randn(8, 4, 48)
    model.shift.data.fill_(torch.nan)
    assert initaudit.reinitialize(model, (x,)).ok
    assert not model.shift.any()
    model.magnitude.data.fill_(torch.nan)
    (finding,) = (x for x in initaudit.reinitialize(model, (x,)).findings if x.severity == "error")
    assert (finding.suggestion, model.magnitude.isnan().all()) == ("", True)
    assert "the right values" in finding.message
