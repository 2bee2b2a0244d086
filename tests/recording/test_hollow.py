"""Models that are built without memory, and from a config."""

import json
import sys
from pathlib import Path

import pytest
from torch import nn

import initaudit
from benchmarks import stock_models
from initaudit.probe import configs
from initaudit.probe.recording.building import build_hollow
from tests.corpus import faults
from tests.invariants.generated import verdict
from tests.probe.helpers import chain

SMALL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 100}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2}
LARGE = SMALL | {"hidden_size": 16384, "intermediate_size": 1 << 16, "num_attention_heads": 128}


def config(settings, name="model"):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(settings, indent=2))
    return name


@pytest.mark.parametrize("name", stock_models.NAMES[::12])
def test_a_hollow_stock_model_has_the_real_ones_verdict_and_predictions(name):
    inputs = stock_models.build(name, 2)[1]

    def build():
        return stock_models.build(name, 2)[0]

    real, hollow = (initaudit.audit(x, inputs) for x in (build, build_hollow(build, name)))
    assert hollow.outcome.result.hollow
    assert verdict(hollow) == verdict(real)
    predicted = [[layer.predicted_rms for layer in report.layers] for report in (hollow, real)]
    assert predicted[0] == pytest.approx(predicted[1], rel=0.1)


@pytest.mark.parametrize("name", ["tied_embedding_with_unit_std", "qkv_fan_from_head_size"])
def test_a_hollow_model_has_its_fault(name):
    case = faults.CASES[name]
    hollow = initaudit.audit(build_hollow(case.build, name), (case.example(),))
    assert hollow.outcome.result.hollow
    assert verdict(hollow) == verdict(initaudit.audit(case.build(), (case.example(),))) != set()


def test_a_terabyte_needs_no_flag():
    def build():
        layer = nn.TransformerEncoderLayer(1 << 16, 512, 1 << 18, batch_first=True)
        return nn.Sequential(
            nn.Embedding(99, 1 << 16), nn.TransformerEncoder(layer, 5, None, False)
        )

    report = initaudit.audit(build)
    assert verdict(report) == {("cloned-layers", "warning")}
    assert "low-rank" in {x["rule"] for x in report.to_dict()["skipped"]}


def test_the_suggested_setting_mends_a_config(cli):
    ran = cli(config(LARGE | {"initializer_range": 0.2}), "--output-format=json")
    finding = ran.models[0]["findings"][0]
    assert (ran.status, finding["locations"][0]) == (1, {"path": "model/config.json", "line": 8})
    setting = json.loads(f"{{{finding['suggestion'].splitlines()[-1]}}}")
    assert cli(config(LARGE | setting, "mended")).status == 0
    assert cli("model", "--dry-run", "--export-plan=plan.py").status == 1
    assert "q_proj" in Path("plan.py").read_text()
    assert "--export-plan" in cli("model", "--fix").err


def test_a_diffusion_transformer_is_traced_from_its_config(cli):
    settings = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1}
    settings |= {"num_attention_heads": 48}
    assert "graph from a run, built without memory" in cli(config(settings)).out


def test_a_config_can_be_swept_and_probed(cli):
    assert "exponent" in cli(config(SMALL), "--sweep", "hidden_size=32,128", "--probe").out
    assert "no setting 'width'" in cli("model", "--sweep", "width=32,128").err


@pytest.mark.parametrize("kind", ["llama", "theirs"])
def test_remote_code_is_never_run(cli, kind):
    remote = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    config(SMALL | {"model_type": kind, "auto_map": remote, "architectures": ["Model"]})
    Path("model/code.py").write_text("open('ran', 'w')")
    assert cli("model").status == (0 if kind == "llama" else 2)
    assert not Path("ran").exists()
    assert not any(name.startswith("transformers_modules") for name in sys.modules)


def test_a_missing_library_gets_the_install_command(cli, monkeypatch):
    monkeypatch.setattr(configs, "find_spec", lambda _: None)
    assert "pip install transformers" in cli(config(SMALL)).err


@pytest.mark.parametrize(
    "scaled",
    [
        lambda w: w * 2**0.5 / w.norm(dim=1, keepdim=True),
        lambda w: nn.functional.normalize(w),
        lambda w: w / w.pow(2).sum().sqrt() * 128,
        lambda w: nn.init.eye_(w),
    ],
)
def test_an_init_through_a_reduction_raises_no_alarm(scaled):
    def build():
        model = chain(6, 1.0, 1 << 14)
        for layer in model[:-1:2]:
            layer.weight.data = scaled(layer.weight.data)
        return model

    assert initaudit.audit(build_hollow(build, "build")).ok
