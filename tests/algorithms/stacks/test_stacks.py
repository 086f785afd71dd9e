"""Stacks of matrices, against NumPy, SciPy and daskblas's own results for single matrices."""

import gc
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from scipy.linalg import LinAlgWarning

import daskblas
from daskblas import linalg
from daskblas.errors import BudgetError, DtypeError, OutputExistsError, ShapeError, UsageError
from daskblas.linalg._inverse import inv_diagonal
from tests.helpers import FLOATS, assert_same, budget, folder, load, no_computing, presented, store, values


def definite(shape, dtype="f8", seed=0):
    a = values(shape, dtype, seed)
    return a @ a.conj().mT / max(1, shape[-1]) + np.eye(shape[-2], dtype=dtype)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def from_svd(u, s, vh):
    return u * s[..., None, :] @ vh


# What daskblas computes, and NumPy's function for it.
SQUARE = {
    "cholesky": (lambda a, _: linalg.cholesky(a, lower=True), lambda a, _: np.linalg.cholesky(a)),
    "eigvalsh": (lambda a, _: linalg.eigvalsh(a), lambda a, _: np.linalg.eigvalsh(a)),
    "inv": (lambda a, _: linalg.inv(a), lambda a, _: np.linalg.inv(a)),
    "slogdet": (lambda a, _: linalg.slogdet(a), lambda a, _: np.linalg.slogdet(a)),
    "solve": (linalg.solve, np.linalg.solve),
    "cho_solve": (lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b), np.linalg.solve),
    "lu_solve": (lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b), np.linalg.solve),
}
ANY_SHAPE = {
    "qr": (lambda a, _: np.matmul(*dask.compute(*linalg.qr(a))), lambda a, _: a),
    "svd": (lambda a, _: from_svd(*dask.compute(*linalg.svd(a))), lambda a, _: a),
    "svdvals": (lambda a, _: linalg.svdvals(a), lambda a, _: np.linalg.svdvals(a)),
    "pinv": (lambda a, _: linalg.pinv(a), lambda a, _: np.linalg.pinv(a)),
    "lstsq": (lambda a, b: linalg.lstsq(a, b)[0], lambda a, b: np.linalg.pinv(a) @ b),
}


@settings(max_examples=40)
@given(st.data(), st.sampled_from([*SQUARE, *ANY_SHAPE]), st.sampled_from(FLOATS))
def test_any_stack_is_as_in_numpy(data, name, dtype):
    sides = st.sampled_from([3, 1, 2, 5, 0])
    shapes = mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=3, min_side=0, max_side=4)
    (of_a, of_b), m = data.draw(shapes).input_shapes, data.draw(sides)
    n = m if name in SQUARE else data.draw(sides)
    a = definite((*of_a, max(m, n), max(m, n)), dtype)[..., :m, :n]
    b = values(data.draw(st.sampled_from([(*of_b, m, 2), (m, 1), (m,)])), dtype, seed=1)
    ours, numpys = (SQUARE | ANY_SHAPE)[name]
    with folder() as path, budget(data.draw(st.sampled_from([None, "300kB"])), data.draw(st.integers(1, 5))):
        lazy = ours(data.draw(presented(a, path / "a")), data.draw(presented(b, path / "b")))
        for promised, got, wanted in zip(
            *map(listed, (lazy, *dask.compute(lazy), numpys(a, b))), strict=True
        ):
            assert (promised.shape, promised.dtype) == (got.shape, got.dtype)
            assert_same(got, wanted, terms=10**4)


def packed(a):
    return linalg.lu_factor(a) if a.ndim > 2 else scipy.linalg.lu_factor(a)


CALLS = {
    "cholesky": lambda a, b: linalg.cholesky(a + 9 * np.eye(a.shape[-1])),
    "cho_solve": lambda a, b: linalg.cho_solve((a, True), b),
    "eigh": lambda a, b: linalg.eigh(a, lower=False, subset_by_index=[1, 2]),
    "inv_diagonal": lambda a, b: inv_diagonal(a, assume_a="cholesky"),
    "lstsq": lambda a, b: linalg.lstsq(a[..., :3], b),
    "lstsq wide": lambda a, b: linalg.lstsq(a[..., :2, :], b[..., :2, :]),
    "lstsq dependent": lambda a, b: linalg.lstsq(a[..., [0, 1, 0]], b),
    "lu": lambda a, b: linalg.lu(a[..., ::-1]),
    "lu_factor": lambda a, b: linalg.lu_factor(a[..., ::-1]),
    "lu_solve": lambda a, b: linalg.lu_solve(packed(np.roll(a, 1, -1)), b, trans=2),
    "matrix_rank": lambda a, b: linalg.matrix_rank(a, hermitian=True, rtol=0.6),
    "norm": lambda a, b: linalg.norm(a, -2, (-2, -1)),
    "pinv": lambda a, b: linalg.pinv(a[..., [0, 1, 0]], rtol=1e-8, return_rank=True),
    "polar": lambda a, b: linalg.polar(a[..., :3], "left"),
    "qr": lambda a, b: linalg.qr(a[..., :3, :]),
    "r": lambda a, b: linalg.qr(a, mode="r"),
    "slogdet": lambda a, b: linalg.slogdet(a, assume_a="lower triangular"),
    "slogdet pos": lambda a, b: linalg.slogdet(a + 9 * np.eye(a.shape[-1]), assume_a="pos"),
    "solve sym": lambda a, b: linalg.solve(a, b, assume_a="sym", lower=True),
    "solve pos": lambda a, b: linalg.solve(a + 9 * np.eye(a.shape[-1]), b, assume_a="pos"),
    "solve_triangular": lambda a, b: linalg.solve_triangular(a, b, True, trans="C", unit_diagonal=True),
    "svd": lambda a, b: linalg.svd(a[..., :3]),
    "svd wide": lambda a, b: linalg.svd(a[..., :3, :]),
    "svd_compressed": lambda a, b: linalg.svd_compressed(a, 2, seed=0),
    "tsqr": lambda a, b: linalg.tsqr(a[..., :3, :], compute_svd=True),
}


@pytest.mark.filterwarnings("ignore:a has rank")
@pytest.mark.parametrize("name", CALLS)
def test_each_matrix_gets_what_it_would_get_alone(name):
    a, b = values((2, 4, 4), "c16") + 4 * np.eye(4), values((2, 4, 2), "c16", seed=1)
    together, alone = dask.compute(CALLS[name](a, b), CALLS[name](a[1], b[1]))
    assert type(together) is type(alone) or np.isscalar(alone)
    for got, wanted in zip(listed(together), listed(alone), strict=True):
        assert_same(got[1], wanted, terms=10**4)


def test_larger_triangles():
    a, b = definite((3, 1, 30, 30), "c16"), values((2, 30, 2), "c16")
    assert_same(linalg.cho_solve(linalg.cho_factor(a, lower=True), b), np.linalg.solve(a, b), terms=10**4)


def test_many_to_a_task_in_one_pass_and_within_the_budget(tmp_path):
    a = values((40, 50, 5, 3))
    x = store(tmp_path / "a", a, (4, 25, 5, 2))
    with budget("500kB"):
        with no_computing():
            results = linalg.svd(x)
        plan = daskblas.explain(*results)
        report = daskblas.to_zarr_many({tmp_path / str(i): y for i, y in enumerate(results)})
    assert results[0].chunks == (*x.chunks[:2], (5,), (3,))
    assert "svd: a stack" in plan.algorithm
    assert report.tasks == plan.tasks < 60
    assert (
        report.bytes_read
        == pytest.approx(plan.bytes_read, rel=0.01)
        == pytest.approx(a.nbytes * 4 / 3, rel=0.05)
    )
    assert (report.flops, plan.scratch_bytes) == (plan.flops, 0)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= 500_000
    assert_same(from_svd(*(load(tmp_path / str(i)) for i in range(3))), a)


@pytest.mark.parametrize("chunks", [(100, 4, 4), (170, 2, 4)])
def test_a_rerun_does_only_what_is_missing(tmp_path, chunks):
    a = definite((2000, 4, 4))
    x = store(tmp_path / "a", a, (100, 4, 4))
    with budget("200kB"):
        daskblas.to_zarr(linalg.inv(x), tmp_path / "x", chunks=chunks)
        assert daskblas.to_zarr(linalg.inv(x), tmp_path / "x").tasks == 0
        (tmp_path / "x/c/3/0/0").unlink()
        assert 0 < daskblas.to_zarr(linalg.inv(x), tmp_path / "x").bytes_read < 0.4 * a.nbytes
        with pytest.raises(OutputExistsError):
            daskblas.to_zarr(linalg.inv(x, assume_a="pos"), tmp_path / "x")
    assert_same(load(tmp_path / "x"), np.linalg.inv(a))


def test_a_task_frees_its_box_without_the_garbage_collector(tmp_path):
    x = store(tmp_path / "a", definite((20_000, 4, 4)), (1000, 4, 4))
    with budget("1MB", workers=1), dask.config.set(scheduler="sync"):
        log = linalg.slogdet(x).logabsdet
        gc.disable()
        tracemalloc.start()
        try:
            log.compute()
            assert tracemalloc.get_traced_memory()[1] < 0.6 * x.nbytes
        finally:
            tracemalloc.stop()
            gc.enable()


def test_large_matrices_go_one_by_one(tmp_path):
    a, b = definite((2, 1, 70, 70)), values((2, 70, 2))
    x = store(tmp_path / "a", a, (1, 1, 35, 35))
    with budget("200kB"):
        solution, (sign, log) = linalg.solve(x, b), linalg.slogdet(x)
        assert "a stack" not in daskblas.explain(solution).algorithm
        daskblas.to_zarr(solution, tmp_path / "x")
        assert daskblas.to_zarr(linalg.solve(x, b), tmp_path / "x").tasks == 0
    assert_same(load(tmp_path / "x"), np.linalg.solve(a, b))
    assert_same(dask.compute(sign, log), np.linalg.slogdet(a))


def test_one_matrix_is_factored_once_for_a_stack_of_right_hand_sides():
    a, b = definite((1, 60, 60)), values((5, 4, 60, 2))
    x = linalg.solve(a, da.from_array(b, (2, 3, 30, 1)))
    assert daskblas.explain(x).flops < 1.5 * daskblas.explain(linalg.solve(a[0], values((60, 40)))).flops
    assert_same(x, np.linalg.solve(a, b))


def test_on_a_cluster(client, tmp_path):
    a = definite((300, 6, 6))
    w, v = linalg.eigh(da.from_array(a, (40, 6, 6)).map_blocks(np.copy))
    daskblas.to_zarr_many({tmp_path / "w": w, tmp_path / "v": v})
    assert_same(from_svd(load(tmp_path / "v"), load(tmp_path / "w"), load(tmp_path / "v").mT), a)


def test_nan_spoils_only_its_matrix():
    a = definite((3, 4, 4))
    a[1, 2, 2] = np.nan
    for x in (linalg.inv(a), linalg.slogdet(a)[1], linalg.eigh(a)[1], linalg.qr(a)[1], linalg.solve(a, a[0])):
        assert np.isnan(x.compute()).reshape(3, -1).any(1).tolist() == [False, True, False]
    with pytest.raises(linalg.LinAlgError, match=r"a has NaN at row 2, column 2 \(matrix \[1\] of"):
        linalg.svdvals(a).compute()


def test_errors_and_warnings_name_the_matrix():
    a = definite((6, 50, 3, 3))
    a[4, 37] = 1
    x = da.from_array(a, (2, 20, 3, 3))
    with pytest.raises(np.linalg.LinAlgError, match=r"singular.*matrix \[4, 37\]"):
        linalg.inv(x).compute()
    with pytest.raises(np.linalg.LinAlgError, match=r"not positive definite.*matrix \[4, 37\]"):
        linalg.cholesky(x).compute()
    with pytest.warns(LinAlgWarning, match=r"rank 1, not 3.*matrix \[4, 37\]"):
        linalg.pinv(x).compute()
    a[4, 37] = np.diag([1, 1, 1e-20])
    with pytest.warns(LinAlgWarning, match=r"working precision.*matrix \[4, 37\]"):
        linalg.solve(a, np.ones(3)).compute()


def test_bad_input_is_refused_at_the_call():
    a = da.ones((4, 3, 3), chunks=2)
    refusals = {
        "must be square": (ShapeError, lambda: linalg.inv(a[..., :2])),
        "do not broadcast": (ShapeError, lambda: linalg.solve(a, a[:3])),
        "b has 4 rows": (
            ShapeError,
            lambda: linalg.solve(a, a[..., 0]),
        ),  # no stack of vectors, as in NumPy 2
        "unknown chunk sizes": (ShapeError, lambda: linalg.qr(a[a[:, 0, 0] > 0])),
        "mode must be": (UsageError, lambda: linalg.qr(a[:0], mode="raw")),
        "not negative": (UsageError, lambda: linalg.matrix_rank(a, np.array([1, 1, -1, 1]))),
        "LAPACK cannot": (DtypeError, lambda: linalg.svd(a.astype("m8[s]"))),
    }
    for message, (error, call) in refusals.items():
        with no_computing(), pytest.raises(error, match=message):
            call()
    x = da.ones((10**6, 3, 3), chunks=-1).map_blocks(lambda block: block)
    with budget("1MB"), no_computing(), pytest.raises(BudgetError, match="one chunk of a"):
        linalg.inv(x)


@pytest.mark.parametrize("ord", [None, 1, -1, 2, -2, np.inf, -np.inf, "nuc", 3])
def test_norms_of_an_empty_stack(ord):
    for shape in (0, 3, 2), (2, 0, 3, 2):
        for axis in [(-2, -1), (-1, -2)] * (ord != 3) + [-1] * (ord != "nuc"):
            for keepdims in True, False:
                ours = linalg.norm(da.ones(shape, chunks=2), ord, axis, keepdims)
                expected = np.linalg.norm(np.ones(shape), ord, axis, keepdims)
                assert ours.shape == ours.compute().shape == expected.shape
