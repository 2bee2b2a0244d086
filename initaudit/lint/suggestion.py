"""Repairs as Python: lines that each run alone, given ``model``, ``torch`` and ``nn``."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable
from itertools import groupby, pairwise

from initaudit.analysis.facts import Facts
from initaudit.analysis.schemes import RELU_GAIN
from initaudit.lint.repairs import STEP_SIZES, Repair
from initaudit.lint.stored_repairs import on_stored

#: From this many tensors with the same call on, one loop names them all.
LOOP_FROM = 4

_NUMBER = re.compile(r"([0-9]{1,9})")
_PLAIN = re.compile(r"[\w.]+", re.ASCII)


def _key(facts: Facts, name: str) -> str:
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
    """The call, with ``{}`` for the tensor."""
    action, value, target = repair.action, repair.value, "{}"
    layer = facts.layer_named.get(repair.tensor)
    # An exporter may have transposed the weight; torch's own is (out, in).
    exported = (
        layer is not None and layer.inputs_first and repair.tensor in facts.model.source_names
    )
    if repair.region:
        axis = 0 if exported else repair.region.axis
        _, start, stop = repair.region
        target += f"[{':, ' * axis}{start}{f':{stop}' if stop > start + 1 else ''}]"
    if action == "fill":
        named = {0: "zeros_", 1: "ones_"}.get(value)  # type: ignore[call-overload]
        return (
            f"nn.init.{named}({target})" if named else f"nn.init.constant_({target}, {value:.7g})"
        )
    if action == "step_sizes":
        low, high = (math.log(step) for step in STEP_SIZES)
        return f"{target}.data.uniform_({low:.4g}, {high:.4g}).exp_().expm1_().log_()"
    if action == "rescale" and not value:
        return f"{target}.data.mul_({repair.parameter:.4g})"
    if action == "orthogonal":
        return f"nn.init.orthogonal_({target}, gain={value:.4g})"
    if action == "delta":
        return f"delta_orthogonal_({target}, gain={value:.4g}, groups={repair.parameter:.0f})"
    if action == "isometric":
        return f"isometric_({target}, gain={value:.4g}, tau={repair.parameter:.4g})"
    if action == "truncated":
        return (
            f"nn.init.trunc_normal_({target}, std={value:.4g}, a={-2 * value:.4g}, "
            f"b={2 * value:.4g})"
        )
    form = "uniform" if action == "uniform" else "normal"
    if layer and layer.kind != "embedding" and (exported or not layer.inputs_first):
        gain = value * math.sqrt(layer.fan_in)
        for name, known in (("relu", RELU_GAIN), ("linear", 1.0)):
            if math.isclose(gain, known, rel_tol=2e-3) and (
                layer.taps > 1 or len(layer.tensor.shape) == 2
            ):
                return f"nn.init.kaiming_{form}_({target}, nonlinearity={name!r})"
    if form == "uniform":
        return (
            f"nn.init.uniform_({target}, {-value * math.sqrt(3):.4g}, {value * math.sqrt(3):.4g})"
        )
    return f"nn.init.normal_({target}, std={value:.4g})"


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
    columns = list(zip(*(_NUMBER.split(key) for key in keys), strict=True))
    varying = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    if len(keys) < LOOP_FROM or len(varying) != 1 or not _PLAIN.fullmatch(keys[0]):
        return None
    numbers = sorted(map(int, columns[varying[0]]))
    if set(map(str, numbers)) != set(columns[varying[0]]):  # leading zeros
        return None
    name = "".join("{i}" if index in varying else column[0] for index, column in enumerate(columns))
    return f"for i in {_ranges(numbers)}: " + call.format(f"model.get_parameter(f{name!r})")


def suggest(facts: Facts, repairs: Iterable[Repair]) -> str:
    """One line for each repair, or each run of them, in an order that gives the same result."""
    rounds: dict[str, int] = {}
    runs: dict[tuple[int, str, tuple[str, ...]], list[str]] = {}
    for repair in on_stored(facts, repairs):
        key = _key(facts, repair.tensor)
        rounds[key] = rounds.get(key, -1) + 1
        words = _NUMBER.split(key)
        # The first number counts the blocks; the others are a place within one.
        runs.setdefault((rounds[key], _call(facts, repair), (words[0], *words[2:])), []).append(key)
    lines = []
    for (_, call, _), keys in sorted(runs.items(), key=lambda item: item[0][0]):
        loop = _loop(call, keys)
        lines += [loop] if loop else [call.format(_access(key)) for key in keys]
    return "\n".join(lines)
