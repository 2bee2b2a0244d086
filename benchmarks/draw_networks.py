"""Draws architectures and initializations at random, and labels them by training.

python -m benchmarks.draw_networks SEED ARCHITECTURES > tests/corpus/held_out.csv
"""

from __future__ import annotations

import random
import sys

from tests.corpus import networks, train

ORDINARY = ("default", "xavier", "he", "lecun", "orthogonal", "normal=0.02")
FAULTS = [
    "normal=0.005",
    "normal=0.3",
    "normal=2",
    "uniform01",
    "constant=0.05",
    "he+scale=0.3",
    "he+scale=2",
    "he+scale=5",
    "he+bias=3",
    "he+biasconst=-2",
    "he+midscale=0",
    "he+midscale=1e-6",
    "he+midscale=1e4",
    "he+headscale=300",
    "he+rank=3",
]
DEPTHS = {"mlp": (4, 7, 10, 14, 18, 26, 36), "cnn": (4, 6, 8), "transformer": (1, 3, 4)}
WIDTHS = {"mlp": (48, 96), "cnn": (12, 16), "transformer": (48,)}


def main(seed: int, count: int) -> None:
    train.configure_torch()
    rng = random.Random(seed)
    print("spec,outcome,reference_sgd,reference_adam")
    for _ in range(count):
        family = rng.choices(list(DEPTHS), (7, 1, 1))[0]
        activation = rng.choice(list(networks.ACTIVATIONS))
        block = rng.choice([*networks.BLOCKS[family], *["plain"] * 3 * (family != "transformer")])
        depth, width = rng.choice(DEPTHS[family]), rng.choice(WIDTHS[family])
        name = f"{family}-{activation}-{block}-d{depth}-w{width}"
        best = (
            "lecun"
            if activation in ("tanh", "sigmoid", "selu") or family == "transformer"
            else "he"
        )
        best += "+depthscale" * (block == "res")
        reference = train.sweep(networks.build(f"{name}:{best}"), family)
        if max(reference.values()) < train.REFERENCE_FLOOR:
            continue
        extra = ["xavier+qk=8", "xavier+qk=30", "xavier+embed=30"] * 2 * (family == "transformer")
        extra += ["he+gamma=0", "he+gamma=10"] * (block.endswith("n") and block != "plain")
        for init in dict.fromkeys(rng.sample(ORDINARY, 3) + rng.sample(FAULTS + extra, 3)):
            outcome = train.outcome(networks.build(f"{name}:{init}"), family, reference)
            print(
                f"{name}:{init},{outcome},{reference['sgd']:.3f},{reference['adam']:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
