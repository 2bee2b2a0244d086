"""Distributed checkpoints as several ranks write them, from one process and torch's own writer."""

import itertools

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner


class TilePlanner(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        place = tuple(slice(i, i + n) for i, n in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[item.index.fqn][place].clone()


def tiles(shape):
    """Uneven boxes: up to three along the first axis, and two along the second."""
    cuts = [
        sorted({0, n, *([n // 4, n // 2], [n // 3], [])[min(axis, 2)]})
        for axis, n in enumerate(shape)
    ]
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        yield torch.Size(a for a, _ in box), torch.Size(b - a for a, b in box)


def save_tiled(state, folder, ranks=3):
    items = [[] for _ in range(ranks)]
    for key, tensor in state.items():
        properties = metadata.TensorProperties(tensor.dtype)
        for number, (corner, sizes) in enumerate(tiles(tensor.shape)):
            chunk = metadata.ChunkStorageMetadata(corner, sizes)
            items[number % ranks].append(
                planner.WriteItem(
                    metadata.MetadataIndex(key, corner),
                    planner.WriteItemType.SHARD,
                    tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
                )
            )
    tiler, writer = (
        TilePlanner(flatten_state_dict=False),
        dcp.FileSystemWriter(folder, sync_files=False),
    )
    tiler.set_up_planner(state, is_coordinator=True)
    writer.set_up_storage_writer(True)
    plans = [writer.prepare_local_plan(planner.SavePlan(own)) for own in items]
    plans, described = tiler.create_global_plan(plans)
    results = [writer.write_data(plan, tiler).wait() for plan in writer.prepare_global_plan(plans)]
    writer.finish(described, results)
