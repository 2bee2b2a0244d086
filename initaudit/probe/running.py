"""One traced run of a module, inside a sandbox."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from initaudit.errors import InitauditError, ModelCodeError
from initaudit.model import ops
from initaudit.model.graph import Graph
from initaudit.model.measurements import FEWEST_TOKENS, Entry, Observed
from initaudit.model.tensor import Tensor
from initaudit.probe.batch import Batch, find_tensors
from initaudit.probe.losses import stated_loss
from initaudit.probe.measuring import thinning
from initaudit.probe.origins import is_finite
from initaudit.probe.randomness import OwnGenerators
from initaudit.probe.sandbox import RunOptions, Sandbox
from initaudit.probe.tensors import is_dense
from initaudit.probe.tracer import Tracer

#: The positions over which the probability of each token is averaged.
ROWS = 32
T = TypeVar("T", bound=Tracer)


class Specimen(NamedTuple):
    """A module to run."""

    module: nn.Module
    #: What errors call it.
    name: str
    #: The module's tensors that the graph may name, by their keys.
    weights: Mapping[str, torch.Tensor]
    #: Values to run in place of some of its tensors.
    replacements: Mapping[str, Tensor]
    #: Its other tensors.
    held: Mapping[str, torch.Tensor] = MappingProxyType({})
    loss: Callable[[Any], Any] | None = None


class Glance(NamedTuple):
    """What one run shows at no further cost."""

    graph: Graph
    #: Whether its outputs, and its gradients if it has any, are floats that are all finite.
    finite: bool
    #: The outputs, unless one of them differs along the batch.
    unvaried: list[torch.Tensor]
    #: The keys of the module's tensors that it read.
    read: set[str]
    no_gradient: bool = False
    entry: Entry | None = None
    #: What it shows of tokens, index tables and choices.
    observed: Observed = Observed()


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; MPS and the CPU allocator only have a message."""
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
    return said or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def blame(error: BaseException, doing: str) -> ModelCodeError:
    """An error from the user's code, with the last line of theirs that it passed."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parent)
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename[:1] != "<"]
    theirs = [x for x in frames if not any(map(Path(x.filename).is_relative_to, libraries))]
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in theirs]
    message = " ".join(str(error).split())[-600:]
    return ModelCodeError(f"{doing} raised {type(error).__name__}: {message}{''.join(places[-1:])}")


@contextmanager
def as_theirs(specimen: Specimen, batch: Batch) -> Iterator[None]:
    try:
        yield
    except InitauditError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(f"out of memory on input {batch}") from None
        raise blame(error, f"{specimen.name}, run on input {batch},") from error


def placed(batch: Batch, options: RunOptions) -> Batch:
    """A copy on the run's device. What the user left on the CPU, beside the rest, stays there."""
    by_hand = not all(tensor.is_cpu for tensor in batch.tensors())
    staying = options._replace(device=None)
    return batch.map(lambda x: (staying if by_hand and x.is_cpu else options).move(x, copy=True))


@contextmanager
def traced_run(
    specimen: Specimen, batch: Batch, options: RunOptions, make_tracer: Callable[[Sandbox], T]
) -> Iterator[tuple[T, list[torch.Tensor]]]:
    """Run the module in training mode; yields its float outputs while the sandbox is open."""
    named = {**specimen.held, **specimen.weights}
    replacements = {id(named[key]): new for key, new in specimen.replacements.items()}
    sandbox = Sandbox(specimen.module, options, replacements)
    with as_theirs(specimen, batch), sandbox:
        sandbox.open()
        module, tracer = sandbox.module, make_tracer(sandbox)
        names = defaultdict(list)
        for key, tensor in specimen.weights.items():
            names[id(tensor)].append(key)
        for tensor in specimen.weights.values():
            for held in (tensor, sandbox.stand_in(tensor)):
                tracer.add_weight(held, names[id(tensor)])
        whole = (
            (key, x) for key, x in module.named_buffers() if x.dtype in (torch.int64, torch.int32)
        )
        tracer.choices.tables = {id(x): key for key, x in whole if key not in specimen.replacements}
        home = options.device or next((p.device for p in module.parameters()), None)
        # A cache or another object among the inputs may be changed by the run.
        inputs = placed(batch.map_objects(sandbox.copy), options._replace(device=home))
        for tensor in inputs.tensors():
            tracer.builder.add_input(tracer.value(tensor))
        with tracer.tracing(module):
            module.train()
            returned = module(*inputs.args, **inputs.kwargs)
        tensors = find_tensors(returned)
        # The user's labels are where the user's model is.
        if (
            specimen.loss
            and options.device
            and (own := next(specimen.module.parameters(), None)) is not None
        ):
            returned = tree_map_only(torch.Tensor, lambda x: x.to(own.device), returned)
        with OwnGenerators(sandbox.generators) if specimen.loss else nullcontext():
            tracer.leaves = (specimen.loss and sandbox.learning()) or None
            wanted = options.dtype is None
            tracer.loss = stated_loss(returned, sandbox.copy(specimen.loss)) if wanted else None
        with torch._C._DisableAutocast():  # the caller's, which would round the measures
            yield tracer, [x for x in tensors if x.is_floating_point()] or tensors


def _varies(output: torch.Tensor, batch: Batch) -> bool:
    axes = [axis for axis, length in enumerate(output.shape) if length == batch.size > 1]
    return bool(axes) and all(bool((output != output.narrow(axis, 0, 1)).any()) for axis in axes)


def _sees_input(graph: Graph) -> bool:
    reached = set[int]()
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.Input) or not reached.isdisjoint(node.inputs):
            reached.add(index)
    return not reached.isdisjoint(graph.outputs)


def _class_shares(outputs: list[torch.Tensor]) -> list[float]:
    logits = next((x for x in outputs if x.ndim > 1 and x.is_floating_point()), None)
    if logits is None or logits.shape[-1] < FEWEST_TOKENS:
        return []
    rows = logits.flatten(0, -2)
    return rows[thinning(len(rows), ROWS)].float().softmax(1).mean(0).tolist()


def glance(specimen: Specimen, batch: Batch, tracer: Tracer, outputs: list[torch.Tensor]) -> Glance:
    graph, dense = tracer.finish(outputs), [x.detach() for x in outputs if is_dense(x)]
    finite = all(x.is_floating_point() and is_finite(x) for x in dense)
    varied = _sees_input(graph) and any(_varies(output, batch) for output in dense)
    named = {**specimen.held, **specimen.weights}.items()
    read = {key for key, tensor in named if id(tracer.sandbox.stand_in(tensor)) in tracer.read}
    entry = None if tracer.entry is None else Entry(*tracer.entry.tolist())
    finite = finite and is_finite(tracer.loss)
    bad, choices = [*tracer.choices.bad.values()], tracer.choices.made()
    observed = Observed(class_shares=_class_shares(dense), bad_indices=bad, choices=choices)
    unvaried = [] if varied else [x.clone() for x in dense]
    return Glance(graph, finite, unvaried, read, False, entry, observed)


def trace(specimen: Specimen, batch: Batch) -> Glance:
    with traced_run(specimen, batch, RunOptions(), Tracer) as (tracer, outputs):
        return glance(specimen, batch, tracer, outputs)
