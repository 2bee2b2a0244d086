"""The JSON report. ``report.schema.json`` beside this file describes it."""

import json
import math
from typing import Any

from initaudit.lint.findings import Finding
from initaudit.lint.result import LayerSummary
from initaudit.report import locations
from initaudit.report.outcome import Outcome, Run

VERSION = 1


def _strict(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return list(value) if isinstance(value, tuple) else value


def _layer(layer: LayerSummary) -> dict[str, Any]:
    return {key: _strict(value) for key, value in layer._asdict().items()}


def _finding(finding: Finding) -> dict[str, Any]:
    rule, severity, tensors, message, suggestion = finding[:5]
    entry = {"rule": rule, "severity": str(severity), "tensors": list(tensors)}
    places = [{"path": locations.shown(one), "line": one.line} for one in finding.locations]
    return entry | {"message": message, "suggestion": suggestion, "locations": places}


def model_entry(outcome: Outcome) -> dict[str, Any]:
    """One entry of ``models``."""
    result = outcome.result
    entry = {
        "path": result.path,
        "ok": result.ok,
        "state": result.state,
        "format": result.format,
        "structure": result.structure,
        "device": result.device,
        "first_loss": _strict(result.first_loss),
        "account": [share._asdict() for share in result.account],
        "layers": [_layer(layer) for layer in result.layers],
        "findings": [_finding(finding) for finding in result.findings],
        "unjudged_share": result.unjudged,
        "baselined": outcome.baselined,
        "guesses": [guess._asdict() for guess in result.guesses],
        "skipped": [skipped._asdict() for skipped in result.skipped],
        "notes": list(result.notes),
    }
    if comparison := outcome.comparison:
        entry["comparison"] = {
            "path": comparison.path,
            "tensors": [
                {"name": change.name, "change": str(change.fate), "factor": _strict(change.factor)}
                for change in comparison.tensors
            ],
            "new_findings": [_finding(finding) for finding in comparison.new],
            "resolved_findings": [_finding(finding) for finding in comparison.resolved],
        }
    if fix := outcome.fix:
        entry["fix"] = {
            "source": fix.source,
            "applied": fix.applied,
            "refusal": fix.refusal or None,
            "changes": [change._asdict() for change in fix.changes],
            "left": [{**_finding(left), "reason": left.unfixable} for left in fix.left],
        }
    return entry


def dumps(document: Any) -> str:
    """Strict JSON in ASCII, in which a CI runner that reads the log finds no command."""
    text = json.dumps(document, indent=2, allow_nan=False)
    return text.replace("##[", "##\\u005b").replace("##vso[", "##vso\\u005b")


def render(run: Run) -> str:
    models, errors = [*map(model_entry, run.outcomes)], [x._asdict() for x in run.failures]
    document = {"version": VERSION, "models": models, "errors": errors}
    if run.sweep:
        layers = [x._asdict() | {"signals": [*map(_strict, x.signals)]} for x in run.sweep.layers]
        document["sweep"] = run.sweep._asdict() | {"layers": layers}
    return dumps(document)
