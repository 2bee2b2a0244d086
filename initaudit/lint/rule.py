"""What a rule is given, and all that it needs to import.

A rule is a module with a docstring (its page), ``check(audit)``, which yields findings and
skips, and optionally ``THRESHOLDS`` and ``EXPLAINS``. It never sees what another rule found.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence, Sized
from functools import cached_property
from typing import NamedTuple, TypeAlias

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import INITIAL, Layer, State
from initaudit.analysis.schemes import expected_std
from initaudit.diagnosis.changes import Changes
from initaudit.diagnosis.faults import Fault, diagnose
from initaudit.diagnosis.readings import Alert
from initaudit.diagnosis.suspects import USUAL, Cause
from initaudit.diagnosis.symptoms import Chaotic, Exploding, Limits, Symptom, Vanishing
from initaudit.lint import remedies
from initaudit.lint.findings import Explains, Finding, Idle, Severity, Skipped
from initaudit.lint.locating import by_frequency
from initaudit.lint.registry import Rule
from initaudit.lint.settings import Settings
from initaudit.model.record import Location, Voided
from initaudit.repair.actions import Normal, Repair

NOTE, WARNING, ERROR = Severity.NOTE, Severity.WARNING, Severity.ERROR
ORIGIN, PATTERN, MEASURE, SYMPTOM = Explains
Outcomes: TypeAlias = Iterator[Finding | Skipped | Idle]


class History(NamedTuple):
    """What is known of the model over time."""

    #: With ``--compare``, what became of each tensor since the earlier checkpoint.
    changes: Changes | None = None
    #: What the training monitor has seen.
    alerts: Sequence[Alert] = ()


class Case:
    """What all rules read about one model."""

    def __init__(self, facts: Facts, settings: Settings, history: History = History()) -> None:  # noqa: B008
        self.facts, self.settings, self.history = facts, settings, history

    @cached_property
    def faults(self) -> list[Fault]:
        own = {symptom: self.settings.thresholds.get(symptom.value, {}) for symptom in Symptom}
        limits = Limits(
            Vanishing(**own[Symptom.VANISHES]),
            Exploding(**own[Symptom.EXPLODES]),
            Chaotic(**own[Symptom.CHAOTIC]),
        )
        return list(diagnose(self.facts, limits))

    @cached_property
    def learning(self) -> dict[str, list[Layer]]:
        found: dict[str, list[Layer]] = {}
        for layer in self.facts.learning:
            found.setdefault(layer.state, []).append(layer)
        return found | {State.FRESH: [x for x in self.facts.learning if x.state in INITIAL]}

    @cached_property
    def blamed(self) -> dict[str, None]:
        """The tensors that make the signal go wrong."""
        return {name: None for fault in self.faults for name in fault.tensors}


class Audit:
    """One rule's view of a case."""

    def __init__(self, case: Case, rule: Rule) -> None:
        self._case, self._rule = case, rule
        self.facts, self.settings, self.history = case.facts, case.settings, case.history

    def layers(self, state: str = State.FRESH) -> list[Layer]:
        """The layers in that state that the network trains. Unknown ones count as fresh."""
        return [*self._case.learning.get(state, ())]

    def vectors(self, *roles: str) -> list[str]:
        """The names of the vectors with these roles that are not trained."""
        vectors = (v for v in self.facts.vectors.values() if v.name not in self.facts.adapting)
        return [v.name for v in vectors if v.role in roles and v.state is not State.TRAINED]

    def threshold(self, key: str) -> float:
        """A value of the rule's ``THRESHOLDS``, or the user's own for it."""
        return self.settings.thresholds.get(self._rule.name, {}).get(
            key, self._rule.thresholds[key]
        )

    def faults(self, cause: Cause) -> list[Fault]:
        """What goes wrong with the signal because of initial values of this kind."""
        return [fault for fault in self._case.faults if fault.cause is cause and fault.initial]

    def finding(
        self,
        severity: Severity,
        tensors: Iterable[str | Layer],
        message: str,
        repairs: Iterable[Repair | None] = (),
        unfixable: str = "",
    ) -> Finding:
        """The suggestion is made from the repairs. None is one whose values cannot be known."""
        names = tuple(dict.fromkeys(t if isinstance(t, str) else t.name for t in tensors))
        name, explains = self._rule.name, self._rule.explains
        wanted = list(repairs)
        known = tuple(filter(None, wanted))
        if wanted and not known:
            message += " Only the model's code, or a sound checkpoint, has the right values."
            unfixable = unfixable or "the right values cannot be known from the file"
        return Finding(name, severity, names, message, "", known, unfixable, explains)

    def resetting(
        self, severity: Severity, tensors: Iterable[str | Layer], message: str
    ) -> Finding:
        """A finding whose repair is to initialize its tensors anew."""
        names = dict.fromkeys(t if isinstance(t, str) else t.name for t in tensors)
        return self.finding(
            severity, names, message, (remedies.reset(self.facts, n) for n in names)
        )

    def redrawing(self, severity: Severity, layers: Collection[Layer], message: str) -> Finding:
        """A finding whose repair is an independent draw, of the author's size if that is sound."""
        sound = {x.name: Normal(x.stats.std) for x in layers if x.name not in self._case.blamed}
        names, reset = (layer.name for layer in layers), remedies.reset
        repairs = [Repair(n, sound[n]) if n in sound else reset(self.facts, n) for n in names]
        return self.finding(severity, layers, message, repairs)

    def rescaling(self, layers: Collection[Layer], mistake: str) -> Finding:
        """A warning for layers whose std shows this mistake in a scheme's formula."""
        message = (
            f"The std is {span(x.stats.std for x in layers)} in {count(layers, 'layer')}, which "
            f"matches {mistake}; {span(map(expected_std, layers))} is expected. Each scales the "
            f"signal by {span(x.stats.std / expected_std(x) for x in layers)}, and no norm cancels "
            "that."
        )
        if any(layer.activation_is_guessed for layer in layers):
            message += " The activation is a guess."
        # A branch that starts somewhat small does no harm.
        mild = all(
            x.ahead.bypassed and 1 / USUAL < x.stats.std / expected_std(x) < 1 for x in layers
        )
        repairs = [remedies.cure(self.facts, x.name) for x in layers]
        finding = self.finding(NOTE if mild else WARNING, layers, message, repairs)
        return finding._replace(excused=mild)

    def blaming(self, fault: Fault, cause: str) -> Finding:
        """The finding for a fault of the signal. ``cause`` is a sentence on its tensors."""
        repairs = [remedies.cure(self.facts, n) for n in (*fault.tensors, *fault.accomplices)]
        message = f"{cause} {fault.effect}".strip()
        return self.finding(ERROR if fault.fatal else WARNING, fault.tensors, message, repairs)

    def consequence(self, finding: Finding) -> Finding:
        """The finding, as something that follows from any fault of the signal."""
        return finding._replace(explains=SYMPTOM, causes=tuple(self._case.blamed))

    def symptoms(self, symptom: Symptom, remedy: str) -> Outcomes:
        """Every fault with this symptom. ``remedy`` is what an architecture with it needs.

        Where another rule is named for the cause, a mild fault is a note here. Whoever ignores
        that rule has then accepted slow training, but not a dead network.
        """
        for fault in self._case.faults:
            if fault.symptom is not symptom:
                continue
            if fault.cause is None:
                message = f"{fault.effect} No tensor is to blame: the architecture needs {remedy}."
                severity = WARNING if fault.severe else NOTE
                yield self.finding(severity, (), message, (), "the architecture causes it")
            elif fault.cause is Cause.EMBEDDINGS:
                stds = span(self.facts.stats[name].std for name in fault.tensors)
                yield self.blaming(
                    fault, f"The std is {stds} in {count(fault.tensors, 'embedding')}."
                )
            else:
                finding, mild = self.blaming(fault, ""), fault.initial and not fault.severe
                yield finding._replace(severity=NOTE) if mild else finding

    def by_line(
        self, writes: Iterable[Voided]
    ) -> dict[tuple[Location, ...], tuple[list[str], Voided]]:
        """For the lines of each voided write: the tensors that it was meant for, and an example."""
        found: dict[tuple[Location, ...], tuple[list[str], Voided]] = {}
        for write in writes:
            own, other = write.locations, write.replaced_at
            names, _ = found.setdefault((*own[:1], *other[:1], *own[1:], *other[1:]), ([], write))
            names += {self.facts.name_of(write.tensor)}.difference(names)
        return found

    def at_lines(self, finding: Finding, lines: Iterable[Iterable[Location]]) -> Finding:
        """A finding that the record shows, with the lines for each of its tensors."""
        return finding._replace(locations=by_frequency(lines), explains=ORIGIN)

    def skip(self, reason: str) -> Skipped:
        return Skipped(self._rule.name, reason)

    def idle(self, needs: str) -> Idle:
        """Says what the rule needs in order to run at all. An audit must run some rule."""
        return Idle(self._rule.name, needs)


def count(items: Sized, noun: str) -> str:
    """Such as "1 layer" or "3 biases"."""
    ending = "" if len(items) == 1 else "es" if noun.endswith("s") else "s"
    return f"{len(items)} {noun}{ending}"


def span(values: Iterable[float]) -> str:
    """Such as "0.02", or "0.02 to 0.5" where they differ."""
    listed = list(values)
    low, high = min(listed), max(listed)
    if high - low <= 0.1 * abs(high):
        return f"{(low + high) / 2:.3g}"
    return f"{low:.2g} to {high:.2g}"
