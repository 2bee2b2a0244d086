"""Probes an ONNX file through onnxruntime: forward only, and without torch."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from initaudit.analysis.layers import State
from initaudit.analysis.pipeline import analyse
from initaudit.errors import ReadError, UsageError
from initaudit.formats import onnx as onnx_format
from initaudit.formats.onnx.reader import Parsed, parse
from initaudit.model import ops
from initaudit.model.dtypes import Array
from initaudit.model.graph import Graph, Node
from initaudit.model.measurements import Measured, Measurements, Observed, Origin
from initaudit.model.network import Model
from initaudit.probe.extras import require
from initaudit.probe.layout import LAYERS, Layout, is_activation, reads_as_logits
from initaudit.probe.measuring import Meter

#: Their values are those of their input, or come from no input at all.
UNMEASURED = (ops.Move, ops.Transpose, ops.Slice, ops.Index, ops.Input, ops.Stored, ops.Constant)
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def _providers(device: Any) -> tuple[str, list[Any]]:
    import onnxruntime

    has_cuda = _CUDA in onnxruntime.get_available_providers()
    name = str(device or ("cuda" if has_cuda else "cpu"))
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return name, [_CPU]
    if kind == "cuda" and has_cuda and (index or "0").isdecimal():
        return name, [(_CUDA, {"device_id": int(index or 0)}), _CPU]
    hint = ": install onnxruntime-gpu, or use --device cpu" if kind == "cuda" else ""
    raise UsageError(f"this onnxruntime cannot run on the device {name!r}{hint}")


def _operand(node: Node) -> int | None:
    """The input that a node's own measures are taken from, if any."""
    reads = is_activation(node) or isinstance(node.op, (*LAYERS, ops.Softmax))
    return node.inputs[0] if reads else None


def _watched(parsed: Parsed) -> dict[int, str]:
    """The nodes to measure, with the names of their values in the file."""
    graph = parsed.walk.graph
    operands = {*map(_operand, graph.nodes), *graph.outputs}
    watched: dict[int, str] = {}
    for name, value in parsed.walk.values.items():
        if value is None or value.node is None or value.integer or value.stored or not name:
            continue
        op = graph.nodes[value.node].op
        wanted = value.node in operands or not isinstance(op, UNMEASURED)
        if wanted and (value.dynamic or isinstance(op, ops.Embedding)):
            watched.setdefault(value.node, name)
    return watched


def _measure(graph: Graph, runs: list[dict[int, Array]], batch: int) -> dict[int, Measured]:
    """Each run gives every place another input, so the spread over runs is the signal."""
    meter, layout, varies = Meter(np), Layout(graph.nodes, batch), set[int]()
    # Single rows differ from run to run. A batch is only rotated, and says nothing new.
    distinct = runs if batch == 1 else runs[:1]
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.Input) or not varies.isdisjoint(node.inputs):
            varies.add(index)
        if (source := _operand(node)) is not None and source in runs[0]:
            before, first = np.concatenate(_alike(distinct, source)), layout.channels_first(source)
            if isinstance(node.op, ops.Function) and index in runs[0]:
                after = np.concatenate(_alike(distinct, index))
                meter.activation(index, node.op, before, after, first)
            elif isinstance(node.op, ops.Softmax) and node.op.size in (None, before.shape[-1]):
                meter.logits(index, before)
            elif isinstance(node.op, LAYERS) and not varies.issuperset(node.inputs):
                meter.representation(source, before, first)
        if index in runs[0]:
            meter.values(index, np.stack(_alike(distinct, index)))
            meter.signal(index, values := np.stack(_alike(runs, index)), len(values))
    return meter.finish()


def _alike(runs: list[dict[int, Array]], node: int) -> list[Array]:
    """A node's values in the runs where they have the same shape, which routing may change."""
    return [run[node] for run in runs if node in run and run[node].shape == runs[0][node].shape]


def _first_loss(logits: Array) -> float:
    """The cross-entropy, averaged over every possible label."""
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return float((np.log(np.exp(shifted).sum(-1)) - shifted.mean(-1)).mean())


def _origin(graph: Graph, values: dict[int, Array], output: int) -> Origin | None:
    """Follows what is not finite back from an output. Logits may be masked."""
    nan = bool(np.isnan(values[output]).any())

    def is_bad(node: int) -> bool:
        return bool((np.isnan if nan else np.isinf)(values[node]).any())

    if not is_bad(output):
        return None
    first, pending = output, [output]
    for node in pending:
        sources = [i for i in graph.nodes[node].inputs if i not in values or is_bad(i)]
        pending += [source for source in sources if source not in pending]
        first = min([first, *(source for source in sources if source in values)])
    op, _, module, _ = graph.nodes[first]
    masks = isinstance(op, (ops.Select, ops.Add)) and np.isfinite(values[output].max())
    name = op.name if isinstance(op, (ops.Function, ops.Opaque)) else type(op).__name__.lower()
    return None if masks else Origin("", name, module)


def _observed(graph: Graph, runs: list[dict[int, Array]]) -> Observed:
    outputs = [node for node in graph.outputs if node in runs[0]]
    origins = (_origin(graph, run, node) for run in runs for node in outputs if node in run)
    return Observed(next(filter(None, origins), None))


def _computed(graph: Graph) -> list[int]:
    """The nodes that stay the same when functions are inlined and weights un-shared."""
    given = (ops.Stored, ops.Constant)
    return [i for i, node in enumerate(graph.nodes) if not isinstance(node.op, given)]


def _fresh_folded(model: Model) -> set[int]:
    """The layers whose folded batch norm has seen no data, so that only a batch can stand in."""
    assert model.graph is not None
    nodes = model.graph.nodes
    products = ((i, x.op, x.inputs) for i, x in enumerate(nodes) if isinstance(x.op, ops.Product))
    folded = {index: nodes[inputs[1]].op for index, op, inputs in products if op.folded_norm}
    layers = analyse(model).layers if folded else ()
    trained = {ops.Stored(layer.name) for layer in layers if layer.state is State.TRAINED}
    return {index for index, weight in folded.items() if weight not in trained}


def probe_onnx(model: Model, example_inputs: Any = None, device: Any = None) -> Model:
    """The model with measurements, from a run on the values in ``model.tensors``."""
    for package in ("onnxruntime", "onnx"):
        require(package, f"probing {model.path}")
    from initaudit.probe.onnx_session import RunError, Runnable, describe, rows

    assert model.graph is not None
    used, providers = _providers(device)
    stored = onnx_format.read(model.path).tensors
    changed = {k: t for k, t in model.tensors.items() if t.identity != stored[k].identity}
    with tempfile.TemporaryDirectory(prefix="initaudit-") as folder:
        # In a copy, onnxruntime can reach no file that the reader has not checked.
        path = Path(folder, "model.onnx")
        onnx_format.write_copy(model, changed, path)
        runnable = Runnable(path, model.path)
        parsed = parse(path)
        graph, watched, failure = parsed.walk.graph, _watched(parsed), None
        graph_ids = dict(zip(_computed(graph), _computed(model.graph), strict=True))
        fresh = _fresh_folded(model)
        folded = {index for index, original in graph_ids.items() if original in fresh}
        for feeds in runnable.batches(example_inputs, model):
            try:
                runs = runnable.run(parsed, folded, watched, feeds, providers)
                break
            except RunError as error:
                failure = failure or f"on {describe(feeds[0])}: {error}"
        else:
            advice = "" if example_inputs is not None else "; give an example with --input"
            raise ReadError(f"{model.path} does not run in onnxruntime {failure}{advice}")
    notes = [*model.notes]
    if runnable.provider == _CPU and len(providers) > 1:
        if device:
            raise UsageError(f"onnxruntime could not start its CUDA provider on {used!r}")
        used = "cpu"
        notes.append("onnxruntime could not start its CUDA provider, so it ran on the CPU.")
    measured = _measure(graph, runs, rows(feeds[0]))
    logits = next((runs[0].get(i) for i in graph.outputs[:1] if reads_as_logits(graph, i)), None)
    nodes = {graph_ids[index]: found for index, found in measured.items() if index in graph_ids}
    loss = None if logits is None else _first_loss(logits)
    measurements = Measurements(nodes, used, backward=False, first_loss=loss)
    note = f"onnxruntime ran it forward only, on {describe(feeds[0])}: gradients are predicted."
    observed = _observed(graph, runs)
    return replace(model, measurements=measurements, observed=observed, notes=[*notes, note])
