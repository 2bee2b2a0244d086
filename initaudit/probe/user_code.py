"""Builds the model that ``--model MODULE:CALLABLE`` names, and gives it a checkpoint's weights."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from initaudit.errors import UsageError
from initaudit.model.keys import match_keys
from initaudit.model.network import Model
from initaudit.model.record import Unmatched
from initaudit.probe.code_names import parse

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _import(name: str) -> ModuleType:
    if not name.endswith(".py"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if f"{name}.".startswith(f"{error.name}."):  # else an import of theirs failed
                raise UsageError(f"--model: there is no module {name!r}") from None
            raise
    path = Path(name).expanduser()
    spec = spec_from_file_location(f"_initaudit_model_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"--model: there is no file {name!r}")
    module = sys.modules[spec.name] = module_from_spec(spec)
    with _importable(path.resolve().parent):
        spec.loader.exec_module(module)
    return module


def builder_of(code: str, changes: Mapping[str, Any]) -> Callable[[], Any]:
    """It imports the module too, which may build the model as it loads."""
    from torch import nn

    name, attribute, args, kwargs = parse(code)

    def build() -> Any:
        with _importable(Path.cwd()):
            found: Any = _import(name)
            try:
                found = reduce(getattr, attribute.split("."), found)
            except AttributeError:
                raise UsageError(f"--model: {name} has no {attribute!r}") from None
            if callable(found) and not isinstance(found, nn.Module):
                return found(*args, **{**kwargs, **changes})
        if args or kwargs or changes:
            raise UsageError(f"--model: {attribute} is already built, so it takes no arguments")
        return found

    return build


def _listed(what: str, keys: Sequence[str]) -> list[str]:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return [f"{what}: {', '.join(keys[:5])}{more}."] if keys else []


def stored_keys(module: nn.Module, weights: Model) -> dict[str, str]:
    """For each key of the module that the checkpoint fills, the checkpoint's key."""
    from torch.nn.parameter import is_lazy

    state = module.state_dict(keep_vars=True)
    return {
        key: stored
        for key, stored in match_keys(state, weights.tensors).items()
        if is_lazy(state[key])
        or getattr(state[key], "shape", None) == weights.tensors[stored].shape
    }


def load(module: nn.Module, weights: Model, code: str) -> tuple[Unmatched, list[str]]:
    """Returns the keys that do not match, and a note on each kind of them."""
    from torch import Tensor

    from initaudit.probe.recording.recorder import mark_loaded
    from initaudit.probe.tensors import materialize, view, why_unreadable

    keys = stored_keys(module, weights)
    if not keys:
        raise UsageError(f"no tensor of {weights.path} matches a name and shape in {code}")
    state = module.state_dict(keep_vars=True)
    for key, stored in keys.items():
        if why_unreadable(state[key]):  # it has no memory to write to yet
            values = {key: materialize(weights.tensors[stored])}
            module.load_state_dict(values, strict=False, assign=state[key].is_meta)
        else:
            view(state[key]).overwrite(weights.tensors[stored])
    for key, tensor in module.state_dict(keep_vars=True).items():
        # A file's integers are not read, but they would fill a buffer that nothing else writes.
        if key in keys or (isinstance(tensor, Tensor) and not tensor.is_floating_point()):
            mark_loaded(tensor)
    named = match_keys(state, weights.tensors)
    filled = {id(state[key]) for key in keys}
    floats = [key for key, x in state.items() if getattr(x, "is_floating_point", bool)()]
    missing = [key for key in floats if key not in named and id(state[key]) not in filled]
    used = set(named.values())
    reshaped = [key for key in named if key not in keys]
    left_over = [key for key in weights.tensors if key not in used]
    return Unmatched([*missing, *reshaped], left_over), [
        *_listed("Not in the checkpoint, so left as built", missing),
        *_listed("Of another shape in the checkpoint, so left as built", reshaped),
        *_listed("In the checkpoint but not in the model", left_over),
    ]
