"""Trains small models in many ways, repairs each, and checks that none gets worse.

python -m benchmarks.harm [MODELS [SCHEME]]
"""

import contextlib
import io
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tabulate import tabulate

import initaudit
from tests.corpus import train, trained


def main(models: int = 380, scheme: str = "auto") -> int:
    counts = {route: Counter[str]() for route in ("live", "file")}
    for seed in range(models):
        name, model = trained.build(seed)
        before, fails = trained.accuracy(model), not initaudit.audit(model).ok
        for route, count in counts.items():
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
                fixed = trained.repaired(model, route, Path(folder), scheme)
            pairs = zip(model.parameters(), fixed.parameters(), strict=True)
            changed = not all(a.nan_to_num().equal(b.nan_to_num()) for a, b in pairs)
            learned, after = before > trained.CHANCE, trained.accuracy(fixed)
            count.update({"Above chance": learned, "Of those, fail the gate": learned and fails})
            count.update({"Changed": changed, "Changed, above chance": learned and changed})
            count["Worse"] += learned and after < before
            if learned and after < before:
                print(seed, name, route, f"{before:.3f} to {after:.3f}", file=sys.stderr)
    rows = [{"Route": route, "Models": models, **count} for route, count in counts.items()]
    print(tabulate(rows, "keys", "github"))
    return int(any(count["Worse"] for count in counts.values()))


if __name__ == "__main__":
    train.configure_torch()
    sys.exit(main(*map(int, sys.argv[1:2]), *sys.argv[2:]))
