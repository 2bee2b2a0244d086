"""Faults that only a declared recipe can tell from a deliberate choice, from settings to repair."""

from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

import initaudit
from tests.corpus.faults import CASES, NEEDS_INTENT

SEEDS = 20
RECIPES = {
    "adapter_fan_from_shard": '"*.lora_A.weight" = { scheme = "xavier_normal" }',
    "biases_all_ones": '"body.*.bias" = { constant = 0 }',
    "layerscale_reset_to_ones": '"*.gamma" = { constant = 1e-6 }',
    "padding_row_overwritten": "embed_tokens = { std = 0.02, zero-rows = [0] }",
    "prior_bias_missing": '"cls_logits.bias" = { constant = -4.595 }',
    "residual_scale_missing": '"*.o_proj" = { std = 0.00408 }\n"*.down_proj" = { std = 0.00408 }',
}


@pytest.fixture(params=sorted(NEEDS_INTENT))
def case(request, folder):
    settings = f'select = "recipe-mismatch"\n[recipe]\n{RECIPES[request.param]}'
    Path("initaudit.toml").write_text(settings)
    return CASES[request.param]


def test_the_fault_is_caught_and_its_twin_passes(case):
    for seed in range(SEEDS):
        twin = initaudit.audit(case.build(fixed=True, seed=seed).state_dict())
        assert twin.ok, str(twin)
        assert not twin.to_dict()["skipped"]
        report = initaudit.audit(case.build(seed=seed).state_dict())
        blamed = [name for finding in report.findings for name in finding.tensors]
        assert not report.ok, seed
        assert all(any(fnmatchcase(name, glob) for glob in case.culprits) for name in blamed)


def test_fix_restores_the_recipe(case, cli):
    torch.save(case.build().state_dict(), "model.pt")
    assert cli("model.pt", "--fix").status == 0
    repaired, twin = torch.load("model.fixed.pt"), case.build(fixed=True).state_dict()
    for name in (name for name in twin for glob in case.culprits if fnmatchcase(name, glob)):
        assert torch.isclose(repaired[name].norm(), twin[name].norm(), rtol=0.15)
        assert torch.equal(repaired[name] == 0, twin[name] == 0)
