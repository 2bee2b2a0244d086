"""Reads the plan of a transformer block from its modules, however they nest and are declared."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from initaudit.model.guesses import Guess, Guesses
from initaudit.model.ops import NormKind
from initaudit.rebuild import names
from initaudit.rebuild.builder import setting
from initaudit.rebuild.groups import projections
from initaudit.rebuild.leaves import own_scales
from initaudit.rebuild.tree import StoredKey, Type, Unit


class Sublayer(NamedTuple):
    """A residual branch: attention and then ``units``, or else ``units`` alone."""

    attention: Unit | None
    units: list[Unit]


class NormedSublayer(NamedTuple):
    """A sublayer with its norms: before it, at the end of its branch, and after the sum."""

    sublayer: Sublayer
    scales: list[StoredKey]
    before: Unit | None = None
    inside: Unit | None = None
    after: Unit | None = None
    #: It runs beside the sublayer before it, on the same norm's output.
    shares_input: bool = False


def is_transformer_like(block: Unit) -> bool:
    """Whether a block has attention, or layer norms beside a feed-forward module."""
    if any(leaf.type is Type.NORM and leaf.norm_kind is NormKind.BATCH for leaf in block.leaves()):
        return any(child.attends for child in (block, *block.children))
    types = {child.type for child in block.children if child.layers < 2}
    has_module = any(child.layers > 1 for child in block.children)
    return block.has_attention or (has_module and Type.NORM in types and Type.CONV not in types)


class BlockPlan:
    """The sublayers, norms and scales of a block, each in order."""

    def __init__(self, block: Unit, width: int) -> None:
        self._block, self._width = block, width
        self.sublayers: list[Sublayer] = []
        self.norms: list[Unit] = []
        self.modulation = block.find(names.MODULATION)
        #: Whether a norm is declared before the first sublayer.
        self.norm_leads = False
        self._scales = own_scales(block)
        #: The sublayer that single layers are being gathered into.
        self._loose: list[Unit] | None = None
        self._visit(block)

    def _visit(self, unit: Unit) -> None:
        for child in self._attention(unit) if unit.attends else unit.children:
            self._place(child)

    def _attention(self, unit: Unit) -> list[Unit]:
        """Add a module's attention. Returns those of its other children that have a known place."""
        taken = set(projections(unit))
        first = min(unit.children.index(child) for child in taken)
        taken |= {child for child in unit.children[:first] if self._note_norm(child)}
        rest = [child for child in unit.children if child not in taken]
        outputs = [c for c in rest if c.layers == 1 and c.width_out == self._width]
        output = [c for c in outputs if c.word in names.ATTENTION_OUTPUT][:1]
        self.sublayers.append(Sublayer(unit, output))
        self._loose = None
        rest = [child for child in rest if child not in output]
        if unit is self._block and not unit.is_a(names.ATTENTION):
            return rest
        # A norm beside a convolution belongs to that: it thins out the keys and values.
        thins = any(child.type is Type.CONV for child in rest)
        return [] if thins else [child for child in rest if child.type is Type.NORM]

    def _note_norm(self, unit: Unit) -> bool:
        inner = unit.word in names.HEAD_NORM or unit.word in names.INNER_NORM
        if unit.type is not Type.NORM or inner or unit.width_in not in (self._width, 0):
            return False
        self.norm_leads |= not self.sublayers
        self.norms.append(unit)
        return True

    def _place(self, unit: Unit) -> None:
        last = self.sublayers[-1] if self.sublayers else None
        if unit is self.modulation or self._note_norm(unit) or unit.word in names.HEAD_NORM:
            return
        if unit.type is Type.SCALE and unit.weight is not None:
            self._scales.append(unit.weight)
        elif unit.type is Type.GROUP and (unit.has_attention or unit.layers < 2):
            self._visit(unit)
        elif unit.type is Type.GROUP:
            self.sublayers.append(Sublayer(None, [unit]))
            self._loose = None
        elif unit.layers and last and last.attention and not last.units and self._is_output(unit):
            last.units.append(unit)
        elif self._loose is not None:
            self._loose.append(unit)
        elif unit.layers and unit.type is not Type.EMBEDDING:
            self._loose = [unit]
            self.sublayers.append(Sublayer(None, self._loose))

    def _is_output(self, unit: Unit) -> bool:
        """Whether a layer outside an attention module projects its output."""
        holder = unit.parent and unit.parent.parent
        nested = holder is not None and holder is not self._block and holder.has_attention
        named = unit.word in names.ATTENTION_OUTPUT
        return unit.width_out == self._width and (
            named or (nested and unit.parent is not self._block)
        )

    def places(self, config: Mapping[str, Any], guesses: Guesses) -> Iterator[NormedSublayer]:
        count, norms = len(self.sublayers), self.norms
        attentions = [sublayer.attention for sublayer in self.sublayers if sublayer.attention]
        cosine = any(names.COSINE_ATTENTION in unit.tensors for unit in attentions)
        sandwich = bool(attentions) and len(norms) == 2 * count
        first = setting([self._block.attrs, config], names.NORM_FIRST_KEYS, bool)
        if first is None and norms and not (sandwich or cosine):
            guess = Guess.PRE_NORM if self._looks_pre_norm() else Guess.POST_NORM
            first = guesses.holds(guess, self._block.path) == (guess is Guess.PRE_NORM)
        # What is left over belongs to a parameterless sublayer, such as a pool, which comes first.
        norms = norms if sandwich or attentions else norms[-count:]
        scales = self._scales[-count:]
        for index, sublayer in enumerate(self.sublayers):
            at = index + len(scales) - count
            place = NormedSublayer(sublayer, [scales[at]] if at >= 0 else [])
            if sandwich:
                yield place._replace(before=norms[2 * index], inside=norms[2 * index + 1])
            elif index >= len(norms):
                yield place._replace(shares_input=bool(norms))
            elif cosine:
                yield place._replace(inside=norms[index])
            else:
                norm = norms[index]
                yield place._replace(before=norm) if first else place._replace(after=norm)

    def _looks_pre_norm(self) -> bool:
        holder = self.norms[0].parent
        if self.norm_leads and holder is not None and (holder.ordered or holder.is_list):
            return True
        if any(
            norm.word in names.PRE_NORM or norm.norm_kind is NormKind.RMS for norm in self.norms
        ):
            return True
        if len(self.norms) != len(self.sublayers) or self._scales:
            return True
        # A stack of pre-norm blocks needs one more norm after it.
        stack: Unit | None = self._block
        for _ in range(3):
            stack = stack and stack.parent
            if stack is not None and stack.ends_in_norm:
                return True
        return False
