"""Faults put into stock architectures: one finding, the right rule, and only the culprits."""

from fnmatch import fnmatch

import pytest
import torch

import initaudit
from tests.probe import zoo


@pytest.mark.parametrize(
    ("name", "glob", "fault", "rule"),
    [
        ("resnet", "layer*.bn1.bias", lambda p: p.fill_(-5), "nonzero-bias"),
        ("gpt2", "*c_attn.weight", lambda p: p.zero_(), "dead-heads"),
        ("gpt2", "*mlp.c_fc.weight", lambda p: p.normal_(std=3), "unscaled-residual"),
        ("gpt2", "*wte.weight", lambda p: p.zero_(), "blocked-gradient"),
        ("llama", "*down_proj.weight", lambda p: p.normal_(std=5), "unscaled-residual"),
        ("llama", "*norm.weight", lambda p: p.normal_(std=0.02), "norm-gain"),
    ],
)
def test_the_fault_is_traced_and_repaired(name, glob, fault, rule):
    torch.manual_seed(0)
    model, example = zoo.build(name)
    inputs = example if isinstance(example, dict) else (example,)
    culprits = {key for key, _ in model.named_parameters() if fnmatch(key, glob)}
    for key in sorted(culprits):
        fault(model.get_parameter(key).data)
    report = initaudit.audit(model, inputs)
    assert [(f.rule, set(f.tensors)) for f in report.findings if f.severity != "note"] == [
        (rule, culprits)
    ]
    assert initaudit.reinitialize(model, inputs).ok
