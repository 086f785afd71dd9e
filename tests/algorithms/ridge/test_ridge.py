"""Ridge regression, against scikit-learn and against the formulas in exact arithmetic."""

from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning
from sklearn.linear_model import Ridge

import daskblas
from daskblas import linalg
from daskblas.errors import DtypeError, LinAlgError, OutputExistsError, ShapeError, UsageError
from tests.engine.test_resume import killed_at
from tests.helpers import FLOATS, budget, folder, load, no_computing, presented, store, values

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning", "error::RuntimeWarning")
ALPHAS = [0.03, 1.0, 200.0]


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def by_formulas(a, b, alphas, weights=None, intercept=False, solve=np.linalg.solve, number=None):
    """By the normal equations and the hat matrix."""
    number = number or (lambda x: np.asarray(x, np.result_type(x, float)))
    a, y, w = (
        number(a),
        number(b.reshape(len(b), -1)),
        number(np.ones(len(b)) if weights is None else weights),
    )
    design, m, found = np.hstack([a, number(np.ones((len(a), int(intercept))))]), np.count_nonzero(w), []
    n, adjoint = a.shape[1], design.conj().T * w
    for alpha in np.ravel(alphas):
        to_x = solve(adjoint @ design + number(np.diag([float(alpha)] * n + [0.0] * intercept)), adjoint)
        x, trace = to_x @ y, (to_x.T * design).sum().real
        found.append((x[:n], x[n:].sum(0), int(m) * (w @ abs(design @ x - y) ** 2) / (int(m) - trace) ** 2))
    shapes = (*np.shape(alphas), n, *b.shape[1:]), *[(*np.shape(alphas), *b.shape[1:])] * 2
    return [np.reshape(x, shape) for x, shape in zip(zip(*found, strict=True), shapes, strict=True)]


def exactly(*args, **options):
    def solve(a, b):
        both = np.hstack([a, b])
        for i in range(len(a)):
            both[i] /= both[i, i]
            both -= np.outer(both[:, i] * (np.arange(len(a)) != i).astype(object), both[i])
        return both[:, len(a) :]

    number = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    return [x.astype(float) for x in by_formulas(*args, **options, solve=solve, number=number)]


def assert_close(got, wanted, tolerance=1e-10):
    for x, y in zip(got, wanted, strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * max(np.abs(y).max(), 1e-3))


@settings(max_examples=settings().max_examples // 2)
@given(
    st.data(), st.integers(3, 50), st.integers(1, 25), st.sampled_from(FLOATS), st.booleans(), st.booleans()
)
def test_any_shape_chunking_and_option(data, m, n, dtype, is_weighted, intercept):
    a, b = values((m, n), dtype) + 1, values((m, *data.draw(st.sampled_from([(), (1,), (3,)]))), dtype, 1)
    alphas = data.draw(st.sampled_from([ALPHAS, [2], 0.5]))
    w = np.arange(m) % 4 * 0.7 if is_weighted else None
    with folder() as path, budget(data.draw(st.sampled_from(["200kB", "10MB"]))):
        x, y = data.draw(presented(a, path / "a")), data.draw(presented(b, path / "b"))
        weights = data.draw(presented(w, path / "w")) if is_weighted else None
        results = linalg.ridge(x, y, alphas, weights=weights, intercept=intercept)
        [fit] = dask.compute(results)
    assert [(x.shape, x.dtype) for x in results] == [(np.shape(x), x.dtype) for x in fit]
    assert [x.dtype for x in fit] == [a.dtype, a.dtype, a.real.dtype]
    assert_close(fit, by_formulas(a, b, alphas, w, intercept), max(1e-8, 2 * np.finfo(dtype).eps))


@pytest.mark.parametrize("shape", [(300, 20), (20, 300)])
@pytest.mark.parametrize("intercept", [False, True])
def test_against_scikit_learn(shape, intercept):
    a, b, w = values(shape) + 3, values((shape[0], 2), seed=1) + 10, values(shape[0], seed=2) ** 2
    coef, constant, _ = dask.compute(
        *linalg.ridge(da.from_array(a, 50), b, ALPHAS, weights=w, intercept=intercept)
    )
    for i, alpha in enumerate(ALPHAS):
        model = Ridge(alpha, fit_intercept=intercept, solver="svd").fit(a, b, sample_weight=w)
        assert_close([coef[i].T, constant[i]], [model.coef_, model.intercept_ + np.zeros(2)])


@pytest.mark.parametrize("shape", [(24, 4), (5, 8)])
@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"), [("f8", 1e6, 1e-8), ("f4", 1e6, 2e-7), ("i8", 10**9, 1e-5)]
)
def test_large_means_do_not_ruin_the_intercept(shape, dtype, mean, tolerance):
    a, b = ((3 * values(x, seed=i) + mean).astype(dtype) for i, x in enumerate([shape, shape[0]]))
    options = {"weights": np.arange(1.0, len(a) + 1), "intercept": True}
    assert_close(
        dask.compute(*linalg.ridge(a, b, ALPHAS, **options)), exactly(a, b, ALPHAS, **options), tolerance
    )


def test_large_means_in_many_rows():
    a, b = values((60_000, 20)) + 1e6, values(60_000, seed=1)
    b += (a - 1e6) @ np.arange(20.0)
    fit = linalg.ridge(da.from_array(a, (10_000, 20)), b, ALPHAS, intercept=True)
    coef, _, gcv = by_formulas(a - 1e6, b, ALPHAS, intercept=True)
    assert_close(dask.compute(fit.coef, fit.gcv), [coef, gcv], 1e-8)


@pytest.mark.parametrize("intercept", [False, True])
def test_columns_in_very_different_units_keep_their_digits(intercept):
    units = np.array([1, 1e18, 1e-6, 1e9])
    a, b, alphas = values((20, 4)) * units, values(20, seed=1), [0, 1e-12, 1, 1e19]
    fit = dask.compute(*linalg.ridge(a, b, alphas, intercept=intercept))
    for got, wanted in zip(fit, exactly(a, b, alphas, intercept=intercept), strict=True):
        scale = units if got.ndim == 2 else 1
        np.testing.assert_allclose(got * scale, wanted * scale, rtol=1e-11, atol=1e-13)


def test_the_score_of_a_fit_that_nearly_interpolates():
    a, b, alphas = values((5, 8)), values(5, seed=1), [1e-14, 1e-8]
    for intercept in (False, True):
        fit = dask.compute(*linalg.ridge(a, b, [0, *alphas], intercept=intercept))
        assert_close([x[1:] for x in fit], exactly(a, b, alphas, intercept=intercept))
        assert fit[2][0] == np.inf
        np.testing.assert_allclose(a @ fit[0][0] + fit[1][0], b)


@pytest.mark.parametrize("unit", [1, 1e9])
def test_constant_and_repeated_columns(unit):
    a, b = values((30, 5)) + 1e5, values(30, seed=1)
    a[:, 1], a[:, 3], a[:, 4] = 123456.789, a[:, 2], a[:, 4] * unit
    fit = dask.compute(*linalg.ridge(a, b, [1e-3, 1], intercept=True))
    assert_close(fit, exactly(a, b, [1e-3, 1], intercept=True), 1e-8)
    assert not fit[0][:, 1].any()
    with pytest.warns(LinAlgWarning, match="rank 3, not 5, .* penalty 0 "):
        fit = dask.compute(*linalg.ridge(a, b, 0, intercept=True))
    assert_close(fit, exactly(a, b, 1e-40, intercept=True), 1e-8)


def test_rows_of_weight_zero_are_as_if_left_out_and_one_row_is_enough():
    a, b, kept = values((40, 3)), values(40, seed=1), np.arange(40) % 3 > 0
    wanted = dask.compute(*linalg.ridge(a[kept], b[kept], ALPHAS, intercept=True))
    assert_close(dask.compute(*linalg.ridge(a, b, ALPHAS, weights=kept, intercept=True)), wanted)
    mask = da.from_array(kept, 10)
    x, y = da.from_array(a, (10, 3))[mask], da.from_array(b, 10)[mask]
    for weights in (None, da.ones(40, chunks=10)[mask]):
        assert_close(dask.compute(*linalg.ridge(x, y, ALPHAS, weights=weights, intercept=True)), wanted)
    for n in (1, 3):
        coef, constant, gcv = dask.compute(*linalg.ridge(a[:1, :n], b[:1], 1, intercept=True))
        assert (coef.tolist(), constant, gcv) == ([0] * n, pytest.approx(b[0]), np.inf)


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "is_weighted", "intercept"),
    [
        ((60, 4), (300,), "c16", True, True),
        pytest.param((60, 4), (300,), "f4", False, False, marks=pytest.mark.long),
        pytest.param((6, 40), (2000,), "f8", False, True, marks=pytest.mark.long),
        pytest.param((70, 50), (), "f8", True, True, marks=pytest.mark.long),
        pytest.param((50, 70), (2,), "f8", True, True, marks=pytest.mark.long),
    ],
)
def test_a_small_factor_too_large_for_a_task(shape, k, dtype, is_weighted, intercept):
    a, b = values(shape, dtype) + 2, values((shape[0], *k), dtype, 1)
    w = np.arange(len(a)) % 4 * 0.7 if is_weighted else None
    with budget("250kB"):
        fit = linalg.ridge(a, b, ALPHAS, weights=w, intercept=intercept)
        assert "gemm" in daskblas.explain(*fit).algorithm
        fit = dask.compute(*fit)
    assert [x.dtype for x in fit] == [a.dtype, a.dtype, a.real.dtype]
    assert_close(fit, by_formulas(a, b, ALPHAS, w, intercept), max(1e-8, 2 * np.finfo(dtype).eps))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_twenty_penalties_take_one_pass(is_weighted, tmp_path):
    a, b, w, alphas = (
        values((8000, 32)),
        values(8000, seed=1),
        1 + values(8000) ** 2,
        np.geomspace(1e-3, 1e3, 20),
    )
    x, y = store(tmp_path / "a", a, (500, 32)), store(tmp_path / "b", b, (500,))
    weights = store(tmp_path / "w", w, (500,)) if is_weighted else None
    with budget("2MB"):
        fit = linalg.ridge(x, y, alphas, weights=weights, intercept=True)
        plan, report = (
            daskblas.explain(*fit),
            daskblas.to_zarr_many({tmp_path / k: v for k, v in fit._asdict().items()}),
        )
    assert a.nbytes < report.bytes_read < 1.3 * a.nbytes
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes
    assert "scratch" not in plan.algorithm
    assert_close(
        [load(tmp_path / k) for k in fit._fields], by_formulas(a, b, alphas, w if is_weighted else None, True)
    )


@pytest.mark.parametrize("shape", [(4000, 8), (8, 4000)])
def test_a_killed_run_resumes_and_other_penalties_are_another_run(shape, tmp_path):
    a, b, out = values(shape), values(shape[0], seed=1), tmp_path / "coef"
    x = store(tmp_path / "a", a, tuple(min(n, 250) for n in shape))

    def run(alphas=ALPHAS):
        return daskblas.to_zarr(linalg.ridge(x, b, alphas, weights=b * b, intercept=True).coef, out)

    with budget("150kB"):
        whole = daskblas.explain(linalg.ridge(x, b, ALPHAS, weights=b * b, intercept=True).coef)
        with killed_at(12):
            run()
        assert run().flops < whole.flops
        assert run().tasks == 0
        with pytest.raises(OutputExistsError):
            run([1, 2, 3])
    assert_close([load(out)], [[Ridge(x).fit(a, b, b * b).coef_ for x in ALPHAS]], 1e-8)


def test_bad_arguments_are_refused_before_any_work():
    a, b = da.ones((6, 2), chunks=3), da.ones(6, chunks=3)
    refused = [
        (ShapeError, "2D", lambda: linalg.ridge(b, b, 1)),
        (ShapeError, "b has 5 rows but a has 6", lambda: linalg.ridge(a, b[:5], 1)),
        (ShapeError, "vector or a matrix", lambda: linalg.ridge(a, a[None], 1)),
        (ShapeError, "nothing to fit", lambda: linalg.ridge(a[:0], b[:0], 1)),
        (ShapeError, "unknown number of columns", lambda: linalg.ridge(a[:, a[0] > 0], b, 1)),
        (ShapeError, "weights has 5 rows", lambda: linalg.ridge(a, b, 1, weights=b[:5])),
        (ShapeError, "weights must be a vector", lambda: linalg.ridge(a, b, 1, weights=a)),
        (DtypeError, "weights must be real", lambda: linalg.ridge(a, b, 1, weights=b * 1j)),
        (UsageError, "not negative, but 1 of", lambda: linalg.ridge(a, b, 1, weights=np.arange(-1, 5))),
        (UsageError, "all zero", lambda: linalg.ridge(a, b, 1, weights=[0] * 6)),
        (UsageError, "True or False", lambda: linalg.ridge(a, b, 1, intercept="no")),
        *(
            (UsageError, "alphas must", lambda x=x: linalg.ridge(a, b, x))
            for x in ([], [[1]], [1, [2]], "1", None, 1j)
        ),
        *((UsageError, f"one is {x}", lambda x=x: linalg.ridge(a, b, [1, x])) for x in (-1, np.nan, np.inf)),
    ]
    with no_computing():
        for kind, words, call in refused:
            with pytest.raises(kind, match=words):
                call()


@pytest.mark.parametrize("shape", [(9, 3), (3, 9)])
def test_bad_values_are_named_when_a_result_is_computed(shape):
    a, b = values(shape), values(shape[0])
    with pytest.raises(UsageError, match="weights must be finite and not negative, but 2 of"):
        linalg.ridge(a, b, 1, weights=da.from_array(np.r_[np.nan, -1, np.ones(len(a) - 2)])).coef.compute()
    a[2, 1] = np.nan
    with pytest.raises(LinAlgError, match="a has NaN at row 2, column 1"):
        linalg.ridge(a, b, 1, weights=b * b).gcv.compute()
    b[1] = np.inf
    with pytest.raises(LinAlgError, match="b has infinity at row 1"):
        linalg.ridge(values(shape), b, 1).gcv.compute()


@pytest.mark.parametrize("shape", [(120, 12), (12, 120)])
@pytest.mark.parametrize("form", ["scipy", "chunks", "csr group", "csc group"])
def test_a_sparse_matrix(shape, form, tmp_path):
    a, b = values(shape) * (values(shape, seed=2) > 1), values(shape[0], seed=1)
    x = scipy.sparse.csr_array(a).asformat("csc" if form == "csc group" else "csr")
    if form == "chunks":
        x = da.from_array(a, 40).map_blocks(scipy.sparse.csr_array, meta=x[:0, :0])
    elif form != "scipy":
        group = zarr.create_group(
            tmp_path, attributes={"encoding-type": f"{x.format}_matrix", "shape": shape}
        )
        for name in ("data", "indices", "indptr"):
            group.create_array(name, data=getattr(x, name), chunks=(64,))
        x = daskblas.open_matrix(tmp_path)
    fit = linalg.ridge(x, b, ALPHAS, weights=b * b, intercept=True)
    assert_close(dask.compute(*fit), by_formulas(a, b, ALPHAS, b * b, True))


def test_columns_that_are_standardised_lazily(tmp_path):
    a, b = values((200, 6)) * np.geomspace(1e-5, 1e5, 6), values(200, seed=1)
    x = store(tmp_path, a, (50, 6))
    fit = linalg.ridge(x / x.std(0), b, ALPHAS, intercept=True)
    assert_close(dask.compute(*fit), by_formulas(a / a.std(0), b, ALPHAS, intercept=True))


@pytest.mark.parametrize("weights", [None, np.arange(5.0)])
@pytest.mark.parametrize("constant", [1e14, 1e100])
def test_a_large_constant_column_of_a_wide_matrix(constant, weights):
    a, b = values((5, 8)), values(5, seed=1)
    a[:, 1] = 0
    wanted = by_formulas(a, b, ALPHAS, weights, True)
    a[:, 1] = constant
    if weights is not None:
        a[0] = 1e30
    fit = dask.compute(*linalg.ridge(a, b, ALPHAS, weights=weights, intercept=True))
    assert_close(fit, wanted)
    assert not fit[0][:, 1].any()


@pytest.mark.parametrize("intercept", [False, True])
def test_the_score_of_a_penalty_whose_square_underflows(intercept):
    a, b = values((5, 8)), values(5, seed=1)
    gcv = linalg.ridge(a, b, [1e-30, 1e-160, 1e-200, 1e-320], intercept=intercept).gcv.compute()
    np.testing.assert_allclose(gcv, [gcv[0]] * 3 + [np.inf], rtol=1e-12)
