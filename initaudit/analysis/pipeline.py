"""The steps from a model to its facts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from initaudit.analysis import ranks
from initaudit.analysis.alignment import aligned
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.analysis.lowering import lower
from initaudit.analysis.reparametrized import fold
from initaudit.analysis.schemes import closest_scheme
from initaudit.analysis.state import Sign, assign_states, read_signs, saw_training, uniform_edge
from initaudit.model.graph import Graph
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.statistics.distribution import Distribution, distribution
from initaudit.statistics.scan import Progress, Request, Scanner, scan
from initaudit.statistics.spectrum import Spectrum
from initaudit.statistics.summary import Stats, combine
from initaudit.statistics.sums import whole

_PLAIN = (Distribution.RANDOM, Distribution.ORTHOGONAL)
_ODDEST_FIRST = (*(texture for texture in Distribution if texture not in _PLAIN), *_PLAIN)


class Memory:
    """A ``Scanner`` that reads each tensor once, however often the model is analysed."""

    def __init__(self, scanner: Scanner = scan) -> None:
        self._scanner = scanner
        self._known: dict[object, list[Stats]] = {}
        self.spectra: dict[object, dict[int, Spectrum]] = {}

    def __call__(self, requests: Sequence[Request], progress: Progress | None) -> list[list[Stats]]:
        keys = [(tensor.identity, parts) for tensor, parts in requests]
        for key, (tensor, parts) in zip(keys, requests, strict=True):
            base, factor = tensor.multiple_of or (None, 1.0)
            if base is not None and (known := self._known.get((base.identity, parts))):
                self._known.setdefault(key, [stats.times(factor) for stats in known])
        new = {
            key: request
            for key, request in zip(keys, requests, strict=True)
            if key not in self._known
        }
        self._known |= zip(
            new, self._scanner(list(new.values()), progress) if new else (), strict=True
        )
        return [self._known[key] for key in keys]


def _graph(model: Model, tensors: Mapping[str, Tensor], hints: Hints, residual: bool) -> Graph:
    if model.graph is not None:
        return model.graph
    from initaudit.rebuild import rebuild

    return rebuild(model, {name: tensor.shape for name, tensor in tensors.items()}, hints, residual)


def _take_statistics(facts: Facts, memory: Memory, progress: Progress | None) -> None:
    plain = {name: t for name, t in facts.tensors.items() if name not in facts.layer_named}
    tied = {layer.tensor.identity: layer.parts for layer in facts.layers}
    requests = [Request(layer.tensor, layer.parts) for layer in facts.layers]
    for tensor in (*plain.values(), *facts.model.extras.values()):
        requests.append(Request(tensor, tied.get(tensor.identity) or (whole(tensor),)))
    results = iter(memory(requests, progress))
    for layer in facts.layers:
        layer.part_stats = next(results)
        layer.stats = facts.stats[layer.name] = combine(layer.part_stats)
        layer.spectra = memory.spectra.setdefault((layer.tensor.identity, layer.parts), {})
    facts.stats |= {name: combine(next(results)) for name in plain}
    facts.extra_stats = {name: combine(next(results)) for name in facts.model.extras}


def _set_texture(layer: Layer) -> None:
    """That of its oddest part. A part of zeros, such as a zero query, says nothing of the rest."""
    found = {distribution(stats, layer.spectra.get(i)) for i, stats in enumerate(layer.part_stats)}
    found = found - {Distribution.CONSTANT} or found
    layer.distribution = min(found, key=_ODDEST_FIRST.index)


def _judge_state(facts: Facts) -> None:
    def judge() -> bool:
        for layer in facts.layers:
            _set_texture(layer)
        facts.signs = read_signs(facts.vectors, facts.stats, facts.tensors)
        return saw_training(facts.layers, facts.signs, facts.model.steps)

    trained = judge()
    known = sum(len(layer.spectra) for layer in facts.layers)
    if facts.hints.exact_rank:
        ranks.compute_spectra(facts.layers, math.inf, math.inf)
    elif not known:
        ranks.compute_spectra(facts.layers, ranks.TRAINED_BUDGET)
    if sum(len(layer.spectra) for layer in facts.layers) > known:
        trained = judge()
    if not trained and any(map(ranks.in_doubt, facts.layers)):
        ranks.compute_spectra(facts.layers, ranks.FRESH_BUDGET)
        trained = judge()
    if (
        not trained
        and Sign.EXACT not in facts.signs.values()
        and not any(uniform_edge(x.stats) for x in facts.layers[-1:])
    ):
        trained = aligned(facts)
    for layer in facts.layers:
        layer.scheme = closest_scheme(layer)
    gains = [facts.stats[name] for name, vector in facts.vectors.items() if vector.role == "gain"]
    facts.state = assign_states(facts.layers, facts.vectors, facts.signs, gains, trained)


def _assume_offset_gains(facts: Facts) -> None:
    """Without a graph, shiftless norms that are mostly zero are taken to store gain minus one."""
    gains = [v for v in facts.vectors.values() if v.role == "gain" and not (v.partner or v.offset)]
    zeros = [vector for vector in gains if facts.stats[vector.name].zero]
    if facts.structure != "graph" and 2 * len(zeros) > len(gains):
        facts.offsets = {vector.name for vector in zeros}
        facts.vectors |= {vector.name: vector._replace(offset=1.0) for vector in zeros}


def place(model: Model, hints: Hints, residual: bool = True) -> Facts:
    """The facts that need no values: the graph, and each tensor's place in it."""
    tensors = fold(model.tensors)
    measured = model.measurements.nodes if model.measurements and model.graph else {}
    graph = _graph(model, tensors, hints, residual)
    return Facts(model, hints, tensors, *lower(graph, tensors, measured))


def analyse(
    model: Model,
    hints: Hints = Hints(),  # noqa: B008
    progress: Progress | None = None,
    scanner: Scanner = scan,
    residual: bool = True,
) -> Facts:
    """``residual`` says whether blocks that only look residual are taken to be so."""
    facts = place(model, hints, residual)
    _take_statistics(facts, scanner if isinstance(scanner, Memory) else Memory(scanner), progress)
    _assume_offset_gains(facts)
    _judge_state(facts)
    return facts
