"""Gives a module that is one op its type and widths, from its class, name and tensors' shapes."""

import math

from initaudit.rebuild import names
from initaudit.rebuild.tree import StoredKey, Type, Unit


def vector_length(tensor: StoredKey | None) -> int:
    """The length of a tensor that varies along one axis only, else 0."""
    if tensor is None or math.prod(tensor.shape) != max(tensor.shape, default=1):
        return 0
    return math.prod(tensor.shape)


def own_scales(unit: Unit) -> list[StoredKey]:
    """A module's own LayerScale or ReZero tensors."""
    found = sorted(unit.tensors.items())
    return [t for name, t in found if names.word(name) in names.BRANCH_SCALE and vector_length(t)]


def unpack_layers(unit: Unit) -> None:
    """Make children of the plain tensors that stand for layers."""
    for name, tensor in unit.tensors.items():
        stem = name.rstrip("0123456789")
        if name in names.PACKED_ATTENTION and len(tensor.shape) == 2:
            layer, biases = (
                unit.child(names.PACKED_ATTENTION[name]),
                [name.replace("weight", "bias")],
            )
        elif unit.word in names.EXPERTS and len(tensor.shape) == 3:
            layer, biases = unit.child(name), []
        elif stem != name and stem in names.WEIGHT and len(tensor.shape) == 2:  # w1, with b1
            layer, biases = unit.child(name), [bias + name[len(stem) :] for bias in names.BIAS]
        else:
            continue
        layer.path, layer.tensors["weight"] = unit.path, tensor
        if bias := unit.tensor(tuple(biases)):
            layer.tensors["bias"] = bias


def _is_transposed(unit: Unit, shape: tuple[int, ...], bias_length: int) -> bool:
    rows, columns = shape[:2]
    if rows != bias_length == columns or unit.attrs.get("transposed") is True:
        return True
    if unit.kind:
        return names.word(unit.kind) in names.TRANSPOSED
    doubles = unit.word in names.UPSAMPLING and shape[-1] % 2 == 0
    return bias_length in (0, columns) and (doubles or unit.word in names.TRANSPOSED)


def _is_table(unit: Unit) -> bool:
    if unit.kind:
        kind = names.word(unit.kind)
        return kind in names.EMBEDDING and kind not in names.LINEAR_CLASS
    word = unit.parent.word if unit.name.isdecimal() and unit.parent else unit.word
    return word in names.EMBEDDING and word not in names.NOT_A_TABLE


def make_table(unit: Unit) -> None:
    assert unit.weight is not None
    unit.type, unit.width_in, unit.width_out = Type.EMBEDDING, 0, unit.weight.shape[-1]


def _set_layer(unit: Unit, weight: StoredKey) -> None:
    unit.weight, bias = weight, unit.tensor(names.BIAS)
    shape, length = weight.shape, vector_length(bias)
    stacked = len(shape) == 3 and unit.parent is not None and unit.parent.word in names.EXPERTS
    rows, columns = shape[1:] if stacked else shape[:2]
    if len(shape) > 2 and not stacked:
        unit.type, unit.inputs_first = Type.CONV, _is_transposed(unit, shape, length)
        groups = unit.attrs.get("groups")
        columns *= groups if isinstance(groups, int) and 0 < groups <= rows else 1
    elif not length and _is_table(unit):
        make_table(unit)
        return
    else:
        declared = (
            unit.kind == names.INPUTS_FIRST_CLASS or names.INPUTS_FIRST_WEIGHT in unit.tensors
        )
        unit.type, unit.inputs_first = Type.LINEAR, declared or rows != length == columns
    unit.width_in, unit.width_out = (rows, columns) if unit.inputs_first else (columns, rows)
    unit.bias = bias if length == unit.width_out else None


def _is_prelu(unit: Unit, slope: StoredKey | None) -> bool:
    if unit.kind or slope is None or len(unit.tensors) > 1 or unit.is_a(names.NORM):
        return False
    return "weight" in unit.tensors and (slope.shape == (1,) or unit.word in names.ANY_ACTIVATION)


def _vector_type(unit: Unit) -> Type:
    """The type of a module whose tensors, if it has any, are no matrices."""
    gain, said = unit.tensor(names.GAIN), names.word(unit.kind) or unit.word
    if unit.is_a(names.STARTS_AS_IDENTITY):
        return Type.PASSIVE
    if unit.tensor(names.RUNNING_MEAN) or (gain and unit.is_a(names.NORM)):
        return Type.NORM
    if _is_prelu(unit, gain):
        unit.kind = "PReLU"
    if names.activation(unit.kind or unit.name):
        return Type.ACTIVATION
    if own_scales(unit) or (vector_length(gain) and unit.is_a(names.BRANCH_SCALE)):
        return Type.NORM if unit.tensor(names.SHIFT) else Type.SCALE
    if gain or (said in names.NORM if unit.kind else unit.attrs.get("version") == 2):
        return Type.NORM
    passive = any(said in words for words in (names.PASSIVE, names.DROPOUT, names.GLOBAL_POOL))
    return Type.PASSIVE if passive or unit.tensors else Type.SLOT


def _set_vectors(unit: Unit) -> None:
    unit.type, gain = _vector_type(unit), unit.tensor(names.GAIN)
    if unit.type is Type.SCALE:
        unit.weight = next(iter(own_scales(unit)), gain)
    elif unit.type is Type.NORM:
        unit.weight, unit.bias = gain, unit.tensor(names.SHIFT)
        if sized := gain or unit.tensor(names.RUNNING_MEAN):
            unit.width_in = unit.width_out = vector_length(sized) or sized.shape[0]


def _is_matrix(unit: Unit, weight: StoredKey) -> bool:
    """A layer norm over several axes has a weight of that shape too, and a bias like it."""
    bias = unit.tensor(names.BIAS)
    if len(weight.shape) < 2 or (bias is not None and bias.shape == weight.shape):
        return False
    return not ((vector_length(weight) or len(weight.shape) == 2) and unit.is_a(names.NORM))


def set_leaf(unit: Unit) -> bool:
    """Give a type to a module that is one op, whatever children it has. False for any other."""
    weight = unit.tensor(names.WEIGHT)
    inputs, hidden = (unit.tensor((f"weight_{k}_l0", f"weight_{k}")) for k in ("ih", "hh"))
    is_norm = unit.tensor(names.RUNNING_MEAN) or (vector_length(weight) and unit.is_a(names.NORM))
    if weight is not None and _is_matrix(unit, weight):
        _set_layer(unit, weight)
    elif inputs and hidden and len(inputs.shape) == len(hidden.shape) == 2:
        unit.type, unit.width_in = Type.RECURRENT, inputs.shape[1]
        unit.width_out = hidden.shape[1] * (1 + ("weight_ih_l0_reverse" in unit.tensors))
    elif is_norm or not unit.children:
        _set_vectors(unit)
    return unit.type is not Type.GROUP
