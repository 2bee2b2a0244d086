"""How many layers get the torch module's fans and activation when read from its ONNX export.

Usage: python -m benchmarks.onnx_agreement [FOLDER]    (exports are kept in FOLDER, and reused)
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

from tabulate import tabulate

from tests.onnx_files.agreement import ARCHITECTURES, NARROW, WIDE, build, disagreements, export


def measure(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows, layers, wrong = [], 0, 0
    for architecture in ARCHITECTURES:
        row = [architecture.__name__]
        for dynamo, width in product((False, True), (NARROW, WIDE)):
            model, example = build(architecture, width)
            path = (
                folder / f"{architecture.__name__}-{width}-{'dynamo' if dynamo else 'legacy'}.onnx"
            )
            if not path.exists():
                export(model, example, path, dynamo=dynamo)
            count, found = disagreements(model, example, path)
            for name, expected, actual in found:
                print(f"{path.stem}: {name} is {expected}, read as {actual}", file=sys.stderr)
            row.append(f"{count - len(found)}/{count}")
            layers, wrong = layers + count, wrong + len(found)
        rows.append(row)
    print(tabulate(rows, ["", "legacy, narrow", "legacy, wide", "dynamo, narrow", "dynamo, wide"]))
    print(f"\n{layers - wrong} of {layers} layers agree ({1 - wrong / layers:.1%})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if sys.argv[1:] else scratch))
