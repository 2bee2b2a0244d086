import json
import shutil
from pathlib import Path

import pytest

import initaudit
from tests.gate.support import mlp, save, with_nan

VERSION_1 = Path(__file__).with_name("baseline_version_1.json")


def test_a_baseline_is_the_same_for_another_seed_and_folder(cli, monkeypatch, folder):
    written = []
    for seed in range(3):
        save(f"copy{seed}/models/m.safetensors", mlp(variance=1, seed=seed))
        monkeypatch.chdir(folder / f"copy{seed}/models")
        assert cli("m.safetensors", "--write-baseline", "../known.json").status == 0
        written.append(Path("../known.json").read_text())
        monkeypatch.chdir(folder)
        ran = cli(f"copy{seed}/models", "--baseline", f"copy{seed}/known.json")
        assert ran.status == 0
        assert "in the baseline" in ran.out
    assert len(set(written)) == 1


def test_a_linked_folder_keeps_its_name_in_the_project(cli, folder, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    save(disk / "m.safetensors", with_nan())
    Path("models").symlink_to(disk)
    cli("models/m.safetensors", "nan.safetensors", "--write-baseline", "known.json")
    assert "models/m.safetensors" in json.loads(Path("known.json").read_text())["accepted"]
    (disk / "project").symlink_to(folder)
    assert cli(disk / "project/nan.safetensors", "--baseline", "known.json").status == 0


def test_a_version_1_file_accepts_what_it_did_and_survives_a_rewrite(cli):
    shutil.copy(VERSION_1, "known.json")
    Path("initaudit.toml").write_text('baseline = "known.json"')
    assert initaudit.audit("nan.safetensors").ok
    assert cli("xavier.safetensors", "--write-baseline", "known.json").status == 0
    written = json.loads(Path("known.json").read_text())
    assert written["version"] == 2
    assert written["accepted"].items() > json.loads(VERSION_1.read_text())["accepted"].items()
    assert cli("nan.safetensors", "xavier.safetensors").status == 0


def test_version_1_accepts_what_follows_from_a_finding(cli):
    weights = mlp(variance=1e-3)
    save("m.safetensors", weights)
    accepted = {"m.safetensors": {"scheme-mismatch": list(weights)}}
    Path("known.json").write_text(json.dumps({"version": 1, "accepted": accepted}))
    assert cli("m.safetensors", "--ignore", "scheme-mismatch").status == 1
    assert cli("m.safetensors", "--baseline", "known.json").status == 0


def test_a_finding_that_became_more_severe_is_new(cli):
    save("m.safetensors", mlp(variance=1))
    cli("m.safetensors", "--write-baseline", "known.json")
    assert cli("m.safetensors", "--baseline", "known.json").status == 0
    save("m.safetensors", mlp(variance=1e4))
    assert cli("m.safetensors", "--baseline", "known.json").status == 1


def test_one_baseline_serves_the_command_and_a_live_module(cli):
    from examples.mlp import xavier

    assert cli("--model", "examples.mlp:xavier", "--write-baseline", "known.json").status == 0
    assert initaudit.audit(xavier(), baseline="known.json").ok
    assert not initaudit.audit(xavier()).ok


def test_only_what_was_accepted_is_hidden(cli):
    shutil.copy(VERSION_1, "known.json")
    save("other.safetensors", with_nan())
    assert cli("other.safetensors", "--baseline", "known.json").status == 1
    save("nan.safetensors", with_nan() | {"layers.5.weight": with_nan(seed=1)["layers.1.weight"]})
    assert cli("nan.safetensors", "--baseline", "known.json").status == 1


def test_writing_again_replaces_this_runs_models_and_keeps_the_others(cli):
    cli("nan.safetensors", "xavier.safetensors", "--write-baseline", "known.json")
    save("xavier.safetensors", mlp())
    cli("xavier.safetensors", "--write-baseline", "known.json")
    assert list(json.loads(Path("known.json").read_text())["accepted"]) == ["nan.safetensors"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 3, "other": 1}', "format version 3"),
        ('{"version": 1, "models": []}', "not a baseline"),
        ("[]", "not a baseline"),
        ("<<<<<<< HEAD", "not valid JSON"),
        ('{"version": 1, "accepted": {"m": {"low-rank": [[]]}}}', "a list of tensor names"),
    ],
)
@pytest.mark.parametrize("option", ["--baseline", "--write-baseline"])
def test_another_file_is_neither_used_nor_replaced(cli, option, text, cause):
    Path("known.json").write_text(text)
    ran = cli("nan.safetensors", option, "known.json")
    assert ran.status == 2
    assert cause in ran.err
    assert Path("known.json").read_text() == text


def test_a_backslash_in_a_file_name(cli):
    name = Path("xavier.safetensors").rename("a\\b.safetensors")
    assert cli(name, "--write-baseline", "accepted.json").status == 0
    assert cli(name, "--baseline", "accepted.json").status == 0
