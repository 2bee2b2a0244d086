"""A default U-Net is sound thanks to skips that no state dict shows, however it is declared."""

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import initaudit
from tests.rebuild.handwritten import Custom


def double(inputs, outputs):
    first, second = nn.Conv2d(inputs, outputs, 3), nn.Conv2d(outputs, outputs, 3)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def in_two_lists(levels):
    ups, blocks = zip(*levels, strict=True)
    return {"ups": nn.ModuleList(ups), "convs": nn.ModuleList(blocks)}


def one_by_one(levels):
    kinds = ("upconv", "decoder")
    return {f"{kinds[k]}{3 - i}": level[k] for i, level in enumerate(levels) for k in (0, 1)}


def in_modules(levels):
    return {f"up{i}": Custom(None, up=up, conv=block) for i, (up, block) in enumerate(levels)}


@pytest.mark.parametrize("decoder", [in_two_lists, one_by_one, in_modules])
def test_it_passes_without_its_code(decoder, tmp_path):
    torch.manual_seed(0)
    levels = [(nn.ConvTranspose2d(n, n // 2, 2, 2), double(n, n // 2)) for n in (64, 32, 16)]
    downs = nn.ModuleList([double(3, 8), double(8, 16), double(16, 32)])
    model = Custom(None, downs=downs, mid=double(32, 64), **decoder(levels), out=nn.Conv2d(8, 2, 1))
    report = initaudit.audit(model.state_dict())
    assert report.ok
    assert report.layers[-1].signal > 1e-3
    save_model(model, str(tmp_path / "m.safetensors"))
    assert initaudit.audit(tmp_path / "m.safetensors").ok
