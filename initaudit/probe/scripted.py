"""Loads a TorchScript file for the probe, after making sure that it only computes."""

import re
import warnings
from dataclasses import replace
from typing import Any

from torch.jit._serialization import load  # no longer exported as torch.jit.load

from initaudit.formats import limits
from initaudit.formats.archive import Archive
from initaudit.formats.source import InputFile
from initaudit.formats.stored import StoredTensor
from initaudit.model.network import Model
from initaudit.probe.live import Device, read_module

#: ``__setstate__`` is what a TorchScript pickle runs as it loads; the others reach files, and
#: ``getattr`` on a namespace or ``ops`` could reach those by another name.
REFUSED = re.compile(
    rb"__setstate__|\b(?:save|from_file)\b|\bops\b(?!\.(?:prim|aten)\.\w+\()"
    rb"|getattr\b(?!\(\w+, \"[\w.-]+\"\))"
)
#: For ops that a trace in eval mode fixes at False, the position of their training flag.
TRAINING_FLAGS = {"aten::batch_norm": 5, "aten::dropout": 2, "aten::feature_dropout": 2}


def _check_code(file: InputFile) -> None:
    """torch matches member names without regard to case, and so must this."""
    archive = Archive(file)
    for name, member in archive.members.items():
        if name.lower().endswith(".py"):
            found = REFUSED.search(member.data.read_all(limits.HEADER_BYTES))
            if found:
                raise file.error(
                    f"holds code that uses {found[0].decode()}, so the probe does not load it; "
                    "audit it without --probe, or with --model"
                )


def _force_training(module: Any) -> None:
    for part in module.modules():
        for method in part._c._method_names():
            graph = part._c._get_method(method).graph
            for kind, position in TRAINING_FLAGS.items():
                for node in graph.findAllNodes(kind):
                    flag = graph.insertConstant(True)
                    flag.node().moveBefore(node)
                    node.replaceInput(position, flag)


def probe_scripted(model: Model, example_inputs: Any, device: Device) -> Model:
    file = InputFile(model.files[0])
    _check_code(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = load(file.path, "cpu")  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise file.error(f"cannot be loaded by this torch: {cause}") from error
    _force_training(module)
    changed = {key: t for key, t in model.tensors.items() if not isinstance(t, StoredTensor)}
    ran = read_module(module, example_inputs, True, device, changed)
    probed = replace(model, graph=ran.graph, measurements=ran.measurements, observed=ran.observed)
    return replace(probed, tensors=ran.tensors | model.tensors, notes=[*model.notes, *ran.notes])
