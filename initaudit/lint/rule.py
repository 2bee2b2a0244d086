"""What a rule is given, and all that it needs to import.

A rule is a module with a docstring (its page), ``check(audit)``, which yields findings and
skips, and optionally ``THRESHOLDS`` and ``ORDER``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from typing import Any, TypeAlias, TypeVar

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer
from initaudit.lint.findings import Finding, Severity, Skipped
from initaudit.lint.registry import all_rules
from initaudit.lint.remedies import reset
from initaudit.lint.repairs import Repair
from initaudit.lint.settings import Settings

T = TypeVar("T")

NOTE, WARNING, ERROR = Severity.NOTE, Severity.WARNING, Severity.ERROR
Outcomes: TypeAlias = Iterator[Finding | Skipped]


class Audit:
    """One model's facts, and what earlier rules have found in them."""

    def __init__(self, facts: Facts, settings: Settings) -> None:
        self.facts, self.settings = facts, settings
        #: The rule that is running.
        self.rule = ""
        #: Tensors that a warning or an error already names. One cause is one finding.
        self.explained: set[str] = set()
        #: What those findings do to each tensor.
        self.repairs: dict[str, list[Repair]] = {}
        self._shared: dict[object, Any] = {}
        some_train = any(layer.tensor.trainable for layer in facts.layers)
        self._judged = [
            layer
            for layer in facts.layers
            if layer.role != "unused" and not (some_train and layer.tensor.trainable is False)
        ]

    def layers(self, state: str = "fresh") -> list[Layer]:
        """The layers in that state that the network trains and no finding names yet."""
        return [x for x in self._judged if x.state == state and x.name not in self.explained]

    def vectors(self, *roles: str) -> list[str]:
        """The fresh vectors with these roles that no finding names yet."""
        return [
            name
            for name, vector in self.facts.vectors.items()
            if vector.role in roles and name not in self.explained and self.facts.is_fresh(name)
        ]

    def threshold(self, key: str, rule: str = "") -> float:
        """A value of the rule's ``THRESHOLDS``, or the user's own for it."""
        rule = rule or self.rule
        return self.settings.thresholds.get(rule, {}).get(key, all_rules()[rule].thresholds[key])

    def once(self, work: Callable[[Audit], T]) -> T:
        """The result of work that several rules share, as it was when first asked for."""
        if work not in self._shared:
            self._shared[work] = work(self)
        result: T = self._shared[work]
        return result

    def finding(
        self,
        severity: Severity,
        tensors: Iterable[str | Layer],
        message: str,
        repairs: Iterable[Repair] = (),
        unfixable: str = "",
    ) -> Finding:
        """The suggestion is made from the repairs."""
        names = tuple(dict.fromkeys(t if isinstance(t, str) else t.name for t in tensors))
        return Finding(self.rule, severity, names, message, "", tuple(repairs), unfixable)

    def resetting(
        self, severity: Severity, tensors: Iterable[str | Layer], message: str
    ) -> Finding:
        """A finding whose repair is to initialize its tensors anew."""
        finding = self.finding(severity, tensors, message)
        return finding._replace(repairs=tuple(reset(self.facts, name) for name in finding.tensors))

    def redrawing(self, severity: Severity, layers: Collection[Layer], message: str) -> Finding:
        """A finding whose repair is an independent draw of the size that the author chose."""
        repairs = [Repair(layer.name, "normal", layer.stats.std) for layer in layers]
        return self.finding(severity, layers, message, repairs)

    def skip(self, reason: str) -> Skipped:
        return Skipped(self.rule, reason)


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
