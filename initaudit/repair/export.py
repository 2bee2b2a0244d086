"""A whole plan as a Python function, which is right at another size or refuses to run there."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

from initaudit.analysis.facts import Facts
from initaudit.repair.actions import Repair
from initaudit.repair.formulas import Formula, formula_of
from initaudit.repair.source import NUMBER, as_code, source_key, suggest
from initaudit.repair.stored import on_stored

_MATCHING = '''
def matching(model, pattern, axes):
    """The tensors with so many axes whose key fits the pattern, where * is any number."""
    fits = re.compile(re.escape(pattern).replace(r"\\*", r"\\d+")).fullmatch
    state = model.state_dict(keep_vars=True).items()
    keys = {key: x for key, x in state if fits(key) and x.ndim == axes}
    return [keys[key] for key in sorted(keys, key=lambda k: [*map(int, re.findall(r"\\d+", k))])]
'''
_REQUIRE = """
def require(condition):
    if not condition:
        raise ValueError("this plan was made for a model of another size or layout")
"""
_SHAPES = """
def shapes(model, pattern, axes):
    return [tuple(tensor.shape) for tensor in matching(model, pattern, axes)]
"""

Rounds = Sequence[tuple[Facts, list[Repair]]]
#: A key with a star for each number, and the number of axes.
Pattern = tuple[str, int]


def _families(facts: Facts) -> dict[Pattern, list[str]]:
    """The model's parameters by pattern, each list in the order of its numbers."""
    families = defaultdict(list)
    for name, tensor in facts.model.tensors.items():
        families[NUMBER.sub("*", source_key(facts, name)), len(tensor.shape)].append(name)
    for names in families.values():
        names.sort(key=lambda name: [*map(int, NUMBER.findall(source_key(facts, name)))])
    return families


def _matching(pattern: Pattern) -> str:
    return f"matching(model, {pattern[0]!a}, {pattern[1]})"


def _loop(facts: Facts, pattern: Pattern, cut: str, formula: Formula, count: int) -> list[str]:
    per_tensor = facts.topology.depth / count
    branches = f"{per_tensor:g} * " * (per_tensor != 1) + f"len({_matching(pattern)})"
    call = formula.call.format(weight="tensor", branches=branches)
    return [f"for tensor in {_matching(pattern)}{cut}:", f"    {call}"]


def _row(
    facts: Facts, pattern: Pattern, formulas: list[Formula | None]
) -> tuple[list[str], list[str]] | None:
    """Conditions and loops for a row of tensors that are alike, but for the first and the last."""
    calls = [formula and formula.call for formula in formulas]
    middle = calls[len(calls) // 2]
    if any(call != middle for call in calls[1:-1]) or (len(calls) == 2 and calls[0] != calls[1]):
        return None
    first, last = calls[0] != middle, calls[-1] != middle
    cuts = {f"[{'1' * first}:{'-1' * last}]".replace("[:]", ""): formulas[len(calls) // 2]}
    cuts |= {"[:1]": formulas[0]} if first else {}
    cuts |= {"[-1:]": formulas[-1]} if last else {}
    loops = [_loop(facts, pattern, cut, x, len(calls)) for cut, x in cuts.items() if x]
    condition = f"len({_matching(pattern)}) > {first + last}"
    return [condition], [line for loop in loops for line in loop]


def _family(
    facts: Facts, pattern: Pattern, names: list[str], formulas: Mapping[str, Formula]
) -> tuple[list[str], list[str]] | None:
    """Where a family is no row, its last number may be a place within a block."""
    own = [formulas.get(name) for name in names]
    if pattern[0].count("*") < 2 or len({formula and formula.call for formula in own}) == 1:
        return _row(facts, pattern, own)
    places = defaultdict(list)
    for name, formula in zip(names, own, strict=True):
        number = NUMBER.findall(source_key(facts, name))[-1]
        places[number.join(pattern[0].rsplit("*", 1)), pattern[1]].append(formula)
    rows = [_row(facts, place, found) for place, found in places.items()]
    total = " + ".join(f"len({_matching(place)})" for place in places)
    conditions, lines = [f"len({_matching(pattern)}) == {total}"], list[str]()
    for row in filter(None, rows):
        conditions, lines = conditions + row[0], lines + row[1]
    return (conditions, lines) if all(rows) else None


def _at_any_size(rounds: Rounds, scheme: str) -> tuple[list[str], list[str]] | None:
    formulas: dict[str, Formula] = {}
    for facts, repairs in rounds:
        for repair in as_code(facts, repairs):
            formula = formula_of(facts, repair, scheme)
            if formula is None or [*on_stored(facts, [repair])] != [repair]:
                return None
            formulas[repair.tensor] = formula
    facts, conditions, lines = rounds[0][0], list[str](), list[str]()
    for pattern, names in _families(facts).items():
        if not formulas.keys().isdisjoint(names):
            if (found := _family(facts, pattern, names, formulas)) is None:
                return None
            conditions, lines = conditions + found[0], lines + found[1]
    return conditions, lines


def _at_this_size(rounds: Rounds) -> tuple[list[str], list[str]]:
    facts, conditions = rounds[0][0], []
    changed = {repair.tensor for at, repairs in rounds for repair in on_stored(at, repairs)}
    for (pattern, axes), names in _families(facts).items():
        if not changed.isdisjoint(names):
            # An exporter may have transposed a matrix, or merged tensors that were equal.
            if facts.model.source_names:
                sizes = sorted({facts.model.tensors[name].size for name in names})
                conditions.append(
                    f"{{x.numel() for x in {_matching((pattern, axes))}}} >= {{*{sizes}}}"
                )
            else:
                found = [facts.model.tensors[name].shape for name in names]
                listed = f"{found[:1]} * {len(found)}" if len(set(found)) == 1 else f"{found}"
                conditions.append(f"shapes(model, {pattern!a}, {axes}) == {listed}")
    return conditions, [suggest(at, repairs) for at, repairs in rounds]


def as_function(rounds: Rounds, scheme: str) -> str:
    """A module that defines ``initialize(model)``. It checks the model before it changes any."""
    rounds = [(facts, repairs) for facts, repairs in rounds if repairs]
    conditions, lines = (
        (_at_any_size(rounds, scheme) or _at_this_size(rounds)) if rounds else ([], [])
    )
    lines = [*(f"require({condition})" for condition in conditions), *lines, "return model"]
    body = textwrap.indent("\n".join(filter(None, lines)), "    ")
    helpers = sorted({repair.action.helper for _, repairs in rounds for repair in repairs} - {""})
    helpers += [_MATCHING, _REQUIRE] * bool(conditions) + [_SHAPES] * bool(
        re.search(r"\(shapes\(", body)
    )
    function = f"\n@torch.no_grad()\ndef initialize(model):\n{body}\n"
    imports = "import re\n\n" * bool(conditions) + "import torch\nfrom torch import nn\n"
    return "\n".join([imports, *helpers, function])
