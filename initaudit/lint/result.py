"""The outcome of auditing one model, as plain data for the report writers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from initaudit.lint.findings import Finding, Skipped
from initaudit.lint.settings import Settings


class LayerSummary(NamedTuple):
    """One weight, in forward order. Any float may be NaN or infinite."""

    name: str
    role: str
    shape: tuple[int, ...]
    fan_in: int
    fan_out: int
    mean: float
    std: float
    expected_std: float | None
    activation: str
    activation_source: str
    scheme: str | None
    state: str
    effective_rank: float | None
    effective_rank_at_least: float | None
    predicted_rms: float | None
    measured_rms: float | None
    #: RMS of the input-dependent part of the output: measured if the probe ran, else predicted.
    signal: float | None
    #: RMS of the gradient at the output, relative to that at the last layer; likewise.
    gradient: float | None


class Detail(NamedTuple):
    """A closer look at a flagged layer."""

    #: Counts in equal bins from ``low`` to ``high``, over a sample of the finite values.
    histogram: tuple[int, ...]
    low: float
    high: float
    #: Singular values, largest first, thinned to at most 128; empty if too costly.
    spectrum: tuple[float, ...]


class GuessSummary(NamedTuple):
    """Something that had to be guessed, since the source holds no graph."""

    claim: str
    #: The option that settles it.
    option: str
    modules: list[str]


class Share(NamedTuple):
    """The part of a partly trained model that is in one state."""

    state: str
    parameters: int
    modules: list[str]


@dataclass(frozen=True)
class Result:
    """Findings are sorted with the most severe first."""

    path: str
    format: str
    state: str
    #: Where the graph came from: "graph", "module" or "name".
    structure: str
    layers: list[LayerSummary]
    #: For each layer, the signal and the gradient on the main path at its depth.
    stream: list[tuple[float | None, float | None]]
    findings: list[Finding]
    skipped: list[Skipped]
    notes: list[str]
    settings: Settings
    guesses: list[GuessSummary] = field(default_factory=list)
    #: The names of the norms' gains.
    gains: list[str] = field(default_factory=list)
    #: By layer name; filled only when asked for.
    details: dict[str, Detail] = field(default_factory=dict)
    #: The share of the parameters that could not be judged, and whether an op has no translation.
    unjudged: float = 0.0
    unknown_ops: bool = False
    account: list[Share] = field(default_factory=list)
    #: It was built without memory.
    hollow: bool = False
    #: The probe's device and first loss, if it ran.
    device: str | None = None
    first_loss: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the model passes the gate."""
        return all(finding.severity < self.settings.fail_on for finding in self.findings)
