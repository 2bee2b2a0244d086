"""Reads the plan of a block from its children: its sublayers, and where its norms and skips go."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from initaudit.analysis.rebuild import names
from initaudit.analysis.rebuild.builder import norm_kind, setting
from initaudit.analysis.rebuild.leaves import is_excitation, vector_length
from initaudit.analysis.rebuild.transformer import projections
from initaudit.analysis.rebuild.tree import Job, Stored, Unit


class Sublayer(NamedTuple):
    """A residual branch of a transformer block: attention, or else whatever ``units`` compute."""

    attention: Unit | None
    #: For attention, its output projection.
    units: list[Unit]


class Plan:
    """A transformer block, flattened. Its modules may nest and be declared in any order."""

    def __init__(self, block: Unit, width: int) -> None:
        self._block, self._width = block, width
        self.sublayers: list[Sublayer] = []
        self.norms: list[Unit] = []
        self.scales: list[Stored] = own_scales(block)
        self.modulation = block.find(names.MODULATION)
        self.norm_leads = False
        self._loose: list[Unit] | None = None
        self._visit(block)

    def _visit(self, unit: Unit) -> None:
        children = unit.children
        if unit.attends:
            taken = projections(unit)
            rest = [child for child in children if child not in taken]
            layers = [c for c in rest if c.layers == 1 and c.width_out == self._width]
            named = [layer for layer in layers if layer.word in names.ATTENTION_OUTPUT]
            for norm in children[: children.index(taken[0])]:
                self._note_norm(norm)
            self.sublayers.append(Sublayer(unit, named[:1]))
            self._loose = None
            is_flat = (
                unit is self._block
                and sum(c.layers for c in rest if c.word not in names.POSITION_TABLE) > 2
                and not unit.is_a(names.ATTENTION)
            )
            # Apart from a block's own, the other layers of an attention module have no known place.
            reduces = not is_flat and any(child.job is Job.CONV for child in rest)
            children = [c for c in rest if c not in named[:1] and c not in self.norms]
            children = [c for c in children if is_flat or (c.job is Job.NORM and not reduces)]
        for child in children:
            self._place(child)

    def _note_norm(self, unit: Unit) -> bool:
        inner = unit.word in names.HEAD_NORM or unit.word in names.INNER_NORM
        if unit.job is not Job.NORM or inner or unit.width_in not in (self._width, 0):
            return False
        self.norm_leads |= not self.sublayers
        self.norms.append(unit)
        return True

    def _place(self, unit: Unit) -> None:
        last = self.sublayers[-1] if self.sublayers else None
        if unit is self.modulation or self._note_norm(unit) or unit.word in names.HEAD_NORM:
            return
        if unit.job is Job.SCALE and unit.weight is not None:
            self.scales.append(unit.weight)
        elif unit.job is Job.GROUP and (unit.has_attention or unit.layers < 2 or self._wraps(unit)):
            self._visit(unit)
        elif unit.job is Job.GROUP:
            self.sublayers.append(Sublayer(None, [unit]))
            self._loose = None
        elif unit.layers and last and last.attention and not last.units and self._is_output(unit):
            last.units.append(unit)
        elif self._loose is not None:
            self._loose.append(unit)
        elif unit.layers and unit.job is not Job.EMBEDDING:
            self._loose = [unit]
            self.sublayers.append(Sublayer(None, self._loose))

    def _wraps(self, unit: Unit) -> bool:
        """Whether a module holds a norm of the stream beside its layers."""
        sized = [child for child in unit.children if child.width_out]
        ends = (sized[0], sized[-1]) if sized and not unit.find(names.EXPERTS) else ()
        if self._block.has_attention or len(sized) > 1:
            self._loose = None
        return any(end.job is Job.NORM and end.width_in == self._width for end in ends)

    def _is_output(self, unit: Unit) -> bool:
        above = unit.parent
        within = above is not None and above.parent is not None and above.parent.has_attention
        nested = (
            above is not self._block
            and within
            and above is not None
            and above.parent is not self._block
        )
        return unit.width_out == self._width and (nested or unit.word in names.ATTENTION_OUTPUT)

    def norms_first(self, config: Mapping[str, Any], ordered: bool) -> bool:
        """Pre-norm or post-norm."""
        stated = setting([self._block.attrs, config], names.NORM_FIRST_KEYS, bool)
        if stated is not None:
            return bool(stated)
        first = self.norms[0].parent
        if self.norm_leads and (ordered or (first is not None and first.is_list)):
            return True
        if any(norm.word in names.PRE_NORM or norm_kind(norm) == "rms" for norm in self.norms):
            return True
        return (
            len(self.norms) < len(self.sublayers)
            or bool(self.scales)
            or _ends_in_norm(self._block, ordered)
        )


def _ends_in_norm(block: Unit, ordered: bool) -> bool:
    """A stack of pre-norm blocks needs one more norm after it."""
    stack = block
    for _ in range(3):
        if (holder := stack.parent) is None:
            break
        if holder.closing_norm is None:
            holder.closing_norm, passed = False, not ordered
            for child in holder.children:
                passed |= child is stack
                if child.job is Job.NORM and child.word not in names.EMBEDDING:
                    holder.closing_norm |= passed or child.word in names.FINAL_NORM
        if holder.closing_norm:
            return True
        stack = holder
    return False


def own_scales(unit: Unit) -> list[Stored]:
    """A block's own LayerScale or ReZero tensors."""
    found = sorted(unit.tensors.items())
    return [t for name, t in found if names.word(name) in names.BRANCH_SCALE and vector_length(t)]


def is_transformer_like(block: Unit) -> bool:
    """Whether a block has layer norms around linear layers, or attention, and no convolution first."""
    if block.has_attention:
        leaves = (leaf for leaf in block.leaves() if leaf.job is Job.NORM)
        return not any(norm_kind(leaf) == "batch" for leaf in leaves) or block.attends
    direct = [child for child in block.children if child.job is Job.NORM]
    groups = [child for child in block.children if child.job is Job.GROUP and child.layers > 1]
    loose = [child for child in block.children if child.layers == 1]
    per_position = all(norm_kind(norm) != "batch" for norm in direct)
    return bool(direct and groups) and per_position and not any(c.job is Job.CONV for c in loose)


def is_inverted(layers: list[Unit]) -> bool:
    """Whether layers end by projecting a wide or depthwise signal down, which is left linear."""
    if len(layers) < 2 or not layers[-1].is_pointwise or layers[-1].job is not Job.CONV:
        return False
    return layers[-1].width_out < layers[-1].width_in and not layers[-2].is_pointwise


def main_layers(units: list[Unit]) -> list[Unit]:
    """The layers in line, without those of squeeze-and-excitation gates."""
    layers, pending = [], units[::-1]
    while pending:
        unit = pending.pop()
        if unit.job is not Job.GROUP:
            layers += [unit] * unit.layers
        elif not is_excitation(unit):
            pending += reversed(unit.children)
    return layers


def looks_residual(block: Unit, layers: list[Unit]) -> bool:
    """Whether a block has something that only residual blocks have."""
    if block.is_a(names.RESIDUAL_CLASS) or own_scales(block) or block.find(names.MODULATION):
        return True
    if any(
        c.job is Job.SCALE or c.word in names.DROP_PATH or c.word in names.SHORTCUT
        for c in block.children
    ):
        return True
    widens = layers[0].width_out > block.width_out or layers[-1].width_in > block.width_out
    return widens and (len(layers) > 2 or any(leaf.job is Job.NORM for leaf in block.leaves()))
