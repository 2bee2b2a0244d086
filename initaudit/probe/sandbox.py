"""A copy of a module to run, which shares the memory of its weights and never changes them."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from initaudit.model.tensor import Tensor
from initaudit.probe.copying import Copier
from initaudit.probe.offloaded import offloaded_tensors, offloading_hooks
from initaudit.probe.randomness import ONE_AT_A_TIME, Generators, private_draws
from initaudit.probe.tensors import is_dense, is_sharded, materialize, why_unreadable

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
#: Kernels update statistics unseen, so tensors other than parameters are copied up to this size.
MOST_COPIED = 1 << 20


class RunOptions(NamedTuple):
    """How a run holds the weights. None leaves them as they are."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    gradients: bool = False

    def move(self, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        dtype = self.dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device=self.device, dtype=dtype, copy=copy)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    plain = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return (
        tensor.untyped_storage() if plain and type(tensor) in (torch.Tensor, nn.Parameter) else None
    )


def _dummy_for(absent: torch.Tensor, device: torch.device) -> nn.Parameter:
    """Varied values of the full shape, in the memory of one row and one column."""
    line = torch.randn(sum(absent.shape) + 1, generator=torch.Generator(), device="cpu") / 50
    line = line.to(device, absent.dtype)
    return nn.Parameter(line.as_strided(absent.shape, [1] * absent.ndim), requires_grad=False)


def _run_alone(module: nn.Module) -> None:
    """Bypass whatever would talk to other devices or ranks, fetch weights, or compile."""
    if isinstance(module, PARALLEL_WRAPPERS):
        vars(module)["forward"] = module.module
    elif "_orig_mod" in module._modules:
        vars(module)["forward"] = module._orig_mod
    elif isinstance(module, nn.SyncBatchNorm):
        vars(module)["forward"] = partial(nn.BatchNorm1d.forward, module)
    for offloading in offloading_hooks(module):
        offloading.offload = False
    vars(module).pop("_compiled_call_impl", None)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if (getattr(hook, "func", hook).__module__ or "").startswith("torch.distributed"):
                del hooks[key]


class Sandbox(ExitStack):
    """While it is open, ``module`` and whatever else ``copy`` gives may be changed at will.

    A parameter's stand-in shares its memory, so a run costs no copy of the weights; whoever writes
    to a tensor calls ``before_write`` first.
    """

    module: nn.Module
    generators: Generators

    def __init__(
        self, root: nn.Module, options: RunOptions, replacements: Mapping[int, Tensor]
    ) -> None:
        """``replacements`` are keyed by the id of the tensor whose values they stand in for."""
        super().__init__()
        self._root, self._options, self._replacements = root, options, replacements
        self._parameters = set(map(id, root.parameters()))
        self._offloaded = offloaded_tensors(root)
        #: By id, each tensor of the user's, with its stand-in.
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: By address, the stand-ins on each piece of the user's memory.
        self._shared: dict[int, list[torch.Tensor]] = {}
        self._given: set[int] = set()
        self.copy = Copier(self._make)

    def open(self) -> None:
        """Call it inside ``with``, which undoes even half of it."""
        self.enter_context(ONE_AT_A_TIME)
        self.enter_context(warnings.catch_warnings(action="ignore"))
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and it is slow to import
            self.enter_context(torch.compiler.set_stance("force_eager"))
        self.module = self.copy(self._root)
        for module in self.module.modules():
            _run_alone(module)
        devices = {tensor.device for tensor in self.module.parameters()}
        self.generators = self.enter_context(private_draws(devices))

    def _make(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._stand_ins:
            made = self._new(tensor, id(tensor) in self._parameters or type(tensor) is nn.Parameter)
            self._stand_ins[id(tensor)] = tensor, made
            self._given.update((id(tensor), id(made)))
            ours, theirs = _storage_of(made), _storage_of(tensor)
            if theirs:
                sharing = self._shared.setdefault(theirs.data_ptr(), [])
                sharing += [made] * bool(ours and ours.data_ptr() == theirs.data_ptr())
        return self._stand_ins[id(tensor)][1]

    def _new(self, tensor: torch.Tensor, trains: bool) -> torch.Tensor:
        options = self._options
        if id(tensor) in self._replacements:
            values = materialize(self._replacements[id(tensor)]).to(tensor.device, tensor.dtype)
        elif is_sharded(tensor):
            return _dummy_for(tensor, tensor.device)
        elif id(tensor) in self._offloaded:
            return _dummy_for(tensor, self._offloaded[id(tensor)].device)
        elif tensor.is_meta or (trains and why_unreadable(tensor) and not tensor.requires_grad):
            return tensor
        else:
            values = tensor.data
        small = not trains and is_dense(tensor) and tensor.numel() <= MOST_COPIED
        values = options.move(values, copy=small or tensor.is_inference())
        if trains:
            learns = options.gradients and (values.is_floating_point() or values.is_complex())
            values = nn.Parameter(values, learns)
            vars(values).update(vars(tensor) | vars(values))
        return values

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the run uses in place of one of the user's tensors."""
        return self._stand_ins.get(id(tensor), (None, tensor))[1]

    def learning(self) -> list[torch.Tensor]:
        return [x for theirs, x in self._stand_ins.values() if x is not theirs and x.requires_grad]

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor was there before the run."""
        return id(tensor) in self._given

    def before_write(self, tensor: torch.Tensor) -> None:
        """If the memory under a tensor is the user's, the run moves on to a copy of it."""
        storage = _storage_of(tensor)
        if storage is None or (sharing := self._shared.get(storage.data_ptr())) is None:
            return
        own: Any = storage.clone()  # type: ignore[no-untyped-call]
        owner = tensor if tensor._base is None else tensor._base
        if id(owner) in self._stand_ins:
            # The code reached the user's very tensor through a global, so it is put back.
            self.callback(storage.copy_, own)
            return
        for moved in (tensor, owner, *sharing):
            layout = (moved.storage_offset(), moved.shape, moved.stride())
            moved.data = moved.new_empty(0).set_(own, *layout)
        sharing.clear()
