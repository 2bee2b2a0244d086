"""What a live module's tree says about itself: classes, plain attributes and a config."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from initaudit.model.network import Module

REGISTRIES = ("_parameters", "_buffers", "_modules")
PLAIN = (bool, int, float, str)
#: torch makes subclasses with these prefixes on the fly.
MIXIN_PREFIXES = ("Parametrized", "FSDP")


def _kind(module: nn.Module) -> str:
    kind = type(module)
    while kind.__name__ in [prefix + kind.__bases__[-1].__name__ for prefix in MIXIN_PREFIXES]:
        kind = kind.__bases__[-1]
    return str(getattr(module, "original_name", kind.__name__))  # a scripted module's class


def _attributes(module: nn.Module) -> dict[str, Any]:
    attrs: dict[str, Any] = {"version": module._version}
    for name, value in vars(module).items():
        if name.startswith("_") or name == "training":
            continue
        if isinstance(value, PLAIN):
            attrs[name] = value
        elif isinstance(value, (tuple, list)) and all(isinstance(x, PLAIN) for x in value):
            attrs[name] = tuple(value)
        elif inspect.isroutine(value):
            attrs[name] = getattr(value, "__name__", "")
    return attrs


def module_tree(root: nn.Module) -> dict[str, Module]:
    named = root.named_modules(remove_duplicate=False)
    return {path: Module(_kind(module), _attributes(module)) for path, module in named}


def unsaved_tensors(root: nn.Module) -> dict[str, torch.Tensor]:
    """Buffers that a state dict leaves out, and attributes, also those in a list or a dict."""
    found: dict[str, torch.Tensor] = {}
    for path, module in root.named_modules():
        transient = getattr(module, "_non_persistent_buffers_set", ())
        fields = vars(module) | {name: module._buffers.get(name) for name in transient}
        for name, value in fields.items():
            if value is None or name in REGISTRIES:
                continue
            inside: Any = value.items() if isinstance(value, dict) else ()
            inside = enumerate(value) if isinstance(value, (list, tuple)) else inside
            key = f"{path}.{name}" if path else name
            found |= {f"{key}.{k}": x for k, x in inside if isinstance(x, torch.Tensor)}
            if isinstance(value, torch.Tensor):
                found[key] = value
    return found


def config_of(root: nn.Module) -> dict[str, Any]:
    """The outermost ``config``, as transformers, diffusers and their imitators keep one."""
    for module in root.modules():
        config = vars(module).get("config", vars(module).get("_internal_dict"))
        if callable(to_dict := getattr(config, "to_dict", None)):
            config = to_dict()
        if isinstance(config, Mapping):
            return dict(config)
    return {}
