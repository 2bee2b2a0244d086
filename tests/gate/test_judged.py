"""No pass without a judgement, no stale glob, and no search that hides a broken model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import initaudit
from initaudit.report import MODULES
from tests.gate.support import mlp, save
from tests.probe import helpers


def packed(weights, keys):
    return weights | {key: np.ones(weights[key].shape, np.int8) for key in keys}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.to("meta"), "meta device"),
        (lambda x: torch.empty(0), "zero_to_fp32"),
        (lambda x: torch.empty(0) if x.ndim > 1 else x, "zero_to_fp32"),
        (lambda x: x.flatten(), "FSDP1"),
        (lambda x: x.to(torch.int8) if x.ndim > 1 else x, "float weights"),
    ],
)
def test_nothing_judged_is_an_error_with_a_way_out(cli, change, cause):
    weights = {key: change(x) for key, x in helpers.mlp().state_dict().items()}
    torch.save(weights, "model.pt")
    for arguments in (["model.pt"], ["model.pt", "--skip-non-models"], ["."]):
        ran = cli(*arguments)
        assert ran.status == 2
        assert cause in ran.err
    with pytest.raises(initaudit.InitauditError, match=cause):
        initaudit.audit(weights)


def test_a_flat_parameter_and_a_frozen_script(cli):
    module = nn.Module()
    module._flat_param = nn.Parameter(torch.randn(1000))
    with pytest.raises(initaudit.InitauditError, match="before it is wrapped"):
        initaudit.audit(module)
    torch.jit.save(torch.jit.freeze(torch.jit.script(helpers.mlp().eval())), "frozen.pt")
    assert "torch.jit.freeze" in cli("frozen.pt").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--select", "non-finite", "--ignore", "non-finite"], "leave none"),
        (["--ignore", "all"], "leave none"),
        (["--select", "unchanged-layer,recipe-mismatch"], "needs --compare"),
        (["--select", "diverged-replicas,repeated-shards,training-collapse"], "the monitor"),
    ],
)
def test_some_rule_must_run(cli, arguments, cause):
    ran = cli("he.safetensors", *arguments)
    assert ran.status == 2
    assert cause in ran.err


def test_a_part_on_meta_fails(tmp_path):
    model = helpers.mlp()
    model[2].to("meta")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    for subject in (model, tmp_path / "model.pt"):
        finding = initaudit.audit(subject).findings[0]
        assert finding[:3] == ("unwritten-memory", "error", ("2.weight", "2.bias"))


@pytest.mark.parametrize("output_format", MODULES)
def test_every_format_gives_the_share_that_was_not_judged(cli, output_format):
    save("part.safetensors", packed(mlp(depth=4), ["layers.0.weight"]))
    ran = cli("part.safetensors", "--output-format", output_format)
    assert ran.status == 0
    if output_format == "json":
        assert json.loads(ran.out)["models"][0]["unjudged_share"] == 0.25
    else:
        assert "25% of the weights not judged" in ran.out.replace("%25", "%")


@pytest.mark.parametrize(
    "text", ['[recipe]\n"renamed.*" = { std = 0.02 }', '[layers.renamed]\nactivation = "tanh"']
)
def test_a_glob_that_matches_nothing_is_an_error(cli, text):
    Path("initaudit.toml").write_text(text)
    ran = cli("he.safetensors")
    assert ran.status == 2
    assert "renamed" in ran.err


def test_a_glob_matches_the_name_that_an_exporter_replaced(cli):
    torch.onnx.export(
        nn.Sequential(helpers.mlp(1)), (torch.randn(2, 3, 16),), "m.onnx", dynamo=False
    )
    Path("initaudit.toml").write_text('[layers."0.0.weight"]\nactivation = "tanh"')
    assert cli("m.onnx", "--output-format", "json").models[0]["layers"][0]["activation"] == "tanh"


@pytest.mark.parametrize("name", ["a.pt", "a.bin", "a.ckpt", "a.onnx", "a.safetensors"])
@pytest.mark.parametrize(
    "content",
    [
        bytes(100_000),
        b"\n<!DOCTYPE html><html>502</html>",
        b'<?xml version="1.0"?><Error>AccessDenied</Error>',
        b'{"error": "Repository not found"}',
        b"Entry not found",
    ],
    ids=lambda content: str(content[:12]),
)
def test_a_failed_download_is_a_broken_model(cli, name, content):
    save("models/good.safetensors", mlp())
    Path("models", name).write_bytes(content)
    assert cli("models").status == cli(f"models/{name}", "--skip-non-models").status == 2


def test_other_data_is_not(cli):
    save("models/good.safetensors", mlp())
    Path("models/tokens.bin").write_bytes(bytes(5000) + np.arange(999, dtype="u2").tobytes())
    Path("models/paths.pth").write_text("src\n")
    torch.save({"first": torch.randn(9, 9), "second": torch.randn(9, 9)}, "models/cache.pt")
    assert cli("models").status == 0


def test_linked_folders_are_searched_once(cli):
    save("store/run/bad.safetensors", mlp(variance=1))
    save("models/good.safetensors", mlp())
    for link, target in {"run": "../store/run", "again": "run", "loop": ".", "up": ".."}.items():
        Path("models", link).symlink_to(target)
    ran = cli("models", "--output-format", "json")
    assert sorted(Path(model["path"]).stem for model in ran.models) == ["bad", "good"]
