"""What a module with children is, as far as those children show."""

from itertools import pairwise

from initaudit.model.guesses import Guesses
from initaudit.rebuild import names
from initaudit.rebuild.leaves import make_table, set_leaf, unpack_layers
from initaudit.rebuild.order import arrange
from initaudit.rebuild.tree import LAYERS, Type, Unit


def projections(unit: Unit) -> list[Unit]:
    """The children of an attention module that make its query, key and value."""
    found = [child for words in names.ATTENTION_INPUTS if (child := unit.find(words))]
    return found or [child for child in unit.children if is_head_list(child)][:1]


def _is_head(unit: Unit) -> bool:
    return unit.attends and unit.layers == 3 and unit.width_out < unit.width_in


def is_head_list(unit: Unit) -> bool:
    """Attention that is written as one module for each head."""
    return unit.type is Type.GROUP and unit.is_list and all(map(_is_head, unit.children))


def _attends(unit: Unit) -> bool:
    if fused := unit.find(names.FUSED_QKV):
        return fused.layers == 1
    if unit.is_a(names.ATTENTION) and unit.find(names.FUSED_IN_ATTENTION):
        return True
    if not unit.find(names.QUERY):
        return not any(map(unit.find, names.ATTENTION_INPUTS)) and bool(projections(unit))
    return bool(unit.find(names.KEY_VALUE) or (unit.find(names.KEY) and unit.find(names.VALUE)))


def is_block(unit: Unit) -> bool:
    """Whether it is one of a row of custom modules, with several layers and no such row inside."""
    if unit.type is not Type.GROUP or unit.parent is None or unit.has_blocks or not unit.layers:
        return False
    by_class = names.word(unit.kind) in names.RESIDUAL_CLASS
    if ((unit.is_list or unit.is_sequence) and not by_class) or unit.parent.word in names.EXPERTS:
        return False
    # A residual block's branch may have a class of such a name too.
    is_branch = names.word(unit.parent.kind) in names.RESIDUAL_CLASS
    in_a_row = unit.name[-1:].isdecimal() or (unit.is_a(names.RESIDUAL_CLASS) and not is_branch)
    wraps = by_class or any(child.word in names.BESIDE_A_SKIP for child in unit.children)
    return in_a_row and (unit.layers > 1 or wraps) and not (is_excitation(unit) or _is_head(unit))


def is_excitation(unit: Unit) -> bool:
    """A squeeze-and-excitation gate: two pointwise layers that narrow and widen again."""
    if unit.layers != 2:
        return False
    layers = [leaf for leaf in unit.leaves() if leaf.layers]
    if not all(leaf.is_pointwise for leaf in layers):
        return False
    first, second = layers
    narrows = first.width_in == second.width_out > first.width_out == second.width_in
    named = all(leaf.type is Type.CONV and leaf.word in names.EXCITE_LAYER for leaf in layers)
    return narrows and (named or unit.is_a(names.SQUEEZE_EXCITE))


def gated_inputs(units: list[Unit]) -> list[Unit]:
    """The two matrices side by side, gate first, if these are the three of a gated feed-forward."""
    layers = [unit for unit in units if unit.layers]
    if len(layers) != 3 or any(unit.type is not Type.LINEAR for unit in layers):
        return []
    for down in reversed(layers):
        ups = sorted((u for u in layers if u is not down), key=lambda u: u.word not in names.GATE)
        mirrored = all((u.width_in, u.width_out) == (down.width_out, down.width_in) for u in ups)
        # Unless names say otherwise, layers that chain in the declared order are a chain.
        if down.width_in == down.width_out:
            mirrored &= ups[0].word in names.GATE
        elif down is layers[1]:
            mirrored &= any(up.word in names.GATED_INPUT for up in ups)
        if mirrored:
            return ups
    return []


def flip(unit: Unit) -> None:
    """Read a layer's rows as its inputs after all."""
    unit.inputs_first = not unit.inputs_first
    unit.width_in, unit.width_out = unit.width_out, unit.width_in


def _settle_layouts(unit: Unit) -> None:
    """Where neither a class nor a bias tells how a weight is read, its neighbours do."""
    sized = [child for child in unit.children if child.width_in]
    unsure = {
        c for c in sized if c.weight and not (c.kind or c.inputs_first or c.type is Type.NORM)
    }
    unsure = {c for c in unsure if c.bias is None or c.width_in == c.width_out}
    if any(child.type is Type.LINEAR and child.inputs_first for child in sized):
        for child in unsure:
            if child.type is Type.LINEAR:
                flip(child)
    for child, after in pairwise(sized):
        # What follows takes the weight's columns, so those are its outputs.
        if child not in unsure or not child.width_in == after.width_in != child.width_out:
            continue
        if child.type is Type.CONV and after.type is Type.NORM and unit.is_list:
            flip(child)
        elif child.type is Type.LINEAR and not child.inputs_first:
            in_list = unit.is_list and child.width_out > child.width_in and after.bias
            if after.type is Type.RECURRENT or (
                child is sized[0] and (in_list or after.has_blocks)
            ):
                make_table(child)
    convs = [child for child in sized if child.type is Type.CONV]
    for before, child in pairwise(convs):
        follows_flipped = before.inputs_first and child in unsure and not child.inputs_first
        if follows_flipped and before.width_out == child.width_out != child.width_in:
            flip(child)


def _set_widths(unit: Unit) -> None:
    sized = [child for child in unit.children if child.width_out]
    if not unit.has_blocks:
        sized = [child for child in sized if child.word not in names.SHORTCUT] or sized
    if not sized:
        return
    unit.entry, unit.exit = sized[0].entry, sized[-1].exit
    unit.width_in, unit.width_out = sized[0].width_in, sized[-1].width_out
    # These give back the width that they take, in whatever order their layers are declared.
    first = None
    if unit.attends:
        first = projections(unit)[0]
    elif ups := gated_inputs(unit.children):
        first = ups[0]
    elif unit.find(names.EXPERTS) or names.STATE_SPACE_DECAY in unit.tensors:
        first = unit.find(names.ROUTER) or unit.find(names.FUSED_IN_ATTENTION) or sized[0]
    if first is not None:
        unit.entry, unit.width_in, unit.width_out = first.entry, first.width_in, first.width_in
    if unit.attends and unit.layers == 3 and (value := unit.find(names.VALUE)):
        unit.width_out = value.width_out


def _ends_in_norm(unit: Unit) -> bool:
    passed = not unit.ordered
    for child in unit.children:
        passed = passed or child.has_blocks
        is_norm = child.type is Type.NORM and child.word not in names.EMBEDDING
        if is_norm and (passed or child.word in names.FINAL_NORM):
            return True
    return False


def classify(unit: Unit, guesses: Guesses) -> None:
    """Fill in a subtree, and put each module's children in the order in which they run."""
    unpack_layers(unit)
    is_leaf = set_leaf(unit)
    if is_leaf and unit.type is not Type.NORM:  # a norm may carry its own activation
        unit.children = []
    for child in unit.children:
        classify(child, guesses)
    if is_leaf:
        unit.children = [child for child in unit.children if not child.layers]
        unit.layers = int(unit.type in LAYERS)
        unit.entry = unit.exit = unit if unit.width_out else None
        unit.has_slots = unit.type in (Type.SLOT, Type.ACTIVATION)
        return
    unit.is_list = all(child.name.isdecimal() for child in unit.children)
    if unit.is_list:
        unit.children.sort(key=lambda child: (len(child.name), child.name))
    _settle_layouts(unit)
    unit.layers = sum(child.layers for child in unit.children)
    unit.attends = _attends(unit)
    unit.has_attention = unit.attends or any(child.has_attention for child in unit.children)
    unit.has_blocks = any(child.has_blocks or is_block(child) for child in unit.children)
    arrange(unit, guesses)
    unit.has_slots = any(child.has_slots for child in unit.children)
    unit.ends_in_norm = unit.has_blocks and _ends_in_norm(unit)
    _set_widths(unit)
