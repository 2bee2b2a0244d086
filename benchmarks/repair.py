"""Repairs each network that fails to train, and trains it again.

python -m benchmarks.repair [SCHEME ...]

The control is the reference initialization of each architecture, with another seed. It shows how
often the protocol calls a sound network degraded.
"""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace

import torch
from tabulate import tabulate

import initaudit
from tests.corpus import networks, train
from tests.corpus.scoring import labels


def score(scheme: str) -> tuple[object, ...]:
    outcomes: Counter[str] = Counter()
    changed = total = 0
    for seed, row in enumerate((row for row in labels() if row["outcome"] == "fails"), 1):
        spec = networks.Spec.parse(row["spec"])
        net, before = networks.build(spec), networks.build(spec).state_dict()
        if scheme == "control":
            net = networks.build(replace(spec, init=row["reference"], seed=seed))
        else:
            initaudit.reinitialize(net, (networks.example_input(spec, 64),), scheme=scheme)
        changed += sum(not torch.equal(p, before[name]) for name, p in net.named_parameters())
        total += len(list(net.parameters()))
        reference = {name: float(row[f"reference_{name}"]) for name in train.LEARNING_RATES}
        outcome = train.outcome(net, spec.family, reference)
        outcomes[outcome] += 1
        if outcome != "trains":
            print(scheme, outcome, spec, file=sys.stderr, flush=True)
    return (
        scheme,
        outcomes["trains"],
        outcomes["degraded"],
        outcomes["fails"],
        f"{changed / total:.0%}",
    )


if __name__ == "__main__":
    train.configure_torch()
    rows = [score(scheme) for scheme in sys.argv[1:] or ("auto", "he_normal", "lsuv", "control")]
    print(tabulate(rows, ("Scheme", "Trains", "Degraded", "Fails", "Tensors changed"), "github"))
