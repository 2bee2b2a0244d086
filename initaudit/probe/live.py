"""Read a module or a state dict that lives in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from initaudit.errors import ModelCodeError, UsageError
from initaudit.formats.weights import INTEGER, Unread, is_weight, set_codes_aside, stand_in_for
from initaudit.model.network import Model, Module
from initaudit.model.tensor import Tensor
from initaudit.probe import passes
from initaudit.probe.batch import Batch, find_tensors, guess_inputs, prepare
from initaudit.probe.distributed.pieces import Piece
from initaudit.probe.examination import examine
from initaudit.probe.input_scale import is_raw, standardized
from initaudit.probe.kernels import KERNEL
from initaudit.probe.modules import config_of, module_tree, unsaved_tensors
from initaudit.probe.offloaded import offloaded_tensors
from initaudit.probe.recording import stand_ins
from initaudit.probe.recording.hollow import HollowRun
from initaudit.probe.running import Specimen, trace
from initaudit.probe.sandbox import RunOptions
from initaudit.probe.tensors import ComplexTensor, floats_in, is_sharded, view, why_unreadable

Device = str | torch.device | None


class Mode(NamedTuple):
    """How to run a module."""

    probe: bool = False
    device: Device = None
    #: Without the probe, measure the forward pass.
    measure: bool = False
    #: False where the weights are dummies, so that only the graph counts.
    real: bool = True


def _add_tensors(
    model: Model, state: Mapping[str, Any], offloaded: Mapping[int, Tensor], *, knows_training: bool
) -> None:
    for key, item in state.items():
        if id(item) in offloaded:
            model.tensors[key] = offloaded[id(item)]
            continue
        if not isinstance(item, torch.Tensor):
            inside = find_tensors([item])
            if any(tensor.is_quantized for tensor in inside):
                model.unread[key] = "quantized"
            model.hold(key, (part for tensor in inside for part in floats_in(tensor)))
            continue
        is_parameter = isinstance(item, nn.Parameter)
        if not (item.is_floating_point() or item.is_complex() or item.is_quantized or is_parameter):
            if is_weight(key, Unread(INTEGER, item.ndim)):
                model.unread[key] = INTEGER
        elif (
            knows_training and is_parameter and why_unreadable(item) == "complex" and item.ndim > 1
        ):
            model.tensors[key] = ComplexTensor(item, item.requires_grad)
            model.hold(f"{key}.parts", floats_in(item))
        elif reason := why_unreadable(item) or stand_in_for(key, tuple(item.shape)):
            model.unread[key] = reason
            model.hold(key, floats_in(item))
        else:
            known = knows_training or is_parameter
            wrap = Piece.of if is_sharded(item) else view
            model.tensors[key] = wrap(item, item.requires_grad if known else None)
    set_codes_aside(model)


def read_state_dict(state: Mapping[str, Any]) -> Model:
    model = Model("<state dict>", "live", {})
    _add_tensors(model, state, {}, knows_training=False)
    for path, entry in getattr(state, "_metadata", {}).items():
        model.modules[path] = Module("", {"version": entry.get("version")})
    return model


def _first_run(model: Model, specimen: Specimen, batch: Batch, mode: Mode) -> passes.Probed:
    if mode.probe:
        return passes.probe(specimen, batch, mode.device, model.notes)
    try:
        seen = None if mode.measure else trace(specimen, batch)
        # Nothing can be predicted through a kernel, so there the signal has to be measured.
        if seen is None or (mode.real and any(node.op == KERNEL for node in seen.graph.nodes)):
            return passes.measure(specimen, batch)
    except MemoryError as error:
        raise UsageError(f"{specimen.name} ran {error}; a smaller one traces as well") from None
    return passes.Probed(seen, None, batch, RunOptions())


def run(model: Model, specimen: Specimen, batch: Batch, mode: Mode) -> None:
    """Give the model the graph of a run on this batch, and all else that the run shows."""
    seen, model.measurements, batch, options = _first_run(model, specimen, batch, mode)
    model.graph = seen.graph
    model.record = model.record and model.record._replace(read=frozenset(seen.read))
    if not mode.real:
        return
    if not batch.dummy and is_raw(seen.entry, specimen.module):
        again = _first_run(model, specimen, standardized(batch), mode)
        if not is_raw(again.glance.entry, specimen.module):  # else the model's own code makes it so
            model.graph, model.measurements = again.glance.graph, again.measurements
            observed = examine(specimen, again.batch, again.options, again.glance)
            model.observed, model.bounds = (
                observed._replace(raw_input=seen.entry),
                model.bounds | seen.read,
            )
            return
    model.observed = examine(specimen, batch, options, seen)
    if not model.observed.non_finite:
        model.bounds = model.bounds | seen.read
    elif batch.dummy:
        # A model may take a root or a logarithm of its input, which then has to be positive.
        positive = batch.map(lambda x: x.sigmoid() if x.is_floating_point() else x)
        run(model, specimen, positive._replace(dummy=False), mode)


def _run_on_guess(model: Model, specimen: Specimen, mode: Mode) -> None:
    failures, probe = [], mode.probe
    for specs in guess_inputs(specimen.module, probe=probe):
        batch = prepare(specimen.module, specs)
        try:
            run(model, specimen, batch, mode)
        except ModelCodeError as error:
            failures.append(error)
        else:
            model.notes.append(f"No example input was given; {batch} fits the first layer.")
            return
    advice = "give example_inputs, or --input"
    if probe and failures:
        raise ModelCodeError(f"{failures[0]}. That input was a guess: {advice}") from failures[0]
    if probe:
        raise UsageError(f"the input of {specimen.name} cannot be guessed: {advice}")
    runs = failures and not isinstance(failures[0].__cause__, NotImplementedError)  # has a forward
    tried = f" On a guess, {failures[0]}." if runs else ""
    model.notes.append(
        f"No input could be guessed, so the module tree stands in for the graph; {advice}.{tried}"
    )


def _run_on(model: Model, specimen: Specimen, example_inputs: Any, mode: Mode) -> None:
    if example_inputs is None:
        _run_on_guess(model, specimen, mode)
    else:
        run(model, specimen, prepare(specimen.module, example_inputs), mode)


def _trace_on_dummies(model: Model, specimen: Specimen, example_inputs: Any) -> None:
    """The dummy weights have the full shapes, which code written for one shard may not take."""
    try:
        _run_on(model, specimen, example_inputs, Mode(real=False))
    except ModelCodeError as error:
        model.notes.append(f"On dummy weights, {error}; the module tree stands in for the graph.")


def read_module(
    module: nn.Module,
    example_inputs: Any = None,
    probe: bool = False,
    device: Device = None,
    replacements: Mapping[str, Tensor] | None = None,
    measure: bool = False,
    alone: bool = True,
    loss: Callable[[Any], Any] | None = None,
) -> Model:
    """A module's tensors, tree and traced graph. The module is left exactly as it was.

    ``replacements`` stand in for the tensors of the same keys, in the run and in the result.
    ``alone`` is False where other ranks read the same model, and have to find the same tensors.
    """
    tree = module_tree(module)
    model = Model(tree[""].kind, "live", {}, modules=tree, config=config_of(module))
    state = module.state_dict(keep_vars=True)
    offloaded = offloaded_tensors(module)
    _add_tensors(model, state, offloaded, knows_training=True)
    held, mode = unsaved_tensors(module), Mode(probe, device, measure)
    for key, tensor in held.items():
        model.hold(key, floats_in(tensor))
    blanks = stand_ins.enter_record(model, module, replacements or {}, alone)
    weights = {key: state[key] for key in model.tensors}
    held |= {key: blank.original for key, blank in blanks.items() if key not in weights}
    model.tensors.update(replacements or {})
    hollow = bool(model.record and model.record.hollow)
    run_with = {k: x for k, x in blanks.items() if not x.hollow} | {**(replacements or {})}
    specimen = Specimen(module, model.path, weights, run_with, held, loss)
    present = (p for p in module.parameters() if id(p) not in offloaded)
    if hollow and probe:
        raise UsageError(f"{model.path} was built without memory, so it cannot be probed")
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in present):
        if probe:
            raise UsageError(f"{model.path} has lazy or meta parameters, so it cannot be probed")
        model.notes.append("Some parameters have no values yet, so the model was not traced.")
    elif offloaded or any(map(is_sharded, weights.values())):
        if probe:
            cause = (
                "offloaded, so it cannot be run" if offloaded else "sharded, so no rank can run it"
            )
            raise UsageError(f"{model.path} is {cause} for the probe")
        _trace_on_dummies(model, specimen, example_inputs)
    else:
        with HollowRun() if hollow else nullcontext():
            _run_on(model, specimen, example_inputs, mode._replace(real=not hollow))
    return model


@contextmanager
def overwritten(model: Model, replacements: Mapping[str, Tensor]) -> Iterator[None]:
    """Write new values into a live model's tensors, and the old ones again if the block fails.

    Tied tensors are written once.
    """
    keys = {model.tensors[key].identity: key for key in replacements}.values()
    with ExitStack() as undo:
        for key in keys:
            target: Any = model.tensors[key]  # a LiveTensor, or one that is spread over ranks
            target = view(target.original) if isinstance(target, stand_ins.Blank) else target
            undo.callback(target.backup())
            target.overwrite(replacements[key])
        yield
        undo.pop_all()
