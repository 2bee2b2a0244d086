"""What an ATen op does to memory."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from initaudit.probe.randomness import PlainMode
from initaudit.probe.tracer import tensors_in


class Effect(Enum):
    #: It neither reads nor writes values.
    NONE = auto()
    ALLOCATES = auto()
    #: It wraps values that Python or NumPy made.
    WRAPS = auto()
    FILLS = auto()
    DRAWS = auto()
    COPIES = auto()
    #: It rearranges or picks values, and changes none.
    MOVES = auto()
    POINTWISE = auto()
    #: It sets the places that an index or a mask names.
    SCATTERS = auto()
    OTHER = auto()


_NAMES = {
    Effect.NONE: "set resize resize_as record_stream is_pinned",
    Effect.ALLOCATES: "empty empty_strided empty_permuted",
    Effect.WRAPS: "lift_fresh lift_fresh_copy",
    Effect.FILLS: "zeros ones full zero fill scalar_tensor",
    Effect.COPIES: "copy clone _to_copy",
    Effect.MOVES: "cat stack repeat index index_select gather flip roll diagonal_copy _unsafe_view",
    Effect.SCATTERS: "index_put masked_fill index_fill index_copy scatter masked_scatter put",
}
_EFFECTS = {name: effect for effect, names in _NAMES.items() for name in names.split()}
#: These take a tensor only for its shape.
_UNREADING = (Effect.ALLOCATES, Effect.FILLS, Effect.DRAWS)


class Op(NamedTuple):
    #: Without ``new_``, ``_like`` and the underscore of an op in place.
    name: str
    effect: Effect
    #: The positions and names of the arguments that it writes to.
    written: tuple[tuple[int, str], ...]
    #: It computes the new values of its first argument from the old.
    updates: bool


@cache
def describe(function: Any) -> Op:
    schema = function._schema
    own = schema.name.partition("::")[2]
    name = own.removesuffix("_").removeprefix("new_").removesuffix("_like")
    effect = _EFFECTS.get(name, Effect.OTHER)
    if effect is Effect.OTHER:
        if function.is_view or torch.Tag.inplace_view in function.tags:
            effect = Effect.NONE
        elif torch.Tag.nondeterministic_seeded in function.tags:
            floats = [x for x in schema.arguments if str(x.type) == "Tensor"]
            shaped = own.endswith(("_", "_like"))
            effect = Effect.DRAWS if len(floats) <= shaped else Effect.OTHER
        elif torch.Tag.pointwise in function.tags or name in ("where", "lerp"):
            effect = Effect.POINTWISE
    arguments = enumerate(schema.arguments)
    written = tuple((i, x.name) for i, x in arguments if x.alias_info and x.alias_info.is_write)
    if effect is Effect.SCATTERS and not written:
        effect = Effect.OTHER
    updates = own.endswith("_") and effect in (Effect.POINTWISE, Effect.OTHER, Effect.SCATTERS)
    return Op(name, effect, written, updates)


class Call:
    """One op with its arguments: the tensors that it writes to, and the others that it reads."""

    def __init__(
        self, function: Any, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.function, self.op, self.args, self.kwargs = function, op, args, kwargs
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in op.written]
        self.targets = tensors_in(written)
        self.tensors = tensors_in([*args, *kwargs.values()])
        self.sources = [x for x in self.tensors if not any(x is y for y in self.targets)]
        if op.effect in _UNREADING:
            self.sources = []

    def argument(self, name: str) -> Any:
        """Its default if it was left out, and None if the op has no such argument."""
        for index, declared in enumerate(self.function._schema.arguments):
            if declared.name == name:
                given = index < len(self.args)
                return self.args[index] if given else self.kwargs.get(name, declared.default_value)
        return None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, other: Callable[[torch.Tensor], Any], **options: Any) -> Any:
        """Run it with something else in place of each tensor."""

        def swapped(item: Any) -> Any:
            if isinstance(item, (list, tuple)):
                return [swapped(part) for part in item]
            return other(item) if isinstance(item, torch.Tensor) else item

        kwargs = {name: swapped(item) for name, item in self.kwargs.items()}
        return self.function(*map(swapped, self.args), **kwargs | options)


class CallMode(PlainMode):
    """Hands each op on plain tensors that touches values to ``handle``."""

    def handle(self, call: Call) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, describe(func)
        if op.effect is Effect.NONE:
            return func(*args, **kwargs)
        # A wrapper such as DTensor comes back here with the plain tensors inside it.
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        return self.handle(Call(func, op, args, kwargs))
