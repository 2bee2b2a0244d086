"""A whole audit with the probe: its time and peak memory against a plain forward and backward pass.

Usage: python -m benchmarks.probe [--device DEVICE] [--repeats N]
Exits 1 if the probe takes over 2x the time or 1.5x the memory.
"""

import argparse
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from tabulate import tabulate

from initaudit import audit

MOST_TIME, MOST_MEMORY = 2.0, 1.5


def cnn(name):
    import torchvision

    return torchvision.models.get_model(name), torch.randn(8, 3, 224, 224)


def gpt2(dropout):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    tokens = {"vocab_size": 8192, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(n_layer=6, n_embd=384, n_head=6, use_cache=False, **tokens, **rates)
    return GPT2LMHeadModel(config), torch.randint(8192, (8, 128))


MODELS = {
    "ResNet-18": (cnn, "resnet18"),
    "MobileNetV2": (cnn, "mobilenet_v2"),
    "GPT-2, 6 x 384": (gpt2, 0.0),
    "GPT-2, 6 x 384, dropout": (gpt2, 0.1),
}


def build(name, device):
    torch.manual_seed(0)
    builder, argument = MODELS[name]
    model, x = builder(argument)
    return model.to(device), x.to(device)


def plain(model, x):
    output = model(x)
    logits = getattr(output, "logits", output).flatten(0, -2)
    labels = torch.zeros(len(logits), dtype=torch.long, device=x.device)
    torch.nn.functional.cross_entropy(logits, labels).backward()
    next(model.parameters()).grad.sum().item()  # waits for the device
    model.zero_grad()


def probed(model, x):
    audit(model, (x,), probe=True, device=x.device, config=False)


def times(name, device, repeats):
    """Medians of alternating runs, after one of each to warm up."""
    model, x = build(name, device)
    clock = time.process_time if x.is_cpu else time.perf_counter
    taken = {plain: [], probed: []}
    for _ in range(repeats + 1):
        for run, seconds in taken.items():
            start = clock()
            run(model, x)
            seconds.append(clock() - start)
    return [statistics.median(seconds[1:]) for seconds in taken.values()]


def peak_resident():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def memory(name, device, run):
    """The peak that one run adds to a process that holds the model, in MiB."""
    model, x = build(name, device)
    peak = torch.cuda.max_memory_allocated if x.is_cuda else peak_resident
    before = peak()
    run(model, x)
    return (peak() - before) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in MODELS:
            seconds = fresh.submit(times, name, args.device, args.repeats).result()
            peaks = [fresh.submit(memory, name, args.device, x).result() for x in (plain, probed)]
            rows.append([name, *seconds, seconds[1] / seconds[0], *peaks, peaks[1] / peaks[0]])
    headers = ["Model", "Plain s", "Probe s", "Ratio", "Plain MiB", "Probe MiB", "Ratio"]
    print(
        tabulate(rows, headers, "github", floatfmt=("", ".2f", ".2f", ".2f", ".0f", ".0f", ".2f"))
    )
    return int(any(row[3] > MOST_TIME or row[6] > MOST_MEMORY for row in rows))


if __name__ == "__main__":
    sys.exit(main())
