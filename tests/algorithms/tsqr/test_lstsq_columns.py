"""Many right-hand sides, and NaN in some of them."""

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

import daskblas
from daskblas import linalg
from tests.helpers import FLOATS, assert_same, budget, folder, load, no_computing, presented, store, values


@pytest.mark.filterwarnings("ignore:a has rank")
@settings(max_examples=15)
@given(
    st.data(), st.integers(1, 120), st.integers(1, 6), st.sampled_from([3, 65, 300]), st.sampled_from(FLOATS)
)
def test_any_shape_rank_and_chunking(data, m, n, k, dtype):
    distinct = data.draw(st.integers(1, n))
    a = values((m, distinct), data.draw(st.sampled_from([dtype, "f4"])))[:, np.arange(n) % distinct]
    b, lost = values((m, k), dtype, seed=1), data.draw(st.lists(st.integers(0, k - 1), max_size=2))
    wanted = np.linalg.lstsq(a.astype(np.result_type(dtype, "f8")), b)[0]
    squares = (abs(a @ wanted - b) ** 2).sum(0)
    for column in lost:
        b[data.draw(st.integers(0, m - 1)), column] = data.draw(st.sampled_from([np.nan, np.inf]))
    wanted[:, lost] = squares[lost] = np.nan
    with folder() as path, budget(data.draw(st.sampled_from([None, "700kB"])), data.draw(st.integers(1, 5))):
        operands = data.draw(presented(a, path / "a")), data.draw(presented(b, path / "b"))
        with no_computing():
            lazy = linalg.lstsq(*operands)
        x, residuals, rank, s = dask.compute(*lazy)
        daskblas.to_zarr(lazy[0], path / "x", chunks=data.draw(st.sampled_from([(1, k), (n, 7)])))
        assert_same(load(path / "x"), x)
    assert [(y.shape, y.dtype) for y in lazy] == [(y.shape, y.dtype) for y in (x, residuals, rank, s)]
    assert_same(x, wanted.astype(dtype), terms=10**6)
    assert_same(residuals, squares.astype(s.dtype), terms=10**4)
    assert_same(s, np.linalg.svdvals(a.astype(dtype)), terms=10**4)
    assert rank == min(m, distinct)


@pytest.mark.parametrize("chunks", [(60, 500), (20, 1000), (2, 4000)])
def test_one_pass_for_everything(tmp_path, chunks):
    a, b = values((60, 2)), values((60, 4000), seed=1)
    with budget("2MB", workers=3):
        results = linalg.lstsq(a, stored := store(tmp_path / "b", b, chunks))
        plan = daskblas.explain(*results)
        report = daskblas.to_zarr_many({tmp_path / str(i): x for i, x in enumerate(results)})
    assert results[0].chunks == ((2,), stored.chunks[1])
    assert report.bytes_read == pytest.approx(b.nbytes, rel=0.02) == plan.bytes_read
    assert (report.flops, plan.scratch_bytes) == (plan.flops, 0)
    for i, wanted in enumerate(np.linalg.lstsq(a, b)):
        np.testing.assert_allclose(load(tmp_path / str(i)), wanted, atol=1e-12)


def test_a_million_columns_take_few_tasks_and_linear_work(tmp_path):
    plans = []
    for k in (100_000, 1_000_000):
        zarr.create_array(tmp_path / str(k), shape=(600, k), chunks=(600, 10_000), dtype="f8")
        with budget("600MB"):
            plans.append(
                daskblas.explain(linalg.lstsq(values((600, 2)), daskblas.from_zarr(tmp_path / str(k)))[0])
            )
    assert plans[1].tasks < 250
    assert plans[1].scratch_bytes == 0
    assert plans[1].bytes_read == pytest.approx(600 * 1e6 * 8, rel=0.01)
    assert plans[1].flops == pytest.approx(10 * plans[0].flops, rel=0.01)


def test_rows_are_shared_out_where_b_is_one_chunk_wide():
    b = da.random.default_rng(0).standard_normal((40_000, 100), chunks=(1000, 100))
    a = np.vander(np.linspace(0, 1, len(b)), 3)
    with budget("8MB", workers=5):
        x, residuals = linalg.lstsq(a, b)[:2]
        assert daskblas.explain(x).tasks > 10
    for got, wanted in zip(dask.compute(x, residuals), np.linalg.lstsq(a, b.compute()), strict=False):
        assert_same(got, wanted, terms=10**4)


def test_a_rerun_fits_only_the_columns_that_are_missing(tmp_path):
    a, b = values((60, 2)), store(tmp_path / "b", values((60, 8000)), (60, 1000))
    with budget("1500kB"):
        daskblas.to_zarr(linalg.lstsq(a, b)[0], tmp_path / "x")
        (tmp_path / "x/c/0/3").unlink()
        assert daskblas.to_zarr(linalg.lstsq(a, b)[0], tmp_path / "x").bytes_read < 0.3 * b.nbytes
    assert_same(load(tmp_path / "x"), np.linalg.lstsq(a, b.compute())[0])


def test_what_was_factored_together_is_known_again(tmp_path, monkeypatch):
    a, b = values((60, 2)), store(tmp_path / "b", values((60, 100)), (60, 50))

    def written():
        results = linalg.lstsq(a, b)
        return daskblas.to_zarr_many({tmp_path / str(i): x for i, x in enumerate([*results, results[0] + 1])})

    with monkeypatch.context() as patch:
        patch.setattr("daskblas.linalg._lstsq._FEW_COLUMNS", 1000)
        written()
    assert written().tasks == 0


def test_small_residuals_and_odd_units_are_kept():
    a = np.column_stack([np.ones(50), 1.7e18 + 8.64e13 * np.arange(50)])
    noise = 1e-6 * values((50, 80))
    x, residuals, rank, _ = dask.compute(*linalg.lstsq(a, 1e3 + np.arange(50)[:, None] + noise))
    assert rank == 2
    np.testing.assert_allclose(x[1], 1 / 8.64e13, rtol=1e-6)
    np.testing.assert_allclose(residuals, np.linalg.lstsq(np.vander(np.arange(50), 2), noise)[1], rtol=1e-3)


@pytest.mark.parametrize("shape", [(3000, 3), (3, 300), (50, 40)])
def test_nan_spoils_only_its_column(shape):
    a, b = values(shape), values((shape[0], 4), seed=1)
    wanted = np.linalg.lstsq(a, b)[0]
    b[0, 0], b[-1, 2], wanted[:, [0, 2]] = np.nan, -np.inf, np.nan
    with budget("100kB"):
        x, residuals, rank, _ = linalg.lstsq(da.from_array(a, (100, 50)), da.from_array(b, 100))
        assert ("tsqr" in daskblas.explain(x).algorithm) == (shape != (50, 40))
    assert_same(x, wanted, terms=10**4)
    assert np.isnan(residuals.compute()).tolist() == [True, False, True, False]
    assert rank.compute() == min(shape)


def test_nan_with_rows_of_unknown_number():
    a, b = values((300, 4)), values((300, 3), seed=1)
    b[200, 1], keep = np.nan, da.ones(300, dtype=bool, chunks=30)
    x = linalg.lstsq(da.from_array(a, 30)[keep], da.from_array(b, 30)[keep])[0].compute()
    assert_same(x, np.linalg.lstsq(a, b)[0])


@pytest.mark.parametrize("k", [3, 100])
def test_what_is_still_refused(k):
    a, b = values((50, 2)), values((50, k))
    with pytest.warns(LinAlgWarning, match="a has rank 1, not 2"):
        linalg.lstsq(a[:, [0, 0]], b)[0].compute()
    b[:, 1] = 1e308
    with pytest.raises(linalg.LinAlgError, match="too large for float64"):
        linalg.lstsq(np.abs(a), b)[0].compute()
    a[7, 1] = np.nan
    with pytest.raises(linalg.LinAlgError, match="a has NaN at row 7, column 1"):
        linalg.lstsq(a, b)[0].compute()
