"""One model gets one verdict, in any form and under any spelling of its keys."""

import os

import pytest

import initaudit
from tests import forms
from tests.invariants import generated

SEEDS = range(int(os.environ.get("SEEDS", "30")))
PREFIXES = ("", "module.", "_orig_mod.", "model.", "net.body.")
#: Some of these mean something in other places, but not in a numbered row of like layers.
WORDS = ("fc", "layers.", "projection", "transform", "w", "heads.", "embed", "down", "q")


@pytest.mark.parametrize("seed", SEEDS)
def test_live_exported_and_onnx_agree(seed, tmp_path):
    module, batch, _ = generated.faulty(seed)
    live = initaudit.audit(module, (batch,))
    for path in forms.export(module, (batch,), tmp_path).values():
        assert generated.verdict(initaudit.audit(path)) == generated.verdict(live), path.name


@pytest.mark.parametrize("seed", SEEDS)
def test_key_order_and_prefixes_do_not_matter(seed):
    module, _, choose = generated.faulty(seed)
    weights = dict(module.state_dict())
    expected = generated.verdict(initaudit.audit(weights))
    for prefix in PREFIXES:
        shuffled = {prefix + key: weights[key] for key in choose.sample([*weights], len(weights))}
        assert generated.verdict(initaudit.audit(shuffled)) == expected, prefix


@pytest.mark.parametrize("seed", SEEDS)
def test_the_word_for_a_row_of_layers_does_not_matter(seed):
    module, _, _ = generated.faulty(seed, skips=False)
    layers = [*generated.hidden(module), module[-1]]

    def named(word):
        pairs = ((i, item) for i, layer in enumerate(layers) for item in layer.named_parameters())
        weights = {f"{word}{i}.{name}": values.detach() for i, (name, values) in pairs}
        return generated.verdict(initaudit.audit(weights, activation="relu"))

    assert {word: named(word) for word in WORDS} == dict.fromkeys(WORDS, named("layer"))
