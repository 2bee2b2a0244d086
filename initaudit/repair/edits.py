"""A repair as an edit of the line that wrote the tensors."""

import ast
import linecache
import re
import statistics
from collections import Counter
from collections.abc import Sequence

from initaudit.analysis.facts import Facts
from initaudit.model.record import Location
from initaudit.repair.actions import Normal, Repair, Rescale
from initaudit.repair.formulas import formula_of
from initaudit.repair.source import as_code

_SETTING = re.compile(r'("\w+")\s*:\s*([-+.\deE]+)')


def _call_at(location: Location) -> ast.Call | None:
    if location.span is None or location.is_installed:
        return None
    start, last, end = location.span
    lines = [linecache.getline(location.path, n).encode() for n in range(location.line, last + 1)]
    lines[-1] = lines[-1][:end]
    try:
        call = ast.parse(f"({b''.join(lines)[start:].decode()})", mode="eval").body
    except (SyntaxError, ValueError):  # the file has changed since it ran
        return None
    return call if isinstance(call, ast.Call) else None


def _target(call: ast.Call) -> tuple[ast.expr, list[ast.AST]] | None:
    """The tensor that an in-place call writes to, and the other arguments."""
    function = call.func
    name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
    on_init = not isinstance(function, ast.Attribute) or ast.unparse(function.value).endswith(
        "init"
    )
    if not name.endswith("_") or (on_init and not call.args):
        return None
    if on_init:
        return call.args[0], [*call.args[1:], *call.keywords]
    assert isinstance(function, ast.Attribute)
    plain = not any(isinstance(node, ast.Call) for node in ast.walk(function.value))
    return (function.value, [*call.args, *call.keywords]) if plain else None


def _of_setting(facts: Facts, repairs: list[Repair], location: Location, drawn: str) -> str:
    """One number in a config, which has to suit the layers that read the model's width."""
    layers = [
        facts.layer_named.get(r.tensor) for r in repairs if isinstance(r.action, Normal | Rescale)
    ]
    widths = [layer.fan_in for layer in layers if layer and layer.fan_in > 1]
    if not (
        widths
        and (setting := _SETTING.match(location.text, location.span[0] if location.span else 0))
    ):
        return ""
    width = statistics.mode(widths)
    return (
        f"# {setting[2]} on line {location.line} {drawn}. Use 1/sqrt(width), at {width}:\n"
        f"{setting[1]}: {width**-0.5:.2g}"
    )


def edit_of(facts: Facts, repairs: Sequence[Repair], location: Location) -> str:
    """Empty unless one call can replace the line, and most of what it writes needs that."""
    record = facts.model.record.tensors if facts.model.record else {}
    here = {k: x for k, x in record.items() if x.locations and x.locations[0][:2] == location[:2]}
    repairs = [*as_code(facts, repairs)]
    own = [repair for repair in repairs if repair.tensor in here]
    is_matrix = any(repair.tensor in facts.layer_named for repair in own)
    nouns = ("matrix", "matrices") if is_matrix else ("tensor", "tensors")
    drawn = f"{'draws' if is_matrix else 'sets'} {len(here)} {nouns[len(here) > 1]}"
    if location.path.endswith(".json"):
        return _of_setting(facts, own, location, drawn)
    found = Counter(formula_of(facts, repair._replace(region=None)) for repair in own)
    calls = Counter(formula.call for formula in found.elements() if formula)
    editable = all(here[repair.tensor].editable for repair in own) and 2 * calls.total() > len(here)
    if not (editable and (call := _call_at(location)) and (parts := _target(call))):
        return ""
    weight, arguments = ast.unparse(parts[0]), ", ".join(map(ast.unparse, parts[1]))
    subject = f"`{arguments}` on line" if arguments else "Line"
    lines = [f"# {subject} {location.line} {drawn}. This call holds at any size:"]
    shallow, deep = (
        [x for x, _ in calls.most_common() if ("{branches}" in x) == kind] for kind in (False, True)
    )
    lines += [x.format(weight=weight) for x in shallow[:1]]
    if deep:
        depth = facts.topology.depth
        lines.append(
            f"# For the last layer of each residual branch, of which there are {depth} now:"
        )
        lines.append("# " * bool(shallow) + deep[0].format(weight=weight, branches="branches"))
    others = [repair for repair in repairs if repair.tensor not in here]
    return "\n".join([*lines, *_elsewhere(facts, others)])


def _elsewhere(facts: Facts, repairs: list[Repair]) -> list[str]:
    """What the same finding needs of tensors that other lines write."""
    calls: dict[str, list[str]] = {}
    for repair in repairs:
        formula = formula_of(facts, repair)
        code = (
            formula.call
            if formula
            else repair.action.code("{weight}" + "[...]" * bool(repair.region), None)
        )
        calls.setdefault(code.format(weight="tensor", branches="branches"), []).append(
            repair.tensor
        )
    return [
        f"# Also {code} for {names[0]!a}" + f" and {len(names) - 1} more" * (len(names) > 1)
        for code, names in calls.items()
    ]
