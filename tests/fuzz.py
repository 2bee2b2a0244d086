"""A seeded mutation fuzzer for every parser: ``python -m tests.fuzz PARSER --seconds 600``.

Each case changes a valid file, then reads, audits, reports and rewrites it. Anything but success
or an ``InitauditError`` is a find. ``--case N`` runs one case again, and shows its traceback.
"""

import argparse
import itertools
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import initaudit
from initaudit import formats
from initaudit.errors import InitauditError
from initaudit.report import MODULES
from tests.formats.mutations import mutate

PARSERS = {
    "torch": ["channels_last.pt", "timm_style.pth.tar", "module.pt", "weight_norm.pt", "float8.pt"],
    "legacy": ["state_dict_legacy.pth", "module_legacy.pth"],
    "torchscript": ["torchscript_script.pt", "torchscript_trace.pt"],
    "safetensors": ["model.safetensors"],
    "sharded": ["sharded"],
    "distributed": ["distributed", "tiled"],
    "onnx": ["legacy.onnx", "legacy_functions.onnx", "dynamo_external.onnx"],
    "pt2": ["exported.pt2"],
}
CPU_SECONDS, MEMORY = 10, 4 << 30
CODE_EVENTS = {"pickle.find_class", "os.system", "os.exec", "subprocess.Popen", "socket.connect"}


def run_case(parser, case, seeds, scratch):
    """Return "refused" or "audited"; a find is raised."""
    rng = random.Random(f"{parser} {case}")
    form = rng.choice(PARSERS[parser])
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(seeds / form, scratch)
    files = sorted(path for path in scratch.rglob("*") if path.is_file())
    (file,) = rng.choices(files, [1 if f.suffix in (".distcp", ".data") else 5 for f in files])
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        file.write_bytes(mutate(file.name, file.read_bytes(), rng))
    try:
        formats.find_models([scratch])
        model = formats.read(scratch / form)
        with warnings.catch_warnings(action="error"):
            initaudit.audit(scratch / form).render(rng.choice(list(MODULES)))
        small = {name: tensor for name, tensor in model.tensors.items() if tensor.size < 1 << 20}
        if rng.random() < 0.3:
            formats.write_copy(model, small, formats.default_destination(model))
    except InitauditError:
        return "refused"
    return "audited"


def confine():
    """Make a hang, a large allocation or an attempt to run code raise."""
    import resource

    def forbid(event, _):
        if event in CODE_EVENTS:
            raise AssertionError(f"code was run: {event}")

    def time_out(*_):
        raise AssertionError("it hangs")

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, time_out)
    sys.addaudithook(forbid)


def fuzz(parser, seconds, first, seeds, scratch):
    outcomes, finds = Counter(), set()
    deadline = time.process_time() + seconds
    for case in itertools.count(first):
        if time.process_time() >= deadline:
            break
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            outcomes[run_case(parser, case, seeds, scratch)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            ours = [f for f in frames if {"initaudit", "rules"} & set(Path(f.filename).parts)]
            last = (ours or frames)[-1]
            place = f"{last.filename}:{last.lineno} {type(error).__name__}"
            if place not in finds:
                finds.add(place)
                print(f"{parser} --case {case}: {place}: {str(error)[:100]!a}", flush=True)
    print(f"{parser}: {outcomes.total()} cases, {dict(outcomes)}, {len(finds)} distinct finds")
    return bool(finds)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parser", choices=PARSERS)
    options.add_argument("--seconds", type=float, default=60, help="of CPU time")
    options.add_argument("--first", type=int, default=0, help="the case to start from")
    options.add_argument("--case", type=int)
    options.add_argument("--seeds", type=Path, help="a folder from tests.formats.seeds")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seeds, scratch = args.seeds or Path(folder, "seeds"), Path(folder, "case")
        if not args.seeds:  # in another process, since torch alone would pass the memory limit
            command = [sys.executable, "-m", "tests.formats.seeds", seeds, args.parser]
            subprocess.run(command, check=True)
        confine()
        if args.case is not None:
            return print(run_case(args.parser, args.case, seeds, scratch))
        return fuzz(args.parser, args.seconds, args.first, seeds, scratch)


if __name__ == "__main__":
    sys.exit(main())
