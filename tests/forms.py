"""One module in each form that holds its exact graph."""

import warnings

import torch

from initaudit import formats
from initaudit.probe.live import read_module


def export(module, inputs, folder):
    """The paths of its ``.pt2`` and ONNX files, both of the training graph."""
    paths = {"pt2": folder / "model.pt2", "onnx": folder / "model.onnx"}
    as_it_is = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(module, inputs), paths["pt2"])
        torch.onnx.export(module, inputs, paths["onnx"], dynamo=False, **as_it_is)
    return paths


def models(module, inputs, folder):
    """By form, the ``Model`` that is read."""
    files = {form: formats.read(path) for form, path in export(module, inputs, folder).items()}
    return {"trace": read_module(module, inputs), **files}
