"""What goes wrong with the signal, and which tensors cause it.

Blame is counterfactual: each group of suspects is set to healthy values in turn, the signal is
propagated again, and the group that helps most is the cause. With that group cured, the search
goes on, so that one fault hides no other.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Kind, Layer, State, VectorRole
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.diagnosis import suspects
from initaudit.diagnosis.suspects import GROSS, USUAL, Cause, is_reshaped_by_training, off_by
from initaudit.diagnosis.symptoms import NOTHING, Limits, Symptom, size
from initaudit.model.hints import Structure
from initaudit.model.network import HOLLOW

#: A group is a cause only if curing it moves the size by this factor, which is about how far one
#: draw of a narrow network lies from the prediction.
RELIEF = 3.0
#: If the signal is predicted to shrink less than this, a batch that saw none was just too small.
LUCKY_BATCH = 1e7


class Fault(NamedTuple):
    """A symptom with its cause, which is None if no group of tensors helps."""

    symptom: Symptom
    cause: Cause | None
    tensors: list[str]
    #: Tensors that a repair has to change as well, although they cause nothing by themselves.
    accomplices: list[str]
    #: Whether the blamed tensors still hold their initial values.
    initial: bool
    #: Whether it is certain, large and lasting enough that the network will not train.
    fatal: bool
    #: Whether the symptom alone should fail a model: it lies nearer to the limit for an error than
    #: to that for a warning or, without a cause, rests on no guess.
    severe: bool
    #: A sentence that gives the measure and the consequence.
    effect: str


def hides_long_skips(facts: Facts) -> bool:
    """Whether a rebuilt graph upsamples and falls apart, as a U-shape that was not understood."""
    upsamples = any(layer.kind is Kind.TRANSPOSED_CONV for layer in facts.layers)
    return upsamples and bool(facts.guesses.unconnected)


def _leeway(layer: Layer) -> float:
    """The most power that a matrix can give its best input, over what it gives a random one.

    The largest squared singular value is at most their sum over the root of the rank bound.
    """
    ranks = [matrix.rank_bound for matrix in layer.matrices]
    return layer.fan_in / math.sqrt(max(min(ranks, default=1.0), 1.0))


def _effect(symptom: Symptom, found: float, measured: bool, fatal: bool) -> str:
    verb = "is measured" if measured else "is predicted"
    outcome = "so the network " + ("will not train" if fatal else "trains badly or not at all")
    if symptom is Symptom.CHAOTIC:
        return f"Small changes, and gradients, are predicted to grow {found:.1g}-fold, {outcome}."
    if symptom is Symptom.EXPLODES:
        return f"The signal {verb} to grow to {found:.1g}, where about 1 is healthy, {outcome}."
    level = "zero" if found >= NOTHING**-0.25 else f"{1 / found:.1g}"
    return (
        f"The signal that reaches the last layer {verb} at {level}, where about 1 is healthy, "
        f"{outcome}."
    )


class _Search:
    """Looks for one symptom, with the tensors in ``cured`` set to healthy values."""

    def __init__(self, facts: Facts, symptom: Symptom, limits: Limits, cured: dict[str, Moments]):
        self._facts, self._symptom, self._limits, self._cured = facts, symptom, limits, cured
        self._measured = bool(facts.measured) and not cured
        self._reshaped = [layer for layer in facts.layers if is_reshaped_by_training(layer)]

    @cached_property
    def _benefit_of_doubt(self) -> dict[str, Moments]:
        """Trained matrices may be aligned with their inputs, so each gets its kindest size."""
        sign = 1 if self._symptom is Symptom.VANISHES else -1
        return {
            x.name: Moments(0.0, x.stats.rms * x.stats.rms * max(_leeway(x), 1.0) ** sign).clipped()
            for x in self._reshaped
        }

    def _flow(self, names: list[str]) -> Flow:
        healthy = suspects.healthy_moments(self._facts, names)
        changed = self._benefit_of_doubt | self._cured | healthy
        return self._facts.propagate(changed) if changed else self._facts.predicted

    def _after(self, names: list[str]) -> float:
        return size(self._facts, self._flow(names), self._symptom)[0]

    def _is_layer_scaled(self, node: int, found: float) -> bool:
        """Whether only the probe sees the loss, and a LayerScale explains it.

        A class token gets all of its signal through branches that start almost shut, on purpose.
        """
        if self._symptom is not Symptom.VANISHES or self._after([]) * GROSS > found:
            return False
        before = self._facts.topology.ancestors(node)
        scales = [v for v in self._facts.vectors.values() if v.role is VectorRole.SCALE]
        return any(scale.node in before and scale.stats.peak * found < GROSS for scale in scales)

    def _cause(self, groups: dict[Cause, list[str]], found: float) -> Cause | None:
        """The group that helps most or, if only all together help, the first."""
        left = {cause: self._after(names) for cause, names in groups.items()}
        cause = next((c for c in left if left[c] <= RELIEF * max(min(left.values()), 1)), None)
        if cause and left[cause] * RELIEF > found:
            together = self._after([name for names in groups.values() for name in names])
            return None if together * RELIEF > found else cause
        return cause

    def _is_certain(self, cause: Cause, names: list[str], node: int) -> bool:
        """Whether a large effect is also known well enough, and lasts, so that it is an error."""
        facts = self._facts
        if facts.doubts[node] is not None and not facts.measured:
            return False
        if self._symptom is not Symptom.VANISHES:
            return True
        if facts.measured and self._after([]) < LUCKY_BATCH:
            return False
        # Zeros and small gains grow within steps, and a norm enlarges the gradient before it.
        normed = any(x.ahead.norm for x in filter(None, map(facts.layer_named.get, names)))
        return cause is Cause.BIASES or (
            cause is Cause.WEIGHTS and not normed and self._knows_skips
        )

    @property
    def _knows_skips(self) -> bool:
        return not self._facts.rebuilt or self._facts.hints.structure is Structure.CHAIN

    def _is_initial(self, name: str) -> bool:
        layer = self._facts.layer_named.get(name)
        return not is_reshaped_by_training(layer) if layer else self._facts.is_fresh(name)

    def fault(self, tried: set[Cause | None]) -> Fault | None:
        facts, symptom = self._facts, self._symptom
        flow = facts.flow if self._measured else self._flow([])
        found, node = size(facts, flow, symptom)
        if found < min(*self._limits.of(symptom), *self._limits.of(symptom, math.inf, gross=True)):
            return None
        if self._measured and self._is_layer_scaled(node, found):
            return None
        groups = {
            c: n for c, n in suspects.groups(facts, symptom, node, flow).items() if c not in tried
        }
        weights = [facts.layer_named[name] for name in groups.get(Cause.WEIGHTS, ())]
        gross = [layer.name for layer in off_by(weights, GROSS)]
        warning, error = self._limits.of(symptom, len({x.node for x in weights}), bool(gross))
        if found < min(warning, error):
            return None
        apart = 0 < len(gross) == len(off_by(weights, USUAL)) < len(weights)
        if apart and self._after(gross) < min(warning, found / RELIEF):
            groups[Cause.WEIGHTS] = gross
        cause = self._cause(groups, found)
        names = groups[cause] if cause else []
        initial = all(map(self._is_initial, names)) if cause else facts.state is State.FRESH
        trusted = cause or not (self._cured or facts.doubts[node])
        # What training has shaped, or an unknown op, is only reported beyond all doubt.
        if found < error and not (initial and trusted):
            return None
        fatal = bool(cause and found >= error and self._is_certain(cause, names, node))
        effect, others = _effect(symptom, found, self._measured, fatal), []
        if symptom is Symptom.VANISHES and not self._knows_skips:
            effect += " A skip connection that the file does not show would help."
        if symptom is Symptom.VANISHES and cause is Cause.WEIGHTS:
            cured = self._cured | suspects.healthy_moments(facts, names)
            others = suspects.accomplices(facts, names, node, cured)
        # With no tensor to blame, a wrong guess about the graph is the likelier cause.
        guessed = not cause and (facts.guesses.made or facts.guesses.unconnected)
        severe = found >= min(math.sqrt(warning * error), error) if cause else not guessed
        return Fault(symptom, cause, names, others, initial, fatal, severe, effect)


def diagnose(facts: Facts, limits: Limits) -> Iterator[Fault]:
    """Each symptom is looked for again after each cure, since one can hide another."""
    tried: dict[Symptom, set[Cause | None]] = {symptom: set() for symptom in Symptom}
    if hides_long_skips(facts):
        del tried[Symptom.VANISHES]
    if not facts.measured and any(map(is_reshaped_by_training, facts.layers)):
        del tried[Symptom.CHAOTIC]  # no bound on a trained matrix says anything about it
    cured: dict[str, Moments] = {}
    unknown = HOLLOW in facts.model.unread.values()  # nothing can be predicted through those
    pending = list(tried) if facts.last_hidden and not unknown else []
    while pending:
        symptom = pending.pop(0)
        if fault := _Search(facts, symptom, limits, cured).fault(tried[symptom]):
            yield fault
            tried[symptom].add(fault.cause)
            if fault.cause:
                cured = cured | suspects.healthy_moments(facts, fault.tensors)
                pending = [symptom for symptom in tried if None not in tried[symptom]]
