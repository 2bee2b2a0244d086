"""Probes a model file that holds a runnable graph."""

from typing import Any

from initaudit.errors import UsageError
from initaudit.model.network import Model
from initaudit.probe.extras import require


def probe_file(model: Model, example_inputs: Any = None, device: Any = None) -> Model:
    """The model with measurements, from a run on the values in ``model.tensors``."""
    if model.format == "onnx":
        from initaudit.probe.onnx_run import probe_onnx

        return probe_onnx(model, example_inputs, device)
    if model.format not in ("pt2", "torchscript"):
        raise UsageError(
            f"{model.path} holds weights but no graph to run; to probe it, name the code that "
            "builds the model with --model MODULE:CALLABLE"
        )
    require("torch", f"probing {model.path}")
    from initaudit.probe.exported import probe_exported
    from initaudit.probe.scripted import probe_scripted

    run = probe_exported if model.format == "pt2" else probe_scripted
    return run(model, example_inputs, device)
