"""A tracer that also measures: which outputs matter, and what to take of each."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch

from initaudit.formats.aten.arithmetic import DROPOUTS
from initaudit.formats.aten.layers import ATTENTIONS
from initaudit.model import ops
from initaudit.model.functions import ACTIVATIONS
from initaudit.model.graph import Node
from initaudit.probe.batch import Batch
from initaudit.probe.layout import LAYERS, Layout, is_activation
from initaudit.probe.measuring import Meter, thinning
from initaudit.probe.sandbox import Sandbox
from initaudit.probe.tensors import is_dense
from initaudit.probe.tracer import Invocation, Tracer

ALWAYS_MEASURED = (ops.Embedding, ops.Norm, ops.Attention, ops.Softmax, ops.Pool, ops.Add)
#: Their output shows as well as their input which units are flat.
CLAMPS = ("relu", "relu6", "hardtanh")
#: The sequences, heads and queries whose attention logits are computed again to be measured.
SAMPLED_SEQUENCES, SAMPLED_QUERIES = 2, 32


def _argument(call: Invocation, position: int, name: str) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name)


def _dropout_argument(call: Invocation) -> tuple[int, str] | None:
    if call.name in ATTENTIONS:
        return ATTENTIONS[call.name], "dropout_p"
    return (1, "p") if call.name in DROPOUTS.split() else None


def _without_dropout(call: Invocation, position: int, name: str) -> Any:
    if position < len(call.args):
        call = call._replace(args=(*call.args[:position], 0.0, *call.args[position + 1 :]))
    else:
        call = call._replace(kwargs={**call.kwargs, name: 0.0})
    result = call.run()
    # A new tensor keeps the graph the same as with dropout.
    return result.clone() if result is call.tensors()[0] and not call.in_place else result


def _expected_draw(call: Invocation) -> torch.Tensor:
    target, chance = call.tensors()[0], _argument(call, 1, "p")
    if chance is None:
        chance = 0.5 if call.in_place else target
    return (target if call.in_place else torch.empty_like(target)).copy_(torch.as_tensor(chance))


def _attention_logits(call: Invocation, scale: float | None) -> torch.Tensor:
    """A sample of the logits that a fused attention op never shows."""
    query, key = (_argument(call, *place).detach() for place in enumerate(("query", "key")))
    length, tokens = query.shape[-2], key.shape[-2]
    rows = thinning(length, SAMPLED_QUERIES)
    some = slice(SAMPLED_SEQUENCES if query.ndim == 4 else None)
    query, key = query[some][..., rows, :].float(), key[some].float()
    if query.ndim > 2 and query.shape[-3] > key.shape[-3]:  # grouped queries
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    logits: torch.Tensor = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    mask = call.kwargs.get("attn_mask", call.args[3] if len(call.args) > 3 else None)
    if _argument(call, ATTENTIONS[call.name] + 1, "is_causal"):
        mask = torch.ones(length, tokens, dtype=torch.bool, device=logits.device).tril()
    if isinstance(mask, torch.Tensor):
        mask = mask.detach()[some if mask.ndim == 4 else slice(None)]
        mask = mask.expand(*mask.shape[:-2], length, tokens)[..., rows, :]
        logits = logits + mask if mask.is_floating_point() else logits.where(mask, -math.inf)
    return logits


class Watcher(Tracer):
    """Measures as it traces. A ``quiet`` one takes only the signal and ranks, without dropout."""

    def __init__(self, sandbox: Sandbox, batch: Batch, *, on_device: bool, quiet: bool) -> None:
        super().__init__(sandbox)
        self.meter = Meter(torch, on_device=on_device)
        self.noisy = False
        #: The rounding step of the coarsest type that was measured.
        self.resolution = 0.0
        #: Measured nodes that do not depend on the input.
        self.fixed: set[int] = set()
        self._quiet = quiet
        self._rows = batch.size
        self._layout = Layout(self.builder.nodes, batch.size, batch.axis)
        self._measured: set[int] = set()
        self._unhooked: list[tuple[int, torch.Tensor]] = []
        self._activation_input: torch.Tensor | None = None
        self._first_weights: dict[int, torch.Tensor] = {}
        self._hides_gradients = False

    @property
    def gradient_targets(self) -> list[torch.Tensor] | None:
        """The weights where gradients end: going to these alone skips all other weights' work."""
        return None if self.scripted or self._hides_gradients else [*self._first_weights.values()]

    def gradient_sizes(self, fields: Mapping[int, Mapping[str, Any]]) -> list[float]:
        """After the backward pass, the size at each layer's output and at each target."""
        nodes = self.builder.nodes
        weighted = (
            i for i in fields if any(type(nodes[n].op) is ops.Stored for n in nodes[i].inputs)
        )
        taken = (x.grad for x in self._first_weights.values() if x.grad is not None)
        peaks = [x.abs().max().float() for x in taken if is_dense(x)]
        # One stack for each device is fetched, so that a GPU is waited for once.
        stacks = (torch.stack([*own]).tolist() for _, own in groupby(peaks, lambda x: x.device))
        return [*(fields[i].get("gradient", 0.0) for i in weighted), *chain(*stacks)]

    def execute(self, call: Invocation) -> Any:
        self.attach_hooks()
        if call.name in ACTIVATIONS and call.in_place and call.name not in CLAMPS:
            self._activation_input = call.tensors()[0].detach().clone()
        dropout = _dropout_argument(call)
        if call.name == "bernoulli" or (dropout and _argument(call, *dropout)):
            if self._quiet:
                return _without_dropout(call, *dropout) if dropout else _expected_draw(call)
            self.noisy = True
        return call.run()

    def recorded(self, call: Invocation, outputs: list[torch.Tensor], first_node: int) -> None:
        tensors = call.tensors()
        self._note_weights(tensors)
        nodes = self.builder.nodes[first_node:]
        inputs = [self.value(tensor) for tensor in tensors]
        weighted = any(value.learned and not value.varies for value in inputs)
        if weighted and any(isinstance(node.op, LAYERS) for node in nodes):
            self._layer_input(next((x for x in tensors if self.value(x).varies), None))
        for node in nodes:
            self._inspect(call, node, outputs[0])
        varies = self.value(outputs[0]).varies
        matters = any(
            weighted or isinstance(x.op, ALWAYS_MEASURED) or is_activation(x) for x in nodes
        )
        if (varies and matters) or any(isinstance(node.op, ops.Embedding) for node in nodes):
            self.measure(outputs[0])
        self._activation_input = None

    def _note_weights(self, tensors: list[torch.Tensor]) -> None:
        tracked = [tensor for tensor in tensors if tensor.requires_grad]
        weights = [tensor for tensor in tracked if tensor.is_leaf]
        if tracked and not torch.is_grad_enabled():  # checkpointing, or a custom function
            self._hides_gradients = True
        else:
            # The gradient of a vector costs little, and may be the only one that is not finite.
            ends = (x for x in weights if x.ndim < 2 or len(weights) == len(tracked))
            self._first_weights.update((id(tensor), tensor) for tensor in ends)

    def _layer_input(self, x: torch.Tensor | None) -> None:
        if x is not None and (node := self.measure(x)) is not None and not self.noisy:
            self.meter.representation(node, x.detach(), self._layout.channels_first(node))

    def _inspect(self, call: Invocation, node: Node, output: torch.Tensor) -> None:
        """Take the measures that need an op's input."""
        place = self.value(output).node
        if self._quiet or place is None or self.builder.nodes[place] is not node:
            return
        if not is_dense(output) or not output.ndim:
            return
        x = (
            call.tensors()[0] if self._activation_input is None else self._activation_input
        ).detach()
        if isinstance(node.op, ops.Function) and is_activation(node):
            first = self._layout.channels_first(place)
            self.meter.activation(place, node.op, x, output.detach(), first)
        elif isinstance(node.op, ops.Softmax):
            axis = _argument(call, 1, "dim")
            self.meter.logits(place, x.movedim(-1 if axis is None else axis, -1))
        elif isinstance(node.op, ops.Attention):
            self.meter.logits(place, _attention_logits(call, node.op.scale))

    def measure(self, tensor: torch.Tensor) -> int | None:
        """Measure a tensor as it is now, once, and return its node."""
        value = self.value(tensor)
        node = value.node
        if node is None or not (tensor.is_floating_point() and is_dense(tensor)):
            return None
        if node in self._measured:
            return node
        self._measured.add(node)
        self.resolution = max(self.resolution, torch.finfo(tensor.dtype).eps)
        x = tensor.detach()
        if not self._quiet:
            self.meter.values(node, x)
        if not value.varies:
            self.fixed.add(node)
        elif not self.noisy and (outer := self._layout.outer(node)):
            self.meter.signal(node, x, self._rows, outer)
        self._unhooked.append((node, tensor))
        return node

    def attach_hooks(self) -> None:
        """Watch the gradients of what was last measured. A scripted op gets its history late."""
        for node, tensor in self._unhooked:
            base = tensor._base
            # Writing to a view rewrites its history, but its base's hook still fires.
            own = base is not None and self.value(base) is self.value(tensor)
            target = base if base is not None and own and base.numel() == tensor.numel() else tensor
            if target.requires_grad:
                target.register_hook(partial(self._gradient, node))  # type: ignore[no-untyped-call]
        self._unhooked.clear()

    def _gradient(self, node: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and is_dense(gradient):
            self.meter.gradient(node, gradient.detach())
