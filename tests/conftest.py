"""Fixtures that run the command in a folder with a few models."""

import json
import os
from typing import NamedTuple

import pytest

from initaudit.cli.command import run
from tests.gate.support import mlp, save, with_nan

# Tests run side by side, where torch's own threads would only wait for one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def models(self):
        return json.loads(self.out)["models"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a healthy model, a badly scaled one and a corrupt one."""
    monkeypatch.chdir(tmp_path)
    for name in ("INITAUDIT_TRACEBACK", "FORCE_COLOR", "NO_COLOR", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    save("he.safetensors", mlp())
    save("xavier.safetensors", mlp(variance=1))
    save("nan.safetensors", with_nan())
    return tmp_path


@pytest.fixture
def cli(folder, capsys):
    """Runs the command in this process."""

    def call(*arguments):
        capsys.readouterr()
        return Ran(run(list(map(str, arguments))), *capsys.readouterr())

    return call
