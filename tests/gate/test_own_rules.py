"""The manual's example rule, installed under an entry point."""

import re
import sys
from pathlib import Path

import pytest

from initaudit.lint import registry
from tests.gate.support import ROOT

EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/custom-rules.md").read_text())[1]


def forget_rules():
    registry.all_rules.cache_clear()
    sys.modules.pop("loud_head", None)


@pytest.fixture
def install(folder, monkeypatch):
    def package(name="loud-head", source=EXAMPLE):
        info = folder / "site/team_rules-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: team-rules\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[initaudit.rules]\n{name} = loud_head\n")
        (info.parent / "loud_head.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        forget_rules()

    yield package
    forget_rules()


def test_it_works_like_a_built_in_rule(cli, install):
    install()
    ran = cli("he.safetensors")
    assert ran.status == 1
    assert "warning loud-head in layers.19.weight" in ran.out
    assert "std = 0.02" in cli("--explain", "loud-head").out
    assert cli("he.safetensors", "--ignore", "loud-head").status == 0
    assert cli("he.safetensors", "--fix").status == 0
    Path("initaudit.toml").write_text("thresholds.loud-head.std = 1")
    assert cli("he.safetensors").status == 0


@pytest.mark.parametrize("order", [0, 99])
def test_a_rule_of_the_first_release_still_works(cli, install, order):
    install(source=f"{EXAMPLE}\nORDER = {order}\n")
    assert "warning loud-head in layers.19.weight" in cli("he.safetensors").out
    assert cli("he.safetensors", "--fix").status == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "low-rank"}, "that name is taken"),
        ({"source": "import no_such_module"}, "does not load: ModuleNotFoundError"),
        ({"source": ""}, "has no attribute 'check'"),
    ],
)
def test_a_broken_rule_stops_the_audit(cli, install, change, cause):
    install(**change)
    ran = cli("he.safetensors")
    assert ran.status == 2
    assert cause in ran.err
