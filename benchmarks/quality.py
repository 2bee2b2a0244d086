"""Scores the verdicts on networks with known answers, beside the four textbook checks.

python -m benchmarks.quality [outcomes] [held_out] [faults]
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import nn

from tests.corpus import faults, networks
from tests.corpus.scoring import ORDINARY, ROUTES, failing, labels, traced


def textbook(spec: str) -> set[str]:
    """He within 20% before a ReLU, zero biases, QKV under 1.5/sqrt(d), rank over a third."""
    net = networks.build(spec)

    def gain(layer: nn.Module) -> float:
        return layer.weight.std().item() * math.sqrt(layer.weight[0].numel())

    def low_rank(layer: nn.Module) -> bool:
        values = torch.linalg.svdvals(layer.weight.detach().double().flatten(1))
        return not torch.special.entr(values / values.sum()).sum().exp() >= len(values) / 3

    flags = [layer.bias.any() or low_rank(layer) for layer in networks.weighted_layers(net)]
    for module in net.modules():
        if isinstance(module, networks.Attention):
            flags += [gain(layer) > 1.5 for layer in (module.query, module.key, module.value)]
        if isinstance(module, nn.Sequential):
            chain = [part for part in module if not isinstance(part, networks.NORMS)]
            for layer, after in zip(chain, chain[1:], strict=False):  # noqa: RUF007
                if isinstance(layer, networks.Weighted) and isinstance(
                    after, nn.ReLU | nn.LeakyReLU
                ):
                    flags.append(abs(gain(layer) / math.sqrt(2) - 1) > 0.2)
    return {"warning"} if any(flags) else set()


def _route(via: str) -> Callable[[str], set[str]]:
    def severities(spec: str) -> set[str]:
        found = failing(networks.build(spec), networks.example_input(spec), via)
        return {finding["severity"] for finding in found}

    return severities


def score_outcomes(name: str) -> str:
    groups = {
        outcome: [row["spec"] for row in labels(name) if row["outcome"] == outcome]
        for outcome in ("fails", "trains")
    }
    bad, good = groups.values()
    ordinary = [spec for spec in good if ORDINARY.fullmatch(spec)]
    rows = []
    for route, judge in {**{via: _route(via) for via in ROUTES}, "textbook": textbook}.items():
        verdicts = {spec: judge(spec) for spec in bad + good}
        wrong = [s for s in bad if not verdicts[s]] + [s for s in ordinary if verdicts[s]]
        if route != "textbook":
            print(
                route,
                "misjudges:",
                *wrong + [s for s in good if "error" in verdicts[s]],
                file=sys.stderr,
            )
        rows.append(
            (
                route,
                sum(bool(verdicts[spec]) for spec in bad),
                sum("error" in verdicts[spec] for spec in bad),
                sum("error" in verdicts[spec] for spec in good),
                sum(bool(verdicts[spec]) for spec in ordinary),
                sum(bool(verdicts[spec]) for spec in good),
            )
        )
    headers = (
        "Route",
        f"Stopped, of {len(bad)} failing",
        "As errors",
        f"Errors, of {len(good)} healthy",
        f"Flagged, of {len(ordinary)} ordinary",
        f"Flagged, of all {len(good)}",
    )
    return tabulate(rows, headers, "github")


def score_faults() -> str:
    cases = faults.CASES
    scored = [
        case for name, case in cases.items() if case.faulty and name not in faults.NEEDS_INTENT
    ]
    twins, deliberate = ([c for c in cases.values() if c.faulty == kind] for kind in (True, False))
    rows = [
        (
            via,
            sum(traced(case, via) for case in scored),
            *(
                sum(not failing(c.build(fixed=True), c.example(), via) for c in group)
                for group in (twins, deliberate)
            ),
        )
        for via in ROUTES
        if via != "onnx"  # export renames the tensors
    ]
    headers = (
        "Route",
        f"Traced, of {len(scored)}",
        f"Twins passed, of {len(twins)}",
        f"Deliberate passed, of {len(deliberate)}",
    )
    return tabulate(rows, headers, "github")


if __name__ == "__main__":
    for corpus in sys.argv[1:] or ("outcomes", "held_out", "faults"):
        print(f"\n{corpus}\n\n{score_faults() if corpus == 'faults' else score_outcomes(corpus)}")
