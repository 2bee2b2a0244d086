"""The hooks under the real pre-commit, and the action's script under bash."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from initaudit.formats.search import MODEL_SUFFIXES
from tests.gate.support import ROOT, environment

HOOKS = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def run_action(inputs, python=sys.executable, installed=sys.prefix, **runner):
    """The action's last step, with this environment in place of the one that it installs."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert inputs.keys() <= action["inputs"].keys()
    given = {name: entry["default"] for name, entry in action["inputs"].items()} | inputs
    step = action["runs"]["steps"][-1]
    given["python-path"] = python
    variables = {key: given[re.search(r"puts\.(\S+)", to)[1]] for key, to in step["env"].items()}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "initaudit").symlink_to(installed)
        env = environment(RUNNER_TEMP=scratch, **runner, **variables)
        return subprocess.run(["bash", "-ec", step["run"]], env=env, capture_output=True, text=True)


def test_the_action_takes_any_file_name_as_a_name(folder):
    name = "-my $(touch ran) *.safetensors"
    shutil.copy("nan.safetensors", name)
    ran = run_action({"paths": f"he.safetensors\n{name}\n", "args": "--fail-on error"})
    assert ran.returncode == 1
    assert f"::error file={name},line=1" in ran.stdout
    assert "2 models: 1 failed, 1 passed" in ran.stdout
    assert not Path("ran").exists()


def test_the_default_paths_pass_over_our_own_example(folder, monkeypatch):
    for part in ("examples", "initaudit/model"):
        shutil.copytree(ROOT / part, f"project/tools/checker/{part}")
    shutil.copy(ROOT / "action.yml", "project/tools/checker")
    shutil.copy("he.safetensors", "project")
    monkeypatch.chdir("project")
    assert run_action({}).returncode == 0


@pytest.mark.parametrize("typed", ["$GITHUB_STEP_SUMMARY", "${GITHUB_WORKSPACE}/summary"])
def test_the_action_looks_up_the_runners_variables(folder, typed):
    (summary := folder / "summary").touch()
    paths = "$GITHUB_WORKSPACE/he.safetensors"
    inputs = {"paths": paths, "output-format": "markdown", "output-file": typed}
    ran = run_action(inputs, GITHUB_STEP_SUMMARY=str(summary), GITHUB_WORKSPACE=str(folder))
    assert ran.returncode == 0
    assert "passed" in summary.read_text()


def test_the_action_shows_its_python_where_its_library_is(folder):
    (stand_in := folder / "bin/initaudit").parent.mkdir()
    stand_in.write_text("#!/bin/sh\necho $LD_LIBRARY_PATH")
    stand_in.chmod(0o755)
    ran = run_action({}, "/cache/x64/bin/python", folder, LD_LIBRARY_PATH="/own")
    assert ran.stdout == "/cache/x64/lib:/own\n"


def test_the_file_hook_sees_what_a_folder_search_sees():
    names = [f"m{suffix}" for suffix in (*MODEL_SUFFIXES, ".onnx.data", ".bin.index.json")]
    assert [name for name in [*names, "m.py"] if re.search(HOOKS[0]["files"], name)] == names


@pytest.fixture
def commit(folder):
    """Stages files in a fresh repository, and runs pre-commit on them."""
    subprocess.run(["git", "init", "-q"], check=True)
    # Tests fetch nothing, so both hooks run in this environment.
    config = {"repos": [{"repo": "local", "hooks": [h | {"language": "system"} for h in HOOKS]}]}
    Path(".pre-commit-config.yaml").write_text(yaml.safe_dump(config))

    def stage(*files):
        Path(".git/index").unlink(missing_ok=True)
        subprocess.run(["git", "add", "--", ".pre-commit-config.yaml", *files], check=True)
        env = environment(PRE_COMMIT_HOME=str(folder / "cache"))
        return subprocess.run(["pre-commit", "run"], env=env, capture_output=True, text=True)

    return stage


def test_the_file_hook_blocks_only_bad_models(commit):
    shutil.copy("he.safetensors", "a healthy model.safetensors")
    Path("tokens.bin").write_bytes(b"\1\2\3" * 99)
    ran = commit("a healthy model.safetensors", "tokens.bin")
    assert (ran.returncode, ran.stdout.count("Passed")) == (0, 1)

    shutil.copy("xavier.safetensors", "a faulty model.safetensors")
    Path("pointer.pt").write_text(LFS_POINTER)
    Path("cut.safetensors").write_bytes(Path("he.safetensors").read_bytes()[:5000])
    ran = commit("a faulty model.safetensors", "pointer.pt", "cut.safetensors")
    assert ran.returncode == 1
    assert "a faulty model.safetensors: failed" in ran.stdout
    assert re.search("error: pointer.pt.*Git LFS", ran.stdout)
    assert "error: cut.safetensors" in ran.stdout


def test_the_file_hook_takes_names_that_start_with_a_dash(commit):
    names = ["-h.safetensors", "--output-file=x.safetensors"]
    for name in names:
        shutil.copy("xavier.safetensors", name)
    assert "2 models: 2 failed" in commit(*names).stdout


def test_the_source_hook_builds_the_declared_models(commit):
    shutil.copy(ROOT / "examples/mlp.py", "net.py")
    Path("initaudit.toml").write_text('models = ["net:he", "net:xavier"]')
    ran = commit("net.py")
    assert ran.returncode == 1
    assert "net:he: passed" in ran.stdout
    assert "net:xavier: failed" in ran.stdout
