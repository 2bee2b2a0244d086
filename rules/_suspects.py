"""The tensors that could be to blame for a harm to the signal, with their repairs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import is_deliberate
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.schemes import expected_std
from initaudit.lint.remedies import healthy_std, rescale_to_health, reset
from initaudit.lint.repairs import Repair
from initaudit.lint.rule import Audit

#: A layer within this factor of its expected std is no suspect.
OFF = 1.1
#: A norm's epsilon starts to swallow a signal of this power.
SWALLOWED = 1e-4
#: Biases are reset with the weights if the signal's share of the power then grows this much.
DROWNED = 4.0


def ancestors(facts: Facts, node: int) -> set[int]:
    found = {node}
    for index in range(node, -1, -1):
        if index in found:
            found.update(facts.topology.nodes[index].inputs)
    return found


def suspects(audit: Audit, kind: str, node: int, flow: Flow) -> dict[str, list[Repair]]:
    facts, before = audit.facts, ancestors(audit.facts, node)
    placed = [x for x in audit.layers() if x.node in before and not x.standardized]
    layers = [x for x in placed if x.kind != "embedding"]
    tables = [x for x in placed if x.kind == "embedding"]
    sizes = {
        n: facts.stats[n].rms
        for n in audit.vectors("bias", "shift")
        if facts.vectors[n].node in before
    }
    gains = {
        name: abs(facts.stats[name].rms + facts.vectors[name].offset)
        for name in audit.vectors("gain", "scale")
        if facts.vectors[name].node in before
    }
    ends = []
    if kind == "vanishes":
        weights = [
            x
            for x in layers
            if x.stats.std * OFF < expected_std(x)
            and not x.ahead.bypassed
            and (not x.ahead.cancelled or flow[x.output or 0].signal < SWALLOWED)
        ]
        tables = [x for x in tables if x.stats.std * 100 < healthy_std(facts, x)]
        odd = [
            n
            for n, gain in gains.items()
            if gain < 0.5 and not facts.topology.ahead[facts.vectors[n].node].bypassed
        ]
    else:
        weights = [x for x in layers if x.stats.std > OFF * expected_std(x) and not x.ahead.norm]
        if all(x.role in ("branch_end", "head") and x.gain < 2 for x in weights):
            weights = []  # sound layers that only lack the factor for depth
        tables = [x for x in tables if x.stats.std * x.multiplier > 3]
        odd = [name for name, gain in gains.items() if gain > OFF]
        ends = [
            x
            for x in layers
            if x.role == "branch_end" and not x.ahead.norm and x.stats.std > healthy_std(facts, x)
        ]
    largest = max(sizes.values(), default=0.0)
    return {
        "weights": [rescale_to_health(facts, x) for x in weights],
        "biases": [reset(facts, name) for name, size in sizes.items() if size > largest / 4],
        "gains": [reset(facts, name) for name in odd],
        "embeddings": [rescale_to_health(facts, x) for x in tables],
        "residual": [rescale_to_health(facts, x) for x in ends],
    }


def off_by(facts: Facts, repairs: Iterable[Repair], factor: float) -> list[Repair]:
    """Those of layers that are at least this many times too large, or too small."""
    layers = ((repair, facts.layer_named[repair.tensor]) for repair in repairs)
    return [r for r, x in layers if not 1 / factor < x.stats.std / expected_std(x) < factor]


def small_heads(audit: Audit, culprits: list[str]) -> Iterator[Repair]:
    """Heads that were drawn like the culprits. They cause no harm, but nobody chose their size."""
    facts, blamed = audit.facts, set(culprits)
    schemes = {facts.layer_named[name].scheme for name in blamed} - {None}
    for head in (x for x in audit.layers() if x.role == "head" and x.name not in blamed):
        small = head.stats.std * OFF < expected_std(head)
        if small and head.scheme in schemes and len(facts.ties(head.name)) == 1:
            yield rescale_to_health(facts, head)


def drowning_biases(
    audit: Audit, culprits: list[str], node: int, cured: dict[str, Moments]
) -> list[Repair]:
    """The culprits' biases, if those would still take most of the output from the signal."""
    facts, free = audit.facts, set(audit.vectors("bias"))
    layers = [facts.layer_named[name] for name in culprits]
    names = [b for x in layers if x.kind != "recurrent" for b in x.biases if b in free]
    names = [name for name in names if not (facts.stats[name].zero or is_deliberate(facts, name))]
    if not names:
        return []
    kept = facts.propagate(cured)[node]
    without = facts.propagate(cured | dict.fromkeys(names, Moments()))[node]
    drowned = DROWNED * kept.signal * without.power < without.signal * kept.power
    return [reset(facts, name) for name in names] if drowned else []
