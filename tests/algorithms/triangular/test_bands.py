"""Solving for many right-hand sides, by bands of columns."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.errors import LinAlgError
from tests.algorithms.test_square import assert_solves, definite, tiles_of, with_junk
from tests.engine.test_resume import killed_at
from tests.helpers import FLOATS, budget, folder, load, no_computing, presented, store, values, with_spectrum

SOLVERS = {
    "gen": lambda a, b: linalg.solve(a, b),
    "pos": lambda a, b: linalg.solve(a, b, assume_a="pos", lower=True),
    "her": lambda a, b: linalg.solve(a, b, assume_a="her"),
    "cho_solve": lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b),
    "stored cholesky": lambda a, b: linalg.cho_solve((with_junk(np.linalg.cholesky(a), True), True), b),
    "lu_solve": lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b),
    "stored lu": lambda a, b: linalg.lu_solve(scipy.linalg.lu_factor(a.conj().T), b, "C"),
}
each_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.integers(1, 40), st.sampled_from(FLOATS), st.sampled_from([24, 40, 1000]))
def test_any_solver_chunking_and_budget(data, n, dtype, side):
    a, b = definite(n, dtype), values((n, data.draw(st.integers(n + 1, 150))), dtype, 1)
    solver = SOLVERS[data.draw(st.sampled_from(sorted(SOLVERS)))]
    with folder() as path, tiles_of(2 * side, dtype):
        x = solver(a, data.draw(presented(b, path / "b"))).compute()
    assert_solves(a, x, b)


@pytest.mark.parametrize("trans", "NTC")
@pytest.mark.parametrize("routine", ["lower", "upper", "lu_solve", "fused lu_solve"])
def test_a_factor_larger_than_a_task_streams_past_the_bands(routine, trans, tmp_path):
    n, b = 96, values((96, 100), "c16", 1)
    a = values((n, n), "c16") / n + np.roll(np.eye(n), 7 * routine.endswith("solve"), 0)
    y = store(tmp_path / "b", b, (n, 5))
    with budget("140kB"):
        if routine == "lu_solve":
            lu, piv = scipy.linalg.lu_factor(a)
            x = linalg.lu_solve((store(tmp_path / "a", lu, (16, 16)), piv), y, trans)
        elif routine == "fused lu_solve":
            x = linalg.lu_solve(linalg.lu_factor(store(tmp_path / "a", a, (16, 16))), y, trans)
        else:
            lower = routine == "lower"
            x = linalg.solve_triangular(
                store(tmp_path / "a", with_junk(a, lower), (16, 16)), y, lower, trans=trans
            )
            a = np.tril(a) if lower else np.triu(a)
        report = daskblas.to_zarr(x, tmp_path / "x")
    assert "bands of" in report.algorithm
    assert_solves({"N": a, "T": a.T, "C": a.conj().T}[trans], load(tmp_path / "x"), b)


@pytest.mark.parametrize(
    "routine", [linalg.solve, linalg.solve_triangular, lambda a, b: linalg.cho_solve((a, 0), b)]
)
def test_a_million_columns_take_one_pass_few_tasks_and_no_scratch(routine, tmp_path):
    a = store(tmp_path / "a", definite(600), (600, 600))
    zarr.create_array(tmp_path / "b", shape=(600, 10**6), chunks=(600, 2000), dtype="f8", compressors=None)
    b = daskblas.from_zarr(tmp_path / "b")
    with budget("600MB"), no_computing():
        plan = daskblas.explain(routine(a, b))
    assert plan.tasks < 200
    assert b.nbytes <= plan.bytes_read < 1.001 * b.nbytes + 2 * plan.tasks * a.nbytes
    assert "scratch" not in plan.algorithm
    assert plan.bytes_written < 1.001 * b.nbytes


@pytest.mark.parametrize("solver", [x for name, x in SOLVERS.items() if "lu" not in name])
def test_the_run_costs_what_was_planned(solver, tmp_path):
    a, b = definite(20), values((20, 6000))
    y = store(tmp_path / "b", b, (20, 100))
    with budget("300kB"):
        plan, report = daskblas.explain(solver(a, y)), daskblas.to_zarr(solver(a, y), tmp_path / "x")
    assert_solves(a, load(tmp_path / "x"), b)
    assert report.bytes_read == pytest.approx(b.nbytes, rel=0.02)
    assert report.bytes_written == pytest.approx(b.nbytes, rel=0.02)
    assert report.task_memory_bytes <= plan.task_memory_bytes
    assert report.flops == pytest.approx(plan.flops, rel=0.01)


def test_a_b_that_dask_computes_is_streamed(tmp_path):
    a, b, calls = definite(10), values((10, 20_000)), []
    y = store(tmp_path / "b", b, (10, 200)).map_blocks(lambda x: calls.append(1) or x, meta=b[:0, :0])
    with budget("400kB"):
        x = linalg.solve(a, y)
        assert "scratch" not in daskblas.explain(x).algorithm
        assert_solves(a, x.compute(), b)
    assert len(calls) == 100


@pytest.mark.long
def test_a_b_in_chunks_of_whole_rows_goes_tile_by_tile(tmp_path):
    a, b = definite(64), values((64, 2000))
    y = store(tmp_path / "b", b, (1, 2000), compressors="auto")
    with budget("200kB"):
        x = linalg.solve(a, y, assume_a="pos")
        assert "bands of" not in daskblas.explain(x).algorithm
        assert_solves(a, x.compute(), b)


@each_solver
@pytest.mark.parametrize(("k", "side"), [(3, 10), (3, 1000), (30, 12), (90, 1000)])
def test_nan_and_infinity_stay_in_their_columns(solver, k, side):
    a, b = definite(40), values((40, k))
    b[22, 1], b[3, k - 1] = np.nan, np.inf
    with tiles_of(side), warnings.catch_warnings(action="error"):
        x = solver(a, b).compute()
    assert (np.isfinite(x) == np.isfinite(np.linalg.solve(a, b))).all()
    assert np.isnan(x[:, 1]).all()
    assert_solves(a, x[:, [0, *range(2, k - 1)]], b[:, [0, *range(2, k - 1)]])


@pytest.mark.parametrize("side", [10, 1000])
def test_nan_in_a_triangular_solve_reaches_the_later_rows_only(side):
    a, b = definite(40), values(40)
    b[22] = np.nan
    with tiles_of(side):
        x = linalg.solve_triangular(a, b, lower=True).compute()
    np.testing.assert_allclose(x, scipy.linalg.solve_triangular(a, b, lower=True, check_finite=False))


@pytest.mark.parametrize(("k", "side"), [(2, 10), (90, 1000)])
def test_nan_in_one_column_does_not_excuse_overflow_in_another(k, side):
    b = np.full((30, k), 1e200)
    b[0, 1:] = np.nan
    with tiles_of(side), pytest.raises(LinAlgError, match="overflows"):
        linalg.solve(1e-200 * values((30, 30)), b).compute()


def test_bands_refuse_and_warn_as_tiles_do():
    a, b = values((30, 30)), values((30, 90))
    a[:, 17] = 0
    for x in (linalg.solve(a, b), linalg.solve_triangular(a, b)):
        with pytest.raises(LinAlgError, match="singular: entry 17 "):
            x.compute()
    a[2, 5] = np.nan
    with pytest.raises(LinAlgError, match="a has NaN or infinity at row 2, column 5"):
        linalg.solve_triangular(a, b).compute()
    with pytest.warns(scipy.linalg.LinAlgWarning, match="singular to working precision") as caught:
        linalg.solve(with_spectrum((30, 30), np.ones(29)), da.from_array(b, 30)).compute()
    assert len(caught) == 1


def test_a_killed_run_solves_only_for_the_missing_bands(tmp_path):
    a, b = definite(20), values((20, 3000))
    y = store(tmp_path / "b", b, (20, 100))
    with budget("100kB"):
        with killed_at(20, tmp_path / "x"):
            daskblas.to_zarr(linalg.solve(a, y), tmp_path / "x")
        report = daskblas.to_zarr(linalg.solve(a, y), tmp_path / "x")
        assert 0 < report.bytes_read < b.nbytes * 0.6
        assert daskblas.to_zarr(linalg.solve(a, y), tmp_path / "x").tasks == 0
    assert_solves(a, load(tmp_path / "x"), b)


@pytest.mark.long
def test_on_a_cluster(client, tmp_path):
    a, b = definite(30), values((30, 4000))
    with dask.config.set({"daskblas.memory": "300kB", "scheduler": client}):
        daskblas.to_zarr(linalg.solve(a, store(tmp_path / "b", b, (30, 100))), tmp_path / "x")
    assert_solves(a, load(tmp_path / "x"), b)


def test_on_a_gpu(gpu, tmp_path):
    a, b = np.tril(definite(96)), values((96, 100))
    with budget("70kB"):
        x = linalg.solve_triangular(
            store(tmp_path / "a", a, (16, 16)), store(tmp_path / "b", b, (96, 5)), True
        )
        report = daskblas.to_zarr(x, tmp_path / "x")
    assert "bands of" in report.algorithm
    assert_solves(a, load(tmp_path / "x"), b)
