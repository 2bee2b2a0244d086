"""Layers and vectors: a tensor together with its place in the network."""

from __future__ import annotations

import math
from typing import NamedTuple

from initaudit.analysis.activations import LINEAR, Activation
from initaudit.analysis.topology import Ahead
from initaudit.model.tensor import Tensor
from initaudit.statistics.spectrum import Spectrum
from initaudit.statistics.summary import Matrix, Stats
from initaudit.statistics.sums import Part


class Layer:
    """A weight matrix, kernel or table. ``placement`` sets its place, later steps the rest."""

    #: "hidden", "head", "branch_end", "query", "key", "value", "qkv", "adapter", "router",
    #: "token", "position" or "unused".
    role = "hidden"
    #: Whether the stored rows are inputs, as in (in, out) layouts and transposed convolutions.
    inputs_first = False
    groups = 1
    #: Positions in the kernel.
    taps = 1
    #: A norm is applied to the weight itself, so its stored scale means nothing.
    standardized = False
    #: A constant factor that the forward pass applies to the weight or its output.
    multiplier = 1.0
    activation: Activation = LINEAR
    activation_source = "graph"
    #: The std times the root of the fan-in that the settings ask for.
    declared_gain: float | None = None
    #: The node that applies the weight, and the one that holds its output, bias included.
    node: int | None = None
    output: int | None = None
    ahead = Ahead()
    stats: Stats
    #: "fresh", "trained", "constant", "structured" or "corrupt".
    state = "fresh"
    #: What the values look like: a member of ``analysis.distribution.Distribution``.
    distribution = "random"
    scheme: str | None = None

    def __init__(self, name: str, tensor: Tensor, kind: str, fan_in: int, fan_out: int) -> None:
        self.name, self.tensor = name, tensor
        #: "linear", "conv", "depthwise", "transposed_conv", "embedding" or "recurrent".
        self.kind = kind
        self.fan_in, self.fan_out = max(fan_in, 1), max(fan_out, 1)
        self.biases: list[str] = []
        #: One part, or one for each gate, expert or piece of a fused matrix.
        self.parts: tuple[Part, ...] = ()
        self.part_stats: list[Stats] = []
        #: By part, where the exact spectrum was computed.
        self.spectra: dict[int, Spectrum] = {}

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, {self.kind}, {self.role}, {self.activation.name})"

    @property
    def fresh(self) -> bool:
        return self.state == "fresh"

    @property
    def gain(self) -> float:
        """The std in units of 1/sqrt(fan-in): the factor on the signal's size."""
        return self.stats.std * math.sqrt(self.fan_in)

    @property
    def matrices(self) -> list[Matrix]:
        """Of the parts that hold more than one value."""
        return [s.matrix for s in self.part_stats if s.matrix is not None and not s.constant]

    def part(self, label: str) -> int | None:
        """The index of the part with this label."""
        return next((i for i, part in enumerate(self.parts) if part.label == label), None)

    def stats_of(self, label: str) -> Stats:
        """Of the part with this label, or else of the whole."""
        index = self.part(label)
        return self.stats if index is None else self.part_stats[index]


class Vector(NamedTuple):
    """A tensor that is added to a signal, or multiplies it, channel by channel."""

    name: str
    #: "bias", "gain" and "shift" (of a norm), or "scale" (LayerScale and the like).
    role: str
    #: The node that applies it.
    node: int
    #: The layer that a bias belongs to.
    layer: Layer | None = None
    #: For a gain, what the forward pass adds to it first.
    offset: float = 0.0
    #: For a gain, the shift of the same norm.
    partner: str | None = None


class Attention(NamedTuple):
    """An attention node, with the layers that make its operands."""

    node: int
    query: Layer | None
    key: Layer | None
    value: Layer | None
