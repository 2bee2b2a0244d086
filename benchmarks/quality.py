"""Scores the verdicts on networks with known answers, beside the four textbook checks.

python -m benchmarks.quality [--update] [outcomes] [held_out] [faults]

It exits 1 if a network is misjudged that ``quality.txt`` does not list.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

from benchmarks import record
from tests.corpus import faults, networks
from tests.corpus.scoring import ORDINARY, ROUTES, failing, labels, traced

RECORD = Path(__file__).with_suffix(".txt")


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


def score_outcomes(name: str, misjudged: list[str]) -> str:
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
            wrong += [spec for spec in good if "error" in verdicts[spec]]
            misjudged += [f"{name} {route} {spec}" for spec in dict.fromkeys(wrong)]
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


def score_faults(misjudged: list[str]) -> str:
    cases = faults.CASES
    twins = [name for name, case in cases.items() if case.faulty]
    deliberate = [name for name in cases if name not in twins]
    scored = [name for name in twins if name not in faults.NEEDS_INTENT]
    rows = []
    for via in (route for route in ROUTES if route != "onnx"):  # export renames the tensors
        missed = [name for name in scored if not traced(cases[name], via)]
        flagged = [n for n, c in cases.items() if failing(c.build(fixed=True), c.example(), via)]
        misjudged += [f"faults {via} {name}" for name in missed]
        misjudged += [f"faults {via} {name} fixed" for name in flagged]
        passed = (len({*group} - {*flagged}) for group in (twins, deliberate))
        rows.append((via, len(scored) - len(missed), *passed))
    headers = (
        "Route",
        f"Traced, of {len(scored)}",
        f"Twins passed, of {len(twins)}",
        f"Deliberate passed, of {len(deliberate)}",
    )
    return tabulate(rows, headers, "github")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", default=["outcomes", "held_out", "faults"])
    parser.add_argument("--update", action="store_true", help="accept the verdicts")
    args, misjudged = parser.parse_args(), list[str]()
    for name in args.corpora:
        table = score_faults(misjudged) if name == "faults" else score_outcomes(name, misjudged)
        print(f"\n{name}\n\n{table}")
    return record.compare(RECORD, args.corpora, misjudged, args.update)


if __name__ == "__main__":
    sys.exit(main())
