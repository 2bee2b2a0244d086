"""How often the tests of a draw raise a false alarm, and how soon they see real training.

python -m benchmarks.state [DRAWS]
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter

import torch
from tabulate import tabulate
from torch import nn

import initaudit
from initaudit.analysis.alignment import alignment
from initaudit.analysis.evidence import is_default_bias, sharp_edge
from initaudit.analysis.pipeline import analyse
from initaudit.probe.live import read_state_dict
from initaudit.statistics.distribution import SIGMAS, Distribution
from tests.corpus import networks, train

INITS = (
    lambda weight: weight,
    nn.init.kaiming_normal_,
    nn.init.xavier_uniform_,
    lambda weight: nn.init.trunc_normal_(weight, std=0.02, a=-0.04, b=0.04),
)
ARCHITECTURES = """mlp-relu-plain-d3-w64 mlp-tanh-plain-d6-w128 mlp-gelu-resln-d8-w64
    mlp-relu-bn-d4-w96 cnn-relu-resbn-d4-w16 cnn-relu-plain-d3-w32 transformer-gelu-pre-d2-w64"""
OPTIMISERS = (("sgd", 0.02), ("adam", 1e-3))


def false_alarms(draws: int) -> dict[str, tuple[int, int]]:
    """By test, its alarms and its trials, on pairs of fresh layers of random shapes and types."""
    torch.manual_seed(0)
    alarms, trials = Counter[str](), Counter[str]()
    for index in range(draws):
        a, b, c = (2 ** (4 + 5 * torch.rand(3))).int().tolist()
        pair = nn.Sequential(nn.Linear(a, b), nn.ReLU(), nn.Linear(b, c))
        for layer in pair[::2]:
            INITS[index % len(INITS)](layer.weight)
        facts = analyse(read_state_dict((pair.bfloat16() if index % 3 else pair).state_dict()))
        results = [("Neighbours line up", alignment(facts.layers, facts.placement) > SIGMAS)]
        for x in facts.layers:
            results.append(("Independent values", x.distribution is not Distribution.RANDOM))
            results.append(("Sharp edge", sharp_edge(x) is False))
            results.append(("Default bias", not is_default_bias(facts.stats[x.biases[0]], x)))
        results.append(("All: the model is not called fresh", facts.state != "fresh"))
        trials.update(test for test, _ in results)
        alarms.update(test for test, alarm in results if alarm)
    return {test: (alarms[test], trials[test]) for test in trials}


def after_training(steps: int) -> Counter[str]:
    """The states of healthy networks after so many steps, and how many then fail the gate."""
    found = Counter[str]()
    grid = itertools.product(ARCHITECTURES.split(), ("default", "he", "normal=0.05"), OPTIMISERS)
    for architecture, init, (optimiser, rate) in grid:
        spec = networks.Spec.parse(f"{architecture}:{init}")
        net, inputs = networks.build(spec), (networks.example_input(spec),)
        passed = initaudit.audit(net, inputs).ok
        train.train(net, spec.family, optimiser, rate, steps)
        report = initaudit.audit(net, inputs)
        found[report.to_dict()["state"]] += 1
        found["newly failing"] += passed and not report.ok
        if passed and not report.ok:
            print(spec, optimiser, steps, report.findings[0][:3], file=sys.stderr)
    return found


if __name__ == "__main__":
    train.configure_torch()
    rates = false_alarms(int(sys.argv[1]) if sys.argv[1:] else 20_000)
    print(
        tabulate(
            [(test, *pair) for test, pair in rates.items()], ("Test", "Alarms", "Of"), "github"
        )
    )
    columns = ("fresh", "unknown", "mixed", "trained", "newly failing")
    counts = {steps: after_training(steps) for steps in (1, 4, 20, 200)}
    rows = [(steps, *(found[column] for column in columns)) for steps, found in counts.items()]
    print(f"\n{tabulate(rows, ('Steps', *columns), 'github')}")
