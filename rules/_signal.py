"""Reports a harm to the signal that no weight, bias or gain accounts for."""

from __future__ import annotations

from initaudit.lint.rule import Audit, Outcomes, count, span

from ._harm import harms


def report_rest(audit: Audit, kind: str, advice: str) -> Outcomes:
    """Harm of this kind that comes from the embeddings, or from the architecture itself."""
    for harm in harms(audit, "embeddings"):
        if harm.kind == kind:
            stds = span(audit.facts.stats[name].std for name in harm.tensors)
            message = f"The std is {stds} in {count(harm.tensors, 'embedding')}. {harm.effect}"
            yield audit.finding(harm.severity, harm.tensors, message, harm.repairs)
    for harm in harms(audit, ""):
        if harm.kind == kind:
            message = f"{harm.effect} No tensor is to blame: {advice}."
            yield audit.finding(harm.severity, (), message, (), "the architecture causes it")
