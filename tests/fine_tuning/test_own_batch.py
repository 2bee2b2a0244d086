"""The user's batch and loss."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import initaudit
from initaudit.probe.inputs import parse_inputs
from tests.fine_tuning.models import failing
from tests.probe.helpers import chain

X, LABELS = torch.randn(32, 48), torch.randint(10, (32,))


def entropy(output):
    return nn.functional.cross_entropy(output, LABELS)


def test_the_users_loss_gives_the_gradients_and_leaves_none():
    model, scale = chain(4, 2**0.5), nn.Parameter(torch.ones(()))
    report = initaudit.audit(model, (X,), loss=lambda output: entropy(scale * output))
    assert scale.grad is None
    first, last = torch.autograd.grad(
        entropy(out := model[1:](hidden := model[0](X))), (hidden, out)
    )
    assert report.to_dict()["first_loss"] == pytest.approx(entropy(model(X)).item())
    ratio = (first.square().mean() / last.square().mean()).sqrt().item()
    assert report.layers[0].gradient == pytest.approx(ratio, rel=1e-3)


@pytest.mark.parametrize("loss", [lambda x: entropy(x) * torch.nan, lambda x: entropy(x.detach())])
def test_a_broken_loss_fails(loss):
    assert not initaudit.audit(chain(4, 2**0.5), (X,), loss=loss).ok


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace])
def test_a_models_own_loss_is_found(wrap):
    model = chain(4, 2**0.5)
    wanted = entropy(model(X)).item()
    model.register_forward_hook(lambda _, __, output: wrap(logits=output, loss=entropy(output)))
    assert initaudit.audit(model, (X,), probe=True).to_dict()["first_loss"] == pytest.approx(wanted)


@pytest.mark.parametrize("probe", [False, True])
@pytest.mark.parametrize(("factor", "fails"), [(255, True), (1, False), (1e-4, True), (0, False)])
def test_only_a_raw_input_is_blamed(probe, factor, fails):
    model = nn.Sequential(nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 10))
    found = failing(initaudit.audit(model, (factor * torch.rand(32, 48),), probe))
    assert ("input-scale" in found) == fails
    assert len(found) == fails or not factor


def test_a_model_may_standardize_its_input_itself():
    model = chain(3, 2**0.5)
    model.register_forward_pre_hook(lambda _, args: args[0] / 64 - 2)
    assert initaudit.audit(model, (255 * torch.rand(32, 48),), probe=True).ok


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda path, x: np.save(path, x.double().numpy())),
        ("x.pt", lambda path, x: torch.save(x, path)),
        ("x.safetensors", lambda path, x: save_file({"any": x.bfloat16()}, path)),
    ],
)
def test_a_saved_batch(cli, name, save):
    for factor, status in ((1, 0), (255, 1)):
        save(name, factor * X)
        assert (
            cli("--model", "tests.probe.helpers:chain(3, 1.41)", "--input", name).status == status
        )
    Path(name).write_text("no tensor")
    assert f"--input {name} holds no tensor" in cli("he.safetensors", "--input", name).err


def test_named_tensors_are_keyword_arguments(tmp_path):
    save_file({"ids": LABELS, "mask": LABELS > 4}, tmp_path / "batch.safetensors")
    specs = {x.name: x for x in parse_inputs([str(tmp_path / "batch.safetensors")])}
    assert specs["ids"].sample(0).tolist() == LABELS.tolist()
    assert specs["mask"].sample(0).tolist() == (LABELS > 4).tolist()


@pytest.mark.parametrize("trained_on_raw", [False, True])
def test_a_frozen_batch_norm_remembers_its_inputs(trained_on_raw):
    from torchvision.ops import FrozenBatchNorm2d

    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), FrozenBatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1)
    )
    pixels = 255 * torch.rand(2, 3, 8, 8)
    if trained_on_raw:
        model[1].running_var.fill_(model[0](pixels).var().item())
    assert ("input-scale" in failing(initaudit.audit(model, (pixels,)))) != trained_on_raw
