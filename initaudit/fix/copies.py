"""Averaged copies that are still identical to the model, and so have to be repaired with it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from initaudit.analysis.facts import Facts
from initaudit.formats.weights import COPY_WORDS, words_of
from initaudit.model.tensor import Tensor


def _equal(first: Tensor, second: Tensor) -> bool:
    size = min(first.chunk_size, second.chunk_size)
    streams = (map(x.to_host, x.chunks(0, x.size, size)) for x in (first, second))
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*streams, strict=True))


def _is_copy(key: str) -> bool:
    return any(words_of(part) & COPY_WORDS for part in key.split("."))


def copies_of(facts: Facts, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs of a copy's key and one of these keys."""
    model, by_shape = facts.model, defaultdict(list)
    tensors = model.tensors | model.extras
    for key in filter(_is_copy, tensors):
        by_shape[tensors[key].shape].append(key)
    for key in (key for key in keys if by_shape and not _is_copy(key)):
        tensor, path = tensors[key], key.split(".")
        # Constants are equal by chance, so those need the name too. A list of copies has none.
        varied = key not in facts.stats or not facts.stats[key].constant
        for other in by_shape.get(tensor.shape, ()):
            named = other.split(".")[-len(path[-2:]) :] == path[-2:]
            if (named or (varied and other[-1].isdecimal())) and _equal(tensor, tensors[other]):
                yield other, key
