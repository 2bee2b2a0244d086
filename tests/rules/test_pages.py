"""Every rule has a page whose faulty example raises it and whose healthy one does not."""

import re
import tomllib
import warnings

import pytest
import torch
from torch import nn

import initaudit
from initaudit.lint.findings import Severity
from initaudit.lint.registry import built_in_rules
from initaudit.lint.settings import Recipe, Settings
from initaudit.model.network import Shard
from initaudit.probe.live import read_module
from tests.helpers import check

RULES = built_in_rules()
SECTIONS = ["What it finds", "Why it matters", "Faulty", "Healthy", "Source"]


def fences(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


def build(page):
    torch.manual_seed(0)
    names = {"torch": torch, "nn": nn}
    exec(fences(page, "python")[0], names)
    return names


def monitored(module, optimizer):
    monitor = initaudit.Monitor(module, every=2, fail_on="error")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.mse_loss(module(torch.randn(32, 64)), torch.randn(32, 10)).backward()
            optimizer.step()
            monitor.step()
    return monitor.report()


def findings(rule, names):
    """Audit the example's ``model``, with whatever else the example defines around it."""
    module, example = names["model"], names.get("example")
    if not isinstance(module, nn.Module):
        return initaudit.audit(module).outcome.result.findings
    if "earlier" in names:
        return initaudit.audit(module, compare=names["earlier"]).outcome.result.findings
    if "optimizer" in names:
        return monitored(module, names["optimizer"]).outcome.result.findings
    model = read_module(module, None if example is None else (example,))
    for key, tensor in model.tensors.items():
        rows, *rest = tensor.shape or (1,)
        step = rows // names.get("ranks", 1)
        bounds = [
            ((start, start + step), *((0, n) for n in rest)) for start in range(0, rows, step)
        ]
        model.shards[key] = [Shard(rank, bound) for rank, bound in enumerate(bounds)]
    own = module.state_dict()
    model.diverged = [k for k, v in names.get("replica", {}).items() if not torch.equal(v, own[k])]
    tables = [
        tomllib.loads(text)["tool"]["initaudit"]["recipe"] for text in fences(rule.page, "toml")
    ]
    recipe = tuple(Recipe(glob, **entry) for table in tables for glob, entry in table.items())
    return check(model, Settings(recipe=recipe)).findings


@pytest.mark.parametrize("name", RULES)
def test_page_is_complete(name):
    assert re.findall(r"^## (.*)", RULES[name].page, re.M) == SECTIONS


@pytest.mark.parametrize("name", RULES)
def test_faulty_example_raises_the_rule_and_the_healthy_one_passes(name):
    rule = RULES[name]
    names = build(rule.page)
    assert name in {finding.rule for finding in findings(rule, names)}
    exec(fences(rule.page, "python")[1], names)
    assert not [
        f
        for f in findings(rule, names)
        if f.severity > Severity.NOTE or (f.rule == name and name != "forget-bias")
    ]


@pytest.mark.parametrize("name", sorted(set(RULES) - {"diverged-replicas"}))
def test_each_suggested_line_runs_and_the_finding_goes(name):
    rule = RULES[name]
    names = build(rule.page)
    before = [finding for finding in findings(rule, names) if finding.rule == name]
    if not before[0].suggestion:
        assert before[0].unfixable or before[0].severity is Severity.NOTE
        return
    for line in before[0].suggestion.splitlines():
        exec(line, names)
    left = [
        f
        for f in findings(rule, names)
        if f.rule == name and set(f.tensors) & set(before[0].tensors)
    ]
    assert not left


@pytest.mark.parametrize("name", RULES)
def test_one_cause_is_one_failing_finding(name):
    found = findings(RULES[name], build(RULES[name].page))
    assert {finding.rule for finding in found if finding.severity > Severity.NOTE} <= {name}
