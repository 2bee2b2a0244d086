"""Facts as the plain data of a result: the layer table, notes, and details of flagged layers."""

from collections.abc import Iterable, Sequence

import numpy as np

from initaudit.analysis import ranks
from initaudit.analysis.facts import Facts
from initaudit.analysis.healthy import healthy_std
from initaudit.analysis.layers import Layer, Role, State, VectorRole
from initaudit.analysis.schemes import accepted_std
from initaudit.lint.account import account_of
from initaudit.lint.coverage import unjudged_share
from initaudit.lint.engine import Judgement
from initaudit.lint.findings import Finding, Severity, merge
from initaudit.lint.result import Detail, GuessSummary, LayerSummary, Result
from initaudit.lint.settings import Settings
from initaudit.lint.stream import stream_of
from initaudit.model import ops
from initaudit.repair.edits import edit_of
from initaudit.repair.source import suggest
from initaudit.statistics.sums import SAMPLE

MOST_DETAILS = 48
BINS = 40


def _ranks(layer: Layer) -> tuple[float | None, float | None]:
    """The exact rank and the bound, for the whole matrix or for its weakest part."""
    bounds = [ranks.rank_at_least(stats.matrix) for stats in layer.part_stats if stats.matrix]
    exact = min((found.effective_rank for found in layer.spectra.values()), default=None)
    bound = min([*bounds, *([exact] if exact is not None else [])], default=None)
    return (exact if len(layer.spectra) == len(layer.parts) else None), bound


def _expected_std(facts: Facts, layer: Layer, is_failing: bool) -> float:
    """Of several schemes that suit a layer, the one that it has."""
    return (not is_failing and accepted_std(layer)) or healthy_std(facts, layer)


def _rows(facts: Facts, findings: Iterable[Finding]) -> list[LayerSummary]:
    """One row for each weight."""
    flow, rows = facts.flow, dict[str, LayerSummary]()
    failing = {name for x in findings if x.severity > Severity.NOTE for name in x.tensors}
    blanks = facts.model.record.blanks if facts.model.record else ()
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
                str(layer.kind if layer.role is Role.HIDDEN else layer.role),
                layer.tensor.shape,
                layer.fan_in,
                layer.fan_out,
                np.nan if layer.name in blanks else layer.stats.mean,
                np.nan if layer.name in blanks else layer.stats.std,
                _expected_std(facts, layer, layer.name in failing)
                if layer.fresh and node is not None
                else None,
                layer.activation.name,
                str(layer.activation_source),
                None if layer.name in blanks else layer.scheme,
                str(State.CORRUPT if layer.name in blanks else layer.state),
                *_ranks(layer),
                None if node is None else facts.predicted[node].rms,
                seen.rms if seen else None,
                None if node is None else flow[node].signal ** 0.5,
                facts.measured_gradients.get(layer.name, gradient),
            ),
        )
    return list(rows.values())


def _remarks(facts: Facts) -> list[str]:
    """The reader's and the probe's notes, and where the prediction is unsure."""
    found = list(facts.model.notes)
    unknown = [facts.topology.nodes[i] for i in dict.fromkeys(facts.doubts) if i is not None]
    if unknown and facts.state is not State.TRAINED:
        op, _, module, _ = unknown[0]
        name = op.name if isinstance(op, ops.Opaque) else type(op).__name__.lower()
        found.append(
            f"The op {_some([name + f' in {module}' * bool(module)] * len(unknown))} is taken to "
            "pass its input on unchanged, so what is predicted after it is less sure, and raises "
            "no error."
        )
    if names := [x.name for x in facts.layers if x.state is State.UNKNOWN]:
        found.append(
            f"The values do not tell whether {_some(names)} are fresh or trained. They are judged "
            "as fresh, but not repaired; --fresh or --pretrained settles it."
        )
    if names := facts.guesses.unconnected:
        found.append(
            f"No earlier layer fits the input of {_some(names)}, so the signal is taken to start "
            "anew there; --model tells."
        )
    if facts.rebuilt and (names := [x.name for x in facts.layers if x.role is Role.UNUSED]):
        found.append(f"No place was found for {_some(names)}; --model tells.")
    return found


def _some(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def _details(facts: Facts, findings: Iterable[Finding]) -> dict[str, Detail]:
    """For the first of the flagged layers."""
    names = dict.fromkeys(name for finding in findings for name in finding.tensors)
    layers = [facts.layer_named[name] for name in names if name in facts.layer_named][:MOST_DETAILS]
    spectra = ranks.spectra(layers, facts.memory, 30 * ranks.TRAINED_BUDGET, np.inf)
    details = {}
    for layer in layers:
        sample = layer.tensor.first(8 * SAMPLE).astype(np.float64)
        peak = layer.stats.peak or 1.0
        counts, _ = np.histogram(sample[np.isfinite(sample)] / peak, BINS, (-1, 1))
        weakest = min({**layer.spectra, **spectra.get(layer, {})}.values(), default=None)
        details[layer.name] = Detail(
            tuple(counts.tolist()), -peak, peak, weakest.values if weakest else ()
        )
    return details


def _suggestion(facts: Facts, finding: Finding) -> str:
    edit = finding.locations and edit_of(facts, finding.repairs, finding.locations[0])
    return edit or suggest(facts, finding.repairs)


def summarize(judgement: Judgement, settings: Settings, details: bool = False) -> Result:
    """``details`` adds histograms and spectra of the flagged layers."""
    facts, model = judgement.facts, judgement.facts.model
    findings = [
        finding._replace(suggestion=finding.suggestion or _suggestion(facts, finding))
        for finding in merge(judgement.findings)
    ]
    guesses = facts.guesses.made.items()
    return Result(
        path=model.path,
        format=model.format,
        state=str(facts.state),
        structure=str(facts.structure),
        layers=_rows(facts, findings),
        stream=stream_of(facts),
        findings=findings,
        skipped=judgement.skipped,
        notes=_remarks(facts),
        settings=settings,
        guesses=[GuessSummary(guess.claim, guess.option, [*paths]) for guess, paths in guesses],
        gains=[vector.name for vector in facts.vectors.values() if vector.role is VectorRole.GAIN],
        details=_details(facts, findings) if details else {},
        unjudged=unjudged_share(facts),
        account=account_of(facts),
        hollow=bool(model.record and model.record.hollow),
        unknown_ops=any(doubt is not None for doubt in facts.doubts),
        device=model.measurements.device if model.measurements else None,
        first_loss=model.measurements.first_loss if model.measurements else None,
    )
