"""Times whole processes, and prints ratios from that one run.

python -m benchmarks.speed FOLDER [baselines] [experts] [scaling] [fix] [features] [builds]

FOLDER takes about 12 GB of inputs, which are made once. WeightWatcher is timed if installed.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

HERE = Path(__file__).resolve().parent
INITAUDIT = str(Path(sys.executable).with_name("initaudit"))
#: A command is repeated until it has had this many seconds, at most five times.
PATIENCE = 3
#: Seconds after which WeightWatcher is stopped.
LIMIT = 90
HOOK = """repos:
  - repo: local
    hooks:
      - {id: initaudit, name: initaudit, language: system, entry: '%s --skip-non-models'%s}
"""
#: Both start far too large, so that blame and repair have work to do.
NETS = """from functools import partial
from transformers import LlamaConfig, LlamaForCausalLM

def llama(width, depth):
    sizes = dict(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=depth)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.5))

small, large = partial(llama, 64, depth=2), partial(llama, 512, depth=24)
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: int


def _once(command: tuple[str, ...], limit: float) -> Cost:
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        said = errors.read().decode()
    if seconds < limit and (process.returncode not in (0, 1) or "Traceback" in said):
        sys.exit(f"{command} failed: {said}")
    return Cost(seconds, usage.ru_maxrss >> 10)


def cost(*command: str, limit: float = 3600) -> Cost:
    """That of the fastest run."""
    runs: list[Cost] = []
    while len(runs) < 5 and sum(run.seconds for run in runs) < PATIENCE:
        runs.append(_once(command, limit))
    return min(runs)


def python(code: str) -> Cost:
    return cost(sys.executable, "-c", code)


def baselines() -> str:
    def other(name: str, path: str, limit: float = 3600) -> float:
        return cost(sys.executable, f"{HERE}/speed_baselines.py", name, path, limit=limit).seconds

    rows = []
    names = "resnet50.pt gpt2.pt gpt2-pretrained bert-pretrained bert-pretrained.onnx llama-1.1b"
    for path in names.split():
        read, svd, watcher = other("read", path), other("svd", path), "not installed"
        if importlib.util.find_spec("weightwatcher"):
            seconds = other("weightwatcher", path, LIMIT)
            watcher = f"{seconds:.0f}" if seconds < LIMIT else f"over {LIMIT}"
        for flags in [[], ["--exact-rank"]][: 1 + (path == "gpt2.pt")]:
            own = cost(INITAUDIT, path, *flags)
            times = (f"{own.seconds:.2f}", own.mebibytes, f"{read:.2f}", f"{svd:.1f}", watcher)
            rows.append((" ".join([path, *flags]), *times, f"{svd / own.seconds:.1f}x"))
    tiny, imports = cost(INITAUDIT, "tiny.pt").seconds, python("import numpy, click").seconds
    headers = ("Input", "initaudit, s", "MiB", "Read, s", "SVD, s", "WeightWatcher, s", "Gain")
    table = tabulate(rows, headers, "github", disable_numparse=True)
    return f"{table}\n\ntiny.pt: {tiny:.2f} s, {tiny / imports:.1f}x importing numpy and click"


def experts() -> str:
    rows = []
    for path in (
        "18432-experts.safetensors",
        "18432-faulty.safetensors",
        "49968-experts.safetensors",
    ):
        own, loop = (
            cost(INITAUDIT, path),
            cost(sys.executable, f"{HERE}/speed_baselines.py", "std", path),
        )
        rows.append((path, *own, loop.seconds, f"{own.seconds / loop.seconds:.2f}x"))
    return tabulate(rows, ("Input", "Seconds", "MiB", "Loop, s", "Over the loop"), "github", ".1f")


def scaling() -> str:
    rows = []
    for small, large in (
        ("20-files", "200-files"),
        ("5000-tensors.safetensors", "50000-tensors.safetensors"),
        ("200mb-tensor.safetensors", "2gb-tensor.safetensors"),
        ("10000-nodes.onnx", "100000-nodes.onnx"),
    ):
        tenth, whole = cost(INITAUDIT, small), cost(INITAUDIT, large)
        rows.append((large, *whole, *(f"{b / a:.1f}x" for a, b in zip(tenth, whole, strict=True))))
    headers = ("Input", "Seconds", "MiB", "Time, over a tenth of it", "Memory, over a tenth")
    return tabulate(rows, headers, "github", ".1f")


def fix() -> str:
    source, target = "2gb-xavier/model.safetensors", Path("2gb-xavier/copy.safetensors")
    audit = cost(INITAUDIT, source)
    copies, repairs = [], []
    for _ in range(3):
        copies.append(_once(("cp", source, str(target)), 3600))
        target.unlink()
        repairs.append(_once((INITAUDIT, source, "--fix", "--fix-output", str(target)), 3600))
        target.unlink()
    copy, repair = min(copies).seconds, min(repairs)
    return (
        f"Audit {audit.seconds:.2f} s, copy {copy:.2f} s, --fix {repair.seconds:.2f} s in "
        f"{repair.mebibytes} MiB: {repair.seconds / (audit.seconds + copy):.2f}x their sum"
    )


def _through_hook(path: str, flags: str, more: str = "") -> Cost:
    Path("hook.yaml").write_text(HOOK % (f"{INITAUDIT} {flags}", more))
    file = next(iter(Path(path).glob("*.distcp")), path)
    return cost(sys.executable, "-m", "pre_commit", "run", "-c", "hook.yaml", "--files", str(file))


def _features(size: str) -> list[tuple[str, list[float | None]]]:
    """By feature: seconds through the command, the API and the hook."""
    files = "model.pt legacy.pth module.pt script.pt model.safetensors model.pt2 model.onnx"
    features = [(name, "", ")") for name in [*files.split(), "distributed"]]
    for form in ("json", "sarif", "github", "markdown", "junit", "html"):
        details = f", details={form == 'html'}"
        features.append(("model.pt", f"--output-format {form}", f"{details}).render({form!r})"))
    features += [
        ("model.pt", "--exact-rank", ", exact_rank=True)"),
        ("model.pt", "--compare legacy.pth", ", compare='legacy.pth')"),
        ("module.pt", "--fix --fix-output fixed.pt", ""),
        ("model.onnx", "--fix --fix-output fixed.onnx", ""),
        ("model.onnx", "--probe", ", probe=True)"),
        ("model.pt2", "--probe", ", probe=True)"),
    ]
    rows = []
    with chdir(size):
        subprocess.run(["git", "init", "-q"], check=True)
        for path, flags, call in features:
            api = python(f"import initaudit; initaudit.audit({path!r}{call}") if call else None
            costs = cost(INITAUDIT, path, *flags.split()), api, _through_hook(path, flags)
            name = f"{path} {flags.partition(' --fix-output')[0]}"
            rows.append((name, [one and one.seconds for one in costs]))
    return rows


def features() -> str:
    """Each time is over that of the command on ``model.pt`` of the same size."""
    small, large = _features("small"), _features("large")
    units = [rows[0][1][0] or 1.0 for rows in (small, large)]
    rows = [
        (name, *(t and t / unit for ts, unit in zip((a, b), units, strict=True) for t in ts))
        for (name, a), (_, b) in zip(small, large, strict=True)
    ]
    ways = [f"{size} {way}" for size in ("Small", "Large") for way in ("command", "API", "hook")]
    table = tabulate(rows, ("Feature", *ways), "github", ".1f")
    return f"{table}\n\n1.0 is {units[0]:.2f} s for the small model, {units[1]:.2f} s for the large"


def builds() -> str:
    """Each time is over that of a process which builds the model, and runs it once."""
    Path("nets.py").write_text(NETS)
    subprocess.run(["git", "init", "-q"], check=True)
    rows = []
    for name in ("small", "large"):
        Path("declared.toml").write_text(f'models = ["nets:{name}"]')
        api, code = f"import initaudit, nets; initaudit.%s(nets.{name}%s)", f"--model=nets:{name}"
        plain = python(f"import nets, torch; nets.{name}()(torch.ones(2, 16).long())")
        hook = "--declared-models --config declared.toml", ", pass_filenames: false"
        costs = (
            cost(INITAUDIT, code),
            python(api % ("audit", "")),
            _through_hook("nets.py", *hook),
            cost(INITAUDIT, code, "--dry-run"),
            python(api % ("reinitialize", "()")),
            cost(INITAUDIT, code, "--sweep", "depth=2,4,8"),
        )
        rows.append((name, plain.seconds, *(one.seconds / plain.seconds for one in costs)))
    headers = (
        "Model",
        "Plain, s",
        "Command",
        "API",
        "Hook",
        "--dry-run",
        "reinitialize",
        "--sweep",
    )
    return tabulate(rows, headers, "github", ".1f")


SECTIONS = {x.__name__: x for x in (baselines, experts, scaling, fix, features, builds)}

if __name__ == "__main__":
    subprocess.run([sys.executable, f"{HERE}/speed_inputs.py", sys.argv[1]], check=True)
    os.chdir(sys.argv[1])
    for name in sys.argv[2:] or SECTIONS:
        print(f"\n{name}\n\n{SECTIONS[name]()}", flush=True)
