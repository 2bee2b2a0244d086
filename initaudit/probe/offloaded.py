"""Weights that accelerate's ``device_map`` keeps on disk or on the CPU, behind meta tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from initaudit.model.dtypes import DTYPES, Array
from initaudit.model.tensor import Tensor
from initaudit.probe.tensors import type_name, view


def offloading_hooks(module: nn.Module) -> list[Any]:
    """The hooks that fetch a module's weights for each of its forward passes."""
    hook = vars(module).get("_hf_hook")
    return [x for x in getattr(hook, "hooks", [hook]) if getattr(x, "offload", False)]


class Offloaded(Tensor):
    """Fetched for each read, so that the model never has to fit in memory."""

    unwritable = "it is offloaded; repair the model before it is dispatched"

    def __init__(self, meta: torch.Tensor, hook: Any, name: str) -> None:
        super().__init__(tuple(meta.shape), DTYPES[type_name(meta)], id(meta), meta.requires_grad)
        self._weights, self._name = hook.weights_map, name
        #: Where the model would run it.
        self.device = torch.device(
            "cpu" if hook.execution_device is None else hook.execution_device
        )

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Array]:
        values = view(self._weights[self._name].to(getattr(torch, self.dtype.name)))
        return map(values.to_host, values.chunks(start, stop, size))


def offloaded_tensors(root: nn.Module) -> dict[int, Offloaded]:
    """By the id of the meta tensor that stands in the module."""
    found = {}
    for module in root.modules():
        for hook in offloading_hooks(module):
            below = {"recurse": hook.place_submodules}
            buffers = module.named_buffers(**below) if hook.offload_buffers else ()
            for name, tensor in (*module.named_parameters(**below), *buffers):
                if tensor.is_meta and type_name(tensor) in DTYPES:
                    found[id(tensor)] = Offloaded(tensor, hook, name)
    return found
