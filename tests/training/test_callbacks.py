"""The callbacks, on the real Lightning and transformers trainers."""

import csv

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from initaudit.training import lightning as lightning_monitor
from initaudit.training import transformers as transformers_monitor
from tests.probe import zoo
from tests.training.runs import classifier, data

pytestmark = pytest.mark.filterwarnings("ignore")


class Task(lightning.LightningModule):
    """Has no ``forward``, as many do not."""

    def __init__(self, rate):
        super().__init__()
        self.net, self.rate = classifier(dropout=0.1), rate

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def fit_lightning(folder, rate, **options):
    callbacks = [lightning_monitor.MonitorCallback(**options)] if options else []
    task = Task(rate)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=12,
        accumulate_grad_batches=2,
        logger=CSVLogger(folder),
        callbacks=callbacks,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.utils.data.TensorDataset(*data())
    trainer.fit(task, torch.utils.data.DataLoader(rows, 32, shuffle=True))
    return trainer, [parameter.tolist() for parameter in task.parameters()]


def test_lightning_logs_and_leaves_the_run_alone(tmp_path):
    trainer, weights = fit_lightning(tmp_path, 0.01, every=4, stop=True)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["1", "4", "8", "12"]
    assert all(float(row["initaudit/signal"]) > 0.1 for row in rows)
    assert trainer.global_step == 12
    assert weights == fit_lightning(tmp_path, 0.01)[1]


def test_lightning_stops_a_collapsing_run(tmp_path):
    assert fit_lightning(tmp_path, 1e6, every=4, stop=True)[0].global_step == 4


def fit_transformers(folder, rate, **options):
    model = zoo.build("gpt2")[0]
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (64, 12))]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=6,
        learning_rate=rate,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    if options:
        trainer.add_callback(transformers_monitor.MonitorCallback(trainer, **options))
    trainer.train()
    return trainer.state, [parameter.tolist() for parameter in model.parameters()]


def test_transformers_logs_and_leaves_the_run_alone(tmp_path):
    def logged(state, key):
        return {entry["step"]: entry[key] for entry in state.log_history if key in entry}

    state, weights = fit_transformers(tmp_path, 1e-3, every=2, stop=True)
    plain_state, plain_weights = fit_transformers(tmp_path, 1e-3)
    assert list(logged(state, "initaudit/representation_rank")) == [1, 2, 4, 6]
    assert logged(state, "loss") == logged(plain_state, "loss")
    assert weights == plain_weights


def test_transformers_stops_a_collapsing_run(tmp_path):
    assert fit_transformers(tmp_path, 1e30, every=2, stop=True)[0].global_step <= 2


def test_lightning_traces_the_modules_own_example(tmp_path, monkeypatch):
    monkeypatch.setattr(Task, "forward", lambda self, x, gain: gain * self.net(x))
    monkeypatch.setattr(Task, "example_input_array", (data(8)[0], 1.0))
    callback = fit_lightning(tmp_path, 0.01, every=100)[0].callbacks[0]
    assert callback.monitor.audit.to_dict()["structure"] == "graph"


def test_lightnings_example_passes_the_transfer_hooks(tmp_path, monkeypatch):
    monkeypatch.setattr(Task, "forward", lambda self, x, _: self.net(x))
    monkeypatch.setattr(Task, "example_input_array", [x.double() for x in data(8)])
    monkeypatch.setattr(Task, "on_after_batch_transfer", lambda _, b, i: (b[0].float(), b[1]))
    callback = fit_lightning(tmp_path, 0.01, every=100)[0].callbacks[0]
    assert callback.monitor.audit.to_dict()["structure"] == "graph"


def test_no_step_follows_a_failed_audit(tmp_path):
    failing = {"stop": True, "recipe": {"*.weight": {"std": 5}}}
    assert fit_lightning(tmp_path, 0.01, **failing)[0].global_step == 0
    state, weights = fit_transformers(tmp_path, 1e-3, **failing)
    assert state.global_step == 0
    assert weights == [parameter.tolist() for parameter in zoo.build("gpt2")[0].parameters()]
