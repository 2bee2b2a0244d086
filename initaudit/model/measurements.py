"""What a probe saw when it ran the model."""

from collections.abc import Sequence
from typing import NamedTuple

#: An output at least this wide may be over a vocabulary.
FEWEST_TOKENS = 1000


class Measured(NamedTuple):
    """One node's output on the batch. None stands for not measured."""

    mean: float
    rms: float
    #: RMS of the part that depends on the input: the std across the batch, pooled over the rest.
    signal: float | None = None
    #: RMS of the loss's gradient with respect to this output.
    gradient: float | None = None
    #: Of an activation: the share of units that are flat and near zero for every input.
    dead: float | None = None
    #: Of an activation: the share of values on a flat end other than zero.
    saturated: float | None = None
    #: Effective rank of the centred representation, and the most it could be on this batch.
    rank: float | None = None
    rank_limit: int | None = None
    #: Of attention or a softmax: the std of its unmasked logits, and its mean entropy as a share
    #: of that of uniform weights.
    logit_std: float | None = None
    entropy: float | None = None


class Measurements(NamedTuple):
    """One run. A layer is measured at its last node, so after the ``ADD`` of its bias."""

    nodes: dict[int, Measured]
    device: str
    #: False where only a forward pass could run.
    backward: bool
    #: The user's or the model's own loss, or else the cross-entropy of logits on random labels.
    first_loss: float | None = None


class Origin(NamedTuple):
    """Where a run first met NaN or infinity: in a tensor, or else as the result of an op."""

    tensor: str = ""
    op: str = ""
    module: str = ""
    #: It arose in the backward pass.
    backward: bool = False


class Entry(NamedTuple):
    """What the first layer read, and the factor that its weights put on that."""

    mean: float
    std: float
    gain: float


class BadIndex(NamedTuple):
    """An integer tensor of the model that points beyond ``length`` or, without one, is constant."""

    tensor: str
    value: int
    length: int | None


class Choice(NamedTuple):
    """A pick of ``taken`` out of some options, made for each of many inputs."""

    module: str
    options: int
    decisions: int
    taken: int
    #: The number of equally used options that would be as concentrated.
    spread: float


class Observed(NamedTuple):
    """What any run shows, with or without the probe."""

    non_finite: Origin | None = None
    #: The backward pass gave no parameter a gradient.
    no_gradient: bool = False
    #: Another input changed neither the output nor any gradient.
    ignores_input: bool = False
    #: Set if the user's batch was far from standardized, so that a standardized one was run.
    raw_input: Entry | None = None
    #: The mean probability of each token, if the model gives logits over a vocabulary.
    class_shares: Sequence[float] = ()
    bad_indices: Sequence[BadIndex] = ()
    choices: Sequence[Choice] = ()
