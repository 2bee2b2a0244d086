"""Layer-sequential unit variance (Mishkin and Matas 2016): scale each layer by what it puts out."""

import math
from collections.abc import Callable, Iterator, Sequence

from initaudit.analysis.layers import Kind
from initaudit.analysis.pipeline import place
from initaudit.analysis.reparametrized import fold
from initaudit.errors import UsageError
from initaudit.model.guesses import Guesses
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.repair.actions import Repair, Rescale

#: A std this close to one is left as it is.
TOLERANCE = 0.02


def _output_stds(probed: Model, hints: Hints) -> dict[str, float]:
    if probed.measurements is None or probed.graph is None:
        raise UsageError("lsuv has to run the model; give it an example input")
    placement, measured = place(probed, fold(probed.tensors), hints, Guesses())
    seen = {
        x.name: measured.get(x.output or 0)
        for x in placement.places
        if x.kind is not Kind.RECURRENT
    }
    return {
        name: math.sqrt(max(m.rms * m.rms - m.mean * m.mean, 0)) for name, m in seen.items() if m
    }


def unit_variance(names: Sequence[str], hints: Hints, run: Callable[[], Model]) -> Iterator[Repair]:
    """In forward order. ``run`` probes the model with every repair yielded so far applied."""
    stds = _output_stds(run(), hints)
    for name in names:
        std = stds.get(name, 1.0)
        if 0 < std < math.inf and abs(std - 1) > TOLERANCE:
            yield Repair(name, Rescale(1 / std))
            stds = _output_stds(run(), hints)
