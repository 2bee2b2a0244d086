"""Holds findings to what the file really says.

A guessed fact can raise a warning, worded as a condition, but an error only if every plausible
guess gives one. So the rules run again under the other guesses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.lint.findings import Finding, Severity, Skipped
from initaudit.lint.remedies import healthy_std
from initaudit.model.graph import Op
from initaudit.model.hints import Hints

#: Of the common activations, the least like the assumed ReLU.
OTHER_ACTIVATION = "tanh"

Rerun = Callable[[Hints, bool], Sequence[Finding | Skipped]]


class _Guess(NamedTuple):
    hints: Hints
    residual: bool
    condition: str


ACTIVATION = "the layers feed ReLU, which the file does not say; settle it with --activation"
RESIDUAL = "the blocks are residual, which the file does not say; settle it with --model"


def _other_guesses(facts: Facts) -> list[_Guess]:
    guesses = []
    if any(x.activation_source == "assumed" and x.activation.slope is None for x in facts.layers):
        guesses.append(_Guess(facts.hints._replace(activation=OTHER_ACTIVATION), True, ACTIVATION))
    if any(node.op is Op.ADD and node.attrs.get("guessed") for node in facts.topology.nodes):
        guesses.append(_Guess(facts.hints, False, RESIDUAL))
    return guesses


def rests_on_guess(layer: Layer) -> bool:
    """Whether the size that it should have depends on an assumed activation."""
    assumed = layer.activation_source == "assumed" and layer.activation.slope is None
    return assumed and not layer.ahead.norm and layer.declared_gain is None


def _needs_activation(facts: Facts, finding: Finding) -> bool:
    repairs = ((facts.layer_named.get(repair.tensor), repair.value) for repair in finding.repairs)
    return finding.rule != "recipe-mismatch" and any(
        layer and rests_on_guess(layer) and std == healthy_std(facts, layer)
        for layer, std in repairs
    )


def _under(finding: Finding, guess: _Guess, outcomes: Sequence[Finding | Skipped]) -> Finding:
    names = set(finding.tensors)
    severity = max(
        (
            x.severity
            for x in outcomes
            if isinstance(x, Finding)
            and x.rule == finding.rule
            and (names.intersection(x.tensors) or not names)
        ),
        default=Severity.NOTE,
    )
    if severity >= finding.severity:
        return finding
    conditional = severity is Severity.NOTE
    return finding._replace(
        severity=Severity.WARNING,
        message=f"{finding.message} This holds if {guess.condition}.",
        unfixable=finding.unfixable
        or (f"it holds only if {guess.condition}" if conditional else ""),
    )


def weigh(facts: Facts, findings: list[Finding], rerun: Rerun) -> list[Finding]:
    """The findings, with those that rest on a guess softened and marked."""
    if facts.structure == "graph":
        return findings
    if any(finding.severity >= Severity.WARNING for finding in findings):
        for guess in _other_guesses(facts):
            outcomes = rerun(guess.hints, guess.residual)
            findings = [_under(finding, guess, outcomes) for finding in findings]
    reason = f"the repair assumes that {ACTIVATION}"
    return [
        f._replace(unfixable=f.unfixable or reason) if _needs_activation(facts, f) else f
        for f in findings
    ]
