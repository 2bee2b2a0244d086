"""Small models and reports, made without torch."""

import os
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from initaudit.lint.findings import Finding, Severity, Skipped
from initaudit.lint.result import Detail, GuessSummary, LayerSummary, Result
from initaudit.lint.settings import Settings
from initaudit.report.outcome import Outcome

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "initaudit"]
HOSTILE = [
    "<script>alert(1)</script><img src=http://localhost:1/x>",
    "a\n::error::injected\r\n::stop-commands::x",
    "::error::first",
    "##[error]legacy",
    "\x1b[2J\x1b]0;title\x07\x9b1m",
    'x\'); raise SystemExit #"""\\',
    "`` | [link](http://localhost:1) @someone ``` **bold**",
    "]]>&amp;%0A,\x00\u202e\u2028\udcff{0}",
]


def environment(**more):
    """That of a user who has activated this virtual environment."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": loopback, **more}


def mlp(variance=2.0, depth=20, width=48, seed=0):
    """A ReLU network's weights: He by default, Xavier with a variance of 1."""
    random = np.random.default_rng(seed)
    return {
        f"layers.{i}.weight": random.normal(0, (variance / fan_in) ** 0.5, (out, fan_in)).astype(
            "f"
        )
        for i, (fan_in, out) in enumerate(pairwise([width] * depth + [10]))
    }


def with_nan(name="layers.1.weight", **options):
    weights = mlp(**options)
    weights.setdefault(name, weights["layers.1.weight"] * np.float32(1.01))[0, 0] = np.nan
    return weights


def save(path, weights):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, str(path))
    return Path(path)


def layer(name, signal=1.0, gradient=1.0, **fields):
    usual = LayerSummary(
        name, "linear", (64, 64), 64, 64, 0.0, 0.125, 0.177, "relu", "graph", "xavier_normal",
        "fresh", None, 31.5, signal, None, signal, gradient,
    )  # fmt: skip
    return usual._replace(**fields)


def outcome(layers, blamed=(), path="model.pt", severity=Severity.WARNING):
    """With one finding, if any tensor is blamed."""
    finding = Finding(
        "scheme-mismatch",
        severity,
        tuple(blamed),
        f"{', '.join(blamed[:2])} should be larger.",
        f"for name in {list(blamed)!r}:\n    seen.append(name)",
    )
    skipped = [Skipped("low-rank", f"{path} is too large")]
    details = dict.fromkeys(blamed, Detail((1, 5, 9, 4, 1), -0.4, 0.4, (2.0, 1.2, 0.1)))
    guesses = [GuessSummary("layers feed ReLU", "--activation", list(blamed))]
    found = ([finding] * bool(blamed), skipped, [path], Settings(), guesses)
    stream = [(one.signal, one.gradient) for one in layers]
    result = Result(path, "torch", "fresh", "graph", layers, stream, *found, details=details)
    return Outcome(result, path)


def deep_outcome(blocks=125):
    names = [
        f"blocks.{i}.{part}.weight" for i in range(blocks) for part in ("q", "o", "up", "down")
    ]
    layers = [layer(name, 0.95**i, 0.97 ** (len(names) - i)) for i, name in enumerate(names)]
    return outcome(layers, [names[len(names) // 2]])
