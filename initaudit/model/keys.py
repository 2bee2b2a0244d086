"""Pairs a module's keys with a checkpoint's, whatever wrappers either was saved under."""

from collections import Counter
from collections.abc import Iterable, Iterator

WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def _by_path(keys: Iterable[str]) -> dict[tuple[str, ...], str]:
    return {tuple(part for part in key.split(".") if part not in WRAPPERS): key for key in keys}


def _prefixes(
    longer: Iterable[tuple[str, ...]], shorter: set[tuple[str, ...]]
) -> Iterator[tuple[str, ...]]:
    for path in longer:
        yield from (path[:cut] for cut in range(len(path)) if path[cut:] in shorter)


def match_keys(own: Iterable[str], stored: Iterable[str]) -> dict[str, str]:
    """The stored key for each own key that has one.

    One side may have a prefix that the other lacks, as under a Lightning module or a task head:
    the prefix that pairs the most keys is dropped.
    """
    ours, theirs = _by_path(own), _by_path(stored)
    none: tuple[str, ...] = ()
    votes = Counter({(none, none): 0})
    votes.update((none, prefix) for prefix in _prefixes(theirs, set(ours)))
    votes.update((prefix, none) for prefix in _prefixes(ours, set(theirs)) if prefix)
    (dropped, added), _ = votes.most_common(1)[0]
    kept = {key: path for path, key in ours.items() if path[: len(dropped)] == dropped}
    wanted = {key: added + path[len(dropped) :] for key, path in kept.items()}
    return {key: theirs[path] for key, path in wanted.items() if path in theirs}
