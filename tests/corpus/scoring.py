"""Hands a network to initaudit by each route, and reads the labels of the corpus."""

from __future__ import annotations

import csv
import re
import tempfile
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import initaudit
from tests.corpus import faults

ROUTES = ("static", "probe", "onnx", "state_dict")
#: Initializations that people choose on purpose. Where one trains, a warning is a false alarm.
ORDINARY = re.compile(
    r".*:(default|xavier|he|lecun|orthogonal(=1\.414)?|normal=0\.02)"
    r"(\+(depthscale|endscale=0|endgamma=0|headscale=0|biasconst=0\.01))*(@\d+)?"
)


def labels(name="outcomes"):
    """Rows of ``spec``, ``outcome``, and the reference init's accuracy under each optimiser."""
    with Path(__file__).with_name(f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def failing(model, example, via="static"):
    """The findings that fail the default gate."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        subject, options = Path(folder, "model"), {}
        if via == "onnx":
            torch.onnx.export(model, (example,), subject, dynamo=False)
        elif via == "state_dict":
            torch.save(model.state_dict(), subject)
        else:
            subject, options = model, {"example_inputs": (example,), "probe": via == "probe"}
        findings = initaudit.audit(subject, **options).to_dict()["findings"]
    return [finding for finding in findings if finding["severity"] != "note"]


def traced(case: faults.Case, via="static", seed=0):
    """Whether at least half of the tensors that are blamed for a fault are its culprits."""
    found = failing(case.build(seed=seed), case.example(), via)
    blamed = [tensor for finding in found for tensor in finding["tensors"]]
    guilty = sum(any(fnmatchcase(name, glob) for glob in case.culprits) for name in blamed)
    return guilty > 0 and 2 * guilty >= len(blamed)
