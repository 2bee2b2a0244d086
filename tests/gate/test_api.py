import shutil
import sys
from pathlib import Path

import pytest
import torch

import initaudit
from examples.mlp import he, xavier
from initaudit.testing import assert_well_initialized
from tests.gate.support import ROOT

pytestmark = pytest.mark.usefixtures("folder")
INPUTS = (torch.ones(8, 48).cumsum(1).cumsum(0).sin(),)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_code(folder):
    """A module of the user's, which prints as it builds its models."""
    shutil.copy(ROOT / "examples/mlp.py", "own_code.py")
    with Path("own_code.py").open("a") as file:
        file.write("\nprint('chatter')\ndef leaves():\n    raise SystemExit(0)\n")
    yield
    sys.modules.pop("own_code", None)


def test_the_report_is_the_commands(cli):
    report = initaudit.audit("xavier.safetensors")
    assert [report.to_dict()] == cli("xavier.safetensors", "--output-format=json").models
    assert f"{report}\n" == cli("xavier.safetensors").out
    assert (report.ok, bool(report)) == (False, False)
    assert ("scheme-mismatch", "warning") in [finding[:2] for finding in report.findings]


def test_a_module_its_state_dict_and_its_file_agree():
    for build, healthy in ((he, True), (xavier, False)):
        model = build()
        torch.save(model.state_dict(), "model.pt")
        for form in (model, model.state_dict(), "model.pt", Path("model.pt")):
            assert initaudit.audit(form).ok == healthy


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: initaudit.audit(3), "expected a path"),
        (lambda: initaudit.audit("missing.pt"), "missing.pt"),
        (lambda: initaudit.audit("he.safetensors", failon_="x"), "unknown severity"),
        (lambda: initaudit.audit("he.safetensors", recipy={}), "did you mean 'recipe'"),
        (lambda: initaudit.audit("he.safetensors", probe=True), "--model"),
        (lambda: initaudit.reinitialize("he.safetensors"), "needs a torch module"),
    ],
)
def test_a_wrong_call_names_the_cause(call, cause):
    with pytest.raises(initaudit.InitauditError, match=cause):
        call()


def test_the_assertion_fails_with_the_report():
    assert assert_well_initialized(he(), INPUTS).ok
    with pytest.raises(AssertionError, match=r"(?s)scheme-mismatch.*To fix"):
        assert_well_initialized(xavier(), INPUTS)


@pytest.mark.parametrize("scheme", ["auto", "he_normal", "lsuv"])
def test_reinitialize_keeps_the_signal_and_a_dry_run_changes_nothing(scheme):
    model = xavier()
    before = model(*INPUTS)
    planned = initaudit.reinitialize(model, INPUTS, scheme, dry_run=True)
    assert planned.changes
    assert not planned.ok
    assert torch.equal(model(*INPUTS), before)
    assert initaudit.reinitialize(model, INPUTS, scheme).ok
    assert model(*INPUTS).std() > 100 * before.std()


@pytest.mark.usefixtures("own_code")
def test_declared_models_have_their_own_settings_and_keep_stdout_clean(cli):
    Path("initaudit.toml").write_text("""
models = [
    {model = "own_code:he", input = "8x48", probe = true},
    {model = "own_code:xavier", input = "8x48", ignore = "scheme-mismatch"},
    {model = "own_code:leaves"},
]""")
    ran = cli("--declared-models", "--output-format=json")
    assert [(model["path"], model["ok"], bool(model["device"])) for model in ran.models] == [
        ("own_code:he", True, True),
        ("own_code:xavier", True, False),
    ]
    assert ran.status == 2
    assert "chatter" in ran.err


@pytest.mark.usefixtures("own_code")
def test_code_gives_the_graph_for_repairing_a_file_with_other_keys(cli):
    weights = xavier().state_dict()
    torch.save({f"module.{key}": value for key, value in weights.items()}, "model.pt")
    assert cli("model.pt", "--model", "own_code:he", "--input", "8x48").status == 1
    assert cli("model.pt", "--model", "own_code:he", "--input", "8x48", "--fix").status == 0
    repaired = torch.load("model.fixed.pt")["module.layers.3.weight"]
    assert repaired.std() == pytest.approx((2 / 48) ** 0.5, rel=0.15)


@pytest.mark.usefixtures("own_code")
def test_annotations_point_to_the_models_source_which_no_report_replaces(cli):
    assert " file=own_code.py," in cli("--model", "own_code:xavier", "--output-format=github").out
    assert cli("--model", "own_code:he", "--output-file", "own_code.py").status == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: he().to("meta"), "layers.0.weight is on the meta device"),
        (lambda: {"model": he().state_dict(), "epoch": 0}, "pass the entry with the weights"),
        (torch.nn.ReLU, "holds no floating-point torch tensors"),
    ],
)
def test_a_model_with_nothing_to_judge_does_not_pass(make, message):
    with pytest.raises(initaudit.InitauditError, match=message):
        initaudit.audit(make())


@pytest.mark.usefixtures("own_code")
def test_a_repair_lists_only_what_the_copy_holds(cli):
    weights = xavier().state_dict()
    del weights["head.weight"]
    torch.save(weights, "model.pt")
    options = "--model=own_code:he", "--fix", "--scheme=he_normal", "--output-format=json"
    changes = cli("model.pt", *options).models[0]["fix"]["changes"]
    assert [change["tensor"] for change in changes] == list(weights)
