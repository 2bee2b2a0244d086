"""What goes wrong with the signal, and which tensors cause it.

Blame is counterfactual: each group of suspects is set to healthy values in turn, the signal is
propagated again, and the group that helps most is the cause.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.lint.findings import Severity
from initaudit.lint.remedies import moments_after, reset
from initaudit.lint.repairs import Repair
from initaudit.lint.rule import ERROR, WARNING, Audit
from initaudit.model.graph import Op

from ._suspects import ancestors, drowning_biases, off_by, small_heads, suspects

#: Squares of this overflow float32, even inside a norm.
OVERFLOW = 1e19
#: A group is a cause only if healing it moves the measure by this factor.
RELIEF = 3.0
#: No scheme or gain makes a layer this many times too large, or too small.
GROSS = 10.0
#: If the signal is predicted to shrink less than this, a batch that saw none was just too small.
LUCKY_BATCH = 1e7

#: The measure of a harm, once these repairs are made.
After = Callable[[list[Repair]], float]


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


def _limits(audit: Audit, kind: str, deep: bool, glaring: bool) -> tuple[float, float]:
    """Of the measure: for a warning, and for an error."""
    if kind == "vanishes":
        keys = ("deep_warning" if deep else "warning", "error")
        warning, error = (1 / max(audit.threshold(k, "vanishing-signal"), 1e-300) for k in keys)
        return warning, error
    rule = "exploding-signal" if kind == "explodes" else "exploding-gradient"
    key = "gross_warning" if glaring and kind == "explodes" else "warning"
    return audit.threshold(key, rule), audit.threshold("error", rule)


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


def _is_layer_scaled(facts: Facts, node: int, size: float) -> bool:
    """Whether only the probe sees the loss, and a LayerScale explains it.

    A class token gets all of its signal through branches that start almost shut, on purpose.
    """
    if not facts.measured or _measure(facts, facts.predicted, "vanishes")[0] * GROSS > size:
        return False
    before = ancestors(facts, node)
    scales = [n for n, v in facts.vectors.items() if v.role == "scale" and v.node in before]
    return any(facts.stats[name].peak * size < GROSS for name in scales)


def _cure(facts: Facts, repairs: Iterable[Repair]) -> dict[str, Moments]:
    return {repair.tensor: moments_after(facts, repair) for repair in repairs}


def _cause(groups: dict[str, list[Repair]], size: float, after: After) -> str:
    """The group that helps most; of those that help about equally, the earlier and plainer."""
    left = {cause: after(group) for cause, group in groups.items()}
    cause = next((c for c in left if left[c] <= RELIEF * max(min(left.values()), 1)), "")
    if cause and left[cause] * RELIEF > size:
        together = after([repair for group in groups.values() for repair in group])
        return "" if together * RELIEF > size else cause
    return cause


def _diagnose(audit: Audit, kind: str, healed: dict[str, Moments]) -> Iterator[Harm]:
    facts, tried = audit.facts, {""}

    def after(repairs: list[Repair]) -> float:
        return _measure(facts, facts.propagate(healed | _cure(facts, repairs)), kind)[0]

    while True:
        flow = facts.propagate(healed) if healed else facts.flow
        size, node = _measure(facts, flow, kind)
        if size < min(*_limits(audit, kind, True, True), *_limits(audit, kind, False, False)):
            return
        if kind == "vanishes" and not healed and _is_layer_scaled(facts, node, size):
            return
        groups = {
            c: r for c, r in suspects(audit, kind, node, flow).items() if r and c not in tried
        }
        weights = groups.get("weights", [])
        nodes = {facts.layer_named[repair.tensor].node for repair in weights}
        deep = len(nodes) >= audit.threshold("deep_layers", "vanishing-signal")
        glaring = off_by(facts, weights, GROSS)
        warning, error = _limits(audit, kind, deep, bool(glaring))
        if size < min(warning, error):
            return
        apart = 0 < len(glaring) == len(off_by(facts, weights, RELIEF)) < len(weights)
        if apart and after(glaring) < min(warning, size / RELIEF):
            groups["weights"] = glaring
        cause = _cause(groups, size, after)
        unsure = facts.state != "fresh" or facts.structure != "graph" or facts.doubts[node]
        if not cause and (healed or unsure):
            return
        repairs = groups.get(cause, [])
        sure = size >= error and _is_sure(facts, kind, cause, repairs, node)
        severity = ERROR if sure else WARNING
        effect = _effect(kind, size, severity, bool(facts.measured and not healed))
        if kind == "vanishes" and facts.structure != "graph":
            effect += " A skip connection that the file does not show would help; --model tells."
        names = [repair.tensor for repair in repairs]
        healed |= _cure(facts, repairs)
        if cause == "weights" and kind == "vanishes":
            repairs += [*small_heads(audit, names), *drowning_biases(audit, names, node, healed)]
        yield Harm(kind, cause, severity, names, repairs, effect)
        if not cause:
            return
        tried.add(cause)


def hides_long_skips(facts: Facts) -> bool:
    """Whether a rebuilt graph upsamples and falls apart, as a U-shape that was not understood."""
    if facts.structure == "graph" or not any(x.kind == "transposed_conv" for x in facts.layers):
        return False
    return sum(node.op is Op.INPUT for node in facts.topology.nodes) > 1


def _harms(audit: Audit) -> list[Harm]:
    facts = audit.facts
    if facts.state == "trained" or not facts.last_hidden:
        return []
    healed = _cure(facts, (reset(facts, n) for n in audit.explained if n in facts.tensors))
    kinds = ["explodes", "chaotic", *["vanishes"] * (not hides_long_skips(facts))]
    return [harm for kind in kinds for harm in _diagnose(audit, kind, healed)]


def harms(audit: Audit, cause: str) -> list[Harm]:
    """Those with this cause, once the faults that earlier rules found are taken as repaired."""
    return [harm for harm in audit.once(_harms) if harm.cause == cause]
