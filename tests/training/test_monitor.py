"""The monitor in a plain loop, on runs that really train or collapse."""

import copy
import inspect
import math
import pickle

import pytest
import torch
from torch import nn

from initaudit import Monitor
from initaudit.errors import UsageError
from initaudit.lint.registry import all_rules
from initaudit.probe.tensors import DeviceTensor
from initaudit.report import MODULES
from initaudit.training.monitor import TrainingStoppedError, TrainingWarning
from initaudit.training.weights import weight_ranks
from tests.training.runs import CLASSES, WIDTH, classifier, data, train

pytestmark = pytest.mark.filterwarnings("error::initaudit.training.monitor.TrainingWarning")


@pytest.mark.parametrize(("norm", "rate"), [(False, 1e-3), (True, 1e-2)])
def test_it_is_quiet_on_a_healthy_run(norm, rate):
    model = classifier(norm=norm)
    monitor = Monitor(model, every=50)
    losses = train(model, torch.optim.AdamW(model.parameters(), rate), 600, monitor)
    assert sum(losses[-20:]) / 20 < 0.3
    assert [reading.step for reading in monitor.readings] == [1, *range(50, 601, 50)]
    assert monitor.report().ok


@pytest.mark.parametrize(
    ("optimizer", "options", "kind"),
    [
        (torch.optim.Adam, {"lr": 0.5}, "dead-units"),
        (torch.optim.SGD, {"lr": 0.05, "weight_decay": 0.3}, "signal"),
        (torch.optim.Adam, {"lr": 1e-2, "weight_decay": 0.1}, "weight-rank"),
        (torch.optim.SGD, {"lr": 1e4}, "non-finite"),
    ],
)
def test_it_catches_a_run_that_collapses(optimizer, options, kind):
    model = classifier()
    monitor = Monitor(model, every=25)
    with pytest.warns(TrainingWarning):
        losses = train(model, optimizer(model.parameters(), **options), 300, monitor)
    assert not sum(losses[-20:]) / 20 < 0.95 * math.log(CLASSES)  # no better than chance
    assert [alert.kind for alert in monitor.alerts].count(kind) == 1
    report = monitor.report()
    assert not report.ok
    assert "Dead units in layer inputs" in report.render("html")
    assert all("Step " in report.render(output_format) for output_format in MODULES)


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(128, 32), nn.Linear(64, 128)
        self.lstm = nn.LSTM(32, 64, 2, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.table(ids))[0])


def test_it_is_quiet_while_a_language_model_passes_through_its_plateau():
    torch.manual_seed(0)
    text, model = torch.tensor(list(inspect.getsource(pickle).encode())) % 128, Characters()
    monitor, optimizer = Monitor(model, every=50), torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(250):
        ids = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)]
        nn.functional.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.step()
    ranks = [reading.representation_rank["head.weight"] for reading in monitor.readings]
    assert ranks[0] > 1 / 3 > 2 * ranks[1] < 2 * ranks[-1]
    assert min(monitor.readings[-1].weight_rank.values()) > 1 / 3


def test_it_catches_a_collapse_that_dropout_hides():
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 96, batch_first=True) for _ in range(3)]
    tokens = nn.Unflatten(1, (4, -1)), nn.Linear(WIDTH // 4, WIDTH)
    model = nn.Sequential(*tokens, *blocks, nn.Flatten(), nn.Linear(4 * WIDTH, CLASSES))
    monitor = Monitor(model, (data(8)[0],), every=25)
    with pytest.warns(TrainingWarning, match="the gradient has fallen"):
        losses = train(model, torch.optim.AdamW(model.parameters(), 0.1), 125, monitor)
    assert sum(losses[-20:]) / 20 > 0.95 * math.log(CLASSES)
    assert monitor.report().findings[0].rule in all_rules()


def test_it_stops_the_run_if_asked():
    model = classifier()
    monitor = Monitor(model, every=25, stop=True)
    with pytest.raises(TrainingStoppedError, match=f"Step {25}"):
        train(model, torch.optim.SGD(model.parameters(), 1e4), 300, monitor)
    assert not any(layer._forward_pre_hooks for layer in model)


def test_a_failed_audit_warns_or_stops_at_step_zero():
    model = classifier()
    nn.init.ones_(model[4].weight)
    with pytest.warns(TrainingWarning, match="4.weight"):
        Monitor(model).close()
    with pytest.raises(TrainingStoppedError):
        Monitor(model, stop=True)


@pytest.mark.parametrize("mode", ["plain", "autocast", "compiled"])
def test_the_run_is_bit_identical(mode):
    def run(watched):
        model = classifier(dropout=0.1, norm=True)
        model = torch.compile(model, backend="eager") if mode == "compiled" else model
        monitor = Monitor(model, every=3) if watched else None
        with torch.autocast("cpu", enabled=mode == "autocast", cache_enabled=False):
            losses = train(model, torch.optim.Adam(model.parameters()), 10, monitor)
        return losses, [p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()

    assert run(True) == run(False)


def test_a_compiled_model_is_compiled_once():
    torch.compiler.reset()
    graphs = []
    model = torch.compile(classifier(), backend=lambda graph, _: graphs.append(graph) or graph)
    monitor = Monitor(model, every=2)
    train(model, torch.optim.Adam(model.parameters()), 5, monitor)
    assert len(graphs) == 1
    assert all(reading.gradient for reading in monitor.readings)


def test_a_reading_agrees_with_plain_torch():
    model, x = classifier(norm=True), data(100)[0]
    model[4].weight.data = torch.randn(WIDTH, 8) @ torch.randn(8, WIDTH) / 14
    model[13].weight.data[:12] = 0  # whose units the ReLU then holds at zero
    monitor = Monitor(model, fail_on="error", ignore="low-rank")
    model(x).square().mean().backward()
    reading = monitor.step()
    values = torch.linalg.svdvals(model[4].weight.detach().double())
    rank = torch.special.entr(values / values.sum()).sum().exp().item()
    assert reading.weight_rank["4.weight"] == pytest.approx(rank / WIDTH, rel=1e-3)
    assert reading.suppressed_channels["13.weight"] == 0.25
    assert reading.dead_units["16.weight"] == pytest.approx(
        (model[:-1](x) == 0).all(0).float().mean().item()
    )
    gradient = model[8].weight.grad.square().mean().sqrt().item()
    assert reading.gradient["8.weight"] == pytest.approx(gradient, rel=1e-4)


def test_a_copy_made_during_a_watched_step_is_not_watched():
    model = classifier()
    monitor = Monitor(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other(data(16)[0])
    assert monitor.step().signal == {}


def test_a_bad_interval():
    with pytest.raises(UsageError, match="every"):
        Monitor(classifier(), every=0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscaled_first", [False, True])
def test_gradients_are_read_without_a_scalers_factor(fused, unscaled_first):
    model, (x, y), scaler = classifier(), data(64), torch.amp.GradScaler("cpu")
    loss = nn.functional.cross_entropy(model(x), y)
    (expected,) = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    optimizer, monitor = torch.optim.AdamW(model.parameters(), fused=fused), Monitor(model)
    scaler.scale(loss).backward()
    if unscaled_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    optimizer.zero_grad()
    rms = expected.square().mean().sqrt().item()
    assert monitor.step().gradient["0.weight"] == pytest.approx(rms, rel=1e-4)


def spectra():
    steps = torch.arange(1, 601)
    yield from (steps**-power for power in (0.0, 0.5, 1.0, 2.0))
    yield 1.0 * (steps <= 30)
    yield torch.where(steps <= 3, 30.0, 1.0)


@pytest.mark.parametrize("shape", [(600, 600), (2000, 600), (600, 2000)])
@pytest.mark.parametrize("values", spectra())
def test_a_large_matrixs_rank_is_estimated_closely(shape, values):
    torch.manual_seed(0)
    weight = torch.randn(shape[0], 600) * values @ nn.init.orthogonal_(torch.empty(600, shape[1]))
    exact = torch.linalg.svdvals(weight.double())
    expected = torch.special.entr(exact / exact.sum()).sum().exp().item() / 600
    found = weight_ranks({"weight": DeviceTensor(weight)}, None, ())[0]["weight"]
    assert found == pytest.approx(expected, rel=0.05, abs=0.003)
