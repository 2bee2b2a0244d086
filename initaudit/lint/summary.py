"""Facts as the plain data of a result: the layer table, notes, and details of flagged layers."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from initaudit.analysis import ranks
from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.lint.findings import Finding
from initaudit.lint.remedies import healthy_std
from initaudit.lint.result import Detail, LayerSummary
from initaudit.statistics.sums import SAMPLE

MOST_DETAILS = 48
BINS = 40


def _ranks(layer: Layer) -> tuple[float | None, float | None]:
    """Exact and bound, of the whole matrix or of its weakest part."""
    bounds = [ranks.rank_at_least(layer, index) for index in range(len(layer.parts))]
    bound = min((bound for bound in bounds if bound is not None), default=None)
    exact = min((found.effective_rank for found in layer.spectra.values()), default=None)
    return (exact if len(layer.spectra) == len(layer.parts) else None), bound


def summarize(facts: Facts) -> list[LayerSummary]:
    """One row for each weight."""
    flow, rows = facts.flow, dict[str, LayerSummary]()
    placed = [layer.output for layer in facts.layers if layer.output is not None]
    last = (flow.gradients[placed[-1]] if placed else 0.0) or 1.0
    for layer in facts.layers:
        node = layer.output
        seen = None if node is None else facts.measured.get(node)
        gradient = None if node is None else flow.gradients[node] / last
        rows.setdefault(
            layer.name,
            LayerSummary(
                layer.name,
                layer.kind if layer.role == "hidden" else layer.role,
                layer.tensor.shape,
                layer.fan_in,
                layer.fan_out,
                layer.stats.mean,
                layer.stats.std,
                healthy_std(facts, layer) if layer.fresh and node is not None else None,
                layer.activation.name,
                layer.activation_source,
                layer.scheme,
                layer.state,
                *_ranks(layer),
                None if node is None else facts.predicted[node].rms,
                seen.rms if seen else None,
                None if node is None else flow[node].signal ** 0.5,
                facts.measured_gradients.get(layer.name, gradient),
            ),
        )
    return list(rows.values())


def notes(facts: Facts) -> list[str]:
    """The reader's and the probe's notes, and where the prediction is unsure."""
    found = list(facts.model.notes)
    unknown = [facts.topology.nodes[i] for i in dict.fromkeys(facts.doubts) if i is not None]
    if unknown and facts.state != "trained":
        first = unknown[0]
        place = f" in {first.module}" if first.module else ""
        others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        name = first.attrs.get("name", first.op.name.lower())
        found.append(
            f"The op {name}{place}{others} is taken to pass its input on unchanged, "
            "so what is predicted after it is less sure, and raises no error."
        )
    return found


def describe(facts: Facts, findings: Iterable[Finding]) -> dict[str, Detail]:
    """For the first of the flagged layers."""
    names = dict.fromkeys(name for finding in findings for name in finding.tensors)
    layers = [facts.layer_named[name] for name in names if name in facts.layer_named][:MOST_DETAILS]
    ranks.compute_spectra(layers, 30 * ranks.TRAINED_BUDGET, np.inf)
    details = {}
    for layer in layers:
        tensor = layer.tensor
        sample = tensor.to_host(next(tensor.chunks(0, tensor.size, 8 * SAMPLE))).astype(np.float64)
        peak = layer.stats.peak or 1.0
        counts, _ = np.histogram(sample[np.isfinite(sample)] / peak, BINS, (-1, 1))
        weakest = min(layer.spectra.values(), default=None)
        details[layer.name] = Detail(
            tuple(counts.tolist()), -peak, peak, weakest.values if weakest else ()
        )
    return details
