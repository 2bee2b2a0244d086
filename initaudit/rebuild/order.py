"""Puts a module's children in the order in which they most plausibly run."""

import re
from collections import defaultdict, deque
from itertools import pairwise

from initaudit.model.guesses import Guess, Guesses
from initaudit.model.ops import NormKind
from initaudit.rebuild import names
from initaudit.rebuild.tree import Type, Unit, natural

#: Trying more beginnings of a chain than this would make the search quadratic.
MOST_STARTS = 8
#: ``conv1``, ``conv2_kxk`` and ``a`` count their places; ``dense_4h_to_h`` does not.
_COUNTED = re.compile(r"[^\W\d_]+\d|.*\d$|.$")


def _number(unit: Unit) -> str:
    return unit.name[len(unit.name.rstrip("0123456789")) :]


def _rank(unit: Unit) -> int:
    # fc1 and fc2 are a body, a lone fc is a head.
    if unit.word == "fc" and _number(unit):
        return names.USUAL_ORDER
    found = next((rank for rank, words in names.ORDER if unit.word in words), None)
    if found is None and unit.type is Type.NORM:
        return names.NORM_ORDER
    return names.USUAL_ORDER if found is None else found


def _needs(unit: Unit) -> int:
    """The width that a unit takes. A kernel that could be grouped is taken to be so."""
    entry = unit.entry
    return entry.width_out if entry is not None and entry.is_depthwise else unit.width_in


def _chain_from(first: Unit, units: list[Unit]) -> tuple[int, list[Unit]]:
    """Go on in order where shapes chain, else with the first unit that fits; count the breaks."""
    by_width: dict[int, deque[Unit]] = defaultdict(deque)
    # A unit that keeps the width must come before one that changes it.
    for unit in sorted(units, key=lambda unit: _needs(unit) != unit.width_out):
        by_width[_needs(unit)].append(unit)
    rest, placed, width, breaks = deque(units), {first: None}, first.width_out, 0
    while len(placed) < len(units):
        for queue in (rest, by_width[width]):
            while queue and queue[0] in placed:
                queue.popleft()
        follows = rest[0].takes(width) or not rest[0].width_in
        unit = rest[0] if follows or not by_width[width] else by_width[width][0]
        breaks += not (follows or by_width[width])
        placed[unit] = None
        width = unit.width_out or width
    return breaks, list(placed)


def _chained(units: list[Unit]) -> list[Unit]:
    """The order with the fewest breaks. Of a cycle, that which starts by widening."""
    starts = [unit for unit in units[:MOST_STARTS] if _rank(unit) == _rank(units[0])]
    if all(_COUNTED.match(unit.name) for unit in starts[:2]):
        return _chain_from(units[0], units)[1]
    orders = [_chain_from(start, units) for start in starts]
    return min(orders, key=lambda order: (order[0], _needs(order[1][0])))[1]


def _with_gates(units: list[Unit], gates: list[Unit]) -> list[Unit]:
    """A channel gate follows the grouped convolution of its width, or else the last layer."""
    for gate in gates:
        fitting = [unit for unit in units if unit.width_out == gate.width_out]
        grouped = [u for u in fitting if u.entry and u.entry.is_depthwise] or fitting[-1:]
        if len(fitting) > 2:  # a bottleneck of one width is gated after its middle layer
            grouped = [u for u in fitting if u.entry and not u.entry.is_pointwise]
        units.insert(units.index((grouped or units)[-1]) + 1, gate)
    return units


def _with_norms(units: list[Unit], norms: list[Unit], by_width: bool) -> list[Unit]:
    """Put each norm beside the layer with its number or, failing that, its width."""
    ends = [(unit, unit.exit.type) for unit in units if unit.exit and not unit.has_blocks]
    layers = [unit for unit, last in ends if last is Type.CONV or last is unit.type is Type.LINEAR]
    numbered = {_number(layer): layer for layer in reversed(layers)}
    pairs = [(norm, numbered[_number(norm)]) for norm in norms if _number(norm) in numbered]
    fit_after = sum(norm.width_in == layer.width_out for norm, layer in pairs)
    before = sum(layer.takes(norm.width_in) for norm, layer in pairs) > fit_after
    beside: dict[Unit, Unit] = {}
    for norm, layer in pairs:
        if layer.takes(norm.width_in) if before else norm.width_in in (layer.width_out, 0):
            beside.setdefault(layer, norm)
    taken = set(beside.values())
    free: dict[int, deque[Unit]] = defaultdict(deque)
    for norm in norms:
        if by_width and norm not in taken:
            free[norm.width_in].append(norm)
    for layer in layers:
        if layer not in beside and free[layer.width_out]:
            beside[layer] = free[layer.width_out].popleft()
    taken = set(beside.values())
    result = []
    for unit in units:
        if unit in beside:
            result += [beside[unit], unit] if before else [unit, beside[unit]]
        elif unit not in taken:
            result.append(unit)
    return result


def _sorted(unit: Unit, guesses: Guesses) -> list[Unit]:
    units = sorted(unit.children, key=lambda child: (_rank(child), natural(child.name)))
    if unit.has_attention and not unit.has_blocks:
        # Within a block, attention comes first, and self-attention before cross-attention.
        return sorted(units, key=lambda c: (not c.has_attention, c.word in names.CROSS_ATTENTION))
    norms = [child for child in units if child.type is Type.NORM]
    gates = [child for child in units if child.word in names.SQUEEZE_EXCITE and child.layers][:1]
    aside = {
        *norms,
        *(child for child in units if child.word in names.POSITION_TABLE or not child.layers),
        *(child for child in units if child.word in names.SHORTCUT and not unit.has_blocks),
    }
    if not (main := [child for child in units if child not in aside and child not in gates]):
        return units
    ambiguous = any(a.word != b.word and _rank(a) == _rank(b) for a, b in pairwise(main))
    if ambiguous and not unit.attends and not guesses.holds(Guess.ORDER, unit.path):
        main = sorted(sorted(main, key=lambda child: child.word, reverse=True), key=_rank)
    order = iter(_with_gates(_chained(main), gates))
    units = [child if child in aside else next(order) for child in units]
    if unit.has_attention:
        return units
    by_width = any(child.type is Type.CONV for child in units) or not any(
        c.layers > 1 for c in units
    )
    by_width &= not unit.has_blocks or any(norm.norm_kind is NormKind.BATCH for norm in norms)
    return _with_norms(units, norms, by_width)


def _joins_skip(up: Unit, block: Unit) -> bool:
    """Whether the block takes that layer's output beside a skip of the same width."""
    halves = up.width_out == block.width_out == block.width_in / 2
    return halves and up.layers == 1 < block.layers and not block.is_upsampler


def _join_skips(ups: Unit, blocks: Unit) -> bool:
    """The same for two lists, entry by entry."""
    paired = ups.is_list and blocks.is_list and len(ups.children) == len(blocks.children) > 1
    return paired and all(map(_joins_skip, ups.children, blocks.children))


def _blocks_after_upsamplers(units: list[Unit]) -> list[Unit]:
    """The rising side of a U-shaped network."""
    for up in [unit for unit in units if unit.is_upsampler][:MOST_STARTS]:
        if block := next((u for u in units if _joins_skip(up, u) or _join_skips(up, u)), None):
            units.remove(block)
            units.insert(units.index(up) + 1, block)
    return units


def _walked_together(group: list[Unit], unit: Unit) -> bool:
    if _join_skips(group[0], unit):
        return True
    lists = (group[0], unit)
    if not all(len(u.children) > 1 and u.is_list and not u.is_sequence for u in lists):
        return False
    one_kind = all(len({child.type for child in u.children}) == 1 for u in lists)
    same_length = len(unit.children) == len(group[0].children)
    return one_kind and same_length and not (unit.layers and any(u.layers for u in group))


def _zipped(units: list[Unit]) -> list[Unit]:
    """Lists that a loop walks together, such as ``convs`` and ``norms``, become one."""
    groups: list[list[Unit]] = []
    for unit in units:
        if groups and _walked_together(groups[-1], unit):
            groups[-1].append(unit)
        else:
            groups.append([unit])
    result: list[Unit] = []
    for group in groups:
        rows = zip(*(unit.children for unit in group), strict=True)
        result += group if len(group) == 1 else [child for row in rows for child in row]
    return result


def _fill_gaps(unit: Unit) -> None:
    """A number that is missing from a list was a module without parameters."""
    filled = unit.children[:1]
    for before, child in pairwise(unit.children):
        if len(child.name) < 9 > len(before.name) and int(child.name) > int(before.name) + 1:
            slot = Unit(str(int(before.name) + 1), unit.path, unit)
            slot.type, slot.has_slots = Type.SLOT, True
            filled.append(slot)
        filled.append(child)
    unit.children = filled


def arrange(unit: Unit, guesses: Guesses) -> None:
    """Registration order is kept where the source has it, but for norms that are declared apart."""
    if unit.is_list:
        _fill_gaps(unit)
        return
    if unit.is_sequence:
        return
    if not unit.ordered:
        unit.children = _sorted(unit, guesses)
    elif not unit.has_attention:
        sized = [child for child in unit.children if child.width_out]
        norms = [child for child in sized if child.type is Type.NORM]
        together = any(
            a.type is b.type is Type.NORM and a.word == b.word for a, b in pairwise(sized)
        )
        pairs = [(a, b) for a, b in pairwise(sized) if (a.type, b.type) == (Type.LINEAR, Type.NORM)]
        misfit = any(a.width_in == b.width_in != a.width_out for a, b in pairs)
        if together or misfit:
            unit.children = _with_norms(unit.children, norms, by_width=False)
    unit.children = _zipped(_blocks_after_upsamplers(unit.children))
