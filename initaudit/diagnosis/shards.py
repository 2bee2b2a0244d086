"""Relates a matrix's rows and columns to the shards that ranks hold of it."""

from collections.abc import Iterator
from typing import NamedTuple

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import Layer, State


class Split(NamedTuple):
    """One axis along which a layer is sharded, with counts of its lines."""

    layer: Layer
    smallest_shard: int
    copies: int
    empty: int


def splits(facts: Facts) -> Iterator[Split]:
    """Those of the layers that are not trained."""
    for layer in facts.layers if facts.model.shards else ():
        if layer.state is State.TRAINED or layer.stats.constant:
            continue
        matrices = [stats.matrix for stats in layer.part_stats if stats.matrix]
        for axis in (0, 1):
            pieces = {shard.bounds[axis] for shard in facts.model.shards.get(layer.name, ())}
            lengths = [stop - start for start, stop in pieces if stop > start]
            if len(lengths) > 1:
                lines = [matrix.columns if axis else matrix.rows for matrix in matrices]
                copies, empty = sum(x.copies for x in lines), sum(x.empty for x in lines)
                yield Split(layer, min(lengths), copies, empty)
