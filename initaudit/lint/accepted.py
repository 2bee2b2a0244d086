"""Findings that are known already: from a baseline, or from an earlier checkpoint."""

from collections.abc import Iterable, Sequence

from initaudit.lint.findings import Explains, Finding, Severity

#: By rule and tensor, the worst severity that is known. The tensor is empty for a finding about
#: the whole model. A severity of None stands for any, and for all that follows from the finding.
Accepted = dict[tuple[str, str], Severity | None]


def _keys(finding: Finding) -> list[tuple[str, str]]:
    return [(finding.rule, tensor) for tensor in finding.tensors or [""]]


def accepting(findings: Iterable[Finding]) -> Accepted:
    worst_last = sorted(findings, key=lambda finding: finding.severity)
    return {key: finding.severity for finding in worst_last for key in _keys(finding)}


def is_gone(finding: Finding, accepted: Accepted) -> bool:
    return accepted.keys().isdisjoint(_keys(finding))


def is_known(finding: Finding, accepted: Accepted) -> bool:
    """A finding that has spread to one more tensor, or has become more severe, is new."""
    limits = (accepted.get(key, -1) for key in _keys(finding))
    return all(limit is None or finding.severity <= limit for limit in limits)


def split(findings: Sequence[Finding], accepted: Accepted) -> tuple[list[Finding], list[Finding]]:
    """The new findings, and the known ones."""
    covered: dict[str, Explains] = {}
    for one in sorted(findings, key=lambda finding: -finding.explains):
        if one.severity > Severity.NOTE and all(accepted.get(k, -1) is None for k in _keys(one)):
            covered |= dict.fromkeys(one.tensors, one.explains)
    parts: tuple[list[Finding], list[Finding]] = ([], [])
    for one in findings:
        follows = one.is_explained_by({n for n, depth in covered.items() if depth <= one.explains})
        parts[follows or is_known(one, accepted)].append(one)
    return parts
