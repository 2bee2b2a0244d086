"""The one pass against float64 references, at the numeric edges too."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initaudit.model.dtypes import DTYPES, FLOAT32, FLOAT64, decode, encode
from initaudit.model.network import Model
from initaudit.model.tensor import ArrayTensor
from initaudit.statistics.scan import Request, scan
from initaudit.statistics.spectrum import spectrum
from initaudit.statistics.summary import condense
from initaudit.statistics.sums import Part, merge, take, whole
from tests.helpers import check

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture(autouse=True, scope="module", params=["in batches", "in chunks"])
def each_way(request):
    """These tensors are small, so they would never take the way of large ones."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "in chunks":
            patch.setattr("initaudit.statistics.scan.BATCHED_SIZE", 0)
        yield


def stats_of(values, dtype=FLOAT32, chunk=None):
    tensor = ArrayTensor(values, dtype)
    tensor.chunk_size = chunk or tensor.chunk_size
    width = values.shape[1] if values.ndim == 2 else 1
    return scan([Request(tensor, (whole(tensor, width),))])[0][0]


def assert_moments(stats, values):
    peak = np.abs(values).max().astype(np.float64) or 1.0
    exact = values.astype(np.float64) / peak
    step = FLOAT64.smallest / peak  # the results are float64 themselves
    assert (stats.low, stats.high) == (values.min(), values.max())
    assert stats.std / peak == pytest.approx(exact.std(), rel=1e-3, abs=1e-15 + step)
    assert stats.mean / peak == pytest.approx(exact.mean(), rel=1e-6, abs=1e-4 * exact.std() + step)


def effective_rank(matrix):
    values = np.linalg.svd(matrix.astype(np.float64), compute_uv=False)
    shares = values[values > 0] / values.sum()
    return np.exp(-shares @ np.log(shares))


@quick
@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(-44, 36),
    st.sampled_from([0, 1, 30, 1e4]),
    st.integers(1, 500),
)
def test_moments_match_float64_however_the_tensor_is_cut(rows, columns, exponent, offset, chunk):
    values = np.random.default_rng(rows).standard_normal((rows, columns)) + offset
    values = (values / max(offset, 1) * 10.0**exponent).astype(np.float32)
    assert_moments(stats_of(values, chunk=chunk), values)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("edge", ["largest", "smallest_normal", "smallest"])
@pytest.mark.parametrize("shape", [(40, 30), (500,), (1,)])
def test_values_at_the_ends_of_each_type(dtype, edge, shape):
    draw = np.random.default_rng(0).uniform(-1, 1, shape) * (3 if edge == "smallest" else 1)
    values = decode(encode(draw * getattr(dtype, edge), dtype), dtype).reshape(shape)
    assert_moments(stats_of(values, dtype, 256), values)
    tensors = {
        "a.weight": ArrayTensor(values, dtype),
        "b.weight": ArrayTensor(values.T.copy(), dtype),
    }
    assert "non-finite" not in {f.rule for f in check(Model("m", "torch", tensors)).findings}


def test_a_large_mean_leaves_a_small_spread_intact():
    values = 1e9 + np.random.default_rng(0).standard_normal((300, 200)) * 1e-3
    assert stats_of(values, FLOAT64, 4096).std == pytest.approx(values.std(), rel=1e-3)


@quick
@given(st.integers(0, 300 * 40 - 1), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_one_bad_value_is_found_anywhere(place, bad):
    values = np.random.default_rng(0).standard_normal((300, 40)).astype(np.float32)
    values.flat[place] = bad
    stats = stats_of(values, chunk=64)
    assert (stats.nans, stats.infinities) == ((1, 0) if np.isnan(bad) else (0, 1))
    assert stats.std == pytest.approx(values[np.isfinite(values)].std(), rel=1e-4)


def test_empty_tensors_are_harmless():
    tensors = {
        f"t{i}.weight": ArrayTensor(np.zeros(shape))
        for i, shape in enumerate([(0,), (0, 4), (4, 0), ()])
    }
    assert check(Model("m", "torch", tensors)).ok


def test_an_expanded_tensor_is_not_expanded():
    huge = np.broadcast_to(np.float32(0.5), (1 << 20, 1 << 20))
    result = check(Model("m", "torch", {"fc.weight": ArrayTensor(huge)}))
    assert [finding.rule for finding in result.findings] == ["constant-weights"]


@quick
@given(
    st.integers(4, 120), st.integers(4, 120), st.integers(1, 120), st.sampled_from([0, 0.5, 1.5])
)
def test_rank_is_exact_and_the_bound_stays_below_it(rows, columns, rank, decay):
    rng = np.random.default_rng(rank)
    left = rng.standard_normal((rows, rank)) * np.arange(1, rank + 1) ** -float(decay)
    values = (left @ rng.standard_normal((rank, columns))).astype(np.float32)
    tensor, stats, exact = ArrayTensor(values), stats_of(values), effective_rank(values)
    assert spectrum(tensor, whole(tensor, columns), stats.peak).effective_rank == pytest.approx(
        exact, rel=5e-3
    )
    assert 0.9 * stats.matrix.rank_bound <= exact


def test_partials_of_several_ranks_merge_to_the_whole():
    values = np.random.default_rng(0).standard_normal((90, 50)).astype(np.float32)
    values[:30] *= 1e-12
    tensor = ArrayTensor(values)
    parts = [Part(50, range(90), range(50))]
    (merged,) = condense([merge([take(tensor, parts, x)[0] for x in (range(30), range(30, 90))])])
    assert_moments(merged, values)
    assert merged.matrix.rank_bound == pytest.approx(stats_of(values).matrix.rank_bound, rel=1e-4)
    assert merged.matrix.rows.empty == 30


def test_copies_are_counted_and_orthogonal_rows_are_none():
    rng = np.random.default_rng(0)
    repeated = np.tile(rng.standard_normal((16, 64), np.float32), (4, 1))
    assert (
        stats_of(repeated).matrix.rows.copies
        == stats_of(repeated.T.copy()).matrix.columns.copies
        == 48
    )
    orthogonal = stats_of(
        np.linalg.qr(rng.standard_normal((128, 128)))[0].astype(np.float32)
    ).matrix
    assert orthogonal.rows.copies == orthogonal.columns.copies == 0


def test_scaled_statistics_equal_those_of_the_scaled_values():
    values = np.random.default_rng(0).standard_normal((60, 40)).astype(np.float32) + 0.3
    derived, measured = stats_of(values).times(8.0), stats_of(values * 8)
    assert derived[:7] == pytest.approx(measured[:7])
    assert derived.sample == pytest.approx(measured.sample)
    assert derived.matrix.rows == pytest.approx(measured.matrix.rows)
    assert derived.matrix.rank_bound == pytest.approx(measured.matrix.rank_bound)


@pytest.mark.parametrize("width", [1, 24])
def test_a_batch_gives_each_tensor_the_statistics_that_it_has_alone(monkeypatch, width):
    values = np.random.default_rng(0).standard_normal((9, 40, 24), np.float32)
    values[1], values[2, 5, 5], values[3, 7:20], values[4, 9:12] = 0, np.nan, 0, values[4, 8]
    values[5], values[6], values[7] = 1e-20 * values[5], 1e4 + values[6], values[7] > 0
    requests = [Request(x, (whole(x, width),)) for x in map(ArrayTensor, values)]
    together = scan(requests)
    monkeypatch.setattr("initaudit.statistics.scan.BATCHED_SIZE", 0)
    assert together == scan(requests)
