"""Runs every command and code sample of the README and the manual, page by page."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from safetensors.torch import save_file

from docs import generate
from examples import make_mlp
from examples.mlp import xavier
from initaudit.settings.files import Projects
from tests.gate.support import ROOT, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Reader:
    """Someone who follows a page from top to bottom, in a folder with the example models."""

    def __init__(self, cli):
        self.cli = cli
        self.names = {"__name__": "manual"}

    def sh(self, text):
        for line in filter(str.strip, text.replace("\\\n", " ").splitlines()):
            words = shlex.split(line, comments=True)
            if words[:2] == ["pip", "install"]:
                self._install(words[2:])
            elif words and words[0] in ("pytest", "ruff", "mypy", "lint-imports"):
                assert " ".join(words) in (ROOT / ".ci/run").read_text().splitlines()
            elif words:
                status, said = self._command(line, words)
                pinned = re.search(r"# exits (\d)", line)
                usual = [0, 1] if words[0] == "initaudit" else [0]
                assert status in ([int(pinned[1])] if pinned else usual), f"{line}\n{said}"

    def _command(self, line, words):
        if words[0] == "initaudit" and not re.search(r"[|>*;&$]", line):
            ran = self.cli(*words[1:])
            return ran.status, ran.out + ran.err
        ran = subprocess.run(
            ["bash", "-c", line], env=environment(), capture_output=True, text=True
        )
        return ran.returncode, ran.stdout + ran.stderr

    def _install(self, words):
        """Tests fetch nothing, and CI installs the project: here it must be named by its path."""
        target = re.fullmatch(r"\.(?:/tools/initaudit)?(?:\[(.*)\])?", words[-1])
        assert target, words
        assert not target[1] or set(target[1].split(",")) <= PROJECT["optional-dependencies"].keys()

    def python(self, text):
        if file := re.match(r"# (\S+\.py)\n", text):
            Path(file[1]).write_text(text)
            return
        exec(compile(text, "<manual>", "exec"), self.names)
        for test in re.findall(r"(?m)^def (test_\w+)", text):
            self.names[test]()

    def toml(self, text):
        document = tomllib.loads(text)
        Path("initaudit.toml").write_text("" if "project" in document else text)
        assert Projects().nearest().file

    def yaml(self, text):
        document = yaml.safe_load(text)
        if "repos" in document:
            hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
            assert document["repos"][0]["hooks"] == [{"id": hook["id"]} for hook in hooks]
        elif "jobs" in document:
            from tests.gate.test_hooks import run_action

            assert run_action(document["jobs"]["initaudit"]["steps"][-1]["with"]).returncode == 1
        else:
            job = document["initaudit"]
            self.sh("\n".join(job["script"]))
            assert Path(job["artifacts"]["reports"]["junit"]).exists()

    def console(self, text):
        """Run, and compared with its output, by the test that the manual is current."""
        assert text.startswith("$ initaudit ")


@pytest.fixture
def reader(cli, monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("*.fixed.*"))
    shutil.copy("examples/mlp.onnx", "model.onnx")
    torch.manual_seed(0)
    weights = xavier().state_dict()
    torch.save(weights, "model.pt")
    save_file(weights, "model.safetensors")
    yield Reader(cli)
    for script in folder.glob("*.py"):
        sys.modules.pop(script.stem, None)


@each_page
def test_samples_run(page, reader):
    if page.parent.name == "rules":
        reader.names |= {"torch": torch, "nn": torch.nn}
    for language, text in FENCE.findall(page.read_text(encoding="utf-8")):
        assert language, "name the fence's language; `text` is for what cannot run"
        if language != "text":
            getattr(reader, language)(text)


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = FENCE.sub("", page.read_text(encoding="utf-8"))
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            file = page.parent / target if target else page
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text()) if file.is_file() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)]
            if not file.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {target}#{anchor}")
    assert not broken


def test_rule_pages_and_shown_output_are_current():
    pages = generate.pages()
    assert sorted(pages) == sorted(PAGES), "run python docs/generate.py"
    for page, text in pages.items():
        assert page.read_text(encoding="utf-8") == text, "run python docs/generate.py"


def test_the_example_model_is_what_its_script_makes():
    stored, made = onnx.load(ROOT / "examples/mlp.onnx").graph, make_mlp.build().graph
    assert stored.node == made.node
    for pair in zip(stored.initializer, made.initializer, strict=True):
        np.testing.assert_allclose(*map(onnx.numpy_helper.to_array, pair), rtol=1e-6)
