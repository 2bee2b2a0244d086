"""Builds the model that a ``config.json`` describes, with the installed library's own classes."""

import importlib
import inspect
import linecache
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from initaudit.errors import NotAModelError, UsageError
from initaudit.formats.side_files import open_input, read_json
from initaudit.model.record import Location, Record
from initaudit.probe.recording.building import TRIAL_BYTES, build_hollow, build_real, bytes_of

#: These name code or kernels on a hub, or a format of stored weights.
_DROPPED = re.compile(
    r"auto_map|quantization_config|_?(attn|experts)_implementation\w*|use_kernels"
)
_STD_SETTING = re.compile(r'"\w*(?:init|std)\w*"\s*:\s*(\d[-+.\deE]*)')

#: A function that builds the model, and the names of its settings.
Builder = tuple[Callable[[], Any], Iterable[str]]


def _library(name: str, path: Path) -> Any:
    if find_spec(name) is None:
        raise UsageError(f"building the model of {path} needs {name}: pip install {name}")
    return importlib.import_module(name)


def _local(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return [*map(_local, settings)] if isinstance(settings, list) else settings
    if settings.keys() == {"__float__"}:  # how transformers spells infinity
        return float(settings["__float__"])
    kept = {key: _local(value) for key, value in settings.items() if not _DROPPED.fullmatch(key)}
    return kept | ({"use_pretrained_backbone": False} if "use_pretrained_backbone" in kept else {})


@contextmanager
def _offline() -> Iterator[None]:
    constants: Any = importlib.import_module("huggingface_hub.constants")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _class_in(library: Any, name: Any, base: type) -> Any:
    found = getattr(library, name, None) if isinstance(name, str) and name in dir(library) else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _unknown(library: Any, path: Path, name: Any) -> UsageError:
    return UsageError(
        f"{path}: {library.__name__} {library.__version__} has no model {str(name)[:80]!r}. Remote "
        "code is never run; upgrade the library, or name the model's code with --model"
    )


def _of_transformers(settings: dict[str, Any], path: Path) -> Builder:
    library, kind = _library("transformers", path), settings["model_type"]
    if not isinstance(kind, str) or kind not in library.CONFIG_MAPPING:
        raise _unknown(library, path, kind)
    names = settings.get("architectures")
    named = (
        _class_in(library, names[0], library.PreTrainedModel)
        if isinstance(names, list) and names
        else None
    )

    def build() -> Any:
        config = library.CONFIG_MAPPING[kind].from_dict(_local(settings))
        if named:
            return named(config)
        causal = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = library.AutoModelForCausalLM if causal else library.AutoModel
        return auto.from_config(config, trust_remote_code=False).float()

    return build, inspect.signature(library.CONFIG_MAPPING[kind]).parameters


def _of_diffusers(settings: dict[str, Any], path: Path) -> Builder:
    library = _library("diffusers", path)
    if (kind := _class_in(library, settings["_class_name"], library.ModelMixin)) is None:
        raise _unknown(library, path, settings["_class_name"])
    return lambda: kind.from_config(_local(settings)), inspect.signature(kind).parameters


def build_from_config(path: Path, changes: Mapping[str, Any], real: bool) -> nn.Module:
    """Without memory, unless the model is small or has to be ``real``."""
    settings = read_json(open_input(path))
    if "model_type" not in settings and "_class_name" not in settings:
        raise NotAModelError(
            f"{path} is no config of transformers or diffusers: it names no model."
        )
    of_library = _of_diffusers if "_class_name" in settings else _of_transformers
    build, known = of_library(settings | dict(changes), path)
    for key in changes.keys() - settings.keys() - set(known):
        raise UsageError(f"{path} has no setting {key!r}")

    def on_meta() -> Any:
        with torch.device("meta"):
            return build()

    with _offline():
        if real or bytes_of(build_real(on_meta, str(path))) <= TRIAL_BYTES:
            return build_real(build, str(path))
        return build_hollow(build, str(path))


def with_settings(record: Record, path: Path) -> Record:
    """A tensor whose std a line of the config gives is laid to that line first."""
    linecache.checkcache(file := str(path.absolute()))
    lines = enumerate(map(_STD_SETTING.finditer, linecache.getlines(file)), 1)
    stds = {
        Location(file, n, (x.start(), n, x.end())): float(x[1]) for n, found in lines for x in found
    }
    tensors = dict(record.tensors)
    for key, one in record.tensors.items():
        fitting = [
            x
            for x, std in stds.items()
            if std and one.law and math.isclose(std, one.law.std, rel_tol=0.01)
        ]
        tensors[key] = one._replace(locations=(*fitting[:1], *one.locations))
    return record._replace(tensors=tensors)
