"""The probe: a measured forward and backward pass, on the best device that has room for it."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from initaudit.errors import ModelCodeError, UsageError
from initaudit.model.graph import Graph, Node
from initaudit.model.measurements import Measured, Measurements
from initaudit.probe.batch import Batch
from initaudit.probe.losses import loss_of
from initaudit.probe.running import Glance, Specimen, glance, traced_run
from initaudit.probe.sandbox import RunOptions
from initaudit.probe.tensors import to_numpy
from initaudit.probe.watcher import Watcher

#: A signal below this many rounding steps of the values that carry it may be rounding alone.
ROUNDING_STEPS = 8
#: The most weights that are copied to float64 (2 GiB) to resolve such a signal.
PRECISE_WEIGHTS = 1 << 28

Fields = dict[int, dict[str, Any]]


class Probed(NamedTuple):
    """A run, and how to repeat it."""

    glance: Glance
    measurements: Measurements | None
    batch: Batch
    options: RunOptions


def choose_device(wanted: str | torch.device | None, specimen: Specimen) -> torch.device | None:
    """The device to run on; None leaves a model that is on accelerators where it is."""
    if wanted is None:
        if any(not tensor.is_cpu for tensor in specimen.weights.values()):
            return None
        found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        wanted = next((name for name in found if found[name]), "cpu")
    try:
        probed = torch.zeros(1, device=wanted)
        probed.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"device {str(wanted)!r} cannot be used: {cause}") from error
    return probed.device


def _places(nodes: Sequence[Node]) -> list[tuple[Any, ...]]:
    """A key for each node that holds across runs, even if routing differs somewhere."""
    seen: Counter[tuple[Any, ...]] = Counter()
    places = []
    for node in nodes:
        seen[node.module, type(node.op)] += 1
        places.append((node.module, type(node.op), seen[node.module, type(node.op)]))
    return places


class _Passes:
    def __init__(self, specimen: Specimen, batch: Batch, device: torch.device | None) -> None:
        self._specimen = specimen
        self._batch = batch
        self._device = device
        self._watcher = partial(Watcher, batch=batch, on_device=device != torch.device("cpu"))

    def _run(self, options: RunOptions, *, quiet: bool) -> Any:
        return traced_run(self._specimen, self._batch, options, partial(self._watcher, quiet=quiet))

    def measure(self, gradients: bool = True) -> tuple[Glance, Measurements]:
        options = RunOptions(self._device, gradients=gradients)
        with self._run(options, quiet=False) as (watcher, outputs):
            seen = glance(self._specimen, self._batch, watcher, outputs)
            graph = seen.graph
            for output in outputs:
                watcher.measure(output)
            watcher.attach_hooks()
            loss, entropy = loss_of(graph, outputs, watcher.loss)
            backward = isinstance(loss, torch.Tensor) and loss.requires_grad
            if backward:
                loss.backward(inputs=watcher.gradient_targets or watcher.leaves)
            fields = watcher.meter.fields(to_numpy)
            sizes = watcher.gradient_sizes(fields)
            seen = seen._replace(
                finite=seen.finite and all(map(math.isfinite, sizes)),
                no_gradient=gradients and not any(sizes),
            )
            device = str(outputs[0].device if outputs else self._device)
            run = Measurements({}, device, backward, None if entropy is None else entropy.item())
        del outputs, loss, entropy
        watcher.loss = None
        if watcher.noisy:
            self._remeasure_signal(graph, fields, None)
        self._resolve(graph, fields, watcher.resolution)
        for node in watcher.fixed:
            fields[node]["signal"] = 0.0
        run.nodes.update({node: Measured(**f) for node, f in fields.items() if "rms" in f})
        return seen, run

    def _remeasure_signal(self, graph: Graph, fields: Fields, dtype: torch.dtype | None) -> None:
        with self._run(RunOptions(self._device, dtype), quiet=True) as (watcher, outputs):
            for output in outputs:
                watcher.measure(output)
            quiet = watcher.meter.fields(to_numpy)
        nodes = {place: node for node, place in enumerate(_places(graph.nodes))}
        places = _places(watcher.builder.nodes)
        for found in fields.values():
            found.update(rank=None, rank_limit=None)
        for node, found in quiet.items():
            if nodes.get(places[node]) in fields:
                taken = {key: found.get(key) for key in ("signal", "rank", "rank_limit")}
                fields[nodes[places[node]]].update(taken)

    def _resolve(self, graph: Graph, fields: Fields, resolution: float) -> None:
        """Where rounding may have swallowed the signal, measure it in float64, or not at all."""
        signals = [found for found in fields.values() if found.get("signal") is not None]
        lost = [
            x for x in signals if x["signal"] < ROUNDING_STEPS * resolution * x["rms"] < math.inf
        ]
        if not lost or resolution <= torch.finfo(torch.float64).eps:
            return
        for found in lost:
            found.update(signal=None, rank=None, rank_limit=None)
        if sum(tensor.numel() for tensor in self._specimen.weights.values()) <= PRECISE_WEIGHTS:
            with suppress(ModelCodeError, MemoryError):  # not every model or device has float64
                self._remeasure_signal(graph, fields, torch.float64)


def measure(specimen: Specimen, batch: Batch) -> Probed:
    """The forward pass alone, where the model is."""
    home = next((tensor.device for tensor in specimen.weights.values()), None)
    device = home if home and home.type == "cpu" else None
    return Probed(*_Passes(specimen, batch, device).measure(gradients=False), batch, RunOptions())


def probe(
    specimen: Specimen, batch: Batch, wanted: str | torch.device | None, notes: list[str]
) -> Probed:
    """Run the module; ``notes`` is told of every concession."""
    device, full = choose_device(wanted, specimen), batch
    while True:
        is_our_choice = wanted is None and device is not None and device.type != "cpu"
        try:
            seen, measurements = _Passes(specimen, batch, device).measure()
            break
        except ModelCodeError as error:
            # The model may make CPU tensors as it runs, or use a type that the device lacks.
            if not is_our_choice:
                raise
            notes.append(f"On {device}, {error}. It ran on the CPU instead.")
            device, batch = torch.device("cpu"), full
        except MemoryError:
            if batch.size >= 4:  # batch norm and the signal need two rows
                batch = batch.halved()
            elif is_our_choice:
                notes.append(f"The model does not fit on {device}, so it ran on the CPU.")
                device, batch = torch.device("cpu"), full
            else:
                raise UsageError(
                    f"{specimen.name} runs out of memory even on input {batch}; "
                    "give a smaller input, or another --device"
                ) from None
    if batch.size < full.size:
        notes.append(f"Out of memory on a batch of {full.size}; it was cut to {batch.size}.")
    if batch.size < 2:
        notes.append("A batch of one cannot show how much of the output depends on the input.")
    return Probed(seen, measurements, batch, RunOptions(device, gradients=True))
