import json
import os
import shutil
from pathlib import Path

import jsonschema
import pytest

from initaudit.cli import terminal
from initaudit.lint import engine
from initaudit.lint.registry import all_rules
from initaudit.report import MODULES
from tests.gate.support import HOSTILE, ROOT, mlp, save, with_nan
from tests.gate.test_reports import SCHEMA

JSON = "--output-format=json"
EXAMPLE = ROOT / "examples/mlp.onnx"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("he.safetensors", 0),
        ("xavier.safetensors", 1),
        ("he.safetensors xavier.safetensors", 1),
        ("xavier.safetensors --select low-rank,nonzero-bias", 0),
        ("xavier.safetensors --fail-on error", 0),
        ("nan.safetensors --fail-on error", 1),
        ("nan.safetensors missing.pt", 2),
        ("--version", 0),
        ("--help", 0),
    ],
)
def test_exit_status(cli, arguments, status):
    assert cli(*arguments.split()).status == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "name a model file"),
        ("he.safetensors --fixx", "--fix"),
        ("he.safetensors --activation rleu", "did you mean 'relu'?"),
        ("he.safetensors --scheme he_normal", "need --fix"),
        ("he.safetensors --fix --scheme he_nromal", "did you mean 'he_normal'?"),
        ("he.safetensors --device cpu", "needs --probe"),
        ("--model a:b --fix", "no PATH"),
        ("--declared-models", "needs a `models` entry"),
        (". --fix-output out.safetensors", "take one model, not 3"),
        ("he.safetensors --output-file nowhere/report", "its folder does not exist"),
        ("he.safetensors --output-file a --write-baseline a", "the same file"),
        ("he.safetensors --baseline missing.json", "missing.json: cannot be read"),
        ("he.safetensors --compare missing.pt", "missing.pt"),
        ("--explain lowrnk", "did you mean 'low-rank'?"),
    ],
)
def test_a_usage_error_is_one_line(cli, arguments, cause):
    status, out, err = cli(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_an_unset_variable_is_not_the_working_folder(cli):
    assert cli("", "--fix").status == 2
    assert not list(Path().glob("*.fixed.*"))


def test_every_rule_is_listed_and_explained(cli):
    assert [line.split()[0] for line in cli("--list-rules").out.splitlines()] == [*all_rules()]
    assert all_rules()["low-rank"].page in cli("--explain", "low_rank").out


def test_bad_input_does_not_stop_the_others(cli):
    Path("cut.safetensors").write_bytes(Path("he.safetensors").read_bytes()[:5000])
    ran = cli("cut.safetensors", "missing.pt", "nan.safetensors", "./nan.safetensors", JSON)
    document = json.loads(ran.out, parse_constant=pytest.fail)
    jsonschema.validate(document, SCHEMA)
    assert [model["path"] for model in document["models"]] == ["nan.safetensors"]
    assert {error["path"] for error in document["errors"]} == {"cut.safetensors", "missing.pt"}
    assert (ran.status, ran.err.count("\n")) == (2, 2)


def test_a_bug_is_a_sentence_and_status_2(cli, monkeypatch):
    monkeypatch.setattr(engine, "judge", lambda *arguments: 1 / 0)
    ran = cli("he.safetensors")
    assert (ran.status, ran.err.count("\n")) == (2, 1)
    assert "he.safetensors: internal error, ZeroDivisionError" in ran.err


def test_a_file_without_weights_is_an_error_only_where_it_is_named(cli):
    Path("data").mkdir()
    Path("data/tokens.bin").write_bytes(b"\1\2\3" * 99)
    assert cli("data/tokens.bin").status == 2
    assert cli("data/tokens.bin", "--skip-non-models").status == 0
    assert cli("data").status == 2
    shutil.copy("he.safetensors", "data")
    assert cli("data").status == 0


def test_excluded_files_are_audited_only_on_request(cli):
    Path("initaudit.toml").write_text('exclude = ["nan.*", "xavier.*"]')
    assert cli(".").status == cli("nan.safetensors", "--skip-non-models").status == 0
    assert cli("nan.safetensors").status == 1


@pytest.mark.parametrize(
    "option", ["--output-file", "--write-baseline", "--export-plan", "--fix-output"]
)
@pytest.mark.parametrize(
    "target", ["m/model.safetensors", "link", "m/config.json", "initaudit.toml", "he.safetensors"]
)
def test_no_output_replaces_an_input(cli, option, target):
    save("m/model.safetensors", mlp())
    Path("m/config.json").write_text('{"hidden_act": "relu"}')
    Path("initaudit.toml").write_text('fail-on = "error"')
    os.link("m/model.safetensors", "link")
    before = Path(target).read_bytes()
    assert cli("m/model.safetensors", "--compare", "he.safetensors", option, target).status == 2
    assert Path(target).read_bytes() == before


def test_a_model_that_a_glob_put_after_output_file_is_not_replaced(cli):
    before = Path("he.safetensors").read_bytes()
    assert cli("--output-file", "he.safetensors", "nan.safetensors").status == 2
    assert Path("he.safetensors").read_bytes() == before


@pytest.mark.parametrize("output_format", MODULES)
def test_a_report_file_holds_what_stdout_would(cli, output_format):
    name = HOSTILE[1] + HOSTILE[4]
    arguments = [save(f"{name}.safetensors", with_nan(name)), "--output-format", output_format]
    shown, written = cli(*arguments), cli(*arguments, "--output-file", "report")
    assert (shown.status, written.status, written.out) == (1, 1, "")
    assert Path("report").read_text() == shown.out
    assert "\x1b" not in shown.out


def test_color_follows_the_environment(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in cli("he.safetensors").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in cli("he.safetensors").out


def test_long_work_shows_progress_on_stderr(cli, monkeypatch):
    monkeypatch.setattr(terminal, "_LOG_PACE", 0)
    ran = cli("he.safetensors", "nan.safetensors", JSON)
    assert "[2/2] nan.safetensors: 100%" in ran.err
    assert len(ran.models) == 2


def test_fix_reports_on_the_copy_and_replaces_it_only_if_named(cli):
    shutil.copy(EXAMPLE, "m.onnx")
    ran = cli("m.onnx", "--fix", JSON)
    jsonschema.validate(json.loads(ran.out), SCHEMA)
    assert (ran.status, ran.models[0]["path"]) == (0, "m.fixed.onnx")
    assert ran.models[0]["fix"]["changes"]
    assert Path("m.onnx").read_bytes() == EXAMPLE.read_bytes()

    Path("m.fixed.onnx").write_text("precious")
    assert "--fix-output" in cli("m.onnx", "--fix").err
    assert Path("m.fixed.onnx").read_text() == "precious"
    assert cli("m.onnx", "--fix-output", "m.fixed.onnx").status == cli("m.fixed.onnx").status == 0


def test_fixing_a_healthy_model_copies_it(cli):
    assert "Nothing needed repair" in cli("he.safetensors", "--fix").out
    assert Path("he.fixed.safetensors").read_bytes() == Path("he.safetensors").read_bytes()


@pytest.mark.parametrize("options", [["--fix", "--dry-run"], ["--export-plan", "plan.py"]])
def test_a_plan_alone_writes_no_copy_and_still_fails(cli, options):
    ran = cli("xavier.safetensors", "--activation", "relu", *options)
    assert ran.status == 1
    assert "would change" in ran.out
    assert not list(Path().glob("*.fixed.*"))
    assert "plan.py" not in options or "def " in Path("plan.py").read_text()
