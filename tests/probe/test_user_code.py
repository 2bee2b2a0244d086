"""``--model`` and ``--input``."""

import sys

import pytest
import torch

from initaudit.errors import ModelCodeError, UsageError
from initaudit.probe import extras
from initaudit.probe.batch import prepare
from initaudit.probe.inputs import InputSpec, parse_inputs
from initaudit.probe.live import read_state_dict
from initaudit.probe.user_code import load
from initaudit.subject import Loaded, Subject
from tests.probe import zoo

CODE = """
from torch import nn

def build(device=None):
    return nn.Sequential(nn.Linear(4, 4, device=device), nn.ReLU(), nn.Linear(4, 2, device=device))

def on_meta():
    return build("meta")

def broken():
    import no_such_package

def number():
    return 3
"""


def build_model(code, weights=None):
    module = Loaded(Subject(code=code)).module
    return module, load(module, weights, code)[1] if weights else []


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "their_net.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("their_net", None)


def test_a_module_or_a_file_builds_the_same_weights_every_time():
    before = torch.get_rng_state()
    first, second = (build_model(code)[0] for code in ("their_net:build", "their_net.py:build"))
    assert torch.equal(first[0].weight, second[0].weight)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("their_net", UsageError, "is not MODULE:CALLABLE"),
        ("absent.net:build", UsageError, "no module 'absent.net'"),
        ("absent.py:build", UsageError, "no file 'absent.py'"),
        ("their_net:bild", UsageError, "has no 'bild'"),
        ("their_net:number", UsageError, "not a torch module"),
        ("their_net:broken", ModelCodeError, r"no_such_package.*their_net.py, line 11"),
    ],
)
def test_mistakes_are_named(code, error, message):
    with pytest.raises(error, match=message):
        build_model(code)


@pytest.mark.parametrize("prefix", ["", "module.", "model._orig_mod."])
@pytest.mark.parametrize("builder", ["build", "on_meta"])
def test_weights_load_under_any_prefix_and_mismatches_are_reported(prefix, builder):
    state = {"0.weight": torch.ones(4, 4), "2.weight": torch.ones(3, 4), "2.bias": torch.ones(2)}
    state = {prefix + key: value for key, value in (state | {"old": torch.ones(1)}).items()}
    module, notes = build_model(f"their_net:{builder}", read_state_dict(state))
    assert module[0].weight.sum() == 16
    assert notes == [
        "Not in the checkpoint, so left as built: 0.bias.",
        "Of another shape in the checkpoint, so left as built: 2.weight.",
        f"In the checkpoint but not in the model: {prefix}old.",
    ]


def test_a_foreign_checkpoint_is_an_error():
    with pytest.raises(UsageError, match="no tensor of"):
        build_model("their_net:build", read_state_dict({"other": torch.ones(4)}))


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"pip install 'initaudit\[probe\]'"):
        build_model("their_net:build")


def test_input_specs():
    assert parse_inputs([]) is None
    assert parse_inputs(["8X3, 4", "ids=8x128:long"]) == (
        InputSpec((8, 3, 4)),
        InputSpec((8, 128), "int64", "ids"),
    )


@pytest.mark.parametrize("specs", [["8x"], ["-1x3"], ["0x3"], ["8:string"], ["a=1", "a=2"], [""]])
def test_bad_input_specs(specs):
    with pytest.raises(UsageError, match="--input"):
        parse_inputs(specs)


def test_dummies_suit_the_model():
    module = zoo.build("llama")[0].bfloat16()
    batch = prepare(module, parse_inputs(["4x64", "attention_mask=4x64:int64", "extra=4x2x2"]))
    assert batch.args[0].dtype == torch.int64
    assert batch.args[0].max() == 49
    assert batch.kwargs["attention_mask"].all()
    assert batch.kwargs["extra"].dtype == torch.bfloat16
