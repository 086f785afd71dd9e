"""`solve(..., precision="mixed")`."""

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

import daskblas
from daskblas import linalg
from daskblas.errors import LinAlgError, UsageError
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, folder, load, presented, store, values, with_spectrum

N, IN_DOUBLE = 96, "factored again in double precision"


@pytest.fixture(autouse=True)
def _in_one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def definite(condition, dtype="f8"):
    q = np.linalg.qr(values((N, N), dtype))[0]
    a = q * np.geomspace(1, condition, N) @ q.conj().T
    return (a + a.conj().T) / 2


def solved(a, b, path, **options):
    with budget("120kB"):
        report = daskblas.to_zarr(linalg.solve(a, b, precision="mixed", **options), path / "x")
    assert "refine" in report.algorithm
    return load(path / "x"), report


def backward_error(a, x, b):
    """Entry by entry, in units of ε."""
    return (abs(b - a @ x) / np.maximum(abs(a) @ abs(x) + abs(b), 1e-300)).max() / np.finfo(float).eps


@settings(max_examples=16)
@given(
    st.data(), st.sampled_from(["gen", "pos", "sym", "her"]), st.sampled_from(["f8", "c16"]), st.booleans()
)
def test_any_kind_and_chunking(data, kind, dtype, lower):
    a = values((N, N), dtype)
    a = {"gen": a, "pos": definite(1e4, dtype), "sym": a + a.T, "her": a + a.conj().T}[kind]
    read = np.tri(N, dtype=bool) if lower else np.tri(N, dtype=bool).T
    b = values((N, *data.draw(st.sampled_from([(), (1,), (3,)]))), dtype, seed=1)
    with (
        folder() as path,
        budget(data.draw(st.sampled_from(["400kB", "10MB"])), data.draw(st.integers(1, 3))),
    ):
        x = data.draw(presented(a if kind == "gen" else np.where(read, a, np.nan), path / "a"))
        lazy = linalg.solve(x, b, assume_a=kind, lower=lower, precision="mixed")
        assert IN_DOUBLE not in daskblas.to_zarr(lazy, path / "x").algorithm
        assert_same(x := lazy.compute(), load(path / "x"), terms=1e10)
    assert backward_error(a, x, b) < 6
    assert_same(x, np.linalg.solve(a, b), terms=1e10)


@pytest.mark.parametrize("kind", ["gen", "pos"])
def test_it_reaches_the_backward_error_of_double_precision(kind, tmp_path):
    a, b = definite(1e4), values((N, 3)) * [1e-200, 0, 1e200]
    x, report = solved(store(tmp_path / "a", a, (24, 24)), b, tmp_path, assume_a=kind)
    assert IN_DOUBLE not in report.algorithm and backward_error(a, x, b) < 4


def test_it_writes_half_the_bytes(tmp_path):
    a, b = store(tmp_path / "a", values((600, 600)), (100, 100)), values(600)
    with budget("3MB"):
        full, mixed = (linalg.solve(a, b, precision=x) for x in ("full", "mixed"))
        plan, reports = (
            daskblas.explain(mixed),
            [daskblas.to_zarr(x, tmp_path / x.name) for x in (full, mixed)],
        )
    assert reports[1].bytes_written < 0.6 * reports[0].bytes_written
    assert reports[1].bytes_read <= plan.bytes_read and reports[1].flops <= plan.flops
    assert reports[1].task_memory_bytes <= plan.task_memory_bytes <= 3e6


@pytest.mark.parametrize("kind", ["gen", "pos"])
@pytest.mark.parametrize(("condition", "scale"), [(1e12, 1), (10, 1e200), (10, 1e-200), (10, 1e-44)])
def test_where_single_precision_fails_it_factors_in_double(kind, condition, scale, tmp_path):
    a, b = definite(condition) * scale, values(N)
    x, report = solved(a, b, tmp_path, assume_a=kind)
    assert IN_DOUBLE in report.algorithm
    with budget("120kB"):
        np.testing.assert_array_equal(x, linalg.solve(a, b, assume_a=kind).compute())


def test_no_scaling_hides_an_error(tmp_path):
    units = np.logspace(0, -12, N)
    a, wanted = with_spectrum((N, N), np.linspace(1, 2, N)), values(N)
    x, report = solved(a * units, a @ wanted, tmp_path)
    assert IN_DOUBLE not in report.algorithm
    assert_same(x * units, wanted, terms=1e3)


def test_it_warns_and_raises_as_a_plain_solve_does():
    def solve(a, b, **options):
        return linalg.solve(a, b, precision="mixed", **options).compute()

    singular, b = with_spectrum((N, N), np.ones(N - 1)), values((N, 2))
    for a in (singular, np.diag(np.logspace(0, -20, N))):
        with pytest.warns(LinAlgWarning, match="singular to working precision"):
            solve(a, a @ b)
    with pytest.raises(LinAlgError, match="singular"):
        solve(np.zeros((N, N)), b)
    with pytest.raises(LinAlgError, match="not positive definite"):
        solve(-np.eye(N), b, assume_a="pos")
    with pytest.raises(LinAlgError, match="a has NaN or infinity at row 0, column 0"):
        solve(np.full((N, N), np.nan), b)
    assert np.isnan(solve(definite(10), b * [1, np.nan])).all(0).tolist() == [False, True]
    with pytest.raises(UsageError, match="precision must be"):
        linalg.solve(singular, b, precision="half")


def test_where_it_cannot_gain_it_is_a_plain_solve():
    a, b = definite(10), values((N, 20))
    for x, y, kind in [
        (a.astype("f4"), b[:, 0].astype("f4"), "gen"),
        (a, b, "gen"),
        (a, b[:, 0], "cholesky"),
        (a[None], b, "pos"),
    ]:
        assert (
            linalg.solve(x, y, assume_a=kind, precision="mixed").name
            == linalg.solve(x, y, assume_a=kind).name
        )


def test_a_killed_run_resumes(tmp_path):
    a, b = store(tmp_path / "a", definite(100), (24, 24)), values(N)
    _, whole = solved(a, b, tmp_path / "whole")
    with killed_at(40):
        solved(a, b, tmp_path)
    x, rest = solved(a, b, tmp_path)
    assert rest.flops < whole.flops and backward_error(definite(100), x, b) < 4
