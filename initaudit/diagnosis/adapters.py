"""Whether an adapter has changed the model's function before any training, and can learn."""

import math
from collections import defaultdict

import numpy as np

from initaudit.analysis.evidence import unlike_a_draw
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import TESTABLE_SIZE, State
from initaudit.analysis.schemes import near
from initaudit.analysis.state import CONCLUSIVE_SIZE
from initaudit.model.adapters import Adapter, Method
from initaudit.model.dtypes import FLOAT16, Array
from initaudit.model.record import Provenance
from initaudit.statistics.distribution import SIGMAS, Distribution

#: An update below this share of its layer is lost in the rounding of float16.
NEGLIGIBLE = FLOAT16.eps
#: In bfloat16, the cosine of orthogonal vectors is far below this over the root of their length.
ORTHOGONAL_COSINE = 0.1
#: Values of ``init_lora_weights`` that draw the factors. The others take them from the base.
_DRAWING = (None, True, False, "gaussian")


def zero_factors(facts: Facts, adapter: Adapter) -> list[str]:
    return [name for name in adapter.factors if facts.stats[name].zero]


def cannot_learn(facts: Facts, adapter: Adapter) -> bool:
    """The gradient of each factor is a product of the others."""
    return len(zero_factors(facts, adapter)) > 1


def _chain(facts: Facts, adapter: Adapter) -> tuple[Array, Array] | None:
    """A low-rank update as two matrices with a row for each of its directions."""
    values = [facts.tensors[name].read().astype(np.float64) for name in adapter.factors]
    *diagonal, first, second = (x.reshape(len(x), -1) for x in values)
    first, second = (x if len(x) <= x.shape[1] else x.T for x in (first, second))
    if len(first) != len(second) or any(x.size != len(first) for x in diagonal):
        return None
    return first * math.prod(x.reshape(-1, 1) for x in diagonal), second


def _update_rms(facts: Facts, adapter: Adapter) -> float:
    two = adapter.method is Method.LOW_RANK and len(adapter.factors) > 1
    if two and (chain := _chain(facts, adapter)):
        up, down = chain
        return math.sqrt(abs(np.sum((up @ up.T) * (down @ down.T))) / up.shape[1] / down.shape[1])
    ranks = [
        min(facts.tensors[x].shape[:2]) for x in adapter.factors if "_a" in x.rpartition("_w")[2]
    ]
    return math.prod(facts.stats[x].rms for x in adapter.factors) * math.sqrt(math.prod(ranks))


def change(facts: Facts, adapter: Adapter) -> float:
    """The size of the update over that of its layer, which is taken to be usual if it is absent."""
    stats = facts.stats[adapter.factors[0]]
    if adapter.method is Method.SCALING:
        return math.hypot(stats.std, stats.mean - 1)
    settings = facts.model.adapter_config
    alpha, rank = settings.get("lora_alpha", settings.get("alpha")), settings.get("r")
    known = isinstance(alpha, int | float) and isinstance(rank, int) and rank > 0
    scale = alpha / rank ** (0.5 if settings.get("use_rslora") else 1) if known else 1.0  # type: ignore[operator]
    width = max(max(facts.tensors[name].shape, default=1) for name in adapter.factors)
    base = facts.stats[adapter.base].rms if adapter.base else width**-0.5
    return float(scale * _update_rms(facts, adapter) / (base or width**-0.5))


def _is_from_its_base(facts: Facts, adapter: Adapter) -> bool:
    """PiSSA and OLoRA move orthogonal directions out of the base, and so leave the sum alone."""
    chain = (
        _chain(facts, adapter)
        if adapter.method is Method.LOW_RANK and len(adapter.factors) == 2
        else None
    )
    if chain is None or len(chain[0]) < 2:
        return False
    units = chain[0] / np.linalg.norm(chain[0], axis=1, keepdims=True).clip(1e-300)
    return bool(
        abs(np.triu(units @ units.T, 1)).max() * math.sqrt(units.shape[1]) < ORTHOGONAL_COSINE
    )


def _are_drawn(facts: Facts, adapters: list[Adapter]) -> bool:
    """Adapters train together, so one factor that no draw explains speaks for all."""
    alike = defaultdict(list)
    for adapter in adapters:
        for place, name in enumerate(adapter.factors):
            stats, layer = facts.stats[name], facts.layer_named.get(name)
            alike[place, facts.tensors[name].shape].append(stats)
            if layer and layer.state is State.TRAINED:
                return False
            if layer and stats.size >= TESTABLE_SIZE:
                # Adam's first step gives each value one size, which is flatter than any draw.
                flat = stats.sample.kurtosis < 1.5
                if flat or unlike_a_draw(layer) or layer.distribution is not Distribution.RANDOM:
                    return False
    # Small factors pass the tests of a draw even if trained, so there a scheme has to fit as well.
    layers = [facts.layer_named[n] for x in adapters for n in x.factors if n in facts.layer_named]
    small = all(layer.stats.size < CONCLUSIVE_SIZE for layer in layers)
    fitting = {x.name for x in layers if x.scheme and x.stats.size >= TESTABLE_SIZE}
    if small and 2 * sum(fitting.isdisjoint(x.factors) for x in adapters) > len(adapters):
        return False
    pairs = ((one, group[0]) for group in alike.values() for one in group)
    return all(near(a.rms, b.rms, a.size // 2 or 1, 0.01, SIGMAS) for a, b in pairs)


def _has_wrong_magnitude(facts: Facts, adapter: Adapter) -> bool:
    """While its update is zero, DoRA's magnitudes have to be the lengths of the base's rows."""
    stats = facts.stats[adapter.magnitude or ""]
    if adapter.base is None:
        return stats.constant and stats.size > 1
    base = facts.stats[adapter.base]
    return not near(stats.rms, base.rms * math.sqrt(base.size / stats.size), base.size)


def active(facts: Facts) -> dict[str, float | None]:
    """The tensors by which fresh adapters change the model, with the size of that change."""
    found: dict[str, float | None] = {}
    products = []
    for adapter in (x for x in facts.adapters if all(facts.stats[n].finite for n in x.tensors)):
        if adapter.method is Method.SCALING:
            # Training leaves the factors around one.
            if abs(facts.stats[adapter.factors[0]].mean - 1) > 0.5:
                found[adapter.factors[0]] = change(facts, adapter)
        elif not zero_factors(facts, adapter):
            products.append(adapter)
        elif adapter.magnitude and _has_wrong_magnitude(facts, adapter):
            found[adapter.magnitude] = None
    by_values = facts.model.adapter_config.get("init_lora_weights") in _DRAWING
    by_values = by_values and _are_drawn(facts, products)
    for adapter in products:
        records = [facts.written(name) for name in adapter.factors]
        known = all(one and one.provenance is Provenance.DRAWN for one in records)
        drawn = known or facts.declared_fresh.issuperset(adapter.factors[:1])
        kept = adapter.factors[0] in facts.declared_trained
        if (
            not kept
            and (drawn or by_values)
            and not (not known and _is_from_its_base(facts, adapter))
        ):
            found[adapter.factors[0]] = change(facts, adapter)
    return {name: size for name, size in found.items() if size is None or size > NEGLIGIBLE}
