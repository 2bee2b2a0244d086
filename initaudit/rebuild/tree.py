"""The tree of modules that keys and ``Model.modules`` spell."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

from initaudit.model.graph import Shape
from initaudit.model.network import Module
from initaudit.model.ops import NormKind
from initaudit.model.tensor import Tensor
from initaudit.rebuild import names

#: Deeper paths are flattened, which bounds every recursion over the tree.
MAX_DEPTH = 24

#: From so many layers on, a numbered row is a plain list, in which names tell no layer apart.
SHORTEST_ROW = 3


_NUMBERS = re.compile(r"(\d{1,18})")


class Type(Enum):
    """What kind of module a unit is."""

    GROUP = auto()
    LINEAR = auto()
    CONV = auto()
    EMBEDDING = auto()
    RECURRENT = auto()
    NORM = auto()
    SCALE = auto()
    ACTIVATION = auto()
    #: Parameterless and anonymous: an activation, a dropout or a pool.
    SLOT = auto()
    PASSIVE = auto()


LAYERS = (Type.LINEAR, Type.CONV, Type.EMBEDDING, Type.RECURRENT)


class StoredKey(NamedTuple):
    key: str
    shape: Shape


class Unit:
    """A module. ``groups.classify`` sets its type and widths, from the leaves upwards."""

    type = Type.GROUP
    #: Channels in and out, or 0. For a grouped convolution, ``width_in`` is that of one group.
    width_in = 0
    width_out = 0
    weight: StoredKey | None = None
    bias: StoredKey | None = None
    #: Rows are inputs: an (in, out) matrix or a transposed convolution.
    inputs_first = False
    #: The first and the last leaf within that have a width.
    entry: Unit | None = None
    exit: Unit | None = None
    #: Counts and flags over the whole subtree.
    layers = 0
    has_slots = False
    has_attention = False
    has_blocks = False
    #: Its own children include the projections of attention.
    attends = False
    #: Its children are numbered, as those of a ``Sequential`` or a ``ModuleList``.
    is_list = False
    #: The source lists its children in the order in which they were declared.
    ordered = False
    #: It is one of a plain list of layers, each of which fits the output of the one before.
    in_row = False
    #: It holds a stack of blocks, and a norm after them.
    ends_in_norm = False

    def __init__(self, name: str, path: str, parent: Unit | None) -> None:
        self.name, self.path, self.parent = name, path, parent
        self.word = names.word(name)
        self.kind = ""
        self.attrs: Mapping[str, Any] = {}
        self.tensors: dict[str, StoredKey] = {}
        self.named: dict[str, Unit] = {}
        self.children: list[Unit] = []

    def child(self, name: str) -> Unit:
        if name not in self.named:
            self.named[name] = Unit(name, f"{self.path}.{name}" if self.path else name, self)
            self.children.append(self.named[name])
        return self.named[name]

    def is_a(self, words: names.Words) -> bool:
        """By its name or its class."""
        return self.word in words or (bool(self.kind) and names.word(self.kind) in words)

    def find(self, words: names.Words) -> Unit | None:
        """The first child of such a name that holds a layer."""
        return next((c for c in self.children if c.layers and c.word in words), None)

    def tensor(self, spellings: tuple[str, ...]) -> StoredKey | None:
        return next((self.tensors[name] for name in spellings if name in self.tensors), None)

    def leaves(self) -> Iterator[Unit]:
        pending = [self]
        while pending:
            unit = pending.pop()
            if unit.type is Type.GROUP:
                pending += reversed(unit.children)
            else:
                yield unit

    @property
    def is_sequence(self) -> bool:
        """Whether its class says that it runs its children in order, and nothing else."""
        return names.word(self.kind) in names.SEQUENCE_CLASS

    @property
    def is_pointwise(self) -> bool:
        return self.weight is not None and all(n == 1 for n in self.weight.shape[2:])

    @property
    def is_depthwise(self) -> bool:
        return self.type is Type.CONV and self.weight is not None and self.weight.shape[1] == 1

    @property
    def is_upsampler(self) -> bool:
        return self.entry is not None and self.entry.type is Type.CONV and self.entry.inputs_first

    @property
    def is_stack(self) -> bool:
        """Whether its weight holds one matrix for each expert."""
        return self.type is Type.LINEAR and self.weight is not None and len(self.weight.shape) == 3

    @property
    def norm_kind(self) -> NormKind:
        if not self.kind and self.tensor(names.RUNNING_MEAN):
            return NormKind.BATCH
        said = (names.word(self.kind), self.word)
        kinds = (kind for word in said for kind, words in names.NORM_KINDS.items() if word in words)
        # State dicts give batch and instance norms a version of their own.
        kind = NormKind(next(kinds, "instance" if self.attrs.get("version") == 2 else "layer"))
        shiftless = self.weight is not None and self.bias is None and self.kind != "LayerNorm"
        return NormKind.RMS if shiftless and kind is NormKind.LAYER else kind

    @property
    def norms_each_position(self) -> bool:
        return self.norm_kind in (NormKind.LAYER, NormKind.RMS)

    def takes(self, width: int) -> bool:
        """Whether its first leaf can be fed this many channels."""
        leaf = self.entry
        if leaf is None or leaf.width_in == width:
            return True
        if leaf.type is not Type.CONV or leaf.is_pointwise or "groups" in leaf.attrs or not width:
            return False
        groups, rest = divmod(width, leaf.width_in)
        # Grouped kernels keep the width, unless they are depthwise and multiply it.
        keeps = leaf.width_out == width or (leaf.width_in == 1 and leaf.width_out % groups == 0)
        return not rest and keeps and not leaf.inputs_first


def _unit_at(root: Unit, path: str, known: dict[str, Unit | None]) -> Unit | None:
    if path not in known:
        segments = [s for s in path.split(".", 4 * MAX_DEPTH) if s not in names.WRAPPERS]
        segments[MAX_DEPTH:] = [".".join(segments[MAX_DEPTH:])] if segments[MAX_DEPTH:] else []
        unit = root
        if not names.NO_LAYERS.isdisjoint(segments):
            return None
        for segment in segments:
            unit = unit.child(segment)
        known[path] = unit
    return known[path]


def natural(name: str) -> list[tuple[str, int]]:
    """A key by which ``conv2`` sorts before ``conv10``."""
    parts = _NUMBERS.split(name.lower())
    return list(zip(parts[::2], [*map(int, parts[1::2]), -1], strict=True))


def _mark_rows(unit: Unit) -> list[tuple[Unit, Shape]]:
    """Find the plain lists in a subtree, and return up to two of its matrices with their units."""
    own = [(unit, tensor.shape) for tensor in unit.tensors.values() if len(tensor.shape) > 1]
    held = {child: _mark_rows(child) for child in unit.children}
    members = [child for child in unit.children if held[child] and child.name[-1:].isdecimal()]
    members.sort(key=lambda child: (child.word, natural(child.name)))
    for _, alike in groupby(members, lambda child: child.word):
        rows: list[list[Unit]] = [[]]
        for child in alike:
            if rows[-1] and held[rows[-1][-1]][0][1][0] != held[child][0][1][1]:
                rows.append([])
            if len(held[child]) == 1:
                rows[-1].append(child)
            else:
                rows.append([])
        row = max(rows, key=len)
        for member in row if len(row) >= max(SHORTEST_ROW, sum(map(len, rows)) / 2) else ():
            member.in_row, inner = True, held[member][0][0]
            while inner.parent is not None and inner is not unit:
                inner.word, inner = inner.word and "layer", inner.parent
    return [*own, *(matrix for found in held.values() for matrix in found)][:2]


def build_tree(modules: Mapping[str, Module], tensors: Mapping[str, Tensor]) -> Unit:
    """The root. Modules that hold no tensor stay, since they may be activations.

    Only the list of modules gives an order. That of the keys is lost in many ways, and is not used.
    """
    root = Unit("", "", None)
    known: dict[str, Unit | None] = {"": root}
    for path, module in modules.items():
        if unit := _unit_at(root, path, known):
            # A wrapper comes before what it wraps, so the inner class wins.
            unit.kind, unit.attrs = module.kind.removeprefix("Parametrized"), module.attrs
    declared = {unit: len(unit.children) for unit in known.values() if unit}
    for key in sorted(tensors):
        path, _, name = key.rpartition(".")
        if tensors[key].size and (unit := _unit_at(root, path, known)):
            unit.tensors[name] = StoredKey(key, tensors[key].shape)
    for unit, count in declared.items():
        unit.ordered = 0 < count == len(unit.children)
    _mark_rows(root)
    return root
