"""A second look at a run whose output is not finite or does not vary, or that gave no gradient."""

from functools import partial

import torch

from initaudit.model import ops
from initaudit.model.graph import Graph
from initaudit.model.measurements import Observed, Origin
from initaudit.probe.batch import Batch
from initaudit.probe.losses import loss_of
from initaudit.probe.origins import Locator, is_finite
from initaudit.probe.running import Glance, Specimen, traced_run
from initaudit.probe.sandbox import RunOptions
from initaudit.probe.tensors import is_dense
from initaudit.probe.tracer import Tracer

#: Normal values times this reach as far in a small batch as a thousand times more would.
WIDER = 1.75


def _locate(specimen: Specimen, batch: Batch, options: RunOptions) -> Origin | None:
    locator = partial(Locator, named={**specimen.held, **specimen.weights})
    with traced_run(specimen, batch, options, locator) as (tracer, outputs):
        if origin := tracer.of_outputs(outputs):
            return origin
        loss, _ = loss_of(tracer.finish(outputs), outputs, tracer.loss)
        if tracer.loss is not None and not is_finite(tracer.loss):
            return Origin("", "the loss")
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad):
            return None
        origin = tracer.of_gradient(loss)
        reached = (tracer.sandbox.stand_in(tensor).grad for tensor in specimen.weights.values())
        return None if all(map(is_finite, reached)) else origin


def _outputs(specimen: Specimen, batch: Batch, options: RunOptions) -> list[torch.Tensor]:
    with traced_run(specimen, batch, options._replace(gradients=False), Tracer) as (_, outputs):
        return [output.detach().clone() for output in outputs if is_dense(output)]


def _gradients(specimen: Specimen, batch: Batch, options: RunOptions) -> list[float]:
    """Two sums for each parameter that gets a gradient other than zero."""
    with traced_run(specimen, batch, options._replace(gradients=True), Tracer) as (tracer, outputs):
        loss, _ = loss_of(tracer.finish(outputs), outputs, tracer.loss)
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            loss.backward(inputs=tracer.leaves)  # type: ignore[no-untyped-call]
        found = (tracer.sandbox.stand_in(tensor).grad for tensor in specimen.weights.values())
        dense = (x.to_dense().double() for x in found if x is not None and x.any())
        return [float(total) for x in dense for total in (x.sum(), x.abs().sum())]


def _ends_in_zeros(specimen: Specimen, graph: Graph) -> bool:
    """A zero head makes the output constant on purpose, and the rules follow zeros exactly."""
    stored = (node.op for node in reversed(graph.nodes) if isinstance(node.op, ops.Stored))
    last = next((x for op in stored if (x := specimen.weights[op.name]).ndim > 1), None)
    return last is not None and not last.any()


def _ignores_input(specimen: Specimen, batch: Batch, options: RunOptions, glance: Glance) -> bool:
    """Equal gradients mean that no step could make the outputs differ either."""
    if _ends_in_zeros(specimen, glance.graph) or (other := batch.rotated()) is None:
        return False
    # A few rows may miss the inputs for which a unit is on, so larger values are tried too.
    wider = other.map(lambda x: -WIDER * x if x.is_floating_point() else x)
    for inputs in (other, wider):
        pairs = zip(glance.unvaried, _outputs(specimen, inputs, options), strict=False)
        if any(not (a.equal(b) or (inputs is wider and not is_finite(b))) for a, b in pairs):
            return False
    return _gradients(specimen, batch, options) == _gradients(specimen, other, options)


def examine(specimen: Specimen, batch: Batch, options: RunOptions, glance: Glance) -> Observed:
    """Runs the model again only where the first run left a doubt."""
    if not glance.finite and (origin := _locate(specimen, batch, options)):
        return glance.observed._replace(non_finite=origin)
    no_gradient = glance.no_gradient and not _gradients(specimen, batch, options)
    ignores = bool(glance.unvaried) and _ignores_input(specimen, batch, options, glance)
    return glance.observed._replace(no_gradient=no_gradient, ignores_input=ignores)
