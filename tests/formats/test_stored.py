"""Stored tensors against NumPy's own strided views, and their types against torch's."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from initaudit.errors import ReadError
from initaudit.formats import stored
from initaudit.formats.source import DeflatedSpan, InputFile
from initaudit.formats.stored import StoredTensor, check_claims
from initaudit.model.dtypes import DTYPES, FLOAT32, decode, encode
from initaudit.model.tensor import ArrayTensor


def on_disk(path, data):
    path.write_bytes(bytes(data))
    return InputFile(path)


def deflated(path, data):
    return DeflatedSpan(on_disk(path, zlib.compress(data, 1, wbits=-15)), len(data))


def random_view(rng, flat):
    shape = rng.integers(1, 8, rng.integers(1, 5))
    view = flat[rng.integers(5) :][: shape.prod()].reshape(shape)
    view = view[tuple(slice(rng.integers(n + 1) // 2, None, rng.integers(1, 3)) for n in shape)]
    return view.transpose(rng.permutation(view.ndim))


def describe(view, flat, span, **options):
    offset = (view.ctypes.data - flat.ctypes.data) // 4
    strides = [stride // 4 for stride in view.strides]
    return StoredTensor(span, view.shape, FLOAT32, offset, strides, **options)


@pytest.fixture(params=[(256, 32, 8), (64, 16, 0), (1 << 20, 1 << 18, 8192)])
def windows(request, monkeypatch):
    for name, value in zip(("SLAB", "WINDOW", "GAP"), request.param, strict=True):
        monkeypatch.setattr(stored, name, value)


@pytest.mark.parametrize("kind", ["plain", "big_endian", "deflated"])
def test_any_range_of_any_view_is_read_in_order(tmp_path, windows, kind):
    rng = np.random.default_rng(0)
    flat = rng.standard_normal(2500, np.float32)
    data = flat.astype(">f4" if kind == "big_endian" else "<f4").tobytes()
    span = (deflated if kind == "deflated" else on_disk)(tmp_path / "data", data)
    for _ in range(100):
        view = random_view(rng, flat)
        if rng.random() < 0.3:
            view = np.broadcast_to(view[..., None, :], (*view.shape[:-1], 3, view.shape[-1]))
        tensor = describe(view, flat, span, big_endian=kind == "big_endian")
        start, stop = sorted(rng.integers(view.size + 1, size=2).tolist())
        size = int(rng.integers(1, 40))
        chunks = [chunk.tolist() for chunk in tensor.chunks(start, stop, size)]
        wanted = view.ravel()[start:stop].tolist()
        assert chunks == [wanted[at : at + size] for at in range(0, len(wanted), size)]


@pytest.mark.parametrize("order", ["<f4", ">f4"])
def test_overwriting_a_view_changes_only_its_values(tmp_path, windows, order):
    rng = np.random.default_rng(1)
    flat = rng.standard_normal(2500, np.float32)
    span = on_disk(tmp_path / "data", b"head" + flat.astype(order).tobytes()).part(4, flat.nbytes)
    (tmp_path / "copy").write_bytes((tmp_path / "data").read_bytes())
    for _ in range(60):
        view = random_view(rng, flat)
        view[...] = rng.standard_normal(view.shape)
        with (tmp_path / "copy").open("r+b") as copy:
            describe(view, flat, span, big_endian=order == ">f4").overwrite(copy, ArrayTensor(view))
        assert (tmp_path / "copy").read_bytes() == b"head" + flat.astype(order).tobytes()


def test_threads_read_ranges_of_one_deflated_tensor(tmp_path):
    values = np.arange(200_000, dtype=np.float32)
    span = deflated(tmp_path / "data", values.tobytes())
    span.seek_cost = 50_000
    tensor = StoredTensor(span, values.shape, FLOAT32)
    starts = np.random.default_rng(2).permutation(20) * 10_000

    def read(start):
        return np.concatenate([c.copy() for c in tensor.chunks(start, start + 10_000, 3000)])

    with ThreadPoolExecutor(4) as pool:
        for start, found in zip(starts, pool.map(read, starts.tolist()), strict=True):
            assert np.array_equal(found, values[start : start + 10_000])


@pytest.mark.parametrize("dtype", [d for d in DTYPES.values() if d.itemsize <= 2], ids=str)
def test_every_bit_pattern_decodes_as_in_torch(dtype):
    bits = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    wanted = torch.from_numpy(bits).view(getattr(torch, dtype.name)).float().numpy()
    for chosen in (slice(None), np.isfinite(wanted), wanted == -np.inf):
        np.testing.assert_array_equal(decode(bits[chosen].view(np.uint8), dtype), wanted[chosen])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=lambda dtype: dtype.name)
def test_values_are_rounded_as_in_torch(dtype):
    values = np.random.default_rng(3).standard_normal(50_000, np.float32)
    values[:5] = [np.nan, 1 + 2**-8, 1 + 3 * 2**-8, 0, 1e-40]
    wanted = torch.from_numpy(values).to(getattr(torch, dtype.name)).double().numpy()
    np.testing.assert_array_equal(decode(encode(values, dtype), dtype), wanted)


def test_an_expanded_tensor_is_cut_to_what_is_stored(tmp_path):
    span = on_disk(tmp_path / "data", np.float32([1, 2, 3]))
    tensor = StoredTensor(span, (1 << 40, 3), FLOAT32, strides=(0, 1))
    assert tensor.unexpanded().read().tolist() == [[1, 2, 3]]
    check_claims([tensor], "data")


@pytest.mark.parametrize(
    ("shape", "offset", "strides"),
    [((5,), 0, None), ((2,), 3, None), ((2,), -1, None), ((2,), 1, (-1,)), ((2, 2), 0, (1,))],
)
def test_a_view_cannot_leave_its_span(tmp_path, shape, offset, strides):
    span = on_disk(tmp_path / "data", bytes(64)).part(16, 16)
    with pytest.raises(ReadError, match="corrupt"):
        StoredTensor(span, shape, FLOAT32, offset, strides)


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    tensor = StoredTensor(on_disk(tmp_path / "data", bytes(400)), (100,), FLOAT32)
    chunks = tensor.chunks(0, 100, 10)
    next(chunks)
    os.truncate(tmp_path / "data", 60)
    with pytest.raises(ReadError, match="data shrank"):
        next(chunks)
    with pytest.raises(ReadError, match="data changed"):
        tensor.read()


def test_no_descriptor_outlives_a_read(tmp_path):
    def lowest_free():
        with (tmp_path / "data").open() as file:
            return file.fileno()

    tensor = StoredTensor(on_disk(tmp_path / "data", bytes(400)), (100,), FLOAT32)
    before = lowest_free()
    tensor.read()
    next(tensor.chunks(0, 100, 10))
    assert lowest_free() == before
