"""The monitor's share of training time at its default interval.

Usage: python -m benchmarks.monitor [--device DEVICE] [--intervals N]
Exits 1 if it is 2% or more. The cost is the time in the monitor's calls, plus whatever a watched
step takes beyond the median step: two whole runs differ by more than that from noise alone.
"""

import argparse
import gc
import statistics
import sys
import time

import torch
from tabulate import tabulate
from torch import nn

from initaudit import Monitor
from initaudit.training.monitor import DEFAULT_INTERVAL

MOST_SHARE = 0.02
CLASSES = 10


def mlp():
    layers = [m for _ in range(6) for m in (nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(256, CLASSES)), (128, 256)


def cnn():
    blocks = [
        nn.Sequential(nn.Conv2d(width, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for width in (3, 32, 32, 32)
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)
    return nn.Sequential(*blocks, *head), (16, 3, 16, 16)


def transformer():
    blocks = [nn.TransformerEncoderLayer(96, 4, 256, batch_first=True) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 96, CLASSES)), (16, 16, 96)


def measure(build, device, intervals):
    torch.manual_seed(0)
    model, shape = build()
    model.to(device)
    clock = time.process_time if device == "cpu" else time.perf_counter
    optimizer = torch.optim.AdamW(model.parameters())
    start = clock()
    monitor = Monitor(model, (torch.randn(shape, device=device),))
    audit, plain, watched, own = clock() - start, [], [], 0.0
    gc.collect()  # else the one collection that importing torch makes due lands in some step
    for _ in range(intervals * DEFAULT_INTERVAL):
        x = torch.randn(shape, device=device)
        start = clock()
        loss = nn.functional.cross_entropy(model(x), x.flatten(1)[:, :CLASSES].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        middle = clock()
        reading = monitor.step()
        if monitor.steps > 1:  # the first step is a warm-up, and read only once per run
            (watched if reading else plain).append(middle - start)
            own += clock() - middle
    usual = statistics.median(plain)
    cost = own + sum(max(seconds - usual, 0) for seconds in watched)
    return [build.__name__, audit, 1e3 * usual, 1e3 * cost / intervals, cost / sum(plain)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--intervals", type=int, default=4)
    args = parser.parse_args()
    rows = [measure(build, args.device, args.intervals) for build in (mlp, cnn, transformer)]
    headers = ["Model", "Audit s", "Step ms", "Monitor ms per interval", "Share"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".2f", ".1f", ".0f", ".2%")))
    return int(any(row[-1] >= MOST_SHARE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
