"""What goes wrong with the signal, and which tensors cause it.

Blame is counterfactual: each group of suspects is set to healthy values in turn, the signal is
propagated again, and the group that helps most is the cause.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import is_deliberate
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.schemes import expected_std
from initaudit.lint.findings import Severity
from initaudit.lint.remedies import healthy_std, moments_after, rescale_to_health, reset
from initaudit.lint.repairs import Repair
from initaudit.lint.rule import ERROR, WARNING, Audit

#: A layer within this factor of its expected std is no suspect.
OFF = 1.1
#: Squares of this overflow float32, even inside a norm.
OVERFLOW = 1e19
#: A norm's epsilon starts to swallow a signal of this power.
SWALLOWED = 1e-4
#: A group is a cause only if healing it moves the measure by this factor.
RELIEF = 3.0
#: Biases are reset with the weights if the signal's share of the power then grows this much.
DROWNED = 4.0
#: If the signal is predicted to shrink less than this, a batch that saw none was just too small.
LUCKY_BATCH = 1e4


class Harm(NamedTuple):
    """``cause`` is "weights", "biases", "gains", "residual", "embeddings", or "" if none helps."""

    kind: str
    cause: str
    severity: Severity
    tensors: list[str]
    #: Of those tensors, and of the heads and biases that would keep the signal small afterwards.
    repairs: list[Repair]
    #: A sentence that gives the measure and the consequence.
    effect: str


def _measure(facts: Facts, flow: Flow, kind: str) -> tuple[float, int]:
    """How bad it is, growing from one, and at which node."""
    nodes = facts.last_hidden
    if kind == "vanishes":
        return max(
            (1 / math.sqrt(max(flow[i].signal / flow[i].dilution, 1e-200)), i) for i in nodes
        )
    if kind == "chaotic":
        return max((math.sqrt(flow[i].chaos), i) for i in nodes)
    layers = [x.output for x in facts.layers if x.output is not None]
    heads = [x.output for x in facts.layers if x.output is not None and x.role == "head"]
    return max(
        (flow[i].rms, i) for i in (*nodes, *heads, *(i for i in layers if flow[i].rms > OVERFLOW))
    )


def _ancestors(facts: Facts, node: int) -> set[int]:
    found = {node}
    for index in range(node, -1, -1):
        if index in found:
            found.update(facts.topology.nodes[index].inputs)
    return found


def _suspects(audit: Audit, kind: str, node: int, flow: Flow) -> dict[str, list[Repair]]:
    facts, before = audit.facts, _ancestors(audit.facts, node)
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


def _limits(audit: Audit, kind: str, small_layers: int) -> tuple[float, float]:
    """Of the measure: for a warning, and for an error."""
    if kind != "vanishes":
        rule = "exploding-signal" if kind == "explodes" else "exploding-gradient"
        return audit.threshold("warning", rule), audit.threshold("error", rule)
    deep = small_layers >= audit.threshold("deep_layers", "vanishing-signal")
    keys = ("deep_warning" if deep else "warning", "error")
    warning, error = (1 / max(audit.threshold(key, "vanishing-signal"), 1e-300) for key in keys)
    return warning, error


def _effect(kind: str, size: float, severity: Severity, measured: bool) -> str:
    verb = "is measured" if measured else "is predicted"
    outcome = "will not train" if severity is ERROR else "trains badly or not at all"
    if kind == "vanishes":
        level = "zero" if size > 1e50 else f"{1 / size:.1g}"
        return (
            f"The signal that reaches the last layer {verb} at {level}, where about 1 is healthy, "
            f"so the network {outcome}."
        )
    if kind == "explodes":
        return (
            f"The signal {verb} to grow to {size:.1g}, where about 1 is healthy, so the network "
            f"{outcome}."
        )
    return (
        f"Small changes, and gradients, are predicted to grow {size:.1g}-fold, so the network "
        f"{outcome}."
    )


def _is_sure(facts: Facts, kind: str, cause: str, repairs: list[Repair], node: int) -> bool:
    """Whether the harm is certain enough, and lasting enough, for an error."""
    if not cause or (facts.doubts[node] is not None and not facts.measured):
        return False
    if kind != "vanishes":
        return True
    if facts.measured and _measure(facts, facts.predicted, kind)[0] < LUCKY_BATCH:
        return False
    # A file without a graph may hide skip connections; a small gain grows back within steps.
    normed = any(x.ahead.norm for r in repairs if (x := facts.layer_named.get(r.tensor)))
    return cause == "biases" or (cause == "weights" and facts.structure == "graph" and not normed)


def _small_heads(audit: Audit, culprits: list[str]) -> Iterator[Repair]:
    """Heads that were drawn like the culprits. They cause no harm, but nobody chose their size."""
    schemes = {audit.facts.layer_named[name].scheme for name in culprits} - {None}
    for layer in audit.layers():
        small = layer.stats.std * OFF < expected_std(layer) and layer.name not in culprits
        if (
            layer.role == "head"
            and small
            and layer.scheme in schemes
            and len(audit.facts.ties(layer.name)) == 1
        ):
            yield rescale_to_health(audit.facts, layer)


def _drowning_biases(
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


def _diagnose(audit: Audit, kind: str, healed: dict[str, Moments]) -> Iterator[Harm]:
    facts = audit.facts
    tried = {""}
    while True:
        flow = facts.propagate(healed) if healed else facts.flow
        size, node = _measure(facts, flow, kind)
        if size < min(_limits(audit, kind, len(facts.layers))):
            return
        groups = {
            c: r for c, r in _suspects(audit, kind, node, flow).items() if r and c not in tried
        }
        small = {facts.layer_named[repair.tensor].node for repair in groups.get("weights", ())}
        warning, error = _limits(audit, kind, len(small))
        if size < min(warning, error):
            return
        cures = {
            c: {r.tensor: moments_after(facts, r) for r in group} for c, group in groups.items()
        }
        after = {
            c: _measure(facts, facts.propagate(healed | cure), kind)[0] for c, cure in cures.items()
        }
        # Between causes that help about equally, the earlier and plainer one is named.
        cause = next((c for c in after if after[c] <= RELIEF * max(min(after.values()), 1)), "")
        if cause and after[cause] * RELIEF > size:
            together = healed | {name: m for cure in cures.values() for name, m in cure.items()}
            if _measure(facts, facts.propagate(together), kind)[0] * RELIEF > size:
                cause = ""
        unsure = facts.state != "fresh" or facts.structure != "graph" or facts.doubts[node]
        if not cause and (healed or unsure):
            return
        repairs = groups.get(cause, [])
        severity = (
            ERROR if size >= error and _is_sure(facts, kind, cause, repairs, node) else WARNING
        )
        names = [repair.tensor for repair in repairs]
        if cause == "weights" and kind == "vanishes":
            biases = _drowning_biases(audit, names, node, healed | cures[cause])
            repairs = [*repairs, *_small_heads(audit, names), *biases]
        yield Harm(
            kind,
            cause,
            severity,
            names,
            repairs,
            _effect(kind, size, severity, bool(facts.measured and not healed)),
        )
        if not cause:
            return
        tried.add(cause)
        healed |= cures[cause]


def _harms(audit: Audit) -> list[Harm]:
    facts = audit.facts
    if facts.state == "trained" or not facts.last_hidden:
        return []
    healed = {
        n: moments_after(facts, reset(facts, n)) for n in audit.explained if n in facts.tensors
    }
    return [
        harm
        for kind in ("explodes", "chaotic", "vanishes")
        for harm in _diagnose(audit, kind, healed)
    ]


def harms(audit: Audit, cause: str) -> list[Harm]:
    """Those with this cause, once the faults that earlier rules found are taken as repaired."""
    return [harm for harm in audit.once(_harms) if harm.cause == cause]
