"""A saved object of any shape, searched for its state dicts, modules and step counts."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from initaudit.formats import limits
from initaudit.formats.pytorch import modules
from initaudit.formats.pytorch.modules import PACKED, holds_quantized, module_fields, packed
from initaudit.formats.pytorch.pickles import Instance, entries_of
from initaudit.formats.pytorch.tensors import count_of, is_tensor, tensor_of
from initaudit.formats.source import InputFile
from initaudit.formats.weights import Group, Unread, assemble, words_of
from initaudit.model.network import Model, Module
from initaudit.model.tensor import Tensor

#: Counts of the steps taken, at a checkpoint's top. Further down, such a key is often a setting.
STEP_KEYS = {"step", "steps", "global_step", "global_steps", "iter", "iter_num", "iteration"}
STEP_KEYS |= {"num_updates", "updates"}
OPTIMIZER_WORDS = {"optimizer", "optimizers", "optimiser", "optim", "optims", "opt"}
#: An optimizer counts steps for each parameter, and the first few tell as much as all.
MOST_COUNTS = 256
CONTAINERS = (dict, list, tuple, Instance)

#: A container's key and the trail to its parent, so that a deep one costs no more than another.
Trail = tuple[str, "Trail"] | None


class Checkpoint:
    """Every container is searched once, under the shortest path to it, so cycles do no harm."""

    def __init__(self, saved: Any, file: InputFile) -> None:
        self.groups: list[Group] = []
        self.steps: int | None = None
        self._file = file
        self._walker = modules.ModuleWalker(file, modules.pickled_parts)
        self._entries = limits.Budget(limits.ENTRIES, file.path)
        self._tensors = limits.Budget(limits.TENSORS, file.path)
        self._seen = {id(saved)}
        self._counts_read = 0
        self._queue: deque[tuple[Any, Trail, bool]] = deque()
        if type(saved) in CONTAINERS and not is_tensor(saved):
            self._queue.append((saved, None, False))
        while self._queue:
            self._visit(*self._queue.popleft())

    def model(self, path: str, kind: str) -> Model:
        model = assemble(path, kind, self.groups)
        model.steps = self.steps
        return model

    def _path(self, trail: Trail) -> tuple[str, ...]:
        keys = []
        while trail:
            key, trail = trail
            keys.append(key)
            limits.NESTING.check(len(keys), self._file.path)
        self._entries.spend(len(keys))
        return tuple(reversed(keys))

    def _items(self, container: Any) -> tuple[Iterable[tuple[Any, Any]], bool]:
        """A container's entries, and whether they have names."""
        if type(container) is Instance:
            inner = (container.entries, container.fields, container.elements, container.args)
            container = next(filter(None, inner), ())
        self._entries.spend(len(container))
        named = type(container) is dict
        return (container.items() if named else enumerate(container)), named

    def _visit(self, container: Any, trail: Trail, in_optimizer: bool) -> None:
        if module_fields(container):
            self.groups.append(self._walker.flatten(container, self._path(trail)))
            return
        group = Group()
        items, group.named = self._items(container)
        entries = entries_of(container) or getattr(container, "fields", {})
        in_optimizer |= "param_groups" in entries and "state" in entries
        in_optimizer |= bool(trail and words_of(trail[0]) & OPTIMIZER_WORDS)
        for key, value in items:
            is_container = type(value) in CONTAINERS
            if not is_container and not isinstance(value, Tensor | Unread):
                continue
            if type(key) is not str:
                key = str(key if type(key) is int else len(self._seen))
            if not is_container:
                group.leaves[key] = value
            elif is_tensor(value):
                self._tensors.spend(1)
                group.leaves[key] = tensor_of(value, self._file)
            elif key.rpartition(".")[2] in PACKED and holds_quantized(value):
                group.leaves[key] = packed(value, self._file)
            elif value and id(value) not in self._seen:
                self._seen.add(id(value))
                limits.CONTAINERS.check(len(self._seen), self._file.path)
                self._queue.append((value, (key, trail), in_optimizer))
        if trail is None or in_optimizer:
            self._note_steps(entries, ["step"] if trail else STEP_KEYS)
        if group.leaves:
            group.path = self._path(trail)
            group.in_optimizer = in_optimizer
            group.modules = self._metadata(container)
            self.groups.append(group)

    def _metadata(self, state_dict: Any) -> dict[str, Module]:
        """The modules that ``state_dict()`` lists, with their versions."""
        metadata = entries_of(getattr(state_dict, "fields", {}).get("_metadata"))
        self._entries.spend(len(metadata))
        versions = {k: entries_of(v).get("version") for k, v in metadata.items() if type(k) is str}
        return {
            k: Module("", modules.plain_attributes({"version": v})) for k, v in versions.items()
        }

    def _note_steps(self, entries: dict[Any, Any], keys: Iterable[str]) -> None:
        for key in keys:
            if self._counts_read >= MOST_COUNTS or key not in entries:
                continue
            self._counts_read += 1
            if (count := count_of(entries[key], self._file)) is not None:
                self.steps = max(count, self.steps or 0)
