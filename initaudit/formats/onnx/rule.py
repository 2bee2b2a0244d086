"""What the tables of ops are made of."""

from collections.abc import Callable
from typing import NamedTuple

from initaudit.formats.onnx import shapes
from initaudit.formats.onnx.call import Call
from initaudit.formats.onnx.values import Shape


class Rule(NamedTuple):
    """How to translate an op, and how to find its shape where ``shapes.RULES`` does not say."""

    #: Returns the node of each output, or one node that stands for all of them.
    translate: Callable[[Call], int | list[int]]
    shape: Callable[[Call], Shape | None] | None = shapes.same


def each(op_types: str, rule: Rule) -> dict[str, Rule]:
    """The same rule for each of these op types."""
    return dict.fromkeys(op_types.split(), rule)
