"""SARIF 2.1.0, with the fields that GitHub code scanning requires."""

import hashlib
import json
import os
import re
from typing import Any
from urllib.parse import quote

from initaudit.lint.findings import Finding
from initaudit.lint.registry import Rule, all_rules
from initaudit.report import locations, wording
from initaudit.report.json_report import dumps
from initaudit.report.outcome import Outcome, Run
from initaudit.version import __version__

_LONGEST_DESCRIPTION = 1024


def _message(text: str) -> dict[str, str]:
    """In SARIF, ``[text](target)`` is a link and braces are placeholders."""
    text = re.sub(r"[\[\]]", r"\\\g<0>", text) if "](" in text else text
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _rule(rule: Rule) -> dict[str, Any]:
    prose = [part for part in rule.page.split("\n\n") if not part.startswith("#")]
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": " ".join(" ".join(prose[:2]).split())[:_LONGEST_DESCRIPTION]},
        "help": {"text": rule.page, "markdown": rule.page},
    }


def _place(file: str, line: int = 1) -> dict[str, Any]:
    # A binary file has no lines, but GitHub drops a result that names none.
    return {"artifactLocation": {"uri": quote(os.fsencode(file))}, "region": {"startLine": line}}


def _result(outcome: Outcome, finding: Finding) -> dict[str, Any]:
    # No measured value, so that an alert stays the same one when the weights are drawn again.
    model = locations.in_repository(outcome.result.path)
    identity = json.dumps([model, finding.rule, min(finding.tensors, default="")])
    tensors = [{"name": name, "kind": "variable"} for name in dict.fromkeys(finding.tensors)]
    digest = hashlib.sha256(identity.encode()).hexdigest()
    file, line, *_ = locations.annotated(outcome, finding)
    place = _place(file, line)
    result: dict[str, Any] = {
        "ruleId": finding.rule,
        "level": str(finding.severity),
        "message": _message(wording.explanation(finding)),
        "locations": [{"physicalLocation": place, "logicalLocations": tensors}],
        "partialFingerprints": {
            "initaudit/v1": digest,
            "primaryLocationLineHash": f"{digest[:16]}:1",
        },
    }
    if others := [x for x in finding.locations if not x.is_installed]:
        places = (_place(locations.in_repository(x.path), x.line) for x in others)
        related = [{"physicalLocation": other} for other in places if other != place]
        result["relatedLocations"] = [{"id": n, **other} for n, other in enumerate(related)]
    if outcome.comparison:
        result["baselineState"] = "new" if finding in outcome.comparison.new else "unchanged"
    return result


def _invocation(run: Run) -> dict[str, Any]:
    notices = [("error", *failure) for failure in run.failures]
    for outcome in run.outcomes:
        file = outcome.file or outcome.result.path
        notices += [("warning", file, share) for share in [wording.unjudged(outcome)] if share]
        notices += [("note", file, f"Skipped {line}") for line in wording.skipped_lines(outcome)]
    return {
        "executionSuccessful": not run.failures,
        "toolExecutionNotifications": [
            {
                "level": level,
                "message": _message(wording.printable(message)),
                "locations": [{"physicalLocation": _place(locations.in_repository(path))}],
            }
            for level, path, message in notices
        ],
    }


def render(run: Run) -> str:
    rules = [_rule(rule) for rule in all_rules().values()]
    results = [_result(one, finding) for one in run.outcomes for finding in one.result.findings]
    driver = {"name": "initaudit", "version": __version__, "rules": rules}
    runs = [{"tool": {"driver": driver}, "invocations": [_invocation(run)], "results": results}]
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return dumps({"$schema": schema, "version": "2.1.0", "runs": runs})
