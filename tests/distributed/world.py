"""One rank of a test world: runs every case, and writes what it saw as JSON.

Usage: python -m tests.distributed.world RANK SIZE FOLDER
"""

import copy
import json
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import initaudit
from initaudit.probe.distributed import channel, worker

CASES = {}
#: Neither two nor three ranks divide the width, and the head leaves a third rank without rows.
WIDTH, OUTPUTS = 65, 2
EXAMPLE = (torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(1)),)


def case(function):
    CASES[function.__name__] = function
    return function


def network(init=nn.init.kaiming_normal_, depth=4):
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(depth)] + [nn.Linear(WIDTH, OUTPUTS)]
    for layer in layers:
        init(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*[m for layer in layers for m in (layer, nn.ReLU())][:-1])


def faulty():
    """Too small throughout, with one layer of low rank, whose exact spectrum is needed."""
    model = network(nn.init.xavier_normal_, depth=20)
    model[2].weight.data = torch.randn(WIDTH, 4) @ torch.randn(4, WIDTH) / 16
    return model


def fsdp(model):
    return fully_shard(model, mesh=MESH)


def tensor_parallel(model):
    styles = [ColwiseParallel(use_local_output=False), RowwiseParallel()]
    plan = {str(2 * i): styles[i % 2] for i in range(len(model) // 2)}
    return parallelize_module(model, MESH, plan)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def failing(report):
    return [
        [f.rule, [name.removeprefix("module.") for name in f.tensors]]
        for f in report.findings
        if f.severity != "note"
    ]


def summary(report):
    figures = [x for layer in report.layers for x in (layer.std, layer.predicted_rms)]
    figures += [layer.effective_rank or 0 for layer in report.layers]
    return {"failing": failing(report), "figures": figures}


def whole(model):
    state = model.state_dict().values()
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in state]


def twins(wrap):
    plain, model = faulty(), wrap(faulty())
    with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("gathered")):
        seen = {"found": summary(initaudit.audit(model, EXAMPLE))}
        seen["repaired"] = initaudit.reinitialize(model, EXAMPLE).ok
    seen["twin"] = summary(initaudit.audit(plain, EXAMPLE))
    if wrap is ddp:  # whose keys, and so draws, differ
        seen["same_weights"] = initaudit.audit(model.module).ok
    else:
        initaudit.reinitialize(plain, EXAMPLE)
        seen["same_weights"] = all(map(torch.allclose, whole(model), whole(plain)))
    model(*EXAMPLE).sum().backward()  # the wrapper's hooks are still in place
    seen["sound"] = failing(initaudit.audit(wrap(network())))
    return seen


CASES |= {wrap.__name__: lambda wrap=wrap: twins(wrap) for wrap in (fsdp, tensor_parallel, ddp)}


def found_and_repaired(model):
    return [failing(initaudit.audit(model, EXAMPLE)), initaudit.reinitialize(model, EXAMPLE).ok]


def one_seed(model):
    local = model[2].weight.detach().to_local()
    values = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(5))
    local.copy_(values[: local.shape[0], : local.shape[1]] * (2 / WIDTH) ** 0.5)
    return found_and_repaired(model)


@case
def repeated_rows():
    return one_seed(fsdp(network()))


@case
def repeated_columns():
    return one_seed(tensor_parallel(network()))


@case
def unwritten():
    model = fsdp(network())
    if RANK == 1:
        model[2].weight.detach().to_local().zero_()
    return found_and_repaired(model)


@case
def fan_of_a_shard():
    model = tensor_parallel(network())
    torch.manual_seed(RANK)
    nn.init.kaiming_normal_(model[2].weight.detach().to_local())
    return found_and_repaired(model)


@case
def patience():
    return channel._timeout().total_seconds()


@case
def diverged():
    model = ddp(network())
    if RANK == SIZE - 1:
        model.module[2].weight.data[3, 3] += 1e-3
    return found_and_repaired(model)


@case
def after_a_forward_pass():
    model = fsdp(faulty())
    model(*EXAMPLE)
    return [failing(initaudit.audit(x)) for x in (model, model.state_dict(), faulty())]


@case
def unwrapped():
    return initaudit.audit(network()).ok if RANK == 0 else True


def error_of(model):
    try:
        initaudit.audit(model)
    except Exception as error:
        return str(error)


@case
def one_rank_raises():
    model = tensor_parallel(network())
    with mock.patch.object(worker, "take", None if RANK == 1 else worker.take):
        message = error_of(model)
    return [message, initaudit.audit(model).ok]


@case
def compared():
    model = fsdp(network())
    before = copy.deepcopy(model.state_dict())
    model[2].weight.detach().mul_(2)
    report = initaudit.audit(model, compare=before).to_dict()["comparison"]
    return [[x["name"], x["change"]] for x in report["tensors"] if x["change"] != "unchanged"]


@case
def only_the_first_rank_has_the_settings():
    return initaudit.audit(fsdp(network()), config=False if RANK == 0 else "absent.toml").ok


@case
def monitor():
    model = fsdp(network())
    plain = network()
    readings = []
    for one in (model, plain):
        watching = initaudit.Monitor(one, EXAMPLE)
        one(*EXAMPLE).square().mean().backward()
        readings.append(watching.step())
    return [
        [reading.weight_rank_at_least, reading.signal, list(reading.gradient)]
        for reading in readings
    ]


@case
def monitor_under_ddp():
    model = nn.parallel.DistributedDataParallel(network())
    watching = initaudit.Monitor(model, EXAMPLE)
    model(*EXAMPLE).square().mean().backward()
    with mock.patch.object(worker.Piece, "checksum") as checksum:
        return [len(watching.step().weight_rank), checksum.call_count]


@case
def one_rank_exits():
    model = fsdp(network())
    with mock.patch.object(worker, "take", (lambda *_: os._exit(0)) if RANK == 1 else worker.take):
        return error_of(model)


if __name__ == "__main__":
    RANK, SIZE, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    warnings.simplefilter("ignore")
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), SIZE, RANK)
    MESH = init_device_mesh("cpu", (SIZE,))
    results = {}
    for name, run in CASES.items():
        results[name] = run()
        (folder / f"{RANK}.json").write_text(json.dumps(results))
    # Stay, so that a rank which only ends because this one does would be seen to hang.
    while not all(
        "one_rank_exits" in (folder / f"{r}.json").read_text() for r in {0, SIZE - 1} - {1}
    ):
        time.sleep(0.05)
    os._exit(0)
