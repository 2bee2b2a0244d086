"""Holds findings to what the file really says.

A guess can raise a warning, worded as a condition. It raises an error, or allows a repair, only
if the finding stands when that guess is made the other way too.
"""

from collections.abc import Callable, Iterable

from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import healthy_std
from initaudit.analysis.layers import Layer
from initaudit.lint.findings import Finding, Severity
from initaudit.model.guesses import Guess
from initaudit.model.ops import Source
from initaudit.repair.actions import Normal, Rescale

#: Layers with this gain or more were drawn to carry a signal by themselves: Xavier's and LeCun's
#: is 1, and torch's default 0.58. As branches, a deep list of them would explode.
CHAIN_GAIN = 0.5**0.5
_MAY_BE_BRANCHES = (
    "layers so small may have skip connections that the file does not show; settle it with "
    "--structure or --model"
)

#: The findings of some rules, with one guess made the other way.
Rerun = Callable[[Guess, set[str]], Iterable[Finding]]


def rests_on_guess(layer: Layer) -> bool:
    """Whether the size that it should have depends on an assumed activation."""
    assumed = layer.activation_source is Source.ASSUMED and layer.activation.slope is None
    return assumed and not layer.ahead.norm and layer.declared_gain is None


def _needs_activation(facts: Facts, finding: Finding) -> bool:
    """Whether a repair takes its size from the assumed activation."""
    return any(
        layer and rests_on_guess(layer) and action.std == healthy_std(facts, layer)
        for layer, action in ((facts.layer_named.get(r.tensor), r.action) for r in finding.repairs)
        if isinstance(action, Normal | Rescale) and finding.rule != "recipe-mismatch"
    )


def _enlarges_branches(facts: Facts, finding: Finding) -> bool:
    """Whether it grows several layers that are as small as those which a skip bypasses."""
    kinds = [module.kind for module in facts.model.modules.values()]
    holders = {path.rpartition(".")[0] for path in facts.model.modules if path}
    in_sequence = kinds and all(
        facts.model.modules.get(x, ("",))[0] == "Sequential" for x in holders
    )
    if not facts.rebuilt or facts.hints.structure or in_sequence:
        return False
    grown = (r for r in finding.repairs if isinstance(r.action, Rescale) and r.action.factor > 1)
    layers = [x for x in map(facts.layer_named.get, (r.tensor for r in grown)) if x]
    small = [layer for layer in layers if layer.gain < CHAIN_GAIN and not layer.ahead.bypassed]
    return finding.rule != "recipe-mismatch" and len(small) > max(len(layers) / 2, 2)


def could_be_otherwise(facts: Facts, guess: Guess) -> bool:
    """Whether the other reading is plausible."""
    if guess is not Guess.PLAIN_LIST:
        return True
    square = [layer for layer in facts.layers if layer.fan_in == layer.fan_out]
    return 2 * sum(layer.gain < CHAIN_GAIN for layer in square) > len(square)


def _under(facts: Facts, finding: Finding, guess: Guess, others: list[Finding]) -> Finding:
    names = set(finding.tensors)
    same = [x for x in others if x.rule == finding.rule]
    same = [x for x in same if not (names and names.isdisjoint(x.tensors))]
    severity = max((x.severity for x in same), default=Severity.NOTE)
    if severity >= finding.severity:
        return finding
    refusal = f"it holds only if {guess.condition}" if severity is Severity.NOTE else ""
    conditional = f"{finding.message} This holds if {guess.condition}."
    finding = finding._replace(unfixable=finding.unfixable or refusal)
    # Where the rebuilt graph also falls apart, its guesses are too weak even for a warning.
    doubtful = severity is Severity.NOTE and facts.guesses.unconnected
    return finding._replace(
        severity=severity if doubtful else Severity.WARNING, message=conditional
    )


def _is_certain(facts: Facts, finding: Finding) -> bool:
    """NaN is a fault under any reading of the graph, which saves analysing the others."""
    found = [*map(facts.stats.get, finding.tensors)]
    return bool(found) and all(stats and stats.nans for stats in found)


def weigh(facts: Facts, findings: list[Finding], rerun: Rerun) -> list[Finding]:
    """The findings, with those that rest on a guess softened and marked."""
    rules = {x.rule for x in findings if x.severity > Severity.NOTE and not _is_certain(facts, x)}
    for guess in Guess if rules else ():
        if guess in facts.guesses.made and could_be_otherwise(facts, guess):
            others = list(rerun(guess, rules))
            findings = [_under(facts, x, guess, others) if x.rule in rules else x for x in findings]
    findings = [
        x._replace(unfixable=x.unfixable or _MAY_BE_BRANCHES) if _enlarges_branches(facts, x) else x
        for x in findings
    ]
    assumed = [x for x in (Guess.ACTIVATION, Guess.GATE_ACTIVATION) if x in facts.guesses.made]
    if not assumed:
        return findings
    reason = f"the repair assumes that {assumed[0].condition}"
    return [
        f._replace(unfixable=f.unfixable or reason) if _needs_activation(facts, f) else f
        for f in findings
    ]
