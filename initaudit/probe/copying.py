"""A structural copy: new modules, containers and helper objects around the same weights.

``copy.deepcopy`` would run the user's own copying code, fail on locks and process groups, and leave
closures pointing at the original. Whatever cannot be copied by its fields is shared.
"""

import copy
import enum
import random
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from logging import Logger
from typing import Any

import numpy as np
import torch
from torch import nn

#: A module's attribute may lead to a trainer and all its data. Beyond this depth things are shared.
DEEPEST = 6
#: Larger containers and arrays are data, and not the state of a forward pass.
MOST_ITEMS, MOST_BYTES = 1 << 16, 1 << 24

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, type, types.ModuleType})
_SHARED = (type, enum.Enum, Logger, types.ModuleType)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Copier:
    """Each object is copied once, so what was one object stays one. Tensors go to ``stand_in``."""

    def __init__(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._stand_in = stand_in
        #: By id, each original, which is kept alive so that the id stays its own, and its copy.
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, item: Any, depth: int = 0) -> Any:
        if type(item) in _ATOMS:
            return item
        if id(item) in self._made:
            return self._made[id(item)][1]
        if isinstance(item, torch.Tensor):
            return self._stand_in(item)
        if isinstance(item, nn.Module):
            return self._module(item)
        if depth > DEEPEST or isinstance(item, _SHARED):
            return item
        return self._keep(item, self._other(item, depth + 1))

    def _keep(self, item: Any, made: Any) -> Any:
        self._made[id(item)] = item, made
        return made

    def _fields(self, item: Any, made: Any, depth: int) -> Any:
        self._keep(item, made)
        if fields := getattr(item, "__dict__", None):
            vars(made).update({name: self(value, depth) for name, value in [*fields.items()]})
        return made

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            return self._scripted(module)
        kind: Any = type(module)
        if hasattr(kind, "__del__"):  # it would release what the original still uses
            kind = type(kind)(kind.__name__, (kind,), {"__del__": lambda _: None})
        made: nn.Module = self._fields(module, object.__new__(kind), 0)
        return made

    def _scripted(self, module: nn.Module) -> nn.Module:
        """Its state is held in C++, which only a deep copy reaches."""
        made: nn.Module = self._keep(module, copy.deepcopy(module))
        for theirs, ours in zip(module.modules(), made.modules(), strict=True):
            for name, tensor in (*theirs._parameters.items(), *theirs._buffers.items()):
                if tensor is not None:
                    held: Any = ours._parameters if name in ours._parameters else ours._buffers
                    held[name] = self._stand_in(tensor)
        return made

    def _other(self, item: Any, depth: int) -> Any:
        if isinstance(item, _GENERATORS):
            return item if isinstance(item, random.SystemRandom) else copy.deepcopy(item)
        if isinstance(item, np.ndarray):
            return item.copy() if item.nbytes <= MOST_BYTES else item
        if isinstance(item, (dict, list, set, deque, tuple)):
            return self._container(item, depth) if len(item) <= MOST_ITEMS else item
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, self(item.__self__, depth))
        if isinstance(item, types.FunctionType):
            return self._function(item, depth)
        if type(item) is partial:
            parts = self((item.func, item.args, item.keywords), depth - 1)
            return self._fields(item, partial(parts[0], *parts[1], **parts[2]), depth)
        # An object without fields may be a sentinel, which is compared by identity.
        if getattr(item, "__dict__", None) and not hasattr(item, "__del__"):
            with suppress(TypeError):  # its state is held in C
                if not any(vars(kind).get("__slots__") for kind in type(item).__mro__):
                    return self._fields(item, object.__new__(type(item)), depth)
        return item

    def _container(self, item: Any, depth: int) -> Any:
        """A subclass may refuse to be changed, so the base class fills the copy."""
        kind = type(item)
        if isinstance(item, tuple):
            values = [self(value, depth) for value in item]
            same = all(a is b for a, b in zip(values, item, strict=True))
            plain = kind is tuple or hasattr(kind, "_make")
            return tuple.__new__(kind, values) if plain and not same else item
        bases = (OrderedDict, defaultdict, dict, list, set, deque)
        base: Any = next(base for base in bases if isinstance(item, base))
        made = self._fields(item, base.__new__(kind), depth)
        if isinstance(item, defaultdict):
            made.default_factory = item.default_factory
        if isinstance(item, dict):
            for key, value in [*base.items(item)]:
                own = self(key) if isinstance(key, nn.Module) else key
                base.__setitem__(made, own, self(value, depth))
        else:
            limit = (item.maxlen,) if isinstance(item, deque) else ()
            base.__init__(made, item if base is set else [self(x, depth) for x in item], *limit)
        return made

    def _function(self, function: types.FunctionType, depth: int) -> Any:
        """A closure, such as a hook, gets cells of its own."""
        if not function.__closure__:
            return function
        cells = tuple(types.CellType() for _ in function.__closure__)
        code, scope = function.__code__, function.__globals__
        made = self._keep(function, types.FunctionType(code, scope, function.__name__, None, cells))
        made.__defaults__ = self(function.__defaults__, depth)
        made.__kwdefaults__, made.__module__ = function.__kwdefaults__, function.__module__
        for theirs, ours in zip(function.__closure__, cells, strict=True):
            with suppress(ValueError):  # the cell is empty
                ours.cell_contents = self(theirs.cell_contents, depth)
        return self._fields(function, made, depth)
