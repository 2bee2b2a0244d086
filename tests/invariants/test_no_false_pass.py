"""NaN or infinity, in any place of any form of a model, never passes."""

import copy
import os
import random
import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import initaudit
from tests import forms

SEEDS = range(int(os.environ.get("SEEDS", "120")))
BAD = (torch.nan, torch.inf, -torch.inf)
WIDTH = 32


class Everything(nn.Module):
    """Holds a tensor in each way that a module can, and uses them all."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, 4)
        self.token = nn.Parameter(0.02 * torch.randn(1, WIDTH))
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", 0.1 * torch.randn(WIDTH))
        self.register_buffer("frequencies", 1 + torch.rand(WIDTH), persistent=False)
        self.plain = 1 + torch.rand(WIDTH)

    def forward(self, x):
        hidden = self.norm(self.first(x + self.token + self.offset)).relu()
        return self.head(hidden * self.frequencies * self.plain) * self.temperature


def spoil(tensors, choose):
    """Returns the key of the tensor that was spoilt."""
    floats = [key for key, x in tensors.items() if x.is_floating_point()]
    key, bad = choose.choice(sorted(floats)), choose.choice(BAD)
    flat = tensors[key].detach().view(-1)
    flat[slice(None) if choose.random() < 0.3 else choose.randrange(len(flat))] = bad
    return key


def whole(model):
    return {**model.state_dict(), "frequencies": model.frequencies, "plain": model.plain}


def checkpoint(model, x):
    optimizer = torch.optim.Adam(model.parameters(), 0)
    model(x).square().mean().backward()
    optimizer.step()
    parts = {"model": model.state_dict(), "ema": copy.deepcopy(model.state_dict())}
    saved = parts | {"optimizer": optimizer.state_dict(), "log_alpha": torch.tensor(0.3)}
    moments = {
        f"{i}.{k}": v for i, own in saved["optimizer"]["state"].items() for k, v in own.items()
    }
    flat = {f"{part}.{key}": x for part, own in parts.items() for key, x in own.items()}
    return saved, flat | moments | {"log_alpha": saved["log_alpha"]}


def subject(form, choose, folder):
    """What is audited, with one value spoilt unless ``choose`` is None, and the options."""
    model, x, path = Everything(), torch.randn(8, WIDTH), folder / "model.pt"
    saved, tensors = checkpoint(model, x) if form == "checkpoint" else (None, whole(model))
    if form in ("state dict", "safetensors", "legacy"):
        tensors = model.state_dict()
    key = choose and spoil(tensors, choose)
    if form in ("live", "probe", "untraced"):
        inputs = None if form == "untraced" else (x,)
        return model, {"example_inputs": inputs, "probe": form == "probe"}, key
    if form == "state dict":
        return tensors, {}, key
    if form == "safetensors":
        save_file(tensors, path)
    elif form == "script":
        torch.jit.save(torch.jit.script(model), path)
    elif form in ("pt2", "onnx"):
        path = forms.export(model, (x,), folder)[form]
    else:
        saved = saved or (model if form == "module" else tensors)
        torch.save(saved, path, _use_new_zipfile_serialization=form != "legacy")
    return path, {}, key


FORMS = [
    "live",
    "probe",
    "untraced",
    "safetensors",
    "legacy",
    "module",
    "script",
    "pt2",
    "onnx",
    "checkpoint",
]
FORMS.append("state dict")


@pytest.mark.parametrize("form", FORMS)
def test_the_clean_model_passes(form, tmp_path):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model, options, _ = subject(form, None, tmp_path)
    assert initaudit.audit(model, **options).ok


@pytest.mark.parametrize("seed", SEEDS)
def test_one_impossible_value_is_an_error(seed, tmp_path):
    torch.manual_seed(seed)
    form = FORMS[seed % len(FORMS)]
    with warnings.catch_warnings(action="ignore"):
        model, options, key = subject(form, random.Random(seed), tmp_path)
    found = [one for one in initaudit.audit(model, **options).findings if one.rule == "non-finite"]
    assert found and found[0].severity == "error", (form, key)
    if form != "onnx":  # its exporter renames constants
        assert any(
            name.endswith(key.removeprefix("model.")) for one in found for name in one.tensors
        ), (form, key)
