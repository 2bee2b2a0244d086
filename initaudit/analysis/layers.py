"""Layers and vectors: a tensor together with its place in the network, its values and its state."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from initaudit.analysis.activations import Activation
from initaudit.analysis.topology import Ahead
from initaudit.model.ops import Source
from initaudit.model.tensor import Tensor
from initaudit.statistics.distribution import Distribution
from initaudit.statistics.spectrum import Spectrum
from initaudit.statistics.summary import Lines, Matrix, Stats
from initaudit.statistics.sums import Part


class Kind(StrEnum):
    LINEAR = auto()
    CONV = auto()
    DEPTHWISE = auto()
    TRANSPOSED_CONV = auto()
    EMBEDDING = auto()
    RECURRENT = auto()


class Role(StrEnum):
    HIDDEN = auto()
    HEAD = auto()
    #: The last layer of a residual branch.
    BRANCH_END = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    QKV = auto()
    ADAPTER = auto()
    ROUTER = auto()
    TOKEN = auto()
    POSITION = auto()
    UNUSED = auto()


class VectorRole(StrEnum):
    BIAS = auto()
    #: A norm's factor and addend.
    GAIN = auto()
    SHIFT = auto()
    #: A factor that follows no norm, such as LayerScale.
    SCALE = auto()


class State(StrEnum):
    """Where values come from. Only a model is ``MIXED``; only a layer is one of the last three."""

    FRESH = auto()
    TRAINED = auto()
    #: A draw does not explain all of it, and no test shows training.
    UNKNOWN = auto()
    MIXED = auto()
    CONSTANT = auto()
    #: A fixed table or kernel.
    STRUCTURED = auto()
    CORRUPT = auto()


ATTENTION_SLOTS = (Role.QUERY, Role.KEY, Role.VALUE)
#: An activation from one of these sources is a guess.
GUESSED = (Source.ASSUMED, Source.NAME)
#: The states that are judged as an initialization.
INITIAL = (State.FRESH, State.UNKNOWN)
#: In a smaller matrix the tests of a draw have no power: the standard error of its std is over 4%.
TESTABLE_SIZE = 256


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Place:
    """What the graph says of a weight matrix, kernel or table."""

    name: str
    tensor: Tensor
    kind: Kind
    role: Role
    fan_in: int
    fan_out: int
    #: Whether the stored rows are inputs, as in (in, out) layouts and transposed convolutions.
    inputs_first: bool
    groups: int
    #: The number of positions in the kernel.
    taps: int
    #: A norm is applied to the weight itself, so its stored scale means nothing.
    standardized: bool
    #: A constant factor that the forward pass applies to the weight or its output.
    multiplier: float
    activation: Activation
    activation_source: Source
    #: The std times the root of the fan-in that the settings ask for.
    declared_gain: float | None
    #: The node that applies the weight, and the one that holds its output, bias included.
    node: int | None
    output: int | None
    ahead: Ahead
    biases: tuple[str, ...]
    #: One part, or one for each gate, expert or piece of a fused matrix.
    parts: tuple[Part, ...]

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, {self.kind}, {self.role}, {self.activation.name})"

    @property
    def activation_is_guessed(self) -> bool:
        return self.activation.name != "none" and self.activation_source in GUESSED

    def part(self, label: str) -> int | None:
        """The index of the part with this label."""
        return next((i for i, part in enumerate(self.parts) if part.label == label), None)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Weights(Place):
    """The same, with what its values say by themselves."""

    stats: Stats
    part_stats: Sequence[Stats]
    #: By part, where the exact spectrum was computed.
    spectra: Mapping[int, Spectrum]
    distribution: Distribution
    #: Whether it has outliers, and is an independent draw without them.
    random_bulk: bool

    @property
    def gain(self) -> float:
        """The std in units of 1/sqrt(fan-in): the factor on the signal's size."""
        return self.stats.std * math.sqrt(self.fan_in)

    @property
    def matrices(self) -> list[Matrix]:
        """The sketches of the parts that hold more than one value."""
        return [s.matrix for s in self.part_stats if s.matrix is not None and not s.constant]

    def units(self, matrix: Matrix) -> Lines:
        """The lines of one of its matrices that are the output units."""
        return matrix.columns if self.inputs_first else matrix.rows

    def stats_of(self, label: str) -> Stats:
        """The statistics of the part with this label, or else of the whole."""
        index = self.part(label)
        return self.stats if index is None else self.part_stats[index]


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Layer(Weights):
    """The same, with what the whole model says of it."""

    state: State
    #: The known scheme that explains its std, unless it is trained.
    scheme: str | None

    @property
    def fresh(self) -> bool:
        """Whether it is judged as a random initialization."""
        return self.state in INITIAL


#: Each gives the arguments with which a subclass starts.
of_place: Callable[[Place], Any] = attrgetter(*(x.name for x in fields(Place)))
of_weights: Callable[[Weights], Any] = attrgetter(*(x.name for x in fields(Weights)))


class VectorPlace(NamedTuple):
    """What the graph says of a tensor that shifts or scales a signal, channel by channel."""

    role: VectorRole
    #: The node that applies it.
    node: int
    #: What the forward pass adds to a gain first.
    offset: float = 0.0
    #: The shift of a gain's norm.
    partner: str | None = None


class Vector(NamedTuple):
    """The same, with its values and state."""

    name: str
    role: VectorRole
    node: int
    offset: float
    stats: Stats
    state: State
    #: The layer that a bias belongs to.
    layer: Layer | None

    @property
    def multiplies(self) -> bool:
        return self.role in (VectorRole.GAIN, VectorRole.SCALE)

    @property
    def neutral(self) -> float:
        """The stored value that leaves the signal as it is."""
        return 1 - self.offset if self.multiplies else 0.0


class Attention(NamedTuple):
    """An attention node, with the layers that make its operands."""

    node: int
    query: Layer | None
    key: Layer | None
    value: Layer | None
