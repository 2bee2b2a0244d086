"""The tensors of a torch program, and the graph nodes that they become."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from initaudit.model import ops
from initaudit.model.graph import Emitter, Graph, InvalidOpError, Shape
from initaudit.model.ops import Op


class Value:
    """One tensor. Weights, constants and integers get a node only once a float op reads them."""

    def __init__(self, shape: Shape, floating: bool = True) -> None:
        self.shape = shape
        self.floating = floating
        self.node: int | None = None
        #: Whether it depends on the model's input, and on its weights.
        self.varies = self.learned = False
        #: Of a weight: its keys, several if it is tied.
        self.names: Sequence[str] = ()
        #: Of an integer: the nodes that it was computed from.
        self.sources: frozenset[int] = frozenset()
        #: Of a constant: called with its node's id, to say what it holds now or after the run.
        self.describe: Callable[[int], None] | None = None
        #: Of a random mask: the share that it keeps, and the factor on those.
        self.mask: tuple[float, float] | None = None
        #: Of a sparse matrix: the mean number of entries in a row, and their sum.
        self.rows: tuple[float, float] | None = None
        #: Of a view: the tensor that owns the memory, and how often that had been overwritten.
        self.base: Value | None = None
        self.writes = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> bool:
        return not (self.varies or self.learned)

    def view_of(self, other: Value) -> None:
        self.base = other.base or other
        self.writes = self.base.writes

    def take(self, other: Value) -> None:
        """Hold what ``other`` holds, in the same memory as before."""
        vars(self).update(vars(other), base=self.base, writes=self.writes)


def values_in(arguments: Sequence[Any]) -> Iterator[Value]:
    """The tensors among arguments, which ATen nests one list deep at most."""
    for argument in arguments:
        for item in argument if isinstance(argument, (list, tuple)) else (argument,):
            if isinstance(item, Value):
                yield item


class Builder(Emitter):
    """Gives the values of a torch program their nodes."""

    def __init__(self, *, knows_values: bool) -> None:
        super().__init__()
        #: Whether any constant can be described, so that work on constants needs no nodes.
        self.knows_values = knows_values

    def add_input(self, value: Value) -> None:
        value.node = self.add(ops.Input(), shape=value.shape)
        value.varies = True

    def node(self, value: Value | float) -> int:
        """The node that holds a tensor or a number now."""
        if not isinstance(value, Value):
            return self.number(value.real)
        if value.names:
            own = (name for name in value.names if name.rpartition(".")[0] == self.module)
            return self.stored(next(own, value.names[0]), value.shape)
        if value.node is None and value.sources:
            value.node = self.add(ops.Index(), *sorted(value.sources), shape=value.shape)
        elif value.node is None:
            value.node = self.add(ops.Constant(), shape=value.shape)
            if value.describe:
                value.describe(value.node)
        return value.node

    def describe(self, node: int, constant: ops.Constant) -> None:
        self.nodes[node] = self.nodes[node]._replace(op=constant)

    def refresh(self, view: Value) -> None:
        """Let a view see what was written to its base since it was taken."""
        base = view.base
        if base and base.writes != view.writes and base.floating and not base.constant:
            view.node = self.add(ops.Move(), self.node(base), shape=view.shape)
            view.varies, view.learned, view.writes = base.varies, base.learned, base.writes

    def finish(self, outputs: Sequence[Value]) -> Graph:
        for value in outputs:
            self.refresh(value)
        return Graph(self.nodes, [self.node(value) for value in outputs])

    def overwrite(self, target: Value, result: Value) -> None:
        """Record that an in-place op left ``result`` in ``target``, and so in its base."""
        if target.names and not result.varies:
            return  # a weight that is clipped or renormalized is still that weight
        base = target.base
        target.take(result)
        if base is None:
            target.writes += 1
        elif base.floating and not (base.names or result.constant):
            whole = base.size == target.size
            parts = [self.node(part) for part in ([target] if whole else [base, target])]
            base.node = self.add(ops.Move() if whole else ops.Select(), *parts, shape=base.shape)
            base.varies |= result.varies
            base.learned |= result.learned


class Call:
    """One op's arguments and results, as a translation sees them."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[Value],
    ) -> None:
        self.builder = builder
        self.name = name
        self.args = args
        self.kwargs = kwargs
        self.outputs = outputs
        self.shape = outputs[0].shape
        self.inputs = list(values_in([*args, *(v for k, v in kwargs.items() if k != "out")]))

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        found = self.args[position] if position < len(self.args) else self.kwargs.get(name)
        return default if found is None else found

    @property
    def x(self) -> Value:
        """The first tensor: ``self`` to ATen, ``input`` to Python."""
        named = self.arg(0, "input", self.kwargs.get("self"))
        return named if isinstance(named, Value) else self.inputs[0]

    def axis(self, position: int, default: int = 0) -> int:
        axis = self.arg(position, "dim", self.kwargs.get("axis", default))
        return int(axis) % max(len(self.x.shape), 1)

    def number(self, position: int, name: str, default: float | None = None) -> float:
        if not isinstance(found := self.arg(position, name, default), int | float):
            raise InvalidOpError(f"its {name} is no number")
        return found

    def emit(self, op: Op, *inputs: Operand, shape: Shape | None = None) -> Value:
        """Add a node, by default of the result's shape."""
        nodes = map(self.builder.node, inputs)
        return self.held(self.builder.add(op, *nodes, shape=self.shape if shape is None else shape))

    def held(self, node: int) -> Value:
        """The value of a node that the builder has emitted."""
        value = Value(self.builder.nodes[node].shape or ())
        value.node = node
        return value

    def function(self, name: str, x: Value, *params: float) -> Value:
        return self.held(self.builder.function(name, self.builder.node(x), *params))

    def scaled(self, x: Operand, factor: Operand) -> Operand:
        if factor == 1:
            return x
        if isinstance(x, Value):
            return self.emit(ops.Multiply(), x, factor, shape=x.shape)
        return self.scaled(factor, x) if isinstance(factor, Value) else x * factor

    def affine(self, x: Value, gain: Value | None, shift: Value | None) -> Value:
        nodes = [None if part is None else self.builder.node(part) for part in (gain, shift)]
        return self.held(self.builder.affine(self.builder.node(x), *nodes))


Operand = Value | float
#: Yields the op's first result, or one for each of its results.
Translation = Callable[[Call], Value | list[Value]]
T = TypeVar("T", bound=Translation)


class Table(dict[str, Translation]):
    """Translations by op name."""

    def of(self, names: str) -> Callable[[T], T]:
        def register(translation: T) -> T:
            self.update(dict.fromkeys(names.split(), translation))
            return translation

        return register
