"""Pickled module trees: their state-dict keys, classes and plain attributes."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from initaudit.formats import limits
from initaudit.formats.pytorch.pickles import Global, Instance, entries_of
from initaudit.formats.pytorch.tensors import (
    MOST_NESTED,
    QUANTIZED,
    floats_within,
    is_tensor,
    tensor_of,
    unwrap_size,
)
from initaudit.formats.source import InputFile
from initaudit.formats.weights import Group, Leaf, Unread
from initaudit.model.network import Module

LONGEST_ATTRIBUTE = 256
#: The attributes in which quantized layers hide their weights.
PACKED = ("_packed_params", "param")
REGISTRIES = ("_parameters", "_buffers", "_modules")
OWN_FORM = "in a module that pickles itself in a form of its own"


class Parts(NamedTuple):
    """One module, without its children's contents."""

    module: Module
    leaves: dict[str, Leaf]
    children: dict[str, Instance]
    #: The tensors that its state dict leaves out.
    unsaved: dict[str, Leaf]


def module_fields(value: Any) -> dict[Any, Any]:
    """The ``__dict__`` of an ``nn.Module``; empty for anything else."""
    if type(value) is Instance:
        if value.maker.name == "OptimizedModule" and value.args and not value.fields:
            return {"_parameters": {}, "_modules": {"_orig_mod": value.args[0]}}
        # An fx.GraphModule passes it as an argument instead.
        for fields in (value.fields, *value.args[:2]):
            if type(fields) is dict and "_parameters" in fields and "_modules" in fields:
                return fields
    return {}


def plain_attributes(fields: dict[Any, Any]) -> dict[str, Any]:
    """The public fields that hold numbers, text, short tuples of numbers, or functions."""
    found = {}
    for key, value in fields.items():
        if type(key) is str and not key.startswith("_"):
            plain = _plain(unwrap_size(value))
            if plain is not None:
                found[key] = plain
    return found


def _is_number(value: Any) -> bool:
    return type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64)


def _plain(value: Any) -> Any:
    match value:
        case str():
            return value if len(value) <= LONGEST_ATTRIBUTE else None
        case tuple() | list():
            short = len(value) <= limits.AXES.most and all(map(_is_number, value))
            return tuple(value) if short else None
        case Global(name=name) | Instance(maker=Global(name="getattr"), args=(_, str(name))):
            return name[-LONGEST_ATTRIBUTE:].rpartition(".")[2]
    return value if _is_number(value) else None


def holds_quantized(value: Any) -> bool:
    """Whether a quantized tensor lies near the top of this value, as in packed parameters."""
    queue = [value]
    for item in islice(queue, 32):
        if is_tensor(item):
            if item.maker.name == "_rebuild_qtensor":
                return True
        elif type(item) is Instance:
            queue += [item.state, *item.args[:2]]
        elif type(item) in (tuple, list):
            queue += item[:16]
    return False


def packed(value: Any, file: InputFile) -> Unread:
    return Unread(QUANTIZED, floats=floats_within(value, file))


def tensor_attributes(fields: dict[Any, Any], file: InputFile) -> dict[str, Leaf]:
    """The tensors among these fields, and those directly in a list or a dict there."""
    found: dict[str, Leaf] = {}
    for name, value in fields.items():
        if type(name) is str and name not in REGISTRIES:
            inner = enumerate(value) if type(value) in (list, tuple) else entries_of(value).items()
            inside = (pair for pair in islice(inner, MOST_NESTED) if is_tensor(pair[1]))
            items = [(name, value), *((f"{name}.{key}", item) for key, item in inside)]
            found |= {key: tensor_of(item, file) for key, item in items if is_tensor(item)}
    return found


def pickled_parts(instance: Instance, file: InputFile, entries: limits.Budget) -> Parts:
    """The parts of an ``nn.Module``, as ``state_dict`` would name them."""
    fields = module_fields(instance)
    parameters, buffers, children = (entries_of(fields.get(key)) for key in REGISTRIES)
    transient = _set_of(fields.get("_non_persistent_buffers_set"))
    entries.spend(sum(map(len, (fields, parameters, buffers, children, transient))))
    unsaved = {name for name in transient if type(name) is str}
    leaves: dict[str, Leaf] = {}
    for tensors, trainable in ((parameters, None), (buffers, False)):
        for name, value in tensors.items():
            if type(name) is str and name not in unsaved and is_tensor(value):
                leaves[name] = tensor_of(value, file, trainable)
    for name in PACKED:
        if name in fields and holds_quantized(fields[name]):
            leaves[name] = packed(fields[name], file)
    if not fields:
        leaves["weight"] = Unread(QUANTIZED if holds_quantized(instance) else OWN_FORM)
    kind = "GraphModule" if "graph_module" in instance.maker.name else instance.maker.name
    return Parts(
        Module(kind.rpartition(".")[2], plain_attributes(fields)),
        leaves,
        {name: c for name, c in children.items() if type(name) is str and type(c) is Instance},
        tensor_attributes(fields | {name: buffers.get(name) for name in unsaved}, file),
    )


def _set_of(value: Any) -> list[Any]:
    match value:
        case list(members) | Instance(args=(list(members),)):
            return members
    return []


class ModuleWalker:
    """Flattens module trees. The limits hold for all of a file's trees together."""

    def __init__(
        self, file: InputFile, parts_of: Callable[[Instance, InputFile, limits.Budget], Parts]
    ) -> None:
        self._file = file
        self._parts_of = parts_of
        self._known: dict[Instance, Parts] = {}
        self._entries = limits.Budget(limits.ENTRIES, file.path)
        self._modules = limits.Budget(limits.MODULES, file.path)
        self._tensors = limits.Budget(limits.TENSORS, file.path)
        self._names = limits.Budget(limits.NAME_BYTES, file.path)

    def flatten(self, root: Instance, path: tuple[str, ...] = ()) -> Group:
        """A module that is registered twice appears under both names, as in its state dict."""
        group = Group(path)
        stack = [("", root, 0)]
        while stack:
            prefix, instance, depth = stack.pop()
            limits.NESTING.check(depth, self._file.path)
            if instance not in self._known:
                self._known[instance] = self._parts_of(instance, self._file, self._entries)
            module, leaves, children, unsaved = self._known[instance]
            self._modules.spend(len(children))
            self._tensors.spend(len(leaves) + len(unsaved))
            self._names.spend(
                sum(len(prefix) + len(name) for name in (*leaves, *unsaved, *children))
            )
            group.modules[prefix[:-1]] = module
            group.leaves.update((prefix + name, leaf) for name, leaf in leaves.items())
            group.unsaved.update((prefix + name, leaf) for name, leaf in unsaved.items())
            stack += [(f"{prefix}{name}.", c, depth + 1) for name, c in reversed(children.items())]
        if type(config := module_fields(root).get("config")) is Instance:
            self._entries.spend(len(config.fields))
            group.config = plain_attributes(config.fields)
        return group
