"""The monitor: an audit at step zero, then a reading every so many steps."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from initaudit.analysis.layers import Role
from initaudit.api import Report, audit
from initaudit.diagnosis.collapse import new_alerts, suspects
from initaudit.diagnosis.readings import COLLAPSE, Alert, Reading
from initaudit.errors import InitauditError, UsageError
from initaudit.lint.engine import judge_alerts
from initaudit.probe.distributed.ranks import Ranks, holders
from initaudit.probe.distributed.team import Team
from initaudit.probe.live import read_state_dict
from initaudit.training.charts import charts
from initaudit.training.watch import Watch
from initaudit.training.weights import suppressed_channels, weight_ranks

#: Keeps the cost under 2% even where a step takes a few milliseconds (benchmarks/monitor.py).
DEFAULT_INTERVAL = 250
#: Inputs and gradients are watched at this many layers, spread evenly over the depth.
WATCHED_LAYERS = 8


class TrainingWarning(UserWarning):
    """The audit at step zero failed, or the run is collapsing."""


class TrainingStoppedError(InitauditError):
    """The same, where the monitor was asked to stop the run."""


def _modules(model: nn.Module, names: list[str]) -> dict[str, Any]:
    """Those of the named layers that are a module's own ``weight``, with that module."""
    modules = dict(model.named_modules(remove_duplicate=False))
    owners = {key: modules.get(key.removesuffix("weight").rstrip(".")) for key in names}
    return {key: x for key, x in owners.items() if x is not None and "weight" in x._parameters}


class Monitor:
    """Audits a model, and follows it as it trains. Call ``step`` after each optimizer step.

    A reading is taken at the first step and at each multiple of ``every``. A failed audit or a
    collapse gives a ``TrainingWarning``, or with ``stop`` raises ``TrainingStoppedError``.
    ``start`` is the number of steps that a resumed run has behind it. The other keywords go to
    ``audit``. For a distributed model, every rank must make the same calls.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any = None,
        *,
        every: int = DEFAULT_INTERVAL,
        stop: bool = False,
        start: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise UsageError(f"every must be a positive number of steps, not {every!r}")
        self._model, self._every, self._stop = model, every, stop
        self._watch: Watch | None = None
        self.steps = start
        self.readings: list[Reading] = []
        self.alerts: list[Alert] = []
        if options.get("select") in (COLLAPSE, [COLLAPSE]):  # the first audit must run some rule
            options["select"] = [COLLAPSE, "non-finite"]
        self.audit = audit(model, example_inputs, **options)
        self._result = self.audit.outcome.result
        others = (Role.TOKEN, Role.POSITION, Role.UNUSED)
        self._matrices = [layer.name for layer in self._result.layers if layer.role not in others]
        self._layers = _modules(model, self._matrices)
        if not self.audit.ok:
            self._complain(f"The audit before training failed.\n{self.audit}", stacklevel=2)
        self.before_step()

    def _complain(self, message: str, stacklevel: int) -> None:
        if self._stop:
            raise TrainingStoppedError(message)
        warnings.warn(message, TrainingWarning, stacklevel=stacklevel + 1)

    def step(self) -> Reading | None:
        """Count one step. Returns its reading, if one was due."""
        reading = self.after_step()
        self.before_step()
        return reading

    def before_step(self) -> None:
        """The second half of ``step``, for loops that run the model between steps."""
        if self._watch is None and (not self.readings or (self.steps + 1) % self._every == 0):
            names = list(self._layers)
            places = np.linspace(0, len(names) - 1, min(len(names), WATCHED_LAYERS)).round()
            layers = {names[int(i)]: self._layers[names[int(i)]] for i in places}
            self._watch = Watch(self._model, layers)

    def after_step(self) -> Reading | None:
        """The first half of ``step``."""
        self.steps += 1
        watch = self._watch
        self.close()
        if watch is None:
            return None
        members = holders(self._model)  # first, as it makes FSDP2 show its shards
        held = dict(self._model.named_parameters(remove_duplicate=False))
        weights = {key: held[key] for key in (*self._matrices, *self._result.gains) if key in held}
        read = partial(self._read, watch, weights)
        if members:
            team = Team(members)
            self.readings.append(team.run(partial(read, Ranks(team, weights, None))))
        else:
            self.readings.append(read(None))
        alerts = new_alerts(self.readings, self.alerts)
        self.alerts += alerts
        if alerts and (failing := self.failures(alerts)):
            self._complain(" ".join(failing), stacklevel=3)
        return self.readings[-1]

    def _read(self, watch: Watch, weights: dict[str, Any], ranks: Ranks | None) -> Reading:
        tensors = ranks.tensors() if ranks else read_state_dict(weights).tensors
        gains = {key: tensors.pop(key) for key in self._result.gains if key in tensors}
        exact, bounds = weight_ranks(tensors, ranks, suspects(self.readings))
        outputs = next((len(layer.weight) for layer in reversed(self._layers.values())), 1)
        measures = watch.measures(outputs)
        return Reading(self.steps, exact, bounds, suppressed_channels(gains), **measures)

    def failures(self, alerts: list[Alert]) -> list[str]:
        """The messages of those alerts that fail the gate, under the audit's settings."""
        settings = self._result.settings
        return [x.message for x in judge_alerts(alerts, settings) if x.severity >= settings.fail_on]

    def close(self) -> None:
        """Remove the hooks, which are only there during a step that gets a reading."""
        if self._watch:
            self._watch.close()
        self._watch = None

    def report(self) -> Report:
        """The audit at step zero, with the alerts among its findings and the history as charts."""
        found = [*judge_alerts(self.alerts, self._result.settings), *self._result.findings]
        result = replace(self._result, findings=sorted(found, key=lambda one: -one.severity))
        history = charts(self.readings, self.alerts)
        return Report(self.audit.outcome._replace(result=result, history=history))
