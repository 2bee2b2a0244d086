"""What has to be guessed about a model whose source holds no graph."""

from enum import Enum


class Guess(Enum):
    """Each is a choice between two readings, with the option that settles it."""

    ACTIVATION = "layers feed ReLU", "--activation"
    GATE_ACTIVATION = "gates feed SiLU", "--activation"
    RESIDUAL_BLOCKS = "repeated blocks of one width are residual", "--structure"
    PLAIN_LIST = "a plain list of layers is a chain, with no skip connections", "--structure"
    SIDE_BY_SIDE = "modules named as heads or branches do not feed each other", "--model"
    PROJECTION = "layers named as projections feed no activation", "--model"
    PRE_NORM = "a block's norms come before its branches", "--model"
    POST_NORM = "a block's norms come after its sums", "--model"
    OFFSET_GAINS = "norms with a gain of zero add one to it", "--model"
    PLAIN_GAINS = "norms with a gain near zero do not add one to it", "--model"
    ZERO_GAINS = "a gain of zero within a block ends a branch that a skip bypasses", "--model"
    ORDER = "modules run in the order that their names and shapes suggest", "--model"

    def __init__(self, claim: str, option: str) -> None:
        self.claim, self.option = claim, option

    @property
    def condition(self) -> str:
        return f"{self.claim}, which the file does not say; settle it with {self.option}"


class Guesses:
    """The record of one rebuilding, in which the guess ``overturned`` is made the other way."""

    def __init__(self, overturned: Guess | None = None) -> None:
        self._overturned = overturned
        #: For each guess, the paths of the modules that it was made about.
        self.made: dict[Guess, dict[str, None]] = {}
        #: The modules whose input fits no earlier module's output, and is taken for a new one.
        self.unconnected: list[str] = []

    def holds(self, guess: Guess, path: str) -> bool:
        """Record that the module at ``path`` needs this guess, and say which way to make it."""
        self.made.setdefault(guess, {})[path] = None
        return guess is not self._overturned
