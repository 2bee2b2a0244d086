"""The ops of the graph, one frozen type each. A docstring starts with the op's operands.

Shape arithmetic and other integer or boolean work is left out: such a value is a ``Constant`` or,
if it depends on the input, one ``Index``. A setting of None is one that the source does not give.
"""

from __future__ import annotations

from enum import Enum, StrEnum, auto

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.frozen import Frozen

#: Attention masks hold -1e4, -1e9 or the type's minimum where they mean minus infinity.
MASKED = -1e4
#: Stands in where neither shapes, a config nor the scale of the logits tell it.
USUAL_HEAD_SIZE = 64
#: The mean of so many of a PReLU's slopes stands for all of its channels.
MOST_SLOPES = 1 << 12


class Source(StrEnum):
    """How a fact is known, from the strongest evidence to the weakest."""

    USER = auto()
    GRAPH = auto()
    MODULE = auto()
    CONFIG = auto()
    NAME = auto()
    ASSUMED = auto()


class NormKind(StrEnum):
    BATCH = auto()
    INSTANCE = auto()
    GROUP = auto()
    LAYER = auto()
    RMS = auto()
    L2 = auto()
    #: Only the mean is taken out.
    CENTRE = auto()


class Reduction(StrEnum):
    MEAN = auto()
    SUM = auto()
    MAX = auto()
    VARIANCE = auto()
    STD = auto()
    L2 = auto()


class Cell(Enum):
    LSTM = auto()
    GRU = auto()
    TANH = auto()
    RELU = auto()

    @property
    def gates(self) -> int:
        """The matrices that one of its weights stacks."""
        return {Cell.LSTM: 4, Cell.GRU: 3}.get(self, 1)


class Op(Frozen):
    """Two ops are equal if they have one type and the same settings."""


class Input(Op):
    """() One of the model's arguments."""


class Stored(Op):
    """() A tensor of ``Model.tensors``."""

    name: str


class Constant(Op):
    """() Values that no key names. Unknown ones are taken to be of unit size."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, values: Array) -> Constant:
        """Masked places are left out, since they take no part in the signal."""
        if values.size and (values == values.flat[0]).all():
            return cls(float(values.flat[0]), 0.0)
        kept = values[np.isfinite(values) & (values > MASKED)].astype(np.float64)
        return cls(float(kept.mean()), float(kept.std())) if kept.size else cls()


class Index(Op):
    """(*sources) An integer or boolean value: token ids, a comparison, an argmax."""


class Product(Op):
    """A sum of products over the channels of its first operand."""

    #: An exporter merged the batch norm that followed into the weight.
    folded_norm: bool = False


class Linear(Product):
    """(x, weight) The weight is (out, in)."""


class MatMul(Product):
    """(a, b) Either side may be a weight, so ``x @ w`` reads it as (in, out)."""

    inner: int | None = None


class Conv(Product):
    """(x, weight)"""

    groups: int = 1
    #: The product of the strides.
    stride: int = 1
    transposed: bool = False
    #: The share of the kernel's taps that fall on the input, and not on its padding.
    coverage: float = 1.0


class Embedding(Op):
    """(ids, table)"""


class Recurrent(Op):
    """(x, input weight, hidden weight, *biases) One layer. A weight may stack directions."""

    cell: Cell
    #: The place of an LSTM's forget gate among its four: 1 in torch, 2 in ONNX.
    forget_gate: int = 1


class Attention(Op):
    """(query, key, value) Without a scale, the logits are divided by the root of the head size."""

    head_size: int | None = None
    scale: float | None = None
    tokens: int | None = None


class Norm(Op):
    """(x) Without gain or shift, which are a ``Multiply`` and an ``Add`` after it."""

    kind: NormKind
    eps: float = 1e-5
    #: The number of values in each statistic.
    size: int | None = None
    #: A constant that a spelled-out norm applies to its result.
    factor: float = 1.0


class Function(Op):
    """(x) One of ``functions.FUNCTIONS``, with its parameters."""

    name: str
    params: tuple[float, ...] = ()
    source: Source = Source.GRAPH


class PRelu(Op):
    """(x, slopes) The slopes are weights, so only lowering can tell which function it is."""


class Binary(Op):
    """(a, b) Elementwise, with broadcasting. A number is a ``Constant``."""


class Add(Binary): ...


class Subtract(Binary): ...


class Multiply(Binary): ...


class Divide(Binary): ...


class Power(Binary): ...


class Maximum(Binary): ...


class Minimum(Binary): ...


class Reduce(Op):
    """(x) Each result stands for ``size`` values."""

    kind: Reduction
    size: int | None = None


class Pool(Reduce):
    """(x) A mean or a maximum over positions."""


class Softmax(Op):
    """(x) Over ``size`` values."""

    size: int | None = None
    log: bool = False


class Dropout(Op):
    """(x)"""

    rate: float


class Move(Op):
    """(x) Values are kept and only moved: reshape, cast, expand, pad, gather, resize, roll."""


class PixelShuffle(Move):
    """(x) Neighbouring channels are spread over neighbouring positions."""


class Transpose(Op):
    """(x) Without ``perm`` the axes are reversed."""

    perm: tuple[int, ...] | None = None


class Slice(Op):
    """(x) One piece of a split, chunk, unbind or slice."""

    axis: int | None = None
    bounds: tuple[int, int] | None = None


class Concat(Op):
    """(*parts) Concatenated or stacked. ``sizes`` are in proportion to those of the parts."""

    sizes: tuple[int, ...] | None = None


class Select(Op):
    """(*choices) Each element comes from one: where, scatter, if. The condition is left out."""


class Opaque(Op):
    """(*inputs) An op without a translation, under the source's own name for it."""

    name: str
