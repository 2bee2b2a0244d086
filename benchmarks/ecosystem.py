"""Audits stock models, and shows how their findings differ from those in ``ecosystem.txt``.

python -m benchmarks.ecosystem [--update] [--every N] [NAME ...]

It exits 1 if a state, a warning or an error differs. Notes are only shown.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_model
from tabulate import tabulate

import initaudit
from benchmarks import record, stock_models

RECORD = Path(__file__).with_suffix(".txt")


def reports(name: str) -> Iterator[tuple[str, initaudit.Report]]:
    model, inputs = stock_models.build(name)
    yield "live", initaudit.audit(model, inputs)
    yield "probe", initaudit.audit(model, inputs, probe=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), Path(folder, "model.pt"))
        yield "state_dict", initaudit.audit(Path(folder, "model.pt"))
        save_model(model, f"{folder}/model.safetensors")
        yield "safetensors", initaudit.audit(Path(folder, "model.safetensors"))


def _without_notes(line: str) -> tuple[str, ...]:
    return tuple(word for word in line.split() if not word.startswith("note:"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=stock_models.NAMES)
    parser.add_argument("--update", action="store_true", help="accept the findings")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth model")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.names, lines = args.names[:: args.every], []
    passed: Counter[str] = Counter()
    ratios = []
    for name in args.names:
        for route, report in reports(name):
            passed[route] += report.ok
            found = sorted({f"{one.severity}:{one.rule}" for one in report.findings})
            lines.append(" ".join([name, route, report.to_dict()["state"], *found]))
            measured = [x for x in report.layers if x.measured_rms and x.predicted_rms is not None]
            ratios += [x.predicted_rms / x.measured_rms for x in measured]
    status = record.compare(RECORD, args.names, lines, args.update, _without_notes)
    print(tabulate(passed.items(), ("Route", f"Passed, of {len(args.names)}"), "github"))
    close = sum(0.5 <= ratio <= 2 for ratio in ratios)
    print(f"\nPredicted within 2x of measured: {close / len(ratios):.1%} of {len(ratios)} layers")
    return status


if __name__ == "__main__":
    sys.exit(main())
