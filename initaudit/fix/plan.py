"""Decides what to change: repairs are applied to a lazy copy, which is audited again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from initaudit.analysis.declared import matching
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Role, State
from initaudit.analysis.pipeline import analyse
from initaudit.errors import UsageError
from initaudit.fix.drift import without_drift
from initaudit.fix.lsuv import unit_variance
from initaudit.fix.schemes import redraw
from initaudit.lint.engine import judge
from initaudit.lint.findings import Finding, merge
from initaudit.lint.remedies import bias_start, reset
from initaudit.lint.settings import Settings
from initaudit.lint.weighing import rests_on_guess
from initaudit.model.guesses import Guess
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.repair.actions import Change, Repair
from initaudit.repair.source import as_function
from initaudit.repair.stored import on_stored
from initaudit.repair.tensor import Repaired, Seed
from initaudit.statistics.memory import Memory

#: One fault can hide another, so the copy is audited and repaired up to this often.
ROUNDS = 5
#: A few stored bytes can stand for any number of values, which a repair would have to write.
MOST_EXPANDED = 1 << 26
VAST = f"it repeats a few stored values, and would grow to over {MOST_EXPANDED:,}"

Measure = Callable[[Mapping[str, Tensor]], Model]


class Plan:
    """``replacements`` are lazy, and keyed as the model's tensors. ``left`` is what stays wrong."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model, self._seed = model, seed
        self._applied: list[tuple[Facts, list[Repair]]] = []
        self._counts: dict[str, int] = {}
        self.changes: list[Change] = []
        self.left: list[Finding] = []
        self.replacements: dict[str, Tensor] = {}

    def repaired_model(self) -> Model:
        if not self.replacements:
            return self._model
        tensors = self._model.tensors | self.replacements
        diverged = self._model.diverged and [
            n for n in self._model.diverged if n not in self.replacements
        ]
        return replace(
            self._model, tensors=tensors, measurements=None, observed=None, diverged=diverged
        )

    def apply(self, facts: Facts, repairs: Iterable[tuple[Repair, str]]) -> None:
        """Repairs with their reasons. Tied tensors take those of the first name, and stay tied."""
        owners: dict[str, tuple[str, str]] = {}
        applied = []
        for repair, reason in repairs:
            ties = facts.ties(repair.tensor)
            if owners.setdefault(ties[0], (repair.tensor, reason)) != (repair.tensor, reason):
                continue
            applied.append(repair)
            for stored in on_stored(facts, [repair]):
                key = stored.tensor
                self._counts[key] = self._counts.get(key, -1) + 1
                base = self.replacements.get(key, self._model.tensors[key])
                tensor = Repaired(base, stored, Seed(self._seed, key, self._counts[key]))
                self.replacements |= dict.fromkeys(ties if key == repair.tensor else [key], tensor)
                self.changes.append(Change(key, stored.describe(), reason))
        self._applied.append((facts, applied))

    def to_source(self) -> str:
        """Python that defines ``initialize(model)``, which makes the same repairs."""
        return as_function(self._applied)


def _audit(model: Model, settings: Settings, memory: Memory) -> tuple[Facts, list[Finding]]:
    facts = analyse(model, settings.hints, memory)
    return facts, merge(judge(facts, settings).findings)


def _may_change(facts: Facts, name: str) -> bool:
    return facts.states[name] not in (State.TRAINED, State.UNKNOWN)


def _is_vast(facts: Facts, repair: Repair) -> bool:
    tensor = facts.tensors[repair.tensor]
    return tensor.size > MOST_EXPANDED and tensor.expanded


def _obstacle(facts: Facts, finding: Finding) -> str:
    """Why the finding cannot be repaired, if it cannot."""
    if finding.unfixable:
        return finding.unfixable
    if any(_is_vast(facts, repair) for repair in finding.repairs):
        return VAST
    if not any(on_stored(facts, finding.repairs)):
        return "no change to the weights mends it"
    if {facts.states[repair.tensor] for repair in finding.repairs} == {State.TRAINED}:
        return "the tensors are trained; --reinit draws them anew"
    if not any(_may_change(facts, repair.tensor) for repair in finding.repairs):
        return "the tensors may be trained; --fresh says that they are not"
    return ""


def _repair_findings(plan: Plan, settings: Settings, memory: Memory, rounds: int) -> None:
    tried: set[tuple[str, str]] = set()
    for remaining in range(rounds, -1, -1):
        facts, findings = _audit(plan.repaired_model(), settings, memory)
        failing = [finding for finding in findings if finding.severity >= settings.fail_on]
        repairs = [
            (repair, finding.rule)
            for finding in failing
            if not _obstacle(facts, finding)
            for repair in finding.repairs
            if _may_change(facts, repair.tensor) and (repair.tensor, finding.rule) not in tried
        ]
        if not repairs or not remaining:
            usual = (
                "its repair does not remove it" if rounds else "the scheme does not suit this model"
            )
            plan.left = [f._replace(unfixable=_obstacle(facts, f) or usual) for f in failing]
            return
        drawn, rules = zip(*repairs, strict=True)
        plan.apply(facts, zip(without_drift(facts, drawn), rules, strict=True))
        tried.update((repair.tensor, rule) for repair, rule in repairs)


def _named(facts: Facts, globs: Sequence[str]) -> list[str]:
    statistics = ("running_mean", "running_var")
    names = [
        name for name in facts.tensors if facts.is_parameter(name) or name.endswith(statistics)
    ]
    found = (name for glob in globs for name in matching(facts.model, names, glob, "--reinit"))
    return list(dict.fromkeys(found))


def _anew(
    facts: Facts, findings: list[Finding], scheme: str, named: list[str], tau: float | None
) -> list[Repair]:
    """What a scheme and ``--reinit`` draw. Deliberate zeros and fixed tables stay."""
    chosen = dict.fromkeys(named)
    if scheme != "auto":
        faulty = {
            name for f in findings if f.severity for name in f.tensors if name in facts.tensors
        }
        for layer in facts.layers:
            # Training moves a large table so little that it may still look fresh.
            unsure = layer.kind is Kind.EMBEDDING and facts.state is not State.FRESH
            if _may_change(facts, layer.name) and (
                (layer.fresh and not unsure) or layer.name in faulty
            ):
                chosen |= {n: None for n in (layer.name, *layer.biases) if _may_change(facts, n)}
    layers = [layer for layer in facts.layers if layer.name in chosen]
    if scheme == "auto" and any(map(rests_on_guess, layers)):
        raise UsageError(f"--reinit would have to assume that {Guess.ACTIVATION.condition}")
    repairs = list(redraw(facts, layers, scheme, tau))
    for name in chosen:
        vector = facts.vectors.get(name)
        if vector and vector.layer:
            repairs += bias_start(facts, name, keep=name not in named)
        elif name not in facts.layer_named:
            repairs.append(reset(facts, name))
    return repairs


def make_plan(
    model: Model,
    settings: Settings = Settings(),  # noqa: B008
    scheme: str = "auto",
    reinit: Sequence[str] = (),
    seed: int = 0,
    measure: Measure | None = None,
    memory: Memory | None = None,
) -> Plan:
    """``measure`` probes the model with some tensors replaced; only lsuv needs it."""
    plan, memory = Plan(model, seed), memory or Memory()
    if scheme != "auto" or reinit:
        facts, findings = _audit(model, settings, memory)
        repairs = _anew(facts, findings, scheme, _named(facts, reinit), settings.isometric_tau)
        if vast := next((repair for repair in repairs if _is_vast(facts, repair)), None):
            raise UsageError(f"{vast.tensor} cannot be drawn anew: {VAST}")
        reason = "--reinit" if scheme == "auto" else f"--scheme {scheme}"
        plan.apply(facts, ((repair, reason) for repair in repairs))
        if scheme == "lsuv":
            if measure is None:
                raise UsageError("lsuv has to run the model; name its code with --model")
            drawn = {repair.tensor for repair in repairs}
            names = [x.name for x in facts.layers if x.name in drawn and x.role is not Role.ADAPTER]
            first = [name for name in dict.fromkeys(names) if facts.ties(name)[0] == name]
            for repair in unit_variance(first, settings.hints, lambda: measure(plan.replacements)):
                plan.apply(facts, [(repair, reason)])
    _repair_findings(plan, settings, memory, ROUNDS if scheme == "auto" else 0)
    return plan
