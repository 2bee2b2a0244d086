"""The guilty line in each format, its edit, its comment, and the code that a plan becomes."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import initaudit
from initaudit.report import MODULES
from tests.probe.helpers import chain

CODE = """from torch import nn


def fill_(tensor, std):
    return tensor.data.normal_(0, std)


def build(width=48, depth=24, head=0):
    layers = [nn.Linear(width, width, bias=False) for _ in range(depth)]
    for layer in layers:
        {call}
    last = nn.Linear(width, 10, bias=False)
    nn.init.normal_(last.weight, std=width ** -(0.5 + head))
    return nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU())), last)
"""
FAULTY = "nn.init.normal_(layer.weight, std=0.02)"


@pytest.fixture
def audit(cli):
    def call(line, *options, model="net.py:build"):
        Path("net.py").write_text(CODE.replace("{call}", line))
        return cli("--model", model, *options)

    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    yield call
    sys.dont_write_bytecode = before


@pytest.mark.parametrize("name", MODULES)
def test_every_format_points_to_the_line(audit, name):
    wanted = {"json": '"line": 11', "sarif": '"startLine": 11', "github": "file=net.py,line=11,"}
    assert wanted.get(name, "net.py:11") in audit(FAULTY, "--output-format", name).out


def test_an_alert_keeps_its_fingerprint_when_its_line_moves(audit):
    runs = (audit(line, "--output-format=sarif").out for line in (FAULTY, f"\n        {FAULTY}"))
    first, second = (json.loads(run)["runs"][0]["results"][0] for run in runs)
    assert first["locations"] != second["locations"]
    assert first["partialFingerprints"] == second["partialFingerprints"]
    assert first["partialFingerprints"]["primaryLocationLineHash"]


@pytest.mark.parametrize(
    "line", [FAULTY, "layer.weight.data.uniform_(-1, 1)", "fill_(layer.weight, 1)"]
)
@pytest.mark.parametrize("size", ["width=24, depth=12", "width=200, depth=40"])
def test_the_edit_holds_at_another_size(audit, line, size):
    finding = audit(line, "--output-format=json").models[0]["findings"][0]
    assert finding["locations"][0] == {"path": "net.py", "line": 11}
    assert "draws 24 matrices" in finding["suggestion"]
    (edit,) = (x for x in finding["suggestion"].splitlines() if not x.startswith("#"))
    assert [audit(x, model=f"net.py:build({size})").status for x in (line, edit)] == [1, 0]


@pytest.mark.parametrize(
    ("comment", "status"),
    [
        ("# initaudit: ignore[scheme-mismatch, vanishing-signal]", 0),
        ("#initaudit:ignore[Scheme_Mismatch,vanishing-signal] as published", 0),
        ("# initaudit: ignore[low-rank]", 1),
        ("# initaudit: ignore[scheme-mismach]", 2),
    ],
)
def test_a_comment_silences_the_rules_that_it_names(audit, comment, status):
    assert audit(f"{FAULTY}  {comment}").status == status


def test_the_last_scaling_is_the_line_to_edit(audit):
    lines = "nn.init.kaiming_normal_(layer.weight)\n        layer.weight.data.mul_(0.1)"
    finding = audit(lines, "--output-format=json").models[0]["findings"][0]
    assert [location["line"] for location in finding["locations"]] == [12, 11]
    assert "line 12" in finding["suggestion"]


def test_a_source_line_stays_text(audit):
    assert "\x1b" not in audit(f"{FAULTY}  # \x1b[2J").out


@pytest.mark.parametrize("arguments", ["(open('x', 'w'))", "(width=2**6)", "(**{})", "(1)(2)", "("])
def test_arguments_are_never_evaluated(audit, arguments):
    assert audit(FAULTY, model=f"net.py:build{arguments}").status == 2
    assert not Path("x").exists()


@pytest.mark.parametrize(
    ("line", "head", "kind", "exponent"),
    [
        ("nn.init.kaiming_normal_(layer.weight)", 0, "standard", 0),
        ("nn.init.kaiming_normal_(layer.weight)", 0.5, "maximal update", 0),
        ("nn.init.normal_(layer.weight, std=0.2)", 0, "neither", 0.5),
    ],
)
def test_a_sweep_tells_the_parametrization(audit, line, head, kind, exponent):
    options = ("--sweep", "width=512,32,128", "--output-format=json")
    sweep = json.loads(audit(line, *options, model=f"net.py:build(depth=3, head={head})").out)[
        "sweep"
    ]
    assert (sweep["values"], sweep["parametrization"]) == ([32, 128, 512], kind)
    assert sweep["layers"][0]["exponent"] == pytest.approx(exponent, abs=0.02)


@pytest.mark.parametrize("name", ["text", "markdown", "html"])
def test_a_sweep_names_the_depth_at_which_a_finding_appears(audit, name):
    options = ("--sweep=depth=2,8,32", "--output-format", name, "--output-file=out")
    assert [audit("nn.init.xavier_normal_(layer.weight)", *options).status for _ in "ab"] == [1, 1]
    assert "first appears at depth=32" in Path("out").read_text()


def planned(model, **options):
    names = {}
    exec(initaudit.reinitialize(model, dry_run=True, **options).plan_source, names)
    return names["initialize"]


@pytest.mark.parametrize("scheme", ["auto", "he_uniform", "orthogonal"])
@pytest.mark.parametrize(("depth", "width"), [(12, 200), (40, 64)])
def test_a_plan_is_right_at_another_size(scheme, depth, width):
    model = planned(chain(24, 0.5), scheme=scheme)(chain(depth, 0.5, width))
    gains = [layer.weight.std().item() * width**0.5 for layer in model[:-1:2]]
    assert gains == pytest.approx([2**0.5] * (depth - 1), rel=0.05)


def test_a_plan_for_one_layer_of_many_refuses_another_model():
    def spoiled(depth, width=48):
        nn.init.constant_((model := chain(depth, 2**0.5, width))[4].weight, 1)
        return model

    initialize = planned(spoiled(6))
    assert initaudit.audit(initialize(spoiled(6))).ok
    for model in (spoiled(8), spoiled(6, 64)):
        with pytest.raises(ValueError, match="another size"):
            initialize(model)
        assert model[4].weight.equal(torch.ones_like(model[4].weight))
