"""A model as a reader found it, before any inference."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from initaudit.model.graph import Graph
from initaudit.model.measurements import Measurements, Observed
from initaudit.model.ops import Source
from initaudit.model.record import Record, Unmatched
from initaudit.model.tensor import Tensor

#: Reasons in ``Model.unread`` that rules and messages tell apart.
META = "on the meta device, so without values"
EMPTY = "empty, as DeepSpeed's ZeRO-3 leaves a weight that it has partitioned"
FLAT = "flattened by FSDP1"
FROZEN = "frozen into the TorchScript graph as a nameless constant"
HOLLOW = "without memory, and computed in a way that no sample can follow"
LAZY = "lazy, so without values until the model first runs"


class Module(NamedTuple):
    """A module that the source mentions, with or without parameters."""

    #: The class's bare name, such as "Conv2d"; empty where only the path survives.
    kind: str
    #: Plain attributes: numbers, strings and tuples (``groups``, ``negative_slope``). A function
    #: is given by its bare name (``activation``: "gelu"), ``_metadata``'s entry as ``version``.
    attrs: dict[str, Any]


class Shard(NamedTuple):
    """Where one rank's piece of a tensor lies: a ``(start, stop)`` for each axis."""

    rank: int
    bounds: tuple[tuple[int, int], ...]


@dataclass
class Model:
    """Everything that a source says. Keys are exactly those of the file or the state dict."""

    path: str
    #: "torch", "torchscript", "pt2", "safetensors", "onnx", "dcp" or "live".
    format: str
    #: Floating-point parameters and buffers, as stored: ``weight_g`` and ``weight_v`` stay apart.
    tensors: dict[str, Tensor]
    #: By dotted path, in registration order; the root is "".
    modules: dict[str, Module] = field(default_factory=dict)
    #: The graph, where the source has it exactly.
    graph: Graph | None = None
    #: The model's ``config.json``, or a live model's ``config``.
    config: dict[str, Any] = field(default_factory=dict)
    #: The largest optimizer or trainer step that the source records.
    steps: int | None = None
    #: Tensors saved beside the model, such as EMA copies and optimizer moments.
    extras: dict[str, Tensor] = field(default_factory=dict)
    #: The model's other values: unsaved buffers, constants, and the floats in ``unread`` weights.
    #: Like ``extras``, they are only checked to be possible.
    held: dict[str, Tensor] = field(default_factory=dict)
    #: Tensors whose infinities the graph or a run shows to be harmless.
    bounds: set[str] = field(default_factory=set)
    #: Weights that cannot be judged (quantized, sparse, meta), each with the reason.
    unread: dict[str, str] = field(default_factory=dict)
    #: For tensors whose key says nothing (``onnx::MatMul_38``): the key in the source model.
    source_names: dict[str, str] = field(default_factory=dict)
    #: The pieces of each tensor that several ranks hold or wrote.
    shards: dict[str, list[Shard]] = field(default_factory=dict)
    #: Tensors that should be equal on several ranks and are not; None if no ranks hold it.
    diverged: list[str] | None = None
    #: Sentences for the report on how the model was read or run.
    notes: list[str] = field(default_factory=list)
    measurements: Measurements | None = None
    #: What went wrong when it ran, if it did run.
    observed: Observed | None = None
    #: What was seen while it was built.
    record: Record | None = None
    #: The loads that left some of its tensors as they were built.
    unmatched: list[Unmatched] = field(default_factory=list)
    #: PEFT's ``adapter_config.json``.
    adapter_config: dict[str, Any] = field(default_factory=dict)
    #: Every file that the model was read from. None of them may ever be written to.
    files: list[str] = field(default_factory=list)

    def hold(self, key: str, tensors: Iterable[Tensor]) -> None:
        """Add the parts of one value to ``held``."""
        for number, tensor in enumerate(tensors, 1):
            self.held[f"{key}#{number}" if number > 1 else key] = tensor

    @property
    def structure(self) -> Source:
        """Where its graph comes from."""
        if self.graph is not None:
            return Source.GRAPH
        return Source.MODULE if any(one.kind for one in self.modules.values()) else Source.NAME
