import re
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.errors import BudgetError, DtypeError, LinAlgError, ShapeError, UsageError
from daskblas.linalg import pca
from tests.algorithms.pca.reference import assert_fit, computed, exact, planted
from tests.helpers import budget, no_computing, presented, store, with_spectrum

METHODS = "covariance", "tsqr", "krylov"
TALL, WIDE = (400, 70), (70, 400)
shapes = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
methods = pytest.mark.parametrize("method", METHODS)


def chunked(a):
    return da.from_array(a, (32, 32))


@methods
@shapes
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_every_method_with_every_option(method, shape, dtype):
    a = planted(shape, dtype)
    a[:, [0, 40]], a[:, 7] = np.nan, 0.1
    options = {"scale": True, "weights": np.linspace(0.5, 2, shape[1])}
    with budget("4MB", workers=3):
        fit = pca(chunked(a), 5, method=method, maxiter=12, **options)
        assert ("columns" if shape == WIDE else "rows") in daskblas.explain(fit.components).algorithm
        got = assert_fit(fit, a, 5, **options)
    assert not got["components"][:, 7].any()
    assert (got["passes"] > 2) == (method == "krylov")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.data(), st.integers(6, 30), st.integers(3, 30), st.booleans(), st.booleans())
def test_any_operand(data, m, n, center, scale):
    a = planted((m, n), seed=m)
    with tempfile.TemporaryDirectory() as folder, budget("300kB"):
        x = data.draw(presented(a, Path(folder) / "a"))
        assert_fit(pca(x, 2, center=center, scale=scale), a, 2, center=center, scale=scale)


@pytest.mark.long
@shapes
def test_agrees_with_scikit_learn(shape):
    decomposition = pytest.importorskip("sklearn.decomposition")
    a, new = planted(shape), planted(shape, seed=1)[:9]
    theirs, ours = decomposition.PCA(4, svd_solver="full").fit(a), pca(a, 4).persist()
    for name in ("components", "explained_variance", "explained_variance_ratio", "singular_values", "mean"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name + "_"), atol=1e-9)
    np.testing.assert_allclose(ours.transform(new), theirs.transform(new), atol=1e-9)
    np.testing.assert_allclose(ours.scores, theirs.transform(a), atol=1e-9)


@methods
@shapes
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_mean_a_million_times_the_spread(method, shape, dtype):
    a = (planted(shape) + 2e6).astype(dtype)
    assert_fit(pca(chunked(a), 3, method=method, maxiter=12), a, 3)


@methods
@shapes
def test_the_accuracy_counts_the_rounding_of_a_huge_mean(method, shape):
    a = (planted(shape) * 3).astype("i8")
    with pytest.warns(RuntimeWarning, match="rounding allows no better"):
        got = computed(pca(chunked(a + 2**50), 2, method=method, maxiter=12))
    assert abs(got["explained_variance"] / exact(a, 2)["explained_variance"] - 1).max() <= got["accuracy"]


@methods
@shapes
def test_a_large_mean_takes_no_more_passes(method, shape):
    a = planted(shape)
    assert len({int(pca(x, 3, method=method, maxiter=12).passes) for x in (a, a + 2e6)}) == 1


@shapes
@pytest.mark.parametrize("size", [1e-160, 1e-170])
def test_a_variance_that_underflows_is_an_error(shape, size):
    a = planted(shape)
    with pytest.raises(LinAlgError, match="total variance of a underflows"):
        pca(a * size, 2).components.compute()
    a[:, 0] = size
    assert_fit(pca(a, 2, scale=True), a, 2, scale=True)
    a[::2, 0] = -size
    assert_fit(pca(a, 2), a, 2)
    with pytest.raises(LinAlgError, match="variance of a column of a underflows"):
        pca(a, 2, scale=True).components.compute()


@pytest.mark.parametrize("factor", [1e-25, 1e25])
@shapes
def test_single_precision_whose_squares_are_out_of_range(factor, shape):
    a = planted(shape, "f4") * np.float32(factor)
    found = pca(a, 3, method="krylov", maxiter=12).components
    np.testing.assert_allclose(found, exact(a, 3)["components"], atol=1e-4)


@shapes
def test_integers(shape):
    a = (planted(shape) * 10).astype("i1")
    assert_fit(pca(a, 3), a, 3)


@methods
@shapes
@pytest.mark.parametrize("rank", [0, 2])
def test_components_of_no_variance_are_orthonormal_too(method, shape, rank):
    rng = np.random.default_rng(0)
    a = 1.0 * rng.integers(-3, 4, (shape[0], rank)) @ rng.integers(-3, 4, (rank, shape[1]))
    a[:, :2] = np.nan
    got = computed(pca(chunked(a), 5, method=method, maxiter=8))
    v = got["components"][:, 2:]
    np.testing.assert_allclose(v @ v.T, np.eye(5), atol=1e-10)
    np.testing.assert_allclose(got["scores"] @ v, (a - a.mean(0))[:, 2:], atol=1e-9)
    assert np.count_nonzero(got["explained_variance"]) == rank
    assert got["explained_variance_ratio"].sum() == pytest.approx(min(rank, 1))


def test_a_covariance_pass_that_is_not_accurate_enough_is_followed_by_tsqr():
    spectrum = np.r_[np.logspace(0, -7, 5), np.zeros(295)]
    a = with_spectrum((3000, 300), spectrum)
    fit = pca(a, 80, center=False)
    assert "a covariance pass, then if need be TSQR" in daskblas.explain(fit.components).algorithm
    s, passes = da.compute(fit.singular_values, fit.passes)
    np.testing.assert_allclose(s, spectrum[:80], rtol=1e-6)
    assert passes == 2
    with pytest.warns(RuntimeWarning, match="rounding allows no better"):
        assert pca(a, 4, center=False, method="covariance").accuracy.compute() > 1e-6


def test_krylov_goes_on_in_double_precision_where_single_is_not_enough():
    a = planted(TALL, "f4")
    a[:, 3] *= 1e4
    assert_fit(pca(a, 5, method="krylov"), a, 5)


def test_the_accuracy_bounds_the_error_and_a_miss_is_a_warning():
    a = np.random.default_rng(0).standard_normal((400, 150))
    wanted = exact(a, 3)["explained_variance"]
    with pytest.warns(RuntimeWarning, match="raise maxiter"):
        early = computed(pca(a, 3, method="krylov", maxiter=4))
    loose, tight = (computed(pca(a, 3, method="krylov", tol=tol)) for tol in (1e-2, 1e-7))
    assert early["passes"] == 5 < loose["passes"] < tight["passes"]
    for got in (early, loose, tight):
        assert abs(got["explained_variance"] / wanted - 1).max() <= got["accuracy"]


@pytest.mark.parametrize(
    ("shape", "k", "words"),
    [
        ((10**7, 8), 2, "pca: TSQR, on dense bands of rows"),
        ((10**6, 1000), 50, "pca: a covariance pass"),
        ((1000, 10**6), 50, "bands of columns"),
        ((10**5, 30000), 50, "pca: block Krylov"),
    ],
)
def test_the_choice_of_method(tmp_path, shape, k, words):
    zarr.create_array(tmp_path / "a", shape=shape, chunks=(1000, 1000), dtype="f4")
    with budget("500MB"), no_computing():
        plan = daskblas.explain(pca(daskblas.from_zarr(tmp_path / "a"), k).scores)
    assert words in plan.algorithm
    assert plan.task_memory_bytes <= 500e6


def test_components_too_large_for_the_workers(tmp_path):
    a = planted((20, 2000))
    a[:, :300] = np.nan
    with budget("240kB"):
        fit = pca(store(tmp_path / "a", a, (20, 100)), 6)
        got = assert_fit(fit, a, 6)
        np.testing.assert_allclose(fit.persist().transform(a[:3]), got["scores"][:3], atol=1e-9)


@shapes
@pytest.mark.parametrize("rows", [np.s_[37], np.s_[37:], np.s_[32:64]], ids=["one", "tail", "band"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_values_that_are_not_finite(shape, rows, value, word):
    a = planted(shape)
    a[rows, 45] = value
    with budget("1MB", 13), pytest.raises(LinAlgError, match=rf"{word} at row \d+, column 45") as caught:
        pca(chunked(a), 2).components.compute()
    assert not np.isfinite(a[int(re.findall(r"\d+", str(caught.value))[0]), 45])


def test_transform_ignores_the_columns_left_out_and_no_other_nan():
    a, new = planted(TALL), planted(TALL)[:5]
    a[:, 3] = np.nan
    fit = pca(a, 2).persist()
    np.testing.assert_allclose(fit.transform(new), fit.scores[:5])
    assert fit.transform(new[:0]).shape == (0, 2)
    new[4, 9] = np.nan
    with pytest.raises(LinAlgError, match="NaN at row 4, column 9"):
        fit.transform(new).compute()
    with pytest.raises(ShapeError, match="a has 69 columns, but the fit has 70"):
        fit.transform(new[:, 1:])


@pytest.mark.parametrize(
    ("shape", "options", "error", "words"),
    [
        ((9,), {}, ShapeError, "2D"),
        ((1, 4), {"k": 1}, ShapeError, "at least 2 rows"),
        ((9, 4), {"k": 5}, ShapeError, "at most 4 components"),
        ((9, 4), {"k": 0.9}, UsageError, "k must be a positive integer"),
        ((9, 4), {"maxiter": 0}, UsageError, "maxiter"),
        ((9, 4), {"tol": -1}, UsageError, "tol"),
        ((9, 4), {"method": "arpack"}, UsageError, "method"),
        ((9, 4), {"scale": np.ones(4)}, UsageError, "True or False"),
        ((9, 4), {"weights": np.ones(9)}, ShapeError, "4 columns"),
        ((9, 4), {"weights": [1, 1, -1, 1]}, UsageError, r"weights\[2\] is -1"),
        ((9, 4), {"weights": np.ones(4) * 1j}, DtypeError, "real"),
        ((9000, 4000), {}, BudgetError, "a budget of .* works"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(shape, options, error, words):
    with budget("100kB"), no_computing(), pytest.raises(error, match=words):
        pca(da.ones(shape, chunks=1000), **{"k": 2} | options)


def test_what_only_the_values_show():
    a = planted((9, 4))
    with pytest.raises(UsageError, match=r"weights\[0\] is nan"):
        pca(a, 2, weights=da.full(4, np.nan)).components.compute()
    with pytest.raises(LinAlgError, match="overflows"):
        pca(a * 1e200, 2).components.compute()
    a[:, 1:] = np.nan
    with pytest.raises(ShapeError, match="only 1 columns of a are not all NaN"):
        pca(a, 2).components.compute()
