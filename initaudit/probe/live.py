"""Read a module or a state dict that lives in this process."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from initaudit.errors import ModelCodeError, UsageError
from initaudit.model.network import Model, Module
from initaudit.model.tensor import Tensor
from initaudit.probe import passes
from initaudit.probe.batch import Batch, find_tensors, guess_inputs, prepare
from initaudit.probe.distributed.pieces import Piece
from initaudit.probe.modules import config_of, module_tree
from initaudit.probe.running import Specimen, trace
from initaudit.probe.tensors import is_sharded, view, why_unreadable

Device = str | torch.device | None


def _add_tensors(model: Model, state: Mapping[str, Any], *, knows_training: bool) -> None:
    for key, item in state.items():
        if not isinstance(item, torch.Tensor):
            if any(tensor.is_quantized for tensor in find_tensors([item])):
                model.unread[key] = "quantized"
            continue
        is_parameter = isinstance(item, nn.Parameter)
        if not (item.is_floating_point() or item.is_complex() or item.is_quantized or is_parameter):
            continue
        if reason := why_unreadable(item):
            model.unread[key] = reason
        else:
            known = knows_training or is_parameter
            wrap = Piece.of if is_sharded(item) else view
            model.tensors[key] = wrap(item, item.requires_grad if known else None)


def read_state_dict(state: Mapping[str, Any]) -> Model:
    model = Model("<state dict>", "live", {})
    _add_tensors(model, state, knows_training=False)
    for path, entry in getattr(state, "_metadata", {}).items():
        model.modules[path] = Module("", {"version": entry.get("version")})
    return model


def run(model: Model, specimen: Specimen, batch: Batch, *, probe: bool, device: Device) -> None:
    """Give the model the graph, and with ``probe`` the measurements, of a run on this batch."""
    if probe:
        model.graph, model.measurements = passes.probe(specimen, batch, device, model.notes)
        return
    try:
        model.graph = trace(specimen, batch)
    except MemoryError as error:
        raise UsageError(f"{specimen.name} ran {error}; a smaller one traces as well") from None


def _run_on_guess(model: Model, specimen: Specimen, *, probe: bool, device: Device) -> None:
    failures = []
    for specs in guess_inputs(specimen.module, probe=probe):
        batch = prepare(specimen.module, specs)
        try:
            run(model, specimen, batch, probe=probe, device=device)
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


def _trace_unsharded(model: Model, specimen: Specimen, example_inputs: Any, probe: bool) -> None:
    """Trace on dummy weights of the full shapes, which code written for one shard may not take."""
    if probe:
        raise UsageError(f"{specimen.name} is sharded, so no rank can run it for the probe")
    if example_inputs is None:
        _run_on_guess(model, specimen, probe=False, device=None)
        return
    try:
        run(model, specimen, prepare(specimen.module, example_inputs), probe=False, device=None)
    except ModelCodeError as error:
        model.notes.append(f"Unsharded, {error}; the module tree stands in for the graph.")


def read_module(
    module: nn.Module,
    example_inputs: Any = None,
    probe: bool = False,
    device: Device = None,
    replacements: Mapping[str, Tensor] | None = None,
) -> Model:
    """A module's tensors, tree and traced graph. The module is left exactly as it was.

    ``replacements`` stand in for the tensors of the same keys, in the run and in the result.
    """
    tree = module_tree(module)
    model = Model(tree[""].kind, "live", {}, modules=tree, config=config_of(module))
    state = module.state_dict(keep_vars=True)
    _add_tensors(model, state, knows_training=True)
    weights = {key: state[key] for key in model.tensors}
    specimen = Specimen(module, model.path, weights, replacements or {})
    model.tensors.update(specimen.replacements)
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in module.parameters()):
        if probe:
            raise UsageError(f"{model.path} has lazy or meta parameters, so it cannot be probed")
        model.notes.append("Some parameters have no values yet, so the model was not traced.")
    elif any(map(is_sharded, weights.values())):
        _trace_unsharded(model, specimen, example_inputs, probe)
    elif example_inputs is None:
        _run_on_guess(model, specimen, probe=probe, device=device)
    else:
        run(model, specimen, prepare(module, example_inputs), probe=probe, device=device)
    return model


def overwrite(model: Model, replacements: Mapping[str, Tensor]) -> None:
    """Write new values into a live model's tensors, in place. Tied ones are written once."""
    targets = {model.tensors[key].identity: key for key in replacements}
    for key in targets.values():
        target: Any = model.tensors[key]  # a LiveTensor, or one that is spread over ranks
        target.overwrite(replacements[key])
