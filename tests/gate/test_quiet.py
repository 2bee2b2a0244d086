"""What a reader is spared, and what is said in plain words."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import initaudit
from tests.probe import zoo
from tests.probe.helpers import Lambda, chain


@pytest.fixture
def gpt2(folder):
    save_file(
        {k: x.clone() for k, x in zoo.build("gpt2")[0].state_dict().items()}, "gpt2.safetensors"
    )
    return "gpt2.safetensors"


@pytest.mark.parametrize("form", ["text", "markdown", "html", "junit", "github"])
def test_an_excused_note_has_no_fix_unless_asked_for(cli, gpt2, form):
    quiet, verbose, gated = (
        cli(gpt2, "--output-format", form, *more).out
        for more in ([], ["--verbose"], ["--fail-on", "note"])
    )
    assert "nn.init" not in quiet
    assert form == "github" or len(re.findall("scheme-mismatch in .*--verbose", quiet)) == 1
    assert "nn.init" in verbose
    assert "nn.init" in gated


def test_programs_get_every_note_and_its_guess(cli, gpt2):
    (finding,) = json.loads(cli(gpt2, "--output-format", "json").out)["models"][0]["findings"]
    assert "relu (a guess)" in finding["message"]
    assert "a guess" not in initaudit.audit(gpt2, activation="relu").findings[0].message


def test_xavier_on_three_plain_layers_is_named_in_full():
    text = str(initaudit.audit(chain(4, 1.0)))
    assert "note scheme-mismatch in 0.weight, 2.weight, 4.weight" in text
    assert "kaiming_normal_" in text


def test_the_expected_std_is_that_of_the_scheme_that_was_accepted():
    model = nn.Sequential(nn.Conv2d(3, 64, 7, bias=False), nn.ReLU(), nn.Conv2d(64, 8, 1))
    nn.init.kaiming_normal_(model[0].weight, mode="fan_out")
    assert initaudit.audit(model).layers[0].expected_std == pytest.approx(
        (2 / 64 / 49) ** 0.5, 1e-3
    )


def test_a_partly_trained_model_is_described_plainly():
    text = str(initaudit.audit(chain(3, 1.4), pretrained="0", fresh="*"))
    assert "partly trained, live, graph from a run" in text
    assert re.search(r"\d+ or more", text)


@pytest.mark.parametrize("probe", [False, True])
def test_the_plot_of_a_residual_network_follows_its_stream(probe):
    def forward(m, x):
        x = m.stem(x)
        for block in m.blocks:
            x = x + block(x)
        return m.head(x)

    blocks = nn.ModuleList(chain(3, 0.1)[:-1] for _ in range(6))
    model = Lambda(forward, stem=chain(2, 1.0)[0], blocks=blocks, head=nn.Linear(48, 10))
    for block in blocks:
        del block[-1]
    stream = initaudit.audit(model, (torch.randn(64, 48),), probe).outcome.result.stream
    signals, gradients = zip(*stream[:-1], strict=True)
    assert signals == pytest.approx([1] * 13, rel=0.1)
    assert max(gradients) < 1.1 * min(gradients)
