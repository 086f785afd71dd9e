"""Cholesky, LU and solving with them, against SciPy."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.errors import BudgetError, DtypeError, LinAlgError, ShapeError, UsageError
from tests.helpers import (
    FLOATS,
    assert_same,
    budget,
    folder,
    no_computing,
    presented,
    public_data,
    store,
    values,
    with_spectrum,
)


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def definite(n, dtype="f8", seed=0):
    x = values((n, n + 3), dtype, seed)
    return (x @ x.conj().T + n * np.eye(n)).astype(dtype)


def tiles_of(side, dtype="f8"):
    """A budget under which tiles are about this wide."""
    return budget(max(16 * side**2 * np.dtype(dtype).itemsize, 20_000), workers=3)


def norm(x):
    return np.abs(x).sum(0).max(initial=0)


def backward_error(a, x, b):
    a, x, b = (np.asarray(v, "c16" if np.iscomplexobj(x) else "f8") for v in (a, x, b))
    return norm(a @ x - b) / (norm(a) * norm(x) + norm(b) or 1)


def assert_as_stable(error, lapack, dtype):
    assert error <= 10 * max(lapack, np.finfo(dtype).eps / 2), (error, lapack)


def assert_solves(a, x, b):
    assert (x.shape, x.dtype) == (b.shape, np.result_type(a, b))
    if b.size:
        assert_as_stable(backward_error(a, x, b), backward_error(a, np.linalg.solve(a, b), b), x.dtype)


def assert_lu(a, p, lower, upper):
    assert sorted(p.argmax(0)) == list(range(len(a)))
    assert np.count_nonzero(p) == p.sum() == len(a)
    assert (np.triu(lower) == np.eye(len(a))).all()
    assert not np.tril(upper, -1).any()
    errors = [norm(p @ x @ y - a) / (norm(a) or 1) for p, x, y in ((p, lower, upper), scipy.linalg.lu(a))]
    assert_as_stable(*errors, a.dtype)


def with_junk(a, lower):
    """NaN outside the named triangle."""
    return np.where(np.tri(len(a), dtype=bool) if lower else np.tri(len(a), dtype=bool).T, a, np.nan).astype(
        a.dtype
    )


problems = given(st.data(), st.integers(1, 45), st.sampled_from(FLOATS), st.sampled_from([9, 14, 25, 1000]))
fewer = settings(max_examples=settings().max_examples // 3)


def computed(build, side, dtype):
    """With a budget for tiles of this side or, if that is refused, with what the refusals ask for."""
    memory = max(16 * side**2 * np.dtype(dtype).itemsize, 12_000)
    while True:
        try:
            with budget(memory, workers=3):
                return dask.compute(build())[0]
        except BudgetError as error:
            assert error.needed > memory
            memory = error.needed


def draw_b(data, n, dtype):
    return values(data.draw(st.sampled_from([(n,), (n, 1), (n, 3), (n, 40), (n, 0)])), dtype, 1)


@fewer
@problems
def test_cholesky_of_any_size_chunking_and_budget(data, n, dtype, side):
    a, lower, b = definite(n, dtype), data.draw(st.booleans()), draw_b(data, n, dtype)
    with folder() as path:
        x, y = data.draw(presented(with_junk(a, lower), path / "a")), data.draw(presented(b, path / "b"))

        def build():
            c = linalg.cho_factor(x, lower)
            return c[0], linalg.cho_solve(c, y), linalg.solve(x, y, assume_a="pos", lower=lower)

        c, *solutions = computed(build, side, dtype)
        solutions.append(computed(lambda: linalg.cho_solve((with_junk(c, lower), lower), y), side, dtype))
    assert_same(c, scipy.linalg.cholesky(a, lower))
    for solution in solutions:
        assert_solves(a, solution, b)


@fewer
@problems
def test_lu_of_any_size_chunking_and_budget(data, n, dtype, side):
    a, b, trans = values((n, n), dtype), draw_b(data, n, dtype), data.draw(st.integers(0, 2))
    with folder() as path:
        x, y = data.draw(presented(a, path / "a")), data.draw(presented(b, path / "b"))

        def build():
            factors = linalg.lu_factor(x)
            return (
                linalg.lu(x),
                factors,
                linalg.lu_solve(factors, y, trans),
                linalg.solve(x, y),
                linalg.slogdet(x),
            )

        plu, factors, by_factors, solution, (sign, log) = computed(build, side, dtype)
        from_scipy = computed(lambda: linalg.lu_solve(scipy.linalg.lu_factor(a), y, trans), side, dtype)
    assert_lu(a, *plu)
    assert_solves(a, solution, b)
    for solution in (by_factors, from_scipy, scipy.linalg.lu_solve(factors, b, trans)):
        assert_solves([a, a.T, a.conj().T][trans], solution, b)
    wanted = np.linalg.slogdet(a)
    assert (sign.dtype, log.dtype) == (wanted.sign.dtype, wanted.logabsdet.dtype)
    np.testing.assert_allclose([sign, log], wanted, atol=np.finfo(dtype).eps * n * np.linalg.cond(a))


@fewer
@problems
def test_solve_triangular_with_any_option(data, n, dtype, side):
    lower, unit, trans = data.draw(st.tuples(st.booleans(), st.booleans(), st.sampled_from("NTC")))
    t = (np.tril if lower else np.triu)(values((n, n), dtype)) / np.float32(n) + np.eye(n, dtype=dtype)
    junk, b = with_junk(t, lower), draw_b(data, n, dtype)
    if unit:
        np.fill_diagonal(t, 1), np.fill_diagonal(junk, np.nan)
    with folder() as path:
        x, y = data.draw(presented(junk, path / "a")), data.draw(presented(b, path / "b"))
        solution = computed(
            lambda: linalg.solve_triangular(x, y, lower, trans=trans, unit_diagonal=unit), side, dtype
        )
    assert_solves({"N": t, "T": t.T, "C": t.conj().T}[trans], solution, b)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("kind", ["sym", "her", "hermitian"])
def test_symmetric_and_hermitian_systems_are_read_from_one_triangle(kind, lower, tmp_path):
    x, b = values((37, 37), "c16"), values((37, 2), "c16", 1)
    a = x + (x.T if kind == "sym" else x.conj().T)
    with tiles_of(10, "c16"):
        solution = linalg.solve(store(tmp_path, with_junk(a, lower), (7, 5)), b, assume_a=kind, lower=lower)
    assert_solves(a, solution.compute(), b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_inv(dtype):
    a = values((41, 41), dtype)
    with tiles_of(12, dtype):
        assert_solves(a, linalg.inv(a).compute(), np.eye(41, dtype=dtype))


def test_inputs_that_dask_gets_wrong():
    reversal = np.eye(4)[::-1]
    assert_same(linalg.solve(da.from_array(reversal, 2), np.arange(4.0)).compute(), np.arange(4.0)[::-1])
    tiny = np.block([[1e-20 * np.eye(2), np.eye(2)], [np.eye(2), np.eye(2)]])
    assert_same(linalg.solve(da.from_array(tiny, 2), tiny.sum(1)).compute(), np.ones(4))
    a = definite(7)
    assert_same(linalg.cholesky(da.from_array(np.tril(a), 3), lower=True).compute(), np.linalg.cholesky(a))
    assert_solves(a, linalg.solve(da.from_array(a, 3), da.ones(7, chunks=3)).compute(), np.ones(7))


def hostile(n):
    rng = np.random.default_rng(0)
    a, grades = values((n, n)), np.geomspace(1, 1e-14, n)
    tiny_blocks = a * np.where(np.arange(n)[:, None] // 12 == np.arange(n) // 12, 1e-18, 1)
    return {
        "random": a,
        "graded rows": a * rng.permutation(grades)[:, None],
        "graded both ways": a * grades[::-1, None] * grades,
        "condition 1e15": with_spectrum((n, n), np.geomspace(1, 1e-15, n)),
        "hilbert": scipy.linalg.hilbert(n),
        "reversal": np.eye(n)[::-1],
        "permutation": rng.permutation(np.eye(n)),
        "tiny diagonal blocks": tiny_blocks,
        "zero corner": a * ((np.arange(n) >= n // 2)[:, None] | (np.arange(n) >= n // 2)),
        "sparse": rng.permutation(a * (rng.random((n, n)) < 0.03) + np.eye(n)),
        "hadamard": scipy.linalg.hadamard(64).astype(float),
        "wilkinson": np.where(np.arange(n) == n - 1, 1, np.eye(n) - np.tri(n, k=-1)),
        "huge": a * 1e290,
        "minute": a * 1e-290,
    }


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("name", hostile(2))
@pytest.mark.parametrize(("side", "by_columns", "tasks"), [(12, False, 40), (26, True, 5)])
@pytest.mark.long
def test_pivoting_is_as_stable_as_lapacks(name, side, by_columns, tasks):
    a = hostile(70)[name]
    b = a @ values(len(a))
    with tiles_of(side):
        plan = daskblas.explain(linalg.slogdet(a).sign)
        assert plan.tasks > tasks
        assert (f"tiles of {len(a)} x" in plan.algorithm) == by_columns
        *plu, solution = dask.compute(*linalg.lu(a), linalg.solve(a, b))
    assert_lu(a, *plu)
    assert_solves(a, solution, b)


@fewer
@given(st.integers(0, 10**6), st.sampled_from([0.03, 0.1, 0.5]), st.sampled_from(FLOATS))
def test_lu_of_singular_matrices(seed, density, dtype):
    rng = np.random.default_rng(seed)
    a = ((rng.random((36, 36)) < density) * rng.integers(1, 4, (36, 36))).astype(dtype)
    a[:, rng.choice(36, 4)] = 0
    a[rng.choice(36, 6)] = a[rng.choice(36, 6)]
    plu, determinant = computed(lambda: (linalg.lu(a), linalg.slogdet(a)), 8, dtype)
    assert_lu(a, *plu)
    assert tuple(determinant) == (0, -np.inf)


@pytest.mark.parametrize("name", ["494_bus", "LFAT5", "Ragusa16", "pts5ldd03", "w156", "west0067"])
def test_matrices_from_applications(name):
    a = scipy.io.mmread(public_data("mtx") / f"{name}.mtx").toarray() * 1.0
    b, is_definite = a @ values(len(a)), name in ("494_bus", "LFAT5", "pts5ldd03")
    with budget(16 * a.itemsize * (len(a) // 6) ** 2 + 60 * len(a) + 2000):
        assert daskblas.explain(linalg.slogdet(a).sign).tasks > 10
        assert_lu(a, *dask.compute(*linalg.lu(a)))
        if name != "Ragusa16":  # which is singular
            assert_solves(a, linalg.solve(a, b).compute(), b)
        if is_definite:
            factors = linalg.cholesky(a).compute(), scipy.linalg.cholesky(a)
            assert_as_stable(*(norm(u.T @ u - a) / norm(a) for u in factors), a.dtype)
            assert_solves(a, linalg.solve(a, b, assume_a="pos").compute(), b)


@pytest.mark.parametrize("side", [10, 1000])
class TestNoAnswer:
    def test_the_leading_minor_is_named(self, side):
        a = definite(40)
        a[26, 26] = 1
        with tiles_of(side), pytest.raises(LinAlgError, match="leading minor of order 27 "):
            linalg.cholesky(a).compute()

    @pytest.mark.parametrize("junk", [np.nan, np.inf])
    def test_nan_is_located(self, side, junk):
        a, b = definite(40), values((40, 2))
        bad_a = a.copy()
        bad_a[13, 31] = junk
        with tiles_of(side):
            for x in (linalg.cholesky(bad_a), linalg.lu(bad_a)[0], linalg.solve_triangular(bad_a, b)):
                with pytest.raises(LinAlgError, match="a has NaN or infinity at row 13, column 31"):
                    x.compute()

    def test_a_zero_pivot(self, side):
        a, b = values((40, 40)), values(40)
        a[:, 17] = 0
        with tiles_of(side):
            for x in (
                linalg.solve(a, b),
                linalg.inv(a),
                linalg.solve_triangular(a, b),
                linalg.cho_solve((a, True), b),
            ):
                with pytest.raises(LinAlgError, match="singular: entry 17 "):
                    x.compute()
            with pytest.warns(scipy.linalg.LinAlgWarning, match="pivot 17 "):
                dask.compute(linalg.lu_factor(a))

    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
    def test_only_a_matrix_that_rounding_keeps_from_being_singular_warns(self, side, dtype, scale):
        b, spectrum = values(30, dtype), np.geomspace(1, 1e-3, 30) * scale
        with tiles_of(side, dtype):
            with warnings.catch_warnings(action="error"):
                linalg.solve(with_spectrum((30, 30), spectrum, dtype), b).compute()
            with pytest.warns(scipy.linalg.LinAlgWarning, match="singular to working precision"):
                linalg.solve(with_spectrum((30, 30), spectrum[:-1], dtype), b).compute()

    def test_pivots_that_grow_are_named(self, side):
        a = np.eye(60) - np.tri(60, k=-1)
        a[:, -1] = 1
        with tiles_of(side), pytest.warns(scipy.linalg.LinAlgWarning, match="pivots of a grew"):
            linalg.solve(a, values(60)).compute()

    def test_overflow(self, side):
        with tiles_of(side), pytest.raises(LinAlgError, match="overflows"):
            linalg.solve(1e-200 * values((30, 30)), np.full(30, 1e200)).compute()

    def test_a_pivot_out_of_range(self, side):
        with tiles_of(side), pytest.raises(UsageError, match=r"piv\[1\] is 2"):
            linalg.lu_solve((np.eye(2), [1, 2]), np.ones(2)).compute()


def test_bad_arguments_are_refused_before_any_work():
    a, b = da.ones((6, 6), chunks=3), da.ones(6, chunks=3)
    refused = [
        (ShapeError, "must be square", lambda: linalg.cholesky(a[:5])),
        (ShapeError, "must be square", lambda: linalg.slogdet(a[:5])),
        (ShapeError, "2D", lambda: linalg.lu(b)),
        (ShapeError, "b has 5 rows but a has 6", lambda: linalg.solve(a, b[:5])),
        (ShapeError, "vector or a matrix", lambda: linalg.solve_triangular(a, b[0])),
        (ShapeError, "compute_chunk_sizes", lambda: linalg.inv(a[b > 0])),
        (ShapeError, "piv must have shape", lambda: linalg.lu_solve((a, [0]), b)),
        (DtypeError, "piv must hold integers", lambda: linalg.lu_solve((a, b), b)),
        (DtypeError, "LAPACK", lambda: linalg.solve(a.astype("m8[s]"), b)),
        (UsageError, "assume_a", lambda: linalg.solve(a, b, assume_a="nice")),
        (UsageError, "trans", lambda: linalg.solve_triangular(a, b, trans=3)),
        (UsageError, "True or False", lambda: linalg.cholesky(a, "U")),
        (UsageError, "True or False", lambda: linalg.eigvalsh(a, lower="U")),
        (UsageError, "pair", lambda: linalg.cho_solve(a, b)),
    ]
    with no_computing():
        for kind, words, call in refused:
            with pytest.raises(kind, match=words):
                call()
        with budget(1000), pytest.raises(BudgetError, match="needs"):
            linalg.cholesky(da.ones((600, 600), chunks=300))


def test_empty_and_integer_matrices():
    empty = np.zeros((0, 0))
    assert [x.compute().shape for x in (*linalg.lu(empty), linalg.cholesky(empty), linalg.inv(empty))] == [
        (0, 0)
    ] * 5
    assert linalg.solve(empty, np.zeros(0)).compute().shape == (0,)
    assert tuple(dask.compute(*linalg.slogdet(empty))) == (1, 0)
    assert_same(linalg.solve(np.int8([[100, 100], [100, -100]]), np.int8([100, 0])).compute(), [0.5, 0.5])
