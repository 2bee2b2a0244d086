"""Relates a matrix's rows and columns to the shards that ranks hold of it."""

from __future__ import annotations

from collections.abc import Iterator

from initaudit.analysis.layers import Layer
from initaudit.lint.rule import Audit


def sharded(audit: Audit) -> Iterator[tuple[Layer, int, int, int]]:
    """For each split axis of an untrained layer: the smallest shard, copies and empty lines."""
    for layer in audit.facts.layers:
        shards = audit.facts.model.shards.get(layer.name, [])
        matrices = [stats.matrix for stats in layer.part_stats if stats.matrix]
        if layer.state == "trained" or layer.name in audit.explained or layer.stats.constant:
            continue
        for axis in (0, 1):
            pieces = {shard.bounds[axis] for shard in shards}
            lengths = [stop - start for start, stop in pieces if stop > start]
            if len(lengths) > 1:
                lines = [matrix.columns if axis else matrix.rows for matrix in matrices]
                yield layer, min(lengths), sum(x.copies for x in lines), sum(x.empty for x in lines)
