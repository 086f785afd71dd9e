"""`assume_a` in `inv` and `slogdet`, and the diagonal of the inverse."""

import dask
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.errors import LinAlgError, ShapeError, UsageError
from tests.algorithms.test_square import assert_solves, computed, definite, tiles_of, with_junk
from tests.engine.test_resume import killed_at
from tests.helpers import FLOATS, assert_same, budget, folder, load, no_computing, presented, store, values

KINDS = "gen", "pos", "her", "sym", "cholesky", "lower triangular", "upper triangular"


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def of_kind(kind, lower, n, dtype):
    """A well-conditioned matrix, and what is passed for it."""
    a = definite(n, dtype)
    if kind == "gen":
        return (a[::-1],) * 2
    if kind == "cholesky":
        return a, with_junk(scipy.linalg.cholesky(a, lower), lower)
    if kind.endswith("triangular"):
        lower = kind.startswith("lower")
        a = (np.tril if lower else np.triu)(a) * np.sign(values(n, dtype, 2))
    a = -(a + np.tril(a, -1).T - np.triu(a, 1)) if kind == "sym" else a
    return a, with_junk(a, lower)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 8)
@given(st.data(), st.integers(1, 40), st.sampled_from(FLOATS), st.sampled_from([12, 25, 1000]), st.booleans())
def test_each_kind_of_matrix_against_numpy(kind, data, n, dtype, side, lower):
    (a, passed), b, options = (
        of_kind(kind, lower, n, dtype),
        values(n, dtype),
        {"assume_a": kind, "lower": lower},
    )
    with folder() as path:
        x = data.draw(presented(passed, path / "a"))
        inverse, diagonal, (sign, log), solution = computed(
            lambda: [
                *(f(x, **options) for f in (linalg.inv, linalg.inv_diagonal, linalg.slogdet)),
                linalg.solve(x, b, **options),
            ],
            side,
            dtype,
        )
    assert_solves(a, inverse, np.eye(n, dtype=dtype))
    assert_solves(a, solution, b)
    assert_same(diagonal * np.float32(n), np.linalg.inv(a).diagonal() * np.float32(n))
    for got, wanted in zip((sign, log), np.linalg.slogdet(a), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("lower", [False, True])
def test_one_factorisation_serves_all_results_and_the_diagonal_costs_as_much_again(lower, tmp_path):
    n = 120
    a, b = definite(n), values(n)
    x, options = store(tmp_path / "a", a, (20, 20)), {"assume_a": "pos", "lower": lower}
    with budget("60kB"):
        factor = linalg.cholesky(x, lower)
        results = {
            tmp_path / "factor": factor,
            tmp_path / "x": linalg.solve(x, b, **options),
            tmp_path / "log": linalg.slogdet(x, **options).logabsdet,
            tmp_path / "diagonal": linalg.inv_diagonal(x, **options),
        }
        alone, plan = daskblas.explain(factor), daskblas.explain(*results.values())
        report = daskblas.to_zarr_many(results)
    assert report.flops == pytest.approx(plan.flops, rel=0.01)
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes
    assert report.flops < 2.8 * alone.flops  # four bands skip fewer zeros than many would
    assert report.bytes_written < 1.15 * alone.bytes_written
    assert_same(load(tmp_path / "log"), np.linalg.slogdet(a).logabsdet)
    np.testing.assert_allclose(load(tmp_path / "diagonal"), np.linalg.inv(a).diagonal(), rtol=1e-13)


def test_the_determinant_of_a_stored_factor_reads_only_its_diagonal_chunks(tmp_path):
    a = definite(1200)
    factor = store(tmp_path / "l", np.linalg.cholesky(a), (300, 300))
    report = daskblas.to_zarr(linalg.slogdet(factor, assume_a="cholesky", lower=True)[1], tmp_path / "log")
    assert report.bytes_read == pytest.approx(a.nbytes / 4, rel=0.01)
    assert_same(load(tmp_path / "log"), np.linalg.slogdet(a).logabsdet)


def test_a_killed_diagonal_keeps_its_finished_bands(tmp_path):
    a = definite(200)
    factor = store(tmp_path / "u", scipy.linalg.cholesky(a), (20, 20))
    with budget("60kB"):
        diagonal = linalg.inv_diagonal(factor, assume_a="cholesky")
        whole = daskblas.explain(diagonal).flops
        with killed_at(16):
            daskblas.to_zarr(diagonal, tmp_path / "d")
        assert 0 < daskblas.to_zarr(diagonal, tmp_path / "d").flops < 0.8 * whole
    np.testing.assert_allclose(load(tmp_path / "d"), np.linalg.inv(a).diagonal(), rtol=1e-13)


@pytest.mark.parametrize("side", [12, 1000])
def test_a_matrix_that_is_not_positive_definite_is_refused(side):
    a = definite(40)
    a[26, 26] = 1
    with tiles_of(side):
        for x in (
            *linalg.slogdet(a, assume_a="pos"),
            linalg.inv(a, assume_a="pos"),
            linalg.inv_diagonal(a, assume_a="pos"),
        ):
            with pytest.raises(LinAlgError, match="leading minor of order 27 "):
                x.compute()


def test_singular_huge_and_empty_matrices():
    singular = np.diag([2.0, 0.0, -1.0])
    for kind in ("cholesky", "upper triangular"):
        assert dask.compute(*linalg.slogdet(singular, assume_a=kind)) == (0, -np.inf)
        with pytest.raises(LinAlgError, match="singular: entry 1 "):
            linalg.inv_diagonal(singular, assume_a=kind).compute()
    assert float(linalg.slogdet(1e300 * np.eye(5), assume_a="pos")[1]) == pytest.approx(5 * np.log(1e300))
    with pytest.raises(LinAlgError, match="overflows"):
        linalg.inv_diagonal(1e-200 * np.eye(3), assume_a="cholesky").compute()
    with pytest.warns(scipy.linalg.LinAlgWarning, match="singular to working precision"):
        linalg.inv_diagonal(np.diag([1, 1e-20]), assume_a="pos").compute()
    assert linalg.inv_diagonal(np.zeros((0, 0)), assume_a="pos").compute().shape == (0,)
    assert dask.compute(*linalg.slogdet(np.zeros((0, 0)), assume_a="pos")) == (1, 0)


@pytest.mark.parametrize("routine", [linalg.inv, linalg.inv_diagonal, linalg.slogdet])
def test_bad_arguments_are_refused_before_any_work(routine):
    with no_computing():
        with pytest.raises(UsageError, match="assume_a must be"):
            routine(np.eye(2), assume_a="nice")
        with pytest.raises(UsageError, match="True or False"):
            routine(np.eye(2), assume_a="pos", lower="U")
        with pytest.raises(ShapeError, match="must be square"):
            routine(np.ones((2, 3)), assume_a="pos")
