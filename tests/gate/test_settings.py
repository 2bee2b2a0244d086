import sys
from pathlib import Path

import pytest

import initaudit
from initaudit.errors import UsageError
from initaudit.lint.findings import Severity
from initaudit.lint.settings import Recipe
from initaudit.model.hints import Hints
from initaudit.settings.files import Projects
from initaudit.settings.tables import parse_arguments

pytestmark = pytest.mark.usefixtures("folder")

CLEAN = """\
ignore = ["low-rank", "nonzero-bias"]
fail-on = "error"
activation = "leaky_relu"
precision = "bfloat16"
exact-rank = true

[per-layer-ignores]
"fc1.weight" = ["scheme-mismatch"]

[recipe."blocks.0.weight"]
std = 0.02
zero-rows = [0]
"""
AS_TYPED = {
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "underscores": CLEAN.replace("-", "_"),
    "capitals": CLEAN.replace("fail-on", "Fail-On").replace("error", "ERROR"),
    "torch's spelling": CLEAN.replace("leaky_relu", "nn.LeakyReLU()").replace("bfloat", "bf"),
    "one string for a list": CLEAN.replace(
        '["low-rank", "nonzero-bias"]', '"low-rank, nonzero-bias"'
    ),
    "one number for a list": CLEAN.replace("[0]", "0"),
    "quoted numbers": CLEAN.replace("0.02", '"2e-2"').replace("true", '"True"'),
    "unquoted globs": CLEAN.replace('"fc1.weight"', "fc1.weight").replace(
        '"blocks.0.weight"', "blocks.0.weight"
    ),
    "pyproject's headings": "[tool.initaudit]\n" + CLEAN.replace("\n[", "\n[tool.initaudit."),
    "some of pyproject's headings": CLEAN.replace("\n[", "\n[tool.initaudit."),
}


def read(text, path="model.pt", **arguments):
    Path("initaudit.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Projects().nearest(Path(path)).settings(Path(path), None, parse_arguments(**arguments))


def test_a_clean_file():
    settings = read(CLEAN)
    assert settings.ignore == {"low-rank", "nonzero-bias"}
    assert settings.fail_on == Severity.ERROR
    assert settings.hints == Hints("leaky_relu", precision="bfloat16", exact_rank=True)
    assert settings.layer_ignores == (("fc1.weight", {"scheme-mismatch"}),)
    assert settings.recipe == (Recipe("blocks.0.weight", std=0.02, zero_rows=(0,)),)


@pytest.mark.parametrize("habit", AS_TYPED)
def test_a_file_as_people_type_it_means_the_same(habit):
    assert read(AS_TYPED[habit]) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ignor = []", "unknown key 'ignor'; did you mean 'ignore'?"),
        ('ignore = ["lowrnk"]', "ignore: unknown rule 'lowrnk'; did you mean 'low-rank'?"),
        ('[severity]\nlow-rank = "fatal"', "choose from note, warning, error"),
        ("[layers.fc]\ngian = 2", "layers: fc: unknown key 'gian'; did you mean 'gain'?"),
        (
            '[recipe.fc]\nstd = "0,02"',
            "recipe: fc: std: expected a number such as 0.02, not '0,02'",
        ),
        ("[recipe.fc]\nstd = -1", "above zero"),
        ("[recipe.fc]\nstd = nan", "expected a number"),
        ("[recipe.fc]\nstd = 1\nconstant = 0", "a constant cannot have"),
        ("[recipe]\nfc = 0.02", "fc needs a table"),
        ("[recipe.fc]\nzero-rows = [0.5]", "whole numbers"),
        ("[thresholds.low-rank]\nzzz = 1", "thresholds: low-rank: unknown key 'zzz'"),
        ('fail-on = "note"\nfail_on = "error"', "fail-on is set twice"),
        ("select = []", "nothing would be checked"),
        ('[[models]]\ninput = "8x4"', "needs the key 'model'"),
        ("ignore = [low-rank]", "not valid TOML: Invalid value (at line 1"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_wrong_file_names_itself_and_the_cause(text, cause):
    with pytest.raises(UsageError, match=r"initaudit\.toml: ") as raised:
        read(text)
    assert cause in str(raised.value)


def test_flags_win():
    settings = read(CLEAN, select="low-rank", ignore="oversized-qkv", fail_on="note")
    assert (settings.select, settings.fail_on) == ({"low-rank"}, Severity.NOTE)
    assert settings.ignore == {"nonzero-bias", "oversized-qkv"}


@pytest.mark.parametrize(
    ("glob", "path", "matches"),
    [
        ("old/*.pt", "old/a.pt", True),
        ("old/*.pt", "new/old/a.pt", False),
        ("./old/", "old/deep/a.pt", True),
        ("old\\*.pt", "old/a.pt", True),
        ("a.pt", "old/a.pt", True),
        ("/a.pt", "old/a.pt", False),
        ("**/a.pt", "a.pt", True),
        ("old", "older/a.pt", False),
    ],
)
def test_file_globs(glob, path, matches):
    override = f"[[overrides]]\nfiles = '{glob}'\nexact-rank = true"
    settings = read(f"[per-file-ignores]\n'{glob}' = 'low-rank'\n{override}", path)
    assert ("low-rank" in settings.ignore) == settings.hints.exact_rank == matches


def test_each_model_takes_the_nearest_file_that_has_our_table(folder):
    for name, text in {
        "pyproject.toml": '[tool.initaudit]\nactivation = "tanh"',
        "a/pyproject.toml": '[project]\ndependencies = ["initaudit"]',
        "b/pyproject.toml": '[tool.initaudit]\nactivation = "gelu"',
        "b/initaudit.toml": 'activation = "silu"',
        "c/pyproject.toml": "another tool's broken file",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)

    def activation(path, config=True):
        return Projects(config).nearest(Path(path)).settings(None, None, {}).hints.activation

    assert [activation(f"{sub}/deep/m.pt") for sub in "abc"] == ["tanh", "silu", "tanh"]
    assert activation(folder.parent / "outside.pt") == "tanh"
    assert activation("b/m.pt", config="b/pyproject.toml") == "gelu"
    assert activation("b/m.pt", config=False) is None
    with pytest.raises(UsageError, match=r"no \[tool.initaudit\] table"):
        Projects("a/pyproject.toml")


def test_settings_change_the_verdict(cli):
    assert cli("xavier.safetensors").status == 1
    for text in (
        'ignore = "scheme-mismatch"',
        '[per-layer-ignores]\nlayers = "*"',
        '[per-file-ignores]\n"xav*" = "scheme-mismatch"',
        'activation = "none"',
        '[layers.layers]\ngain = 1\nactivation = "none"',
    ):
        Path("initaudit.toml").write_text(text)
        assert cli("xavier.safetensors").status == 0, text
        assert cli("xavier.safetensors", "--isolated").status == 1


def test_auditing_a_file_imports_nothing_that_the_settings_name(cli, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("planted.py").write_text("open('ran', 'w').close()")
    Path("initaudit.toml").write_text('[[models]]\nmodel = "planted:f"\nweights = "he.safetensors"')
    assert cli("he.safetensors").status == 0
    assert "planted" not in sys.modules
    assert not Path("ran").exists()


def test_a_model_on_another_windows_drive(folder, monkeypatch):
    import ntpath

    monkeypatch.setattr("os.path.relpath", lambda *_: ntpath.relpath("D:/model.pt", "C:/project"))
    Path("initaudit.toml").write_text('per-file-ignores = {"nan.*" = ["non-finite"]}')
    assert "non-finite" not in [one.rule for one in initaudit.audit("nan.safetensors").findings]
