"""An output replaces only its own kind, and a copy exposes and hides nothing."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from initaudit.report import MODULES
from tests.gate.support import mlp, save

FIX = ("--activation=relu", "--structure=chain", "--fix")
OUTPUTS = [
    *([f"--output-format={name}", "--output-file"] for name in MODULES),
    [*FIX, "--dry-run", "--output-file"],
    [*FIX, "--dry-run", "--export-plan"],
    ["--write-baseline"],
]


@pytest.mark.parametrize("options", OUTPUTS)
@pytest.mark.parametrize("model", ["he.safetensors", "xavier.safetensors"])
def test_an_output_replaces_its_own_kind(cli, model, options):
    assert [cli(model, *options, "out").status < 2 for _ in range(2)] == [True, True]


@pytest.mark.parametrize("options", OUTPUTS)
@pytest.mark.parametrize("text", ["import torch\n", "# Notes\n", '{"version": 1}', "<html>"])
def test_an_output_replaces_nothing_else(cli, options, text):
    Path("mine").write_text(text)
    assert cli("xavier.safetensors", *options, "mine").status == 2
    assert Path("mine").read_text() == text


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_copy_has_the_permissions_of_its_input(cli, mode):
    Path("xavier.safetensors").chmod(mode)
    assert cli("xavier.safetensors", *FIX).status == 0
    assert Path("xavier.fixed.safetensors").stat().st_mode & 0o777 == mode


def test_a_sharded_copy_is_refused_beside_stale_weights(cli):
    weights, shard = mlp(variance=1), "model-00001-of-00001.safetensors"
    save(f"sharded/{shard}", weights)
    index = {"weight_map": dict.fromkeys(weights, shard)}
    Path("sharded/model.safetensors.index.json").write_text(json.dumps(index))
    save("target/model.safetensors", weights)
    ran = cli("sharded", *FIX, "--fix-output=target")
    assert (ran.status, [*Path("target").iterdir()]) == (2, [Path("target/model.safetensors")])
    assert "would be loaded in place" in ran.err


def test_an_identical_average_is_repaired_with_its_model(cli):
    weights = mlp(variance=1)
    save("both.safetensors", {f"{x}.{k}": v for x in ("model", "ema") for k, v in weights.items()})
    assert cli("both.safetensors", *FIX).status == 0
    fixed = load_file("both.fixed.safetensors")
    assert not np.array_equal(fixed["model.layers.3.weight"], weights["layers.3.weight"])
    assert all(np.array_equal(fixed[f"model.{key}"], fixed[f"ema.{key}"]) for key in weights)


@pytest.mark.parametrize("scale", ["scale_weight", "weight_scale", "qscale", "unknown"])
def test_float8_codes_are_never_rescaled(cli, scale):
    weights = mlp()
    for key in [*weights][:-1]:
        step = np.abs(weights[key]).max(keepdims=True).ravel() / 448
        weights[key] = (weights[key] / step).astype(ml_dtypes.float8_e4m3fn)
        weights[key.replace("weight", scale)] = step
    save("codes.safetensors", weights)
    cli("codes.safetensors", *FIX)
    assert Path("codes.fixed.safetensors").read_bytes() == Path("codes.safetensors").read_bytes()
