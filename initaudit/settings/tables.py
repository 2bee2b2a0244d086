"""The keys that settings have, and how a table of them changes ``Settings``."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from initaudit.errors import UsageError
from initaudit.lint.findings import Severity
from initaudit.lint.registry import all_rules
from initaudit.lint.settings import Recipe, Settings
from initaudit.model.hints import Structure
from initaudit.settings import values

Parsers = Mapping[str, Callable[[Any], Any]]
#: A table after ``parse``: its keys are spelled as in the manual, and its values are checked.
Options = dict[str, Any]


def parse(table: Any, parsers: Parsers) -> Options:
    """Check each key and each value of a table."""
    options: Options = {}
    for typed, value in values.table(table).items():
        key = values.choice(typed, parsers, "key")
        if key in options:
            raise UsageError(f"{key} is set twice")
        with values.inside(key):
            options[key] = parsers[key](value)
    return options


def _by_glob(table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each (glob, value). TOML reads an unquoted ``fc1.weight`` as two tables: join them again."""
    for key, value in values.table(table).items():
        if isinstance(value, Mapping) and value:
            yield from _by_glob(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def rules_by_glob(table: Any) -> tuple[tuple[str, frozenset[str]], ...]:
    found = []
    for glob, rules in _by_glob(table):
        with values.inside(glob):
            found.append((glob.strip(), values.rules(rules)))
    return tuple(found)


def _tables_by_glob(table: Any, parsers: Parsers) -> dict[str, Options]:
    found: dict[str, Options] = {}
    for path, value in _by_glob(table):
        glob, _, key = path.rpartition(".")
        if not glob or value == {}:
            raise UsageError(f"{path} needs a table with one of: {', '.join(parsers)}")
        with values.inside(glob):
            found.setdefault(glob.strip(), {}).update(parse({key: value}, parsers))
    return found


def _layers(table: Any) -> dict[str, Options]:
    return _tables_by_glob(table, {"activation": values.activation, "gain": values.positive})


def _recipe(table: Any) -> tuple[Recipe, ...]:
    parsers: Parsers = {
        "scheme": values.declared_scheme,
        "std": values.positive,
        "constant": values.number,
        "zero-rows": values.indices,
    }
    recipes = []
    for glob, entry in _tables_by_glob(table, parsers).items():
        if "constant" in entry and entry.keys() & {"scheme", "std"}:
            raise UsageError(f"{glob}: a constant cannot have a scheme or a std too")
        recipes.append(Recipe(glob, **{key.replace("-", "_"): entry[key] for key in entry}))
    return tuple(recipes)


def _severities(table: Any) -> dict[str, Severity]:
    return {values.rule(rule): values.severity(to) for rule, to in values.table(table).items()}


def _thresholds(table: Any) -> dict[str, Options]:
    found = {}
    for typed, limits in values.table(table).items():
        rule = all_rules()[values.rule(typed)]
        if not rule.thresholds:
            raise UsageError(f"{rule.name} has no thresholds")
        with values.inside(rule.name):
            found[rule.name] = parse(limits, dict.fromkeys(rule.thresholds, values.number))
    return found


def _selection(value: Any) -> frozenset[str]:
    if rules := values.rules(value):
        return rules
    raise UsageError("no rule is named, so nothing would be checked")


#: The keys that can differ from model to model.
MODEL_KEYS: Parsers = {
    "select": _selection,
    "ignore": values.rules,
    "fail-on": values.severity,
    "activation": values.activation,
    "precision": values.precision,
    "exact-rank": values.switch,
    "isometric-tau": values.positive,
    "fresh": values.texts,
    "pretrained": values.texts,
    "structure": lambda value: Structure(values.choice(value, Structure, "structure")),
    "severity": _severities,
    "thresholds": _thresholds,
    "per-layer-ignores": rules_by_glob,
    "layers": _layers,
    "recipe": _recipe,
}


def parse_arguments(**arguments: Any) -> Options:
    """Flags or keyword arguments, where None stands for not given."""
    return parse({key: value for key, value in arguments.items() if value is not None}, MODEL_KEYS)


def updated(settings: Settings, options: Options) -> Settings:
    """Single values replace what was set, and tables add to it. Selecting a rule unignores it."""
    hints, layers = settings.hints, options.get("layers", {})

    def per_layer(key: str) -> tuple[tuple[str, Any], ...]:
        return tuple((glob, entry[key]) for glob, entry in layers.items() if key in entry)

    thresholds = dict(settings.thresholds)
    for rule, limits in options.get("thresholds", {}).items():
        thresholds[rule] = {**thresholds.get(rule, {}), **limits}
    return settings._replace(
        select=options.get("select", settings.select),
        ignore=settings.ignore.difference(options.get("select", ())).union(
            options.get("ignore", ())
        ),
        layer_ignores=settings.layer_ignores + options.get("per-layer-ignores", ()),
        severities={**settings.severities, **options.get("severity", {})},
        thresholds=thresholds,
        fail_on=options.get("fail-on", settings.fail_on),
        recipe=settings.recipe + options.get("recipe", ()),
        isometric_tau=options.get("isometric-tau", settings.isometric_tau),
        hints=hints._replace(
            activation=options.get("activation", hints.activation),
            activations=hints.activations + per_layer("activation"),
            gains=hints.gains + per_layer("gain"),
            precision=options.get("precision", hints.precision),
            exact_rank=options.get("exact-rank", hints.exact_rank),
            fresh=hints.fresh + options.get("fresh", ()),
            pretrained=hints.pretrained + options.get("pretrained", ()),
            structure=options.get("structure", hints.structure),
        ),
    )
