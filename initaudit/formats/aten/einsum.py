"""``einsum`` as a chain of matrix products, each operand laid out as ``matmul`` reads it."""

import math

from initaudit.formats.aten.builder import Call, Table, Value
from initaudit.model import ops

TABLE = Table()


def _spelled_out(term: str, rank: int) -> str:
    """An ellipsis as one private letter per axis, aligned at the right as broadcasting is."""
    count = rank - len(term.replace("...", ""))
    return term.replace("...", "".join(chr(0x100 + i) for i in reversed(range(count))))


def _terms(call: Call) -> tuple[list[str], str]:
    left, arrow, right = call.arg(0, "equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        right = "..." * ("..." in left) + "".join(once)
    terms = zip(left.split(","), call.inputs, strict=True)
    return (
        [_spelled_out(term, len(value.shape)) for term, value in terms],
        _spelled_out(right, len(call.shape)),
    )


def _arranged(call: Call, x: Value, term: str, order: str) -> Value:
    if order == term:
        return x
    perm = tuple(map(term.index, order))
    return call.emit(ops.Transpose(perm), x, shape=tuple(x.shape[axis] for axis in perm))


@TABLE.of("einsum")
def _einsum(call: Call) -> Value:
    terms, result = _terms(call)
    if any(len(set(term)) < len(term) for term in terms):  # a diagonal or a trace
        return call.emit(ops.Opaque(call.name), *call.inputs)
    lengths: dict[str, int] = {}
    for term, value in zip(terms, call.inputs, strict=True):
        for letter, length in zip(term, value.shape, strict=True):
            lengths[letter] = max(length, lengths.get(letter, 0))

    def size(letters: str) -> int:
        return math.prod(lengths[letter] for letter in letters)

    a, held = call.inputs[0], terms[0]
    for position, (b, term) in enumerate(zip(call.inputs[1:], terms[1:], strict=True), 2):
        if b.varies and not a.varies and position == 2:  # the weight goes on the right
            a, held, b, term = b, term, a, held
        needed = "".join([result, *terms[position:]])
        inner = "".join(c for c in held if c in term and c not in needed)
        shared = "".join(c for c in held if c in term and c in needed)
        rows = "".join(c for c in held if c not in term)
        columns = "".join(c for c in term if c not in held)
        shape = tuple(lengths[letter] for letter in shared + rows + columns)
        if inner:
            a = _arranged(call, a, held, shared + rows + inner)
            b = _arranged(call, b, term, shared + inner + columns)
            if len(inner) > 1 or len(columns) > 1:
                merged = (*b.shape[: len(shared)], size(inner), size(columns))
                b = call.emit(ops.Move(), b, shape=merged)
            a = call.emit(ops.MatMul(inner=size(inner)), a, b, shape=shape)
        else:
            a = call.emit(ops.Multiply(), a, b, shape=shape)
        held = shared + rows + columns
    if summed := "".join(letter for letter in held if letter not in result):
        return call.emit(ops.Reduce(ops.Reduction.SUM, size(summed)), a)
    untouched = a is call.x and held == result
    return call.emit(ops.Move(), a) if untouched else _arranged(call, a, held, result)
