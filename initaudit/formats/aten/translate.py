"""Add one ATen op to a graph."""

from functools import cache, partial

from initaudit.formats.aten import arithmetic, einsum, layers, moves
from initaudit.formats.aten.builder import Call, Value
from initaudit.model import ops
from initaudit.model.graph import InvalidOpError

TRANSLATIONS = arithmetic.TABLE | moves.TABLE | layers.TABLE | einsum.TABLE

#: Ops that read no tensor's values, with what their result holds.
FILLS = {
    name: constant
    for names, constant in (
        ("zero zeros zeros_like new_zeros", ops.Constant(0.0, 0.0)),
        ("ones ones_like new_ones", ops.Constant(1.0, 0.0)),
        ("randn randn_like", ops.Constant(0.0, 1.0)),
        ("rand rand_like", ops.Constant(0.5, 12**-0.5)),
        ("empty empty_like new_empty new_tensor uniform exponential randint_like", ops.Constant()),
    )
    for name in names.split()
}
#: Likewise, with the position of the number that fills the result.
NUMBER_FILLS = {"full": 1, "full_like": 1, "fill": 1, "new_full": 2, "scalar_tensor": 0}
#: What arguments of an unexpected form raise.
SURPRISES = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
SPARSE_PRODUCTS = ("mm", "matmul", "spmm", "sparse_mm")
IN_PLACE_OPERATORS = "iadd isub imul idiv itruediv ipow iand ior ixor imod ifloordiv"


@cache
def canonical(name: str) -> tuple[str, bool]:
    """An op's key in the tables, and whether it writes to its first argument."""
    bare = name.strip("_")
    if not name.startswith("__"):
        return bare, name.endswith("_")
    if bare in IN_PLACE_OPERATORS.split():
        return bare[1:], True
    return bare, bare == "setitem"


def _fill(call: Call) -> ops.Constant | None:
    if call.name in NUMBER_FILLS:
        number = call.arg(NUMBER_FILLS[call.name], "fill_value", call.kwargs.get("value"))
        return None if isinstance(number, Value) else ops.Constant(float(number.real), 0.0)
    return FILLS.get(call.name)


def _mask(call: Call) -> tuple[float, float] | None:
    """The keep rate and factor of a random mask, followed through its rescaling."""
    operand = call.arg(1, "p", call.kwargs.get("other"))
    if call.name == "bernoulli" and isinstance(operand, float | int):
        return operand, 1.0
    if len(call.inputs) != 1 or call.x.mask is None:
        return None
    keep, factor = call.x.mask
    if call.name in ("div", "truediv") and operand:
        return keep, factor / operand
    return call.x.mask if call.name in ("to", "type_as", "expand", "view") else None


def _expand(call: Call) -> list[Value]:
    translation = TRANSLATIONS.get(call.name)
    if call.name in SPARSE_PRODUCTS and len(call.inputs) == 2 and (rows := call.inputs[0].rows):
        return [arithmetic.summed(call, call.inputs[1], *rows)]
    try:
        results = translation(call) if translation else None
    except SURPRISES as error:
        # A live call with impossible settings has failed in torch. In a file, nothing tried them.
        if isinstance(error, InvalidOpError) and not call.builder.knows_values:
            raise
        results = None  # an overload that the table does not know
    if results is None:
        data = [value for value in call.inputs if value.floating or value.varies]
        results = call.emit(ops.Opaque(call.name), *data)
    if isinstance(results, list):
        return results
    others = call.outputs[1:]
    if translation and call.name.removesuffix("_cell") not in layers.ALL_STACKS:
        others = ()  # indices and saved statistics
    return [results, *(call.emit(ops.Move(), results, shape=other.shape) for other in others)]


def translate(call: Call) -> None:
    """Give the outputs their nodes. The name is canonical, and tensors are passed as ``Value``."""
    builder, outputs = call.builder, call.outputs
    outputs[0].mask = _mask(call)
    fill = _fill(call)
    if fill is not None and not outputs[0].describe:
        outputs[0].describe = partial(builder.describe, constant=fill)
    if fill is not None or outputs[0].mask:
        return
    for value in call.inputs:
        builder.refresh(value)
    varies = any(value.varies for value in call.inputs)
    learned = any(value.learned for value in call.inputs)
    reads_floats = any(value.floating for value in call.inputs)
    if not (varies or learned) and (builder.knows_values or not reads_floats):
        return
    for output in outputs:
        output.varies, output.learned = varies, learned
        if not output.floating:
            output.sources = frozenset().union(
                *(v.sources or {builder.node(v)} for v in call.inputs if not v.constant)
            )
    if any(output.floating for output in outputs):
        for output, result in zip(outputs, _expand(call), strict=False):
            if output.floating:
                output.node = result.node
