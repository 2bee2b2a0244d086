"""What is trained and what is fresh in a partly trained model, by module and in numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import State
from initaudit.diagnosis.loading import is_kept
from initaudit.lint.result import Share


def _numbers(numbers: Iterable[int]) -> str:
    runs = [
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda x: x[1] - x[0])
    ]
    text = ",".join(f"{run[0]}..{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)
    return text if text.isdecimal() else f"{{{text}}}"


def modules_of(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """The fewest modules that hold these tensors and none of the others, with numbers as ranges."""
    shared = {name[: dot.start()] for name in others for dot in re.finditer(r"\.", name)}
    numbered = defaultdict[tuple[str, ...], set[int]](set)
    for name in names:
        paths = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        path = next((path for path in paths if path not in shared), name)
        before, *rest = re.split(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])", path, maxsplit=1)
        numbered[before, *rest[1:]].update(map(int, rest[:1]))
    return [_numbers(found).join(parts) if found else parts[0] for parts, found in numbered.items()]


def account_of(facts: Facts) -> list[Share]:
    """Empty unless the model has both."""
    groups = {state: list[str]() for state in (State.TRAINED, State.FRESH, State.UNKNOWN)}
    for name in filter(facts.is_parameter, facts.tensors):
        state = State.TRAINED if is_kept(facts, name) else facts.states[name]
        # A table or a kernel that a formula gives is the same in both.
        if name in facts.adapting or state is not State.STRUCTURED:
            groups[state if state in groups else State.FRESH].append(name)
    if not (groups[State.TRAINED] and groups[State.FRESH]) or facts.state is State.TRAINED:
        return []
    shares = []
    for state, names in groups.items():
        others = (name for other, own in groups.items() if other is not state for name in own)
        sizes = {facts.tensors[name].identity: facts.tensors[name].size for name in names}
        shares += [Share(str(state), sum(sizes.values()), modules_of(names, others))] * bool(names)
    return shares
