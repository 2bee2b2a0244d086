"""Which of a checkpoint's tensors are the model, and which are only saved beside it."""

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from initaudit.errors import NotAModelError, ReadError
from initaudit.formats import limits
from initaudit.formats.scaled import partners, scaled
from initaudit.model.network import EMPTY, FLAT, Model, Module
from initaudit.model.tensor import Tensor

#: Words in the keys under which checkpoints keep what is not the model that is being trained.
COPY_WORDS = {"ema", "swa", "averaged", "avg", "shadow", "best", "target", "teacher"}
BOOKKEEPING_WORDS = {"callbacks", "loops", "scheduler", "schedulers", "scaler", "rng", "metrics"}
BOOKKEEPING_WORDS |= {"grads", "gradients", "hparams", "hyper", "args", "config", "cfg"}
#: Keys that mark a plain dict of tensors as a data set or a cached batch.
DATA_KEYS = {"x", "y", "data", "input", "inputs", "output", "outputs", "labels", "targets"}
DATA_KEYS |= {"features", "images", "latents", "logits", "activations", "embeddings", "input_ids"}
#: Integer and boolean types, as torch and safetensors name them.
INTEGER_TYPE = re.compile(r"(u?int|[iu])\d+|bool", re.IGNORECASE)
#: The last part of a weight's key. Other integer tensors are counters, indices and masks.
INTEGER_WEIGHT = re.compile(r"(?!.*(mask|index|idx|shape))(.*(weight|kernel)|.*_blocks$|codes$)")
PARAMETER_KEY = re.compile(r"(weight|bias|kernel)($|_)")
SCALED = "quantized to float8, with separate scales"
INTEGER, SHARD = "stored as integers", "one rank's shard"


class Unread(NamedTuple):
    """A tensor whose values cannot be judged."""

    reason: str
    #: Its number of axes; 2 if unknown.
    ndim: int = 2
    trainable: bool | None = None
    #: The floats in it, such as a sparse tensor's values or a quantized one's scales.
    floats: tuple[Tensor, ...] = ()
    #: Its values, if they are int8.
    codes: Tensor | None = None


Leaf = Tensor | Unread


def stored_as(dtype: str) -> str:
    """Why a tensor of a type that is no plain float is not judged."""
    return INTEGER if INTEGER_TYPE.fullmatch(dtype) else f"stored as {dtype[:80]}"


class Group:
    """The tensors of one state dict, module or list, and the keys that lead to it."""

    def __init__(self, path: tuple[str, ...] = (), leaves: dict[str, Leaf] | None = None) -> None:
        self.path = path
        self.leaves = leaves or {}
        #: A module's tensors that its state dict leaves out.
        self.unsaved: dict[str, Leaf] = {}
        self.modules: dict[str, Module] = {}
        self.config: dict[str, Any] = {}
        #: A list's tensors have no names of their own.
        self.named = True
        self.in_optimizer = False

    @cached_property
    def _words(self) -> set[str]:
        return {word for key in self.path for word in words_of(key)}

    def under(self, words: set[str]) -> bool:
        return not words.isdisjoint(self._words)

    @cached_property
    def most_axes(self) -> int:
        weights = (leaf for key, leaf in self.leaves.items() if is_weight(key, leaf))
        return max((_ndim(leaf) for leaf in weights), default=0)

    @cached_property
    def has_parameters(self) -> bool:
        """Whether its keys or its tensors' types show that they come from a module."""
        return bool(self.modules) or any(
            leaf.trainable is not None or "." in key or PARAMETER_KEY.match(key)
            for key, leaf in self.leaves.items()
        )


@lru_cache(maxsize=1024)
def words_of(key: str) -> frozenset[str]:
    """``optimizerG_state`` has the words optimizer, g and state."""
    return frozenset(word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key[:80]))


def floats_of(leaf: Leaf) -> tuple[Tensor, ...]:
    return leaf.floats if isinstance(leaf, Unread) else (leaf,)


def stand_in_for(key: str, shape: tuple[int, ...]) -> str | None:
    """What a tensor is, if it is only what a sharding library left in a weight's place."""
    last = key.rpartition(".")[2]
    if shape == (0,) and PARAMETER_KEY.match(last):
        return EMPTY
    return FLAT if last.endswith("flat_param") else None


def _ndim(leaf: Leaf) -> int:
    return leaf.ndim if isinstance(leaf, Unread) else len(leaf.shape)


def is_weight(key: str, leaf: Leaf) -> bool:
    """Whether the report must account for this tensor."""
    if not isinstance(leaf, Unread) or leaf.reason != INTEGER:
        return True
    last = key.rpartition(".")[2][-80:]
    if leaf.ndim == 1:  # with more axes, a "bias" is GPT-2's causal mask
        return last in ("weight", "bias")
    return leaf.ndim >= 2 and bool(INTEGER_WEIGHT.match(last))


def _models(groups: list[Group]) -> list[Group]:
    """The groups that look most like a model."""
    parts = [group for group in groups if group.most_axes and group.has_parameters]
    with_matrices = [group for group in parts if group.most_axes >= 2]
    if len(with_matrices) == 1:
        return with_matrices
    named = [group for group in groups if group.named and group.most_axes >= 2]
    plain = [group for group in named if DATA_KEYS.isdisjoint(group.leaves)]
    return parts if with_matrices or not plain else plain


def assemble(path: str, kind: str, groups: list[Group]) -> Model:
    """The model among the groups. One model keeps its own keys; several get prefixes."""
    groups = [group for group in groups if not group.under(BOOKKEEPING_WORDS)]
    candidates = [group for group in groups if not group.in_optimizer]
    chosen = _models([group for group in candidates if not group.under(COPY_WORDS)])
    if not any(group.most_axes >= 2 and group.has_parameters for group in chosen):
        copies = _models([group for group in candidates if group.under(COPY_WORDS)])
        chosen = [group for group in copies if group.has_parameters] or chosen or copies
    if not chosen:
        raise NotAModelError(f"{path} holds no weights.")

    model = Model(path, kind, {}, config=chosen[0].config)
    names = limits.Budget(limits.NAME_BYTES, path)
    shared = _common_length(group.path for group in chosen)
    for group in chosen:
        prefix = "".join(f"{key}." for key in group.path[shared:])
        names.spend(
            sum(len(prefix) + len(key) for key in (*group.leaves, *group.unsaved, *group.modules))
        )
        _add_weights(model, prefix, group)
    if len(chosen) == 1 and chosen[0].path and len(_models(candidates)) > 1:
        model.notes.append(f"The weights under {'.'.join(chosen[0].path)!r} were audited.")

    taken = set(map(id, chosen))
    for group in groups:
        if id(group) not in taken:
            prefix = "".join(f"{key}." for key in group.path)
            names.spend(sum(len(prefix) + len(key) for key in group.leaves))
            for key, leaf in group.leaves.items():
                model.extras.update((prefix + key, tensor) for tensor in floats_of(leaf)[:1])
    set_codes_aside(model)
    return model


def set_codes_aside(model: Model) -> None:
    """float8 values are codes, and no weights, if their module holds a scale under any name."""
    codes = [key for key, tensor in model.tensors.items() if tensor.dtype.itemsize == 1]
    paths = (key.rpartition(".") for key in (*model.tensors, *model.unread) if codes)
    scaled = {module for module, _, last in paths if "scale" in last}
    for key in codes:
        if key in scaled or key.rpartition(".")[0] in scaled:
            model.unread[key], model.held[key] = SCALED, model.tensors.pop(key)


def _common_length(paths: Iterable[tuple[str, ...]]) -> int:
    columns = list(zip(*paths, strict=False))
    return next((i for i, keys in enumerate(columns) if len(set(keys)) > 1), len(columns))


def _riders(leaves: dict[str, Leaf]) -> set[str]:
    """First parts of keys under which a copy or an optimizer rides along in a state dict.

    A layer may be called ``ema`` too, but is small beside the model.
    """
    sizes: dict[str, int] = {}
    for key, leaf in leaves.items():
        if isinstance(leaf, Tensor):
            first = key.partition(".")[0]
            sizes[first] = sizes.get(first, 0) + leaf.size
    total = sum(sizes.values())
    riders = {
        first
        for first, size in sizes.items()
        if 4 * size >= total and words_of(first) & {"ema", "optimizer"}
    }
    return riders if sum(sizes[first] for first in riders) <= 0.8 * total else set()


def codes_of(leaf: Leaf | None) -> Tensor | None:
    tensor = leaf.codes if isinstance(leaf, Unread) else leaf
    return tensor if tensor and tensor.dtype.itemsize == 1 else None


def _through_scales(leaves: dict[str, Leaf]) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
    """The leaves with each quantized weight as one tensor, and the scales that went into those."""
    found, used = dict[str, Leaf](), dict[str, Leaf]()
    for key, leaf in leaves.items():
        found[key] = leaf
        for name, scale, zero in partners(key) if (codes := codes_of(leaf)) else ():
            factors, zeros = leaves.get(scale), leaves.get(zero or "")
            readable = codes and isinstance(factors, Tensor) and (zeros is None or codes_of(zeros))
            if readable and (weight := scaled(codes, factors, codes_of(zeros))):  # type: ignore[arg-type]
                del found[key]
                found[name] = weight
                used |= {x: leaves[x] for x in (scale, zero) if x in leaves}
                break
    return {key: leaf for key, leaf in found.items() if key not in used}, used


def _add_weights(model: Model, prefix: str, group: Group) -> None:
    riders = _riders(group.leaves)
    for key, module in group.modules.items():
        if key.partition(".")[0] not in riders:
            model.modules[prefix + key if key else prefix[:-1]] = module
    leaves, scales = _through_scales(group.leaves)
    for key, scale in scales.items():
        model.hold(prefix + key, floats_of(scale))
    for key, leaf in leaves.items():
        name = prefix + key
        if isinstance(leaf, Unread):
            if leaf.reason == SHARD:
                raise shard_error(model.path)
            if is_weight(key, leaf):
                model.unread[name] = leaf.reason
            model.hold(name, leaf.floats)
        elif reason := stand_in_for(key, leaf.shape):
            model.unread[name] = reason
        elif riders and key.partition(".")[0] in riders:
            model.extras[name] = leaf
        else:
            model.tensors[name] = leaf
    for key, leaf in group.unsaved.items():
        model.hold(prefix + key, floats_of(leaf))


def shard_error(path: object) -> ReadError:
    return ReadError(
        f"{path} is one rank's shard of a model, not a whole one: audit the folder that "
        "torch.distributed.checkpoint saves, or a full state dict."
    )
