"""What one rule finds never depends on what another does."""

import json
import os
import random

import pytest
import torch

import initaudit
from initaudit.analysis.pipeline import analyse
from initaudit.lint.engine import judge
from initaudit.lint.findings import Severity, merge
from initaudit.lint.registry import all_rules
from initaudit.lint.settings import Settings
from initaudit.probe.live import read_module, read_state_dict
from tests.invariants import generated
from tests.probe.helpers import mlp

SEEDS = range(int(os.environ.get("SEEDS", "40")))


def facts_of(seed):
    module, batch, choose = generated.faulty(seed)
    traced = choose.random() < 0.5
    model = read_module(module, (batch,)) if traced else read_state_dict(module.state_dict())
    return analyse(model), choose


@pytest.mark.parametrize("seed", SEEDS)
def test_selecting_or_ignoring_changes_nothing_that_another_rule_finds(seed):
    facts, choose = facts_of(seed)
    everything = judge(facts, Settings()).findings
    for rule in {finding.rule for finding in everything}:
        alone = judge(facts, Settings(select=frozenset({rule}))).findings
        assert alone == [finding for finding in everything if finding.rule == rule]
    ignored = frozenset(choose.sample(sorted(all_rules()), len(all_rules()) // 2))
    rest = judge(facts, Settings(ignore=ignored)).findings
    assert rest == [finding for finding in everything if finding.rule not in ignored]


@pytest.mark.parametrize("seed", SEEDS)
def test_merging_keeps_the_worst_severity_in_any_order(seed):
    facts, choose = facts_of(seed)
    findings = judge(facts, Settings()).findings
    merged = merge(findings)
    for finding in findings:
        assert merged[0].severity >= finding.severity
    shuffled = merge(choose.sample(findings, len(findings)))
    assert {one[:3] for one in shuffled} == {one[:3] for one in merged}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_baseline_for_one_rule_hides_what_ignoring_it_does(seed, tmp_path):
    module, batch, choose = generated.faulty(seed)
    raw = judge(analyse(read_module(module, (batch,))), Settings()).findings
    failing = sorted({finding.rule for finding in raw if finding.severity}) or ["low-rank"]
    rule, known = choose.choice(failing), {}
    for finding in sorted(raw, key=lambda finding: finding.severity):
        if finding.rule == rule:
            known |= dict.fromkeys(finding.tensors or [""], str(finding.severity))
    file = tmp_path / "baseline.json"
    file.write_text(json.dumps({"version": 2, "accepted": {"Sequential": {rule: known}}}))
    baselined = initaudit.audit(module, (batch,), baseline=file)
    ignored = initaudit.audit(module, (batch,), ignore=rule)
    assert generated.verdict(baselined) == generated.verdict(ignored)


@pytest.mark.parametrize("seed", SEEDS)
def test_adding_a_fault_never_lowers_the_worst_severity(seed):
    (module, batch), choose = generated.network(seed), random.Random(-seed)
    # Two changes of scale may undo each other, and a constant erases what was there.
    first = generated.spoil(module, choose)
    added = {"low rank", "repeated", "nan"} - (
        {"low rank", "repeated"} if first == "nan" else set()
    )
    added = {"nan"} if first in ("constant", "shifted") else added
    before = generated.worst(initaudit.audit(module, (batch,)))
    generated.spoil(module, choose, added)
    assert generated.worst(initaudit.audit(module, (batch,))) >= before


@pytest.mark.parametrize("other", ["low rank", "repeated"])
@pytest.mark.parametrize("scale", [0.3, 4])
def test_a_pattern_hides_no_dead_or_exploding_signal(other, scale):
    module, batch = mlp(24, generated.WIDTH, bias=False), torch.randn(16, generated.WIDTH)
    with torch.no_grad():
        for layer in generated.hidden(module):
            generated.FAULTS[other](layer)
            layer.weight.mul_(6**0.5)  # from torch's default to He's
            layer.weight.mul_(scale)
    symptom = "vanishing-signal" if scale < 1 else "exploding-signal"
    for settings in ({}, {"ignore": ["low-rank", "repeated-units"]}, {"select": symptom}):
        assert generated.worst(initaudit.audit(module, (batch,), **settings)) is Severity.ERROR
