"""Repairs as Python: lines that each run alone, given ``model``, ``torch`` and ``nn``."""

import keyword
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind
from initaudit.repair.actions import Normal, Repair, Rescale
from initaudit.repair.stored import on_stored

#: From this many tensors with the same call on, one loop names them all.
LOOP_FROM = 4

NUMBER = re.compile(r"([0-9]{1,9})")
_PLAIN = re.compile(r"[\w.]+", re.ASCII)


def source_key(facts: Facts, name: str) -> str:
    """The key in the model that the user's code builds, before any wrapper."""
    key = facts.model.source_names.get(name, name)
    if facts.model.format == "live":
        return key
    return key.replace("_orig_mod.", "").removeprefix("module.")


def _access(key: str) -> str:
    words = key.split(".")
    if all(
        word.isascii() and word.isidentifier() and not keyword.iskeyword(word) for word in words
    ):
        return f"model.{key}"
    return f"model.get_parameter({key!a})"


def _call(facts: Facts, repair: Repair) -> str:
    """The call, with ``{0}`` for the tensor."""
    target, layer = "{0}", facts.layer_named.get(repair.tensor)
    # An exporter may have transposed the weight; torch's own is (out, in).
    exported = bool(layer and layer.inputs_first and repair.tensor in facts.model.source_names)
    if repair.region:
        axis, start, stop = repair.region
        target += f"[{':, ' * (0 if exported else axis)}{start}{f':{stop}' * (stop > start + 1)}]"
    if not layer or layer.kind is Kind.EMBEDDING or layer.inputs_first != exported:
        return repair.action.code(target, None)
    plain = layer.taps > 1 or len(layer.tensor.shape) == 2
    return repair.action.code(target, layer.fan_in if plain else None)


def _ranges(numbers: list[int]) -> str:
    """Code that counts through the sorted numbers."""
    step = min(b - a for a, b in pairwise(numbers))
    runs = []
    for _, members in groupby(enumerate(numbers), lambda pair: pair[1] - step * pair[0]):
        run = [number for _, number in members]
        bounds = [run[0], run[-1] + 1, step] if step > 1 else [run[0], run[-1] + 1][not run[0] :]
        runs.append(f"range({', '.join(map(str, bounds))})")
    return runs[0] if len(runs) == 1 else f"[*{', *'.join(runs)}]"


def _loop(call: str, keys: list[str]) -> str | None:
    """One line for keys that differ in one number."""
    columns = list(zip(*(NUMBER.split(key) for key in keys), strict=True))
    varying = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    if len(keys) < LOOP_FROM or len(varying) != 1 or not _PLAIN.fullmatch(keys[0]):
        return None
    numbers = sorted(map(int, columns[varying[0]]))
    if set(map(str, numbers)) != set(columns[varying[0]]):  # leading zeros
        return None
    name = "".join("{i}" if index in varying else column[0] for index, column in enumerate(columns))
    return f"for i in {_ranges(numbers)}: " + call.format(f"model.get_parameter(f{name!r})")


def as_code(facts: Facts, repairs: Iterable[Repair]) -> Iterator[Repair]:
    """One name stands for tied tensors. A rescaled table is drawn anew, with its padding row."""
    owners: dict[str, str] = {}
    for repair in repairs:
        table, action = facts.layer_named.get(repair.tensor), repair.action
        if owners.setdefault(facts.ties(repair.tensor)[0], repair.tensor) == repair.tensor:
            is_table = table and table.kind is Kind.EMBEDDING
            drawn = (
                Normal(action.std)
                if is_table and isinstance(action, Rescale) and action.std
                else action
            )
            yield repair._replace(action=drawn)


def suggest(facts: Facts, repairs: Iterable[Repair]) -> str:
    """One line for each repair, or each run of them, in an order that gives the same result."""
    rounds: dict[str, int] = {}
    runs: dict[tuple[int, str, tuple[str, ...]], list[str]] = {}
    for repair in on_stored(facts, as_code(facts, repairs)):
        key = source_key(facts, repair.tensor)
        rounds[key] = rounds.get(key, -1) + 1
        words = NUMBER.split(key)
        # The first number counts the blocks; the others are a place within one.
        runs.setdefault((rounds[key], _call(facts, repair), (words[0], *words[2:])), []).append(key)
    lines = []
    for (_, call, _), keys in sorted(runs.items(), key=lambda item: item[0][0]):
        loop = _loop(call, keys)
        lines += [loop] if loop else [call.format(_access(key)) for key in keys]
    return "\n".join(lines)
