"""Puts a module's children in the order in which they most plausibly run."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from itertools import pairwise

from initaudit.analysis.rebuild import names
from initaudit.analysis.rebuild.tree import Job, Unit

_NUMBERS = re.compile(r"(\d{1,18})")


def _natural(name: str) -> list[tuple[str, int]]:
    """``conv2`` sorts before ``conv10``."""
    parts = _NUMBERS.split(name.lower())
    return list(zip(parts[::2], [*map(int, parts[1::2]), -1], strict=True))


def number(unit: Unit) -> str:
    return unit.name[len(unit.name.rstrip("0123456789")) :]


def _rank(unit: Unit) -> int:
    # fc1 and fc2 are a body, a lone fc is a head.
    if unit.word == "fc" and number(unit):
        return names.USUAL_ORDER
    found = next((rank for rank, words in names.ORDER if unit.word in words), None)
    if found is None and unit.job is Job.NORM:
        return 7
    return names.USUAL_ORDER if found is None else found


def _chained(units: list[Unit]) -> list[Unit]:
    """Keep the order wherever shapes chain, and else go on with the first unit that fits."""
    by_width: dict[int, deque[Unit]] = defaultdict(deque)
    for unit in units:
        by_width[unit.width_in].append(unit)
    made = Counter(unit.width_out for unit in units if unit.width_in != unit.width_out)
    rest = deque(units)
    # A chain starts at a width that nothing yields.
    starts = (u for u in units if not made[u.width_in] and u.width_in != u.width_out)
    first = (
        units[0]
        if not made[units[0].width_in] or units[0].entry is None
        else next(starts, units[0])
    )
    if units[0].entry is not None and units[0].entry.is_depthwise:
        first = units[0]
    placed = {first: None}
    width = first.width_out
    while len(placed) < len(units):
        for queue in (rest, by_width[width]):
            while queue and queue[0] in placed:
                queue.popleft()
        follows = rest[0].takes(width) or not rest[0].width_in or not by_width[width]
        unit = rest[0] if follows else by_width[width][0]
        placed[unit] = None
        width = unit.width_out or width
    return list(placed)


def _with_norms(units: list[Unit], norms: list[Unit], by_width: bool) -> list[Unit]:
    """Put each norm beside the layer with its number or, failing that, its width."""
    layers = [unit for unit in units if unit.job in (Job.CONV, Job.LINEAR)]
    numbered = {number(layer): layer for layer in reversed(layers)}
    pairs = [(norm, numbered[number(norm)]) for norm in norms if number(norm) in numbered]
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


def _sorted(unit: Unit) -> list[Unit]:
    units = sorted(unit.children, key=lambda child: (_rank(child), _natural(child.name)))
    if unit.has_attention and not unit.has_blocks:
        # Within a block, attention comes first, and self-attention before cross-attention.
        units.sort(key=lambda c: (not c.has_attention, c.word in names.CROSS_ATTENTION))
    norms = [child for child in units if child.job is Job.NORM]
    main = [c for c in units if c.job is not Job.NORM and c.word not in names.SHORTCUT]
    if not main or unit.attends:
        return units
    order = iter(main if unit.has_attention and not unit.has_blocks else _chained(main))
    chosen = set(main)
    units = [next(order) if child in chosen else child for child in units]
    if unit.has_attention:
        return units
    by_width = not unit.has_blocks or any(norm.tensor(names.RUNNING_MEAN) for norm in norms)
    return _with_norms(units, norms, by_width)


def _walked_together(group: list[Unit], unit: Unit) -> bool:
    lists = (group[0], unit)
    if not all(len(u.children) > 1 and u.is_list and not u.is_sequence for u in lists):
        return False
    one_kind = all(len({child.job for child in u.children}) == 1 for u in lists)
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
    result = []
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
            slot.job, slot.has_slots = Job.SLOT, True
            filled.append(slot)
        filled.append(child)
    unit.children = filled


def arrange(unit: Unit, ordered: bool) -> None:
    """Registration order is kept where the source has it, but for norms that are declared apart."""
    if unit.is_list:
        _fill_gaps(unit)
        return
    if unit.is_sequence:
        return
    if not ordered:
        unit.children = _sorted(unit)
    elif not unit.has_attention:
        sized = [child for child in unit.children if child.width_out]
        norms = [child for child in sized if child.job is Job.NORM]
        together = any(a.job is b.job is Job.NORM and a.word == b.word for a, b in pairwise(sized))
        misfit = any(
            b.job is Job.NORM and a.job is Job.LINEAR and a.width_in == b.width_in != a.width_out
            for a, b in pairwise(sized)
        )
        if together or misfit:
            unit.children = _with_norms(unit.children, norms, by_width=False)
    unit.children = _zipped(unit.children)
