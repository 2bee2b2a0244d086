"""The steps from a model to its facts. Each step makes its results whole, and changes no input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from initaudit.analysis import ranks
from initaudit.analysis.activations import Elementwise, named
from initaudit.analysis.declared import declared_states, recorded_states, under_own_keys
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import (
    INITIAL,
    Layer,
    Place,
    State,
    Vector,
    Weights,
    of_place,
    of_weights,
)
from initaudit.analysis.lowering import lower
from initaudit.analysis.placement import Placement
from initaudit.analysis.reparametrized import fold
from initaudit.analysis.schemes import closest_scheme
from initaudit.analysis.state import Training
from initaudit.analysis.topology import Topology
from initaudit.model.adapters import named_adapters
from initaudit.model.dtypes import FLOAT64
from initaudit.model.graph import Graph
from initaudit.model.guesses import Guess, Guesses
from initaudit.model.hints import Hints, lookup
from initaudit.model.measurements import Measured
from initaudit.model.network import Model
from initaudit.model.ops import Source
from initaudit.model.tensor import Tensor
from initaudit.rebuild.repeats import Repeats, repeats_of
from initaudit.statistics.distribution import SIGMAS, Bulk, Distribution, of_parts
from initaudit.statistics.memory import Memory
from initaudit.statistics.scan import Request
from initaudit.statistics.spectrum import Spectrum
from initaudit.statistics.summary import Stats, combine
from initaudit.statistics.sums import whole

_NO_SPECTRA: Mapping[int, Spectrum] = MappingProxyType({})


def place(
    model: Model,
    tensors: Mapping[str, Tensor],
    hints: Hints,
    guesses: Guesses,
    repeats: Repeats = Repeats([]),  # noqa: B008
) -> tuple[Placement, dict[int, Measured]]:
    """Each tensor's place in the lowered graph, and the measurements under that graph's ids."""
    graph, measured = model.graph, model.measurements.nodes if model.measurements else {}
    twins = repeats.twins
    if graph is None:
        from initaudit.rebuild.graph import rebuild

        # An adapter starts as a no-op, and is judged by itself.
        apart = {name for adapter in named_adapters(tensors) for name in adapter.tensors}
        apart.update(*twins.values())
        shown = {name: tensor for name, tensor in tensors.items() if name not in apart}
        graph = rebuild(model, shown, hints, guesses, repeats.counts)
    graph, measured = lower(graph, tensors, measured)
    placement = Placement(Topology(graph), tensors, hints, model.structure, twins)
    if not hints.activations:
        return placement, measured
    # Only a first placement tells which node a declared activation stands for.
    nodes = list(graph.nodes)
    for layer in placement.places:
        declared, index = lookup(layer.name, hints.activations), layer.ahead.activation
        if declared and index is not None:
            nodes[index] = nodes[index]._replace(op=Elementwise(named(declared), Source.USER))
    topology = Topology(Graph(nodes, graph.outputs))
    return Placement(topology, tensors, hints, model.structure, twins), measured


def _with_values(at: Place, parts: Sequence[Stats]) -> Weights:
    stats, test = combine(parts), of_parts(parts, {})
    arguments: Any = (*of_place(at), stats, parts, _NO_SPECTRA, test, False)
    return Weights(*arguments)


def _scan(
    placement: Placement, others: list[Tensor], memory: Memory
) -> tuple[list[Weights], list[Stats]]:
    """The layers with their values, and the statistics of the other tensors."""
    places = placement.places
    tied = {layer.tensor.identity: layer.parts for layer in places}
    requests = [Request(layer.tensor, layer.parts) for layer in places]
    requests += [Request(x, tied.get(x.identity) or (whole(x),)) for x in others]
    found = memory.stats(requests)
    layers = [_with_values(*pair) for pair in zip(places, found, strict=False)]
    return _with_bulks(layers, memory), [combine(parts) for parts in found[len(places) :]]


def _with_bulks(layers: list[Weights], memory: Memory) -> list[Weights]:
    """Layers with outliers are read again without them, until one shows that it was trained."""
    drawn = set()
    outlying = [layer for layer in layers if layer.distribution is Distribution.OUTLIERS]
    for layer in sorted(outlying, key=lambda layer: layer.tensor.size):
        (parts,) = memory.stats([Request(Bulk(layer.tensor, layer.stats), layer.parts)])
        if of_parts(parts, {}) is not Distribution.RANDOM:
            break
        drawn.add(layer)
    return [replace(layer, random_bulk=True) if layer in drawn else layer for layer in layers]


def _with_spectra(layers: list[Weights], memory: Memory, budget: float) -> list[Weights]:
    share = math.inf if budget == math.inf else ranks.LOW_SHARE
    found = ranks.spectra(layers, memory, budget, share)
    tested = {x: of_parts(x.part_stats, spectra) for x, spectra in found.items()}
    return [
        replace(x, spectra=found[x], distribution=tested[x]) if x in found else x for x in layers
    ]


def _likeness(stats: Mapping[str, Stats], name: str, other: str) -> tuple[int, int]:
    """How far a tensor's mean and std are from another's, in steps that hardly change a signal."""
    own, theirs = stats[name], stats[other]
    ratio = math.log2(own.std or FLOAT64.smallest) - math.log2(theirs.std or FLOAT64.smallest)
    shift = abs(own.mean / 2 - theirs.mean / 2) / (max(own.std, theirs.std) or own.rms or 1.0)
    beyond_chance = min(max(shift * math.sqrt(own.size) / SIGMAS, 1), FLOAT64.largest)
    return round(2 * ratio), round(math.log2(beyond_chance))


def _with_state(model: Model, layer: Weights, state: State) -> Layer:
    recorded = model.record and model.record.tensors.get(layer.name)
    scheme = closest_scheme(layer, recorded.law if recorded else None) if state in INITIAL else None
    arguments: Any = (*of_weights(layer), state, scheme)
    return Layer(*arguments)


def analyse(
    model: Model,
    hints: Hints = Hints(),  # noqa: B008
    memory: Memory | None = None,
    overturned: Guess | None = None,
) -> Facts:
    """``overturned`` is a guess about a rebuilt graph that is to be made the other way."""
    memory, tensors, guesses = memory or Memory(), fold(model.tensors), Guesses(overturned)
    stated = declared_states(model, tensors, hints)
    declared = {**recorded_states(model, tensors), **stated}
    own_hints, others = under_own_keys(model, hints), model.extras | model.held
    # A setting for single layers may tell one expert from the next.
    foldable = model.graph is None and not (hints.activations or hints.gains)
    repeats = repeats_of(tensors) if foldable else Repeats([])
    for _ in range(2):  # the values may show that some experts differ
        placement, measured = place(model, tensors, own_hints, guesses, repeats)
        placed = {layer.name for layer in placement.places}
        plain = [name for name in tensors if name not in placed]
        scanned, found = _scan(
            placement, [*map(tensors.__getitem__, plain), *others.values()], memory
        )
        stats = {x.name: x.stats for x in scanned} | dict(zip(plain, found, strict=False))
        assumed, repeats = repeats, repeats.split(partial(_likeness, stats))
        if len(repeats.rows) == len(assumed.rows):
            break
    extra_stats = dict(zip(others, found[len(plain) :], strict=True))

    # An exact low rank is a fault, and no sign of training, so the spectra come before the state.
    weights = _with_spectra(scanned, memory, math.inf if hints.exact_rank else ranks.TRAINED_BUDGET)
    training = Training(weights, placement, stats, model.steps)
    unsettled = (x for x in weights if not x.spectra.keys() >= {*ranks.in_doubt(x)})
    if any(training.of_layer(x, declared.get(x.name)) in INITIAL for x in unsettled):
        weights = _with_spectra(scanned, memory, ranks.FRESH_BUDGET)
        training = Training(weights, placement, stats, model.steps)

    judged = {x: training.of_layer(x, declared.get(x.name)) for x in weights}
    # A head that is tied to a trained table is as trained, whatever its own bias says.
    trained = {x.tensor.identity for x in weights if judged[x] is State.TRAINED}
    states = [State.TRAINED if x.tensor.identity in trained else judged[x] for x in weights]
    layers = [_with_state(model, *pair) for pair in zip(weights, states, strict=True)]
    state = training.of_model(states, declared)
    owners = {name: layer for layer in layers for name in layer.biases}
    vectors = {}
    for name, (role, node, offset, _) in placement.vectors.items():
        owner = owners.get(name)
        own = declared.get(name) or training.of_vector(name, owner.state if owner else None, state)
        vectors[name] = Vector(name, role, node, offset, stats[name], own, owner)
    named_states: dict[str, State] = dict.fromkeys(
        plain, State.TRAINED if state is State.MIXED else state
    )
    named_states |= declared
    named_states |= {x.name: x.state for x in vectors.values()} | {x.name: x.state for x in layers}
    given, statistics = (model, hints, memory, guesses), (tensors, stats, extra_stats)
    return Facts(
        *given, placement, measured, *statistics, layers, vectors, named_states, state, stated
    )
