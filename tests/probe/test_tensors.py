"""Live tensors: views of torch's memory, with one path for the CPU and one for devices."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from initaudit.model.tensor import ArrayTensor
from initaudit.probe.live import overwritten, read_module, read_state_dict
from initaudit.probe.tensors import DeviceTensor, LiveTensor
from initaudit.statistics.scan import Request, scan
from initaudit.statistics.sums import whole


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.permutations(range(3)),
    st.lists(st.integers(0, 60), min_size=2, max_size=2).map(sorted),
    st.integers(1, 70),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.sampled_from([LiveTensor, DeviceTensor]),
)
def test_chunks_of_any_layout_are_row_major(order, bounds, size, dtype, kind):
    values = torch.arange(60).reshape(3, 4, 5).to(dtype).permute(order)
    tensor = kind(values)
    chunks = [tensor.to_host(chunk).tolist() for chunk in tensor.chunks(*bounds, size)]
    wanted = values.flatten()[slice(*bounds)].tolist()
    assert chunks == [wanted[start : start + size] for start in range(0, len(wanted), size)]


def test_cpu_chunks_share_memory():
    values = torch.randn(4, 4)
    assert np.shares_memory(next(LiveTensor(values).chunks(0, 16, 16)), values.numpy())


@pytest.mark.parametrize("scale", [1.0, 1e-20, float("inf")])
def test_the_device_path_gives_the_same_statistics(scale, monkeypatch):
    monkeypatch.setattr("initaudit.statistics.scan.BATCHED_SIZE", 0)  # a batch goes to the host
    values = torch.randn(300, 70, generator=torch.Generator().manual_seed(0))
    values[: 1 if scale > 1 else None] *= scale
    tensors = LiveTensor(values), DeviceTensor(values)
    assert isinstance(next(tensors[1].chunks(0, 4, 4)), torch.Tensor)
    (host,), (device,) = scan([Request(tensor, (whole(tensor, 70),)) for tensor in tensors])
    assert device[:7] == pytest.approx(host[:7], rel=1e-3, abs=0)
    assert device.matrix.rank_bound == pytest.approx(host.matrix.rank_bound, rel=1e-3)


class Doubled(ArrayTensor):
    def chunks(self, start, stop, size):
        return (2 * chunk for chunk in super().chunks(start, stop, size))


def test_overwrite_keeps_parameters_layouts_and_ties():
    module = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Linear(4, 4), nn.Linear(4, 4))
    module[0].to(torch.bfloat16, memory_format=torch.channels_last)
    module[2].weight = module[1].weight
    parameters, shared = list(module.parameters()), module[1].weight.detach().clone()
    ramp, doubled = np.arange(48.0).reshape(4, 3, 2, 2), Doubled(module[1].weight.detach().numpy())
    new = {"0.weight": ArrayTensor(ramp), "1.weight": doubled, "2.weight": doubled}
    with overwritten(read_module(module), new):
        pass
    assert module[0].weight.tolist() == ramp.tolist()
    assert module[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(module[2].weight, 2 * shared)
    assert all(a is b for a, b in zip(parameters, module.parameters(), strict=True))


def test_a_state_dict_keeps_its_module_paths_and_names_what_it_cannot_read():
    state = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.BatchNorm1d(2)).state_dict()
    state["sparse"] = torch.eye(3).to_sparse()
    model = read_state_dict(state)
    assert list(model.modules) == ["", "0", "1", "2"]
    assert model.unread == {"sparse": "sparse"}
    assert "2.num_batches_tracked" not in model.tensors
