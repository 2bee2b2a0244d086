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


def _zipped(units: list[Unit]) -> list[Unit]:
    """Lists that a loop walks together, such as ``convs`` and ``norms``, become one."""
    result: list[Unit] = []
    columns: list[list[Unit]] = []
    for unit in [*units, None]:
        is_list = (
            unit is not None and len(unit.children) > 1 and unit.is_list and not unit.is_sequence
        )
        if (
            unit is not None
            and is_list
            and columns
            and len(unit.children) == len(columns[0])
            and (not unit.layers or not any(column[0].layers for column in columns))
        ):
            columns.append(unit.children)
            continue
        if len(columns) > 1:
            result[-1:] = [child for row in zip(*columns, strict=True) for child in row]
        columns = [unit.children] if unit is not None and is_list else []
        result += [unit] if unit is not None else []
    return result


def _fill_gaps(unit: Unit) -> None:
    """A number that is missing from a list was a module without parameters."""
    filled = unit.children[:1]
    for before, child in pairwise(unit.children):
        if len(child.name) < 9 > len(before.name) and int(child.name) > int(before.name) + 1:
            slot = Unit(str(int(before.name) + 1), unit.path, unit)
            slot.job, slot.has_slots, slot.implied = Job.SLOT, True, True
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
