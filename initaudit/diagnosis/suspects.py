"""The groups of tensors that could be to blame for a symptom, and their healthy moments."""

from collections.abc import Iterable
from enum import Enum, auto

from initaudit.analysis.evidence import unlike_a_draw
from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import is_deliberate
from initaudit.analysis.healthy import healthy_std
from initaudit.analysis.layers import Kind, Layer, Role, State
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.schemes import expected_std
from initaudit.diagnosis.symptoms import Symptom
from initaudit.statistics.distribution import Distribution

#: A size within this factor of the expected one is no suspect: Xavier's and LeCun's differ so much.
OFF = 1.1
#: No scheme or gain makes a layer this many times too large, or too small.
GROSS = 10.0
#: Schemes and fan modes differ by up to this factor.
USUAL = 3.0
#: A norm's epsilon starts to swallow a signal of this power.
SWALLOWED = 1e-4
#: A group of biases counts if it is this much of the largest, or costs this much of the signal.
SIZEABLE = 4.0


class Cause(Enum):
    """Of groups that help about equally, the earlier and plainer one is blamed."""

    #: Values that are no centred draw at all: zeros, constants, a dominant mean, corrupt data.
    DEFECTS = auto()
    WEIGHTS = auto()
    BIASES = auto()
    GAINS = auto()
    EMBEDDINGS = auto()
    BRANCH_ENDS = auto()


def is_reshaped_by_training(layer: Layer) -> bool:
    """Whether the prediction, which is for independent draws, may be far off for this layer."""
    drawn = layer.distribution in (Distribution.RANDOM, Distribution.ORTHOGONAL)
    return layer.state is State.TRAINED and (unlike_a_draw(layer) or not drawn)


def is_defective(layer: Layer) -> bool:
    shifted = layer.fresh and layer.distribution is Distribution.SHIFTED
    return shifted or layer.state in (State.CONSTANT, State.CORRUPT)


def healthy_moments(facts: Facts, names: list[str]) -> dict[str, Moments]:
    layers = [layer for layer in map(facts.layer_named.get, names) if layer]
    drawn = {layer.name: Moments(0.0, healthy_std(facts, layer) ** 2) for layer in layers}
    return {name: drawn.get(name) or Moments(facts.vectors[name].neutral) for name in names}


def off_by(layers: Iterable[Layer], factor: float) -> list[Layer]:
    """Those that are at least this many times too large, or too small."""
    return [x for x in layers if not 1 / factor < x.stats.std / expected_std(x) < factor]


def _weights(layers: list[Layer], symptom: Symptom, flow: Flow) -> list[Layer]:
    """Training resizes weights as it needs, so a trained layer has to be grossly off."""
    layers = [x for x in layers if not is_reshaped_by_training(x) or off_by([x], GROSS)]
    if symptom is Symptom.VANISHES:
        small = [x for x in layers if x.stats.std * OFF < expected_std(x) and not x.ahead.bypassed]
        return [x for x in small if not x.ahead.cancelled or flow[x.output or 0].signal < SWALLOWED]
    large = [x for x in layers if x.stats.std > OFF * expected_std(x) and not x.ahead.norm]
    # At He's scale, the ends of branches are sound layers that only lack the factor for depth.
    sound = all(x.role in (Role.BRANCH_END, Role.HEAD) and x.gain < 2 for x in large)
    return [] if sound else large


def groups(facts: Facts, symptom: Symptom, node: int, flow: Flow) -> dict[Cause, list[str]]:
    """Among the tensors that the node depends on."""
    before, ahead = facts.topology.ancestors(node), facts.topology.ahead
    placed = [x for x in facts.learning if x.node in before and not x.standardized]
    defective = [x for x in placed if is_defective(x)]
    drawn = [x for x in placed if not is_defective(x) and x.state is not State.STRUCTURED]
    layers = [x for x in drawn if x.kind is not Kind.EMBEDDING]
    tables = [x for x in drawn if x.kind is Kind.EMBEDDING]
    vectors = [vector for vector in facts.vectors.values() if vector.node in before]
    gains = {v: abs(v.stats.rms + v.offset) for v in vectors if v.multiplies}
    largest = max((v.stats.rms for v in vectors if not v.multiplies), default=0.0)
    if symptom is Symptom.VANISHES:
        defective, ends = [x for x in defective if not x.ahead.bypassed], []
        tables = [x for x in tables if x.stats.std * GROSS**2 < healthy_std(facts, x)]
        odd = [v for v, gain in gains.items() if 2 * gain < 1 and not ahead[v.node].bypassed]
    else:
        defective = [x for x in defective if not x.stats.zero]
        tables = [x for x in tables if x.stats.std * x.multiplier > USUAL]
        odd = [vector for vector, gain in gains.items() if gain > OFF]
        ends = [x for x in layers if x.role is Role.BRANCH_END and not x.ahead.norm]
    found = {
        Cause.DEFECTS: [x.name for x in defective],
        Cause.WEIGHTS: [x.name for x in _weights(layers, symptom, flow)],
        Cause.BIASES: [
            v.name for v in vectors if not v.multiplies and v.stats.rms > largest / SIZEABLE
        ],
        Cause.GAINS: [vector.name for vector in odd],
        Cause.EMBEDDINGS: [x.name for x in tables],
        Cause.BRANCH_ENDS: [x.name for x in ends if x.stats.std > healthy_std(facts, x)],
    }
    return {cause: list(dict.fromkeys(names)) for cause, names in found.items() if names}


def accomplices(
    facts: Facts, culprits: list[str], node: int, cured: dict[str, Moments]
) -> list[str]:
    """What would keep a vanishing signal small once its culprits are cured.

    That is a head which was drawn like them, and their biases if those would drown the signal.
    """
    layers, blamed = [facts.layer_named[name] for name in culprits], set(culprits)
    schemes = {layer.scheme for layer in layers} - {None}
    heads = [x for x in facts.learning if x.role is Role.HEAD and x.name not in blamed]
    small = [x for x in heads if x.stats.std * OFF < expected_std(x) and x.scheme in schemes]
    found = [head.name for head in small if len(facts.ties(head.name)) == 1]
    biases = [name for x in layers if x.kind is not Kind.RECURRENT for name in x.biases]
    if biases := [n for n in biases if not (facts.stats[n].zero or is_deliberate(facts, n))]:
        kept = facts.propagate(cured)[node]
        without = facts.propagate(cured | dict.fromkeys(biases, Moments()))[node]
        if SIZEABLE * kept.signal * without.power < without.signal * kept.power:
            return found + biases
    return found
