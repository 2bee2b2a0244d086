"""Decides what to change: repairs are applied to a lazy copy, which is audited again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from initaudit.analysis.declared import matching
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Role
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.suspects import USUAL
from initaudit.errors import UsageError
from initaudit.fix.check import objection
from initaudit.fix.copies import copies_of
from initaudit.fix.drift import without_drift
from initaudit.fix.lsuv import unit_variance
from initaudit.fix.proof import UNSURE, Proof
from initaudit.fix.schemes import redraw
from initaudit.lint.engine import judge
from initaudit.lint.findings import Finding, merge
from initaudit.lint.remedies import bias_start, reset
from initaudit.lint.rule import Case
from initaudit.lint.settings import Settings
from initaudit.lint.weighing import rests_on_guess
from initaudit.model.guesses import Guess
from initaudit.model.hints import Structure
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.repair.actions import Change, Repair, Rescale
from initaudit.repair.export import as_function
from initaudit.repair.stored import on_stored
from initaudit.repair.tensor import Seed, repaired
from initaudit.statistics.memory import Memory

#: One fault can hide another, so the copy is audited and repaired up to this often.
ROUNDS = 5
#: A few stored bytes can stand for any number of values, which a repair would have to write.
MOST_EXPANDED = 1 << 26
VAST = f"it repeats a few stored values, and would grow to over {MOST_EXPANDED:,}"

Run = Callable[[Mapping[str, Tensor]], Model]


class Plan:
    """``replacements`` are lazy, and keyed as the model's tensors. ``left`` is what stays wrong."""

    def __init__(self, model: Model, seed: int, scheme: str = "auto") -> None:
        self._model, self._seed, self._scheme = model, seed, scheme
        self._applied: list[tuple[Facts, list[Repair]]] = []
        self._counts: dict[str, int] = {}
        self.changes: list[Change] = []
        self.left: list[Finding] = []
        #: Why it changes nothing, although a repair was asked for and could be worked out.
        self.refusal = ""
        self.replacements: dict[str, Tensor] = {}

    def repaired_model(self) -> Model:
        if not self.replacements:
            return self._model
        tensors = self._model.tensors | self.replacements
        diverged = self._model.diverged and [
            n for n in self._model.diverged if n not in self.replacements
        ]
        record = self._model.record and self._model.record.without(self.replacements)
        return replace(
            self._model,
            tensors=tensors,
            measurements=None,
            observed=None,
            diverged=diverged,
            record=record,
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
                tensor = repaired(base, stored, Seed(self._seed, key, self._counts[key]))
                self.replacements |= dict.fromkeys(ties if key == repair.tensor else [key], tensor)
                self.changes.append(Change(key, stored.describe(), reason))
        self._applied.append((facts, applied))

    def follow(self, copy: str, key: str) -> None:
        """Give a copy of a tensor the same new values."""
        self.replacements[copy] = self.replacements[key]
        self.changes = [change for change in self.changes if change.tensor != copy]
        self.changes.append(Change(copy, "set as the model's own tensor", "an identical copy"))

    def to_source(self) -> str:
        """Python that defines ``initialize(model)``, which makes the same repairs."""
        return as_function(self._applied, self._scheme)


def _is_vast(facts: Facts, repair: Repair) -> bool:
    tensor = facts.tensors[repair.tensor]
    return tensor.size > MOST_EXPANDED and tensor.expanded


def _is_slight(repair: Repair) -> bool:
    return isinstance(repair.action, Rescale) and 1 / USUAL < repair.action.factor < USUAL


def _only_scales_output(facts: Facts, repair: Repair) -> bool:
    """Whether a factor on this layer passes through all that follows, as in unbiased ReLUs."""
    layer = facts.layer_named.get(repair.tensor)
    chain = not facts.rebuilt or facts.hints.structure is Structure.CHAIN
    chain = chain and all(vector.stats.zero for vector in facts.vectors.values())
    return bool(chain and layer and not (layer.ahead.bypassed or layer.activation.bounded))


def _obstacle(case: Case, finding: Finding, proof: Proof) -> str:
    """Why the finding cannot be repaired, if it cannot."""
    facts = case.facts
    if finding.unfixable:
        return finding.unfixable
    if any(_is_vast(facts, repair) for repair in finding.repairs):
        return VAST
    if not any(on_stored(facts, finding.repairs)):
        return "no change to the weights mends it"
    # A network that trains as it is may have done so, without a trace in normal draws.
    slight = not proof.is_firm and all(map(_is_slight, finding.repairs))
    harmless = all(_only_scales_output(facts, repair) for repair in finding.repairs)
    if slight and not (harmless or proof.is_granted(finding.tensors) or case.faults):
        return UNSURE
    obstacles = [proof.against(repair) for repair in finding.repairs]
    return obstacles[0] if all(obstacles) else ""


def _failing(facts: Facts, settings: Settings) -> list[Finding]:
    findings = merge(judge(facts, settings).findings)
    return [finding for finding in findings if finding.severity >= settings.fail_on]


def _repair_findings(
    plan: Plan, proof: Proof, settings: Settings, audit: Callable[[], Facts], rounds: int
) -> Facts:
    """Returns the facts of the result."""
    tried: set[tuple[str, str]] = set()
    while True:
        failing, case = _failing(facts := audit(), settings), Case(facts, settings)
        repairs = [
            (repair, finding.rule)
            for finding in failing
            if not _obstacle(case, finding, proof)
            for repair in finding.repairs
            if not proof.against(repair) and (repair.tensor, finding.rule) not in tried
        ]
        if not repairs or not rounds:
            usual = "the repair does not remove it"
            plan.left = [x._replace(unfixable=_obstacle(case, x, proof) or usual) for x in failing]
            return facts
        drawn, rules = zip(*repairs, strict=True)
        plan.apply(facts, zip(without_drift(facts, drawn), rules, strict=True))
        tried.update((repair.tensor, rule) for repair, rule in repairs)
        rounds -= 1


def _named(facts: Facts, globs: Sequence[str]) -> list[str]:
    statistics = ("running_mean", "running_var")
    names = [
        name for name in facts.tensors if facts.is_parameter(name) or name.endswith(statistics)
    ]
    found = (name for glob in globs for name in matching(facts.model, names, glob, "--reinit"))
    return list(dict.fromkeys(found))


def _anew(
    facts: Facts, proof: Proof, scheme: str, named: list[str], settings: Settings
) -> list[Repair]:
    """What a scheme and ``--reinit`` draw. Deliberate zeros and fixed tables stay."""
    chosen = dict.fromkeys(named)
    if scheme != "auto":
        faulty = {name for x in judge(facts, settings).findings if x.severity for name in x.tensors}
        for layer in facts.layers:
            if (layer.fresh or layer.name in faulty) and not proof.obstacle(layer.name):
                chosen |= {n: None for n in (layer.name, *layer.biases) if not proof.obstacle(n)}
    layers = [layer for layer in facts.layers if layer.name in chosen]
    if scheme == "auto" and any(map(rests_on_guess, layers)):
        raise UsageError(f"--reinit would have to assume that {Guess.ACTIVATION.condition}")
    repairs = list(redraw(facts, layers, scheme, settings.isometric_tau))
    for name in chosen:
        vector = facts.vectors.get(name)
        if vector and vector.layer:
            repairs += bias_start(facts, name, keep=name not in named)
        elif name not in facts.layer_named:
            repairs += filter(None, [reset(facts, name)])
    for name in (name for name in named if facts.tensors[name].unwritable):
        raise UsageError(f"{name} cannot be drawn anew: {facts.tensors[name].unwritable}")
    if vast := next((repair for repair in repairs if _is_vast(facts, repair)), None):
        raise UsageError(f"{vast.tensor} cannot be drawn anew: {VAST}")
    return repairs


def _draw(plan: Plan, facts: Facts, repairs: list[Repair], scheme: str, run: Run | None) -> None:
    reason = "--reinit" if scheme == "auto" else f"--scheme {scheme}"
    plan.apply(facts, ((repair, reason) for repair in repairs))
    if scheme == "lsuv":
        if run is None:
            raise UsageError("lsuv has to run the model; name its code with --model")
        drawn = {repair.tensor for repair in repairs}
        names = [x.name for x in facts.layers if x.name in drawn and x.role is not Role.ADAPTER]
        first = [name for name in dict.fromkeys(names) if facts.ties(name)[0] == name]
        for repair in unit_variance(first, facts.hints, lambda: run(plan.replacements)):
            plan.apply(facts, [(repair, reason)])


def make_plan(
    model: Model,
    settings: Settings = Settings(),  # noqa: B008
    scheme: str = "auto",
    reinit: Sequence[str] = (),
    seed: int = 0,
    run: Run | None = None,
    memory: Memory | None = None,
) -> Plan:
    """``run`` measures the model with some tensors replaced, where it can be run."""
    plan, memory = Plan(model, seed, scheme), memory or Memory()
    before = analyse(model, settings.hints, memory)
    named = _named(before, reinit)
    proof = Proof(before, named)

    def audit(measured: bool = bool(model.measurements)) -> Facts:
        if not plan.replacements:
            return before
        result = run(plan.replacements) if run and measured else plan.repaired_model()
        return analyse(result, settings.hints, memory)

    if scheme != "auto" or reinit:
        _draw(plan, before, _anew(before, proof, scheme, named, settings), scheme, run)
    after = _repair_findings(plan, proof, settings, audit, ROUNDS if scheme == "auto" else 0)
    if not plan.replacements:
        obstacles = (proof.obstacle(layer.name) for layer in before.layers if scheme != "auto")
        plan.refusal = next(filter(None, obstacles), "")
        return plan
    then, now = [before], [after]
    if run and model.observed and not model.measurements and model.diverged is None:
        then.append(analyse(run({}), settings.hints, memory))
        now.append(audit(measured=True))
    if refusal := objection(then, now, settings, named):
        plan = Plan(model, seed)
        plan.refusal = refusal
        return plan
    for copy, key in copies_of(before, list(plan.replacements)):
        plan.follow(copy, key)
    return plan
