"""The probe: a measured forward and backward pass, on the best device that has room for it."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from initaudit.errors import ModelCodeError, UsageError
from initaudit.model.graph import Graph, Node
from initaudit.model.measurements import Measured, Measurements
from initaudit.probe.batch import Batch
from initaudit.probe.layout import reads_as_logits
from initaudit.probe.running import Specimen, traced_run
from initaudit.probe.sandbox import RunOptions
from initaudit.probe.tensors import to_numpy
from initaudit.probe.watcher import Watcher

#: A signal below this many rounding steps of the values that carry it may be rounding alone.
ROUNDING_STEPS = 8
#: The most weights that are copied to float64 (2 GiB) to resolve such a signal.
PRECISE_WEIGHTS = 1 << 28

Fields = dict[int, dict[str, Any]]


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


def _cross_entropy(logits: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    rows = logits.flatten(0, -2)
    labels = torch.randint(rows.shape[1], rows.shape[:1], generator=random, device="cpu")
    wide = rows if rows.itemsize > 2 else rows.float()
    return torch.nn.functional.cross_entropy(wide, labels.to(rows.device))


def _projection(output: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """On noise, scaled to send back a gradient about as large as logits get."""
    noise = torch.randn(output.shape, generator=random, device="cpu").to(output.device)
    return (output * noise).sum() * (math.sqrt(output.shape[-1]) / output.numel())


def _loss(graph: Graph, outputs: list[torch.Tensor]) -> tuple[Any, torch.Tensor | None]:
    """What to differentiate, and the cross-entropy on random labels if the model gives logits."""
    random = torch.Generator().manual_seed(0)
    pairs = zip(outputs, graph.outputs, strict=True)
    floats = [(x, node) for x, node in pairs if x.is_floating_point() and x.numel()]
    heads = [x for x, node in floats if reads_as_logits(graph, node)]
    if floats and not floats[0][0].ndim:  # the model computes a loss of its own
        return floats[0][0], _cross_entropy(heads[0].detach(), random) if heads else None
    if heads and heads[0] is outputs[0]:  # beside logits, hidden states are for information
        entropies = [_cross_entropy(logits, random) for logits in heads]
        return sum(entropies), entropies[0]
    return sum(_projection(x, random) if x.ndim else x for x, _ in floats), None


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

    def measure(self) -> tuple[Graph, Measurements]:
        with self._run(RunOptions(self._device, gradients=True), quiet=False) as (watcher, outputs):
            graph = watcher.finish(outputs)
            for output in outputs:
                watcher.measure(output)
            watcher.attach_hooks()
            loss, entropy = _loss(graph, outputs)
            backward = isinstance(loss, torch.Tensor) and loss.requires_grad
            if backward:
                loss.backward(inputs=watcher.gradient_targets or None)
            fields = watcher.meter.fields(to_numpy)
            device = str(outputs[0].device if outputs else self._device)
            run = Measurements({}, device, backward, None if entropy is None else entropy.item())
        del outputs, loss, entropy
        if watcher.noisy:
            self._remeasure_signal(graph, fields, None)
        self._resolve(graph, fields, watcher.resolution)
        for node in watcher.fixed:
            fields[node]["signal"] = 0.0
        run.nodes.update({node: Measured(**f) for node, f in fields.items() if "rms" in f})
        return graph, run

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


def probe(
    specimen: Specimen, batch: Batch, wanted: str | torch.device | None, notes: list[str]
) -> tuple[Graph, Measurements]:
    """Run the module; ``notes`` is told of every concession."""
    device, full = choose_device(wanted, specimen), batch
    while True:
        try:
            graph, measurements = _Passes(specimen, batch, device).measure()
            break
        except MemoryError:
            if batch.size >= 4:  # batch norm and the signal need two rows
                batch = batch.halved()
            elif wanted is None and device is not None and device.type != "cpu":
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
    if not measurements.backward:
        notes.append("The outputs have no gradient, so only the forward pass was measured.")
    return graph, measurements
