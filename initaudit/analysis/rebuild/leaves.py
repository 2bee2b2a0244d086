"""Gives each module its job and its widths, from its class, its name and its tensors' shapes."""

from __future__ import annotations

import math
from itertools import pairwise

from initaudit.analysis.rebuild import names
from initaudit.analysis.rebuild.order import arrange
from initaudit.analysis.rebuild.tree import LAYERS, Job, Stored, Unit


def vector_length(tensor: Stored | None) -> int:
    """The length of a tensor that varies along one axis only, else 0."""
    if tensor is None or math.prod(tensor.shape) != max(tensor.shape, default=1):
        return 0
    return math.prod(tensor.shape)


def _factors(unit: Unit, words: names.Words) -> list[Stored]:
    """One adapter factor for each adapter name, kept as a module or as a plain tensor."""
    found = [tensor for name, tensor in unit.tensors.items() if names.word(name) in words]
    for child in unit.children:
        if child.word in words:
            found += [t for holder in (child, *child.children) for t in holder.tensors.values()]
    return [tensor for tensor in found if len(tensor.shape) > 1]


def _unpack_attention(unit: Unit) -> None:
    """``nn.MultiheadAttention`` holds its projections as plain tensors."""
    for name, bias in reversed(names.PACKED_ATTENTION.items()):
        if f"{name}_weight" in unit.tensors:
            layer = unit.child("qkv" if bias else name)
            layer.path = unit.path
            layer.tensors["weight"] = unit.tensors[f"{name}_weight"]
            if bias in unit.tensors:
                layer.tensors["bias"] = unit.tensors[bias]
            unit.children.insert(0, unit.children.pop(unit.children.index(layer)))


def _unpack_weights(unit: Unit) -> None:
    """Tensors that stand for layers: stacked experts, or ``w1`` and ``b1`` of a handwritten net."""
    stacked = unit.word in names.EXPERTS
    for name, tensor in unit.tensors.items():
        stem, number = name.rstrip("0123456789"), name[len(name.rstrip("0123456789")) :]
        if (stacked and len(tensor.shape) == 3) or (
            number and stem in names.WEIGHT and len(tensor.shape) == 2
        ):
            layer = unit.child(name)
            layer.path, layer.tensors["weight"] = unit.path, tensor
            if bias := unit.tensor((f"{name}_bias", *(f"{b}{number}" for b in names.BIAS))):
                layer.tensors["bias"] = bias


def _set_layer(unit: Unit, weight: Stored) -> None:
    shape, kind = weight.shape, names.word(unit.kind)
    unit.weight, bias = weight, unit.tensor(names.BIAS)
    stacked = len(shape) == 3 and unit.parent is not None and unit.parent.word in names.EXPERTS
    rows, columns = shape[1:] if stacked else shape[:2]
    length = vector_length(bias)
    if len(shape) > 2 and not stacked:
        unit.job, groups = Job.CONV, unit.attrs.get("groups")
        groups = groups if isinstance(groups, int) and groups > 0 else 1
        named = kind in names.TRANSPOSED if kind else unit.word in names.TRANSPOSED and not length
        # Even kernels are for doubling the size.
        named |= (
            not (kind or shape[-1] % 2) and length in (0, columns) and unit.word in names.UPSAMPLING
        )
        by_bias = rows != length == columns or (
            length == rows == columns and unit.is_a(names.TRANSPOSED)
        )
        unit.inputs_first = named or by_bias or unit.attrs.get("transposed") is True
        columns *= groups
    elif not length and kind not in names.LINEAR_CLASS and _is_table(unit):
        unit.job, unit.width_out = Job.EMBEDDING, columns
        return
    else:
        unit.job = Job.LINEAR
        unit.inputs_first = (
            unit.kind == names.INPUTS_FIRST_CLASS
            or names.INPUTS_FIRST_WEIGHT in unit.tensors
            or rows != length == columns
        )
    unit.width_in, unit.width_out = (rows, columns) if unit.inputs_first else (columns, rows)
    unit.bias = bias if length == unit.width_out else None


def _is_table(unit: Unit) -> bool:
    if unit.kind:
        return names.word(unit.kind) in names.EMBEDDING
    named = unit.parent if unit.name.isdecimal() and unit.parent else unit
    return named.word in names.EMBEDDING and not any(
        named.word in words for words in (names.HEAD, names.NOT_A_TABLE)
    )


def _set_vector_job(unit: Unit) -> None:
    gain, shift = unit.tensor(names.GAIN), unit.tensor(names.SHIFT)
    mean = unit.tensor(names.RUNNING_MEAN)
    scale = next(
        (t for name, t in unit.tensors.items() if names.word(name) in names.BRANCH_SCALE), None
    )
    if unit.is_a(names.STARTS_AS_IDENTITY):
        unit.job = Job.PASSIVE
    elif names.activation(unit.kind or unit.name) == "prelu" or (
        gain
        and not shift
        and (unit.word in names.ANY_ACTIVATION or gain.shape == (1,))
        and not unit.is_a(names.NORM)
        and not scale
    ):
        unit.job, unit.kind = Job.ACTIVATION, unit.kind or "PReLU"
    elif mean or (
        gain and (unit.is_a(names.NORM) or (not scale and not unit.is_a(names.BRANCH_SCALE)))
    ):
        unit.job, unit.weight, unit.bias = Job.NORM, gain, shift
        shape = (gain or mean or Stored("", ())).shape
        unit.width_in = unit.width_out = vector_length(gain or mean) or shape[0]
    elif vector_length(scale or gain) and not shift:
        unit.job, unit.weight = Job.SCALE, scale or gain
    else:
        _set_parameterless_job(unit)


def _set_parameterless_job(unit: Unit) -> None:
    said = names.word(unit.kind) or unit.word
    if names.activation(unit.kind or unit.name):
        unit.job = Job.ACTIVATION
    elif (said in names.NORM and unit.kind) or (not unit.kind and unit.attrs.get("version") == 2):
        unit.job = Job.NORM
    elif unit.tensors or any(
        said in words for words in (names.PASSIVE, names.DROPOUT, names.GLOBAL_POOL)
    ):
        unit.job = Job.PASSIVE
    else:
        unit.job = Job.SLOT


def _set_leaf(unit: Unit) -> bool:
    """Give a job to a module that is one op, whatever children it has."""
    weight = unit.tensor(names.WEIGHT)
    recurrent = unit.tensor(("weight_ih_l0", "weight_ih"))
    hidden = unit.tensor(("weight_hh_l0", "weight_hh"))
    is_matrix = weight is not None and len(weight.shape) > 1
    if is_matrix and (unit.is_a(names.NORM) and "conv" not in unit.word + unit.kind.lower()):
        bias = unit.tensor(names.BIAS)
        is_matrix = not (vector_length(weight) or (bias and weight and bias.shape == weight.shape))
    unit.adapters = list(
        zip(_factors(unit, names.LORA_DOWN), _factors(unit, names.LORA_UP), strict=False)
    )
    if weight is not None and is_matrix:
        _set_layer(unit, weight)
    elif unit.adapters:
        unit.job = Job.LINEAR
        unit.width_in, unit.width_out = unit.adapters[0][0].shape[1], unit.adapters[0][1].shape[0]
    elif recurrent and hidden and len(recurrent.shape) == len(hidden.shape) == 2:
        unit.job, unit.width_in = Job.RECURRENT, recurrent.shape[1]
        unit.width_out = hidden.shape[1] * (1 + ("weight_ih_l0_reverse" in unit.tensors))
    elif (
        not unit.children
        or unit.tensor(names.RUNNING_MEAN)
        or (unit.is_a(names.NORM) and vector_length(weight))
    ):
        _set_vector_job(unit)
    else:
        return False
    return True


def projections(unit: Unit) -> list[Unit]:
    """The children of an attention module that make its query, key and value."""
    return [found for words in names.ATTENTION_INPUTS if (found := unit.find(words))]


def own_scales(unit: Unit) -> list[Stored]:
    """A module's own LayerScale or ReZero tensors."""
    found = sorted(unit.tensors.items())
    return [t for name, t in found if names.word(name) in names.BRANCH_SCALE and vector_length(t)]


def _attends(unit: Unit) -> bool:
    if fused := unit.find(names.FUSED_QKV):
        return fused.layers == 1
    if unit.is_a(names.ATTENTION) and unit.find(names.FUSED_IN_ATTENTION):
        return True
    if not unit.find(names.QUERY):
        return False
    return bool(unit.find(names.KEY_VALUE) or (unit.find(names.KEY) and unit.find(names.VALUE)))


def flip(unit: Unit) -> None:
    """Read a layer's rows as its inputs after all."""
    unit.inputs_first = not unit.inputs_first
    unit.width_in, unit.width_out = unit.width_out, unit.width_in


def _settle_layouts(unit: Unit) -> None:
    """Where a bias does not tell the layout, the neighbours do."""
    sized = [child for child in unit.children if child.width_in]
    if any(c.job is Job.LINEAR and c.inputs_first and not c.kind for c in sized):
        for child in sized:
            undecided = child.bias is None or child.width_in == child.width_out
            if child.job is Job.LINEAR and undecided and not child.inputs_first:
                flip(child)
    for child, after in pairwise(sized):
        undecided = child.job is Job.CONV and not (child.kind or child.bias or child.inputs_first)
        fits_flipped = child.width_in == after.width_in != child.width_out
        if (
            undecided
            and after.job is Job.NORM
            and fits_flipped
            and unit.is_list
            and not child.is_pointwise
        ):
            flip(child)
    convs = [child for child in sized if child.job is Job.CONV and not child.kind]
    for before, child in pairwise(convs):
        if (
            before.inputs_first
            and not (child.bias or child.inputs_first)
            and (before.width_out == child.width_out != child.width_in)
        ):
            flip(child)


def _is_numbered(unit: Unit) -> bool:
    within = unit.parent is not None and names.word(unit.parent.kind) in names.RESIDUAL_CLASS
    return unit.name[-1:].isdecimal() or (unit.is_a(names.RESIDUAL_CLASS) and not within)


def _wraps_a_branch(unit: Unit) -> bool:
    named = any(child.word in names.BESIDE_A_SKIP for child in unit.children)
    return named or names.word(unit.kind) in names.RESIDUAL_CLASS


def is_block(unit: Unit) -> bool:
    """Whether it is one of a row of custom modules, with several layers and no such row inside."""
    custom = not (unit.is_list or unit.is_sequence) or names.word(unit.kind) in names.RESIDUAL_CLASS
    in_experts = unit.parent is not None and unit.parent.word in names.EXPERTS
    several = unit.job is Job.GROUP and not in_experts and unit.layers > 0
    several = several and (unit.layers > 1 or _wraps_a_branch(unit))
    return (
        several and custom and _is_numbered(unit) and not (unit.has_blocks or is_excitation(unit))
    )


def is_excitation(unit: Unit) -> bool:
    """A squeeze-and-excitation gate: two pointwise layers that narrow and widen again."""
    if unit.layers != 2 or unit.job is not Job.GROUP:
        return False
    layers = [leaf for leaf in unit.leaves() if leaf.layers]
    if len(layers) != 2 or not all(leaf.is_pointwise for leaf in layers):
        return False
    first, second = layers
    narrows = first.width_in == second.width_out > first.width_out == second.width_in
    named = all(leaf.job is Job.CONV and leaf.word in names.EXCITE_LAYER for leaf in layers)
    return narrows and (named or unit.is_a(names.SQUEEZE_EXCITE))


def _sum_up(unit: Unit) -> None:
    children = unit.children
    main = [c for c in children if c.width_out and (c.word not in names.SHORTCUT or c.has_blocks)]
    sized = [c for c in children if c.width_out] if unit.has_blocks or not main else main
    if sized:
        unit.entry, unit.exit = sized[0].entry, sized[-1].exit
        unit.width_in, unit.width_out = sized[0].width_in, sized[-1].width_out
    if unit.attends:
        query = unit.find(names.QUERY) or unit.find(names.FUSED_QKV) or sized[0]
        unit.entry, unit.width_in, unit.width_out = query.entry, query.width_in, query.width_in
    elif ups := gated_inputs(children):
        unit.entry, unit.width_in, unit.width_out = ups[0], ups[0].width_in, ups[0].width_in
    elif unit.find(names.EXPERTS) or names.STATE_SPACE_DECAY in unit.tensors:
        first = unit.find(names.ROUTER) or unit.find(names.FUSED_IN_ATTENTION) or unit
        unit.entry, unit.width_in, unit.width_out = first.entry, first.width_in, first.width_in


def gated_inputs(units: list[Unit]) -> list[Unit]:
    """The two matrices side by side, gate first, if these are the three of a gated feed-forward."""
    layers = [unit for unit in units if unit.layers]
    if len(layers) != 3 or any(unit.job is not Job.LINEAR for unit in layers):
        return []
    for down in reversed(layers):
        ups = sorted((u for u in layers if u is not down), key=lambda u: u.word not in names.GATE)
        mirrored = all((u.width_in, u.width_out) == (down.width_out, down.width_in) for u in ups)
        # Three square layers are a chain, and so are three that widen, narrow and widen again.
        chain = down is layers[1] and not any(u.word in names.GATED_INPUT for u in ups)
        if (
            mirrored
            and not chain
            and (down.width_in != down.width_out or ups[0].word in names.GATE)
        ):
            return ups
    return []


def classify(unit: Unit, ordered: bool) -> None:
    """Fill in a subtree, and put each module's children in the order in which they run."""
    _unpack_attention(unit)
    _unpack_weights(unit)
    if _set_leaf(unit):
        unit.layers = int(unit.job in LAYERS)
        unit.entry = unit.exit = unit if unit.width_out else None
        # A norm may carry its own activation.
        unit.children = unit.children if unit.job is Job.NORM else []
        for child in unit.children:
            classify(child, ordered)
        unit.has_slots = unit.job in (Job.SLOT, Job.ACTIVATION)
        return
    for child in unit.children:
        classify(child, ordered)
    if unit.is_list and not ordered:
        unit.children.sort(key=lambda child: (len(child.name), child.name))
    _settle_layouts(unit)
    unit.layers = sum(child.layers for child in unit.children)
    unit.attends = _attends(unit)
    unit.has_attention = unit.attends or any(child.has_attention for child in unit.children)
    unit.has_blocks = any(child.has_blocks or is_block(child) for child in unit.children)
    arrange(unit, ordered)
    unit.has_slots = any(child.has_slots for child in unit.children)
    _sum_up(unit)
    passed = not ordered
    for child in unit.children if unit.has_blocks else ():
        passed = passed or child.has_blocks
        if child.job is Job.NORM and child.word not in names.EMBEDDING:
            unit.ends_in_norm |= passed or child.word in names.FINAL_NORM
