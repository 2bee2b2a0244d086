"""A tensor does not start as the settings declare.

## What it finds

Fresh tensors that differ from the `recipe` setting: its scheme, std, constant or zero rows. The
test allows five standard errors of sampling noise, and the rounding of the stored type.

## Why it matters

An init that was skipped or overwritten often leaves values that would suit some other model, so no
general rule can find it. Only the authors' intent can.

## Faulty

```toml
[tool.initaudit.recipe]
"2.weight" = { std = 0.02 }
```

```python
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
```

## Healthy

Make the code do what the recipe says. `--fix` restores the recipe in a file.

```python
nn.init.normal_(model[2].weight, std=0.02)
```

## Source

The standard error of a sample's std is 1/sqrt(2n) of it for normal values.
"""

import math
from collections.abc import Iterator

from initaudit.analysis.declared import covered
from initaudit.analysis.facts import Facts
from initaudit.analysis.schemes import UNIFORM_KURTOSIS, declared_stds, near
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count, span
from initaudit.lint.settings import Recipe
from initaudit.repair.actions import Fill, Normal, Orthogonal, Region, Repair, Uniform
from initaudit.statistics.distribution import SIGMAS, Distribution, is_garbage

EXPLAINS = ORIGIN
#: Cutting a normal at two stds, as some initializers do, leaves this share of the std.
TRUNCATED = 0.8796
#: From so many values on, the kurtosis of a normal draw is six standard errors from a uniform one.
FORM_SIZE = 1024


def _declared(facts: Facts, recipe: Recipe) -> list[str]:
    """A scheme or a std is meant for the matrices that a glob covers, if it covers any."""
    names = [n for n in covered(facts.model, facts.tensors, recipe.glob) if facts.tensors[n].size]
    weights = [name for name in names if name in facts.layer_named]
    if recipe.constant is None:
        return weights if weights or recipe.scheme else names
    return [name for name in names if facts.is_parameter(name)] or names


def _draw_fault(facts: Facts, name: str, recipe: Recipe) -> tuple[str, Repair] | None:
    stats, layer, scheme = facts.stats[name], facts.layer_named.get(name), recipe.scheme or "normal"
    if scheme == "orthogonal" and layer:
        gain = layer.declared_gain or layer.activation.gain
        met = layer.distribution is Distribution.ORTHOGONAL
        return None if met else ("not orthogonal", Repair(name, Orthogonal(gain)))
    stds = [recipe.std] if recipe.std is not None else declared_stds(scheme, layer) if layer else []
    uniform = scheme.endswith(("uniform", "default"))
    if stats.peak <= 2.01 * stds[0] and not uniform:
        stds.append(TRUNCATED * stds[0])
    repair = Repair(name, (Uniform if uniform else Normal)(stds[0]))
    rounding = 0.005 + facts.tensors[name].dtype.eps ** 2
    matrices = layer.matrices if layer and recipe.zero_rows else []
    empty = sum(matrix.rows.empty * matrix.columns.total for matrix in matrices)
    std = stats.rms * math.sqrt(stats.size / max(stats.size - empty, 1))
    if (
        not any(near(std, target, stats.size, rounding, SIGMAS) for target in stds)
        and std != stds[0]
    ):
        return f"a std of {std:.2g} instead of {stds[0]:.2g}", repair
    if abs(stats.mean) * math.sqrt(stats.size) > SIGMAS * stats.rms:
        return f"a mean of {stats.mean:.2g} instead of 0", repair
    names_form = recipe.scheme and scheme != "lecun" and stats.size >= FORM_SIZE
    if names_form and uniform != (stats.sample.kurtosis < UNIFORM_KURTOSIS):
        return f"a {'normal' if uniform else 'uniform'} draw instead of {scheme}", repair
    return None


def _faults(facts: Facts, name: str, recipe: Recipe) -> Iterator[tuple[str, Repair]]:
    stats, tensor, redrawn = facts.stats[name], facts.tensors[name], None
    if recipe.constant is not None:
        slack = max(tensor.dtype.eps, 1e-4) * abs(recipe.constant) + tensor.dtype.smallest
        if (
            max(stats.high - recipe.constant, recipe.constant - stats.low) > slack
            and not recipe.zero_rows
        ):
            redrawn = (
                f"{span((stats.low, stats.high))} instead of {recipe.constant:g}",
                Repair(name, Fill(recipe.constant)),
            )
    elif recipe.scheme or recipe.std is not None:
        redrawn = _draw_fault(facts, name, recipe)
    if redrawn:
        yield redrawn
    rows = tensor.shape[0] if tensor.shape else 1
    width = tensor.size // rows
    for row in (row % rows for row in recipe.zero_rows if -rows <= row < rows):
        filled = tensor.to_host(next(tensor.chunks(row * width, (row + 1) * width, width))).any()
        if filled or redrawn:
            fault = redrawn[0] if redrawn else f"values instead of zeros in row {row}"
            yield fault, Repair(name, Fill(), Region(0, row, row + 1))


def check(audit: Audit) -> Outcomes:
    facts, recipes = audit.facts, dict[str, Recipe]()
    if not audit.settings.recipe:
        yield audit.idle("a recipe in the settings")
    for recipe in audit.settings.recipe:
        names = _declared(facts, recipe)
        if not names:
            yield audit.skip(f"no weight that was judged matches {recipe.glob}")
        for name in names:
            earlier = recipes.get(name, recipe)
            only_rows = recipe._replace(zero_rows=()) == Recipe(recipe.glob)
            recipes[name] = (earlier if only_rows else recipe)._replace(
                zero_rows=recipe.zero_rows or earlier.zero_rows
            )
    if trained := [name for name in recipes if not facts.is_fresh(name)]:
        yield audit.skip(f"training has changed {count(trained, 'declared tensor')}")
    broken: dict[str, list[tuple[str, Repair]]] = {}
    for name, recipe in recipes.items():
        if facts.is_fresh(name) and facts.stats[name].finite and not is_garbage(facts.stats[name]):
            broken.setdefault(recipe.glob, []).extend(_faults(facts, name, recipe))
    for glob, faults in broken.items():
        if names := list(dict.fromkeys(repair.tensor for _, repair in faults)):
            message = (
                f"The recipe for {glob} is not met by {count(names, 'tensor')}: {names[0]} has "
                f"{faults[0][0]}. Its init was skipped or overwritten."
            )
            yield audit.finding(WARNING, names, message, [repair for _, repair in faults])
