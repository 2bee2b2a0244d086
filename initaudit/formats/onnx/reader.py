"""From an ONNX file to a ``Model``."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from initaudit.errors import NotAModelError
from initaudit.formats import limits
from initaudit.formats.onnx.tensors import Stored
from initaudit.formats.onnx.values import MAX_FOLDED
from initaudit.formats.onnx.walk import Walk
from initaudit.formats.onnx.wire import SIZED, VARINT, Field, Message, Reader
from initaudit.formats.side_files import open_input
from initaudit.formats.stored import check_claims
from initaudit.model.network import Model

#: Ops in which an infinite operand is no limit, and no fill of masked places.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "Gemm", "Conv", "DequantizeLinear")


class Parsed(NamedTuple):
    """A model, and where its parts lie in the file."""

    model: Model
    proto: Message
    walk: Walk


def _starts_as_a_model(head: bytes) -> bool:
    """The format has no magic number, but writers put the required ``ir_version`` first."""
    return len(head) == 3 and head[0] == 1 << 3 and head[1] < 128 and head[2] & 7 in (VARINT, SIZED)


def _add_constants(model: Model, values: list[Stored]) -> None:
    """The stored floats that are no parameters."""
    for stored in values:
        tensor, name = stored.tensor or stored.floats, stored.name
        if tensor is None or stored.keys or name in model.tensors:
            continue
        if stored.node is None and stored.tensor and not stored.other_uses:
            model.extras[name] = tensor
        # A graph may hold thousands of scalars, and reading one is quicker than its statistics.
        elif tensor.size > MAX_FOLDED or not np.isfinite(tensor.read()).all():
            model.held[name] = tensor
            users = {site.node.get("op_type") for site in stored.other_uses.values()}
            if stored.tensor and users.isdisjoint(_ARITHMETIC):
                model.bounds.add(name)


def parse(path: str | Path) -> Parsed:
    """Read a file's structure. The writer and the probe need more of it than the ``Model``."""
    file = open_input(path)
    # A gate skips files that are no models, but must not skip a model that is broken.
    named_so = file.path.suffix.lower() == ".onnx"
    with file.stream() as stream, np.errstate(all="ignore"):
        reader = Reader(file, stream)
        if not named_so and not _starts_as_a_model(reader.read(0, min(file.size, 3))):
            raise NotAModelError(f"{path} is not a model file of a known kind.")
        proto = reader.decode("ModelProto", Field(0, 0, file.size))
        if "graph" not in proto and named_so:
            raise file.error("is truncated or corrupt: it holds no ONNX graph")
        if "graph" not in proto:
            raise NotAModelError(f"{path} holds no ONNX graph.")
        walk = Walk(reader, proto)
    graph, weights, unread = walk.graph, walk.shared.weights, walk.shared.unread
    limits.GRAPH_NODES.check(len(graph.nodes), path)
    if not weights.tensors and not unread:
        raise NotAModelError(
            f"{path} is an ONNX graph with no weights inside: was it exported with "
            "export_params=False?"
        )
    model = Model(str(path), "onnx", weights.tensors, graph=graph, unread=unread)
    _add_constants(model, walk.stored)
    check_claims([*model.tensors.values(), *model.extras.values(), *model.held.values()], path)
    model.source_names = weights.certain_source_names()
    model.files = [str(path), *(str(side.path) for side in walk.storage.side_files.values())]
    return Parsed(model, proto, walk)
