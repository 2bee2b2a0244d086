"""A guess about the graph is shown and weighed, and an option or a setting settles it."""

from pathlib import Path

import numpy as np
import pytest

from tests.gate.support import mlp, save


def blocks(std):
    """Repeated blocks of two layers, which may or may not have a skip connection."""
    random = np.random.default_rng(0)
    keys = (f"blocks.{i}.fc{n}.weight" for i in range(16) for n in (1, 2))
    return {key: random.normal(0, std, (48, 48)).astype("f") for key in keys}


def finding(cli, *arguments):
    (model,) = cli(*arguments, "--output-format", "json").models
    return next((one for one in model["findings"] if one["severity"] != "note"), None)


def test_each_guess_is_shown_with_its_option(cli):
    (model,) = cli("he.safetensors", "--output-format", "json").models
    assert {guess["option"] for guess in model["guesses"]} == {"--activation", "--structure"}
    assert "--structure" in cli("he.safetensors").out
    settled = ("--activation", "relu", "--structure", "chain", "--output-format", "json")
    assert cli("he.safetensors", *settled).models[0]["guesses"] == []


@pytest.mark.parametrize("how", ["option", "setting"])
def test_structure_settles_a_plain_list(cli, how):
    save("small.safetensors", mlp(variance=0.02, depth=24))

    def found(structure):
        Path("initaudit.toml").write_text(f"structure = {structure!r}" * (how == "setting"))
        option = ("--structure", structure) * (how == "option")
        return finding(cli, "small.safetensors", "--activation", "relu", *option)

    guessed = finding(cli, "small.safetensors", "--activation", "relu")
    assert guessed["severity"] == "warning"
    assert "--structure" in guessed["message"]
    assert found("chain")["severity"] == "error"
    assert found("residual") is None


def test_a_finding_that_needs_guessed_skips_is_a_warning_and_is_not_repaired(cli):
    save("blocks.safetensors", blocks(0.4))
    arguments = ("blocks.safetensors", "--activation", "relu")
    assert finding(cli, *arguments, "--structure", "residual")["severity"] == "error"
    # As a chain these are too large as well, so the error stands.
    assert finding(cli, *arguments)["severity"] == "error"
    save("blocks.safetensors", blocks(0.23))
    assert finding(cli, *arguments, "--structure", "chain") is None
    assert finding(cli, *arguments, "--structure", "residual") is not None
    assert "This holds if repeated blocks" in finding(cli, *arguments)["message"]
    (fixed,) = cli(*arguments, "--fix", "--output-format", "json").models
    assert not fixed["fix"]["changes"]


def test_a_tensor_without_a_place_is_named(cli):
    save("odd.safetensors", mlp(depth=3) | {"other.weight": mlp(width=20)["layers.0.weight"]})
    assert "No earlier layer fits the input of" in cli("odd.safetensors").out


@pytest.mark.parametrize("how", ["option", "setting"])
@pytest.mark.parametrize(("key", "state"), [("fresh", "fresh"), ("pretrained", "trained")])
def test_the_state_can_be_declared(cli, how, key, state):
    Path("initaudit.toml").write_text(f'{key} = ["layers"]' * (how == "setting"))
    option = (f"--{key}", "layers") * (how == "option")
    assert cli("he.safetensors", *option, "--output-format", "json").models[0]["state"] == state
