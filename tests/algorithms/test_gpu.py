"""Factorisations and operators on the CUDA back end, and arrays with CuPy chunks."""

import gc

import dask
import dask.array as da
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.errors import UsageError
from tests import standin
from tests.algorithms.test_square import assert_lu, assert_solves, definite
from tests.helpers import FLOATS, assert_same, assert_stable, budget, load, store, values, with_spectrum

A, B = values((60, 12)), values((12, 20), seed=1)
HARD = with_spectrum((2000, 12), np.logspace(0, -15, 12))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2000, 12), (12, 300), (7, 7), (50, 1)])
def test_qr_and_svd_are_stable(gpu, dtype, shape):
    a = with_spectrum(shape, np.logspace(0, -15, min(shape)), dtype)
    x = da.from_array(a, (300, 100))
    with budget("400kB"):
        q, r = linalg.qr(x)
        assert_stable(a, q.compute(), r.compute())
        u, s, vh = dask.compute(*linalg.svd(x))
    assert_same(u * s @ vh, a)
    assert_same(u.conj().T @ u, np.eye(len(s), dtype=dtype))


def test_least_squares_and_bad_entries(gpu):
    b = values((60,), seed=2)
    assert_same(linalg.lstsq(da.from_array(A, 20), b)[0], np.linalg.lstsq(A, b)[0])
    with pytest.raises(linalg.LinAlgError, match="NaN at row 41, column 0"):
        linalg.svdvals(np.where(np.arange(60)[:, None] == 41, np.nan, A)).compute()


def test_qr_of_blocks_of_unknown_size(gpu):
    keep = (A[:, 0] > 0) & (np.arange(60) >= 20)
    assert_stable(A[keep], *dask.compute(*linalg.qr(da.from_array(A, (20, 12))[da.from_array(keep, 20)])))


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_the_square_factorisations_update_their_tiles_there(fake_gpu, dtype):
    a, b = values((96, 96), dtype), values((96,), dtype, 1)
    spd = a @ a.conj().T + 96 * np.eye(96)
    with budget("150kB"):
        assert_same(linalg.cholesky(da.from_array(spd, 16), lower=True), np.linalg.cholesky(spd))
        assert fake_gpu.counts.pop("gemm")
        assert_same(linalg.solve(da.from_array(spd, 16), b), np.linalg.solve(spd, b))
        assert all(fake_gpu.counts[name] for name in ("gemm", "cholesky", "trsm", "lu"))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("memory", ["40kB", "100MB"])
def test_the_square_factorisations_are_stable(gpu, dtype, memory):
    a, s, b = values((40, 40), dtype), definite(40, dtype), values((40, 3), dtype, 1)
    with budget(memory):
        assert_solves(a, linalg.solve(a, b).compute(), b)
        for lower in (False, True):
            assert_solves(s, linalg.solve(s, b, assume_a="pos", lower=lower).compute(), b)
        a[:, 17], s[26, 26] = 0, 1
        assert_lu(a, *dask.compute(*linalg.lu(a)))
        with pytest.raises(linalg.LinAlgError, match="minor of order 27 "):
            linalg.cholesky(s).compute()


def test_a_tall_matrix_larger_than_the_device(tmp_path):
    a = values((12_000, 12))
    x = store(tmp_path / "a", a, (250, 12))
    with standin.installed(a.nbytes) as gpu:
        q, r = linalg.qr(x)
        report = daskblas.to_zarr_many({tmp_path / "q": q, tmp_path / "r": r})
    assert_stable(a, load(tmp_path / "q"), load(tmp_path / "r"))
    assert gpu.counts["bytes_streamed"] == 2 * a.nbytes and gpu.peak <= a.nbytes / 2
    assert report.retries == 0


@pytest.mark.parametrize("made_for", ["cpu", "gpu"])
def test_factors_that_are_computed_apart_keep_the_arithmetic_they_were_made_for(fake_gpu, tmp_path, made_for):
    x, factors = store(tmp_path / "a", HARD, (250, 12)), {}
    for device in ("cpu", "gpu"):
        with dask.config.set({"daskblas.device": device}):
            factors[device] = linalg.qr(x)
    q, r = factors[made_for]
    daskblas.to_zarr(q, tmp_path / "q")
    assert bool(fake_gpu.counts["qr"]) == (made_for == "gpu")
    assert_stable(HARD, load(tmp_path / "q"), r.compute())
    # Why that matters: the two kinds of factor do not fit each other.
    other = factors["cpu" if made_for == "gpu" else "gpu"][1]
    assert other.name != r.name and not np.array_equal(other.compute(), r.compute())
    with dask.config.set({"daskblas.device": "cpu"}), pytest.raises(UsageError, match="made for GPUs"):
        daskblas.to_zarr(factors["gpu"][0], tmp_path / "refused")


@pytest.mark.parametrize("memory", ["40kB", "10MB"])
@pytest.mark.parametrize("dtype", ["f4", "c16", "i1"])
def test_an_operator(gpu, tmp_path, memory, dtype):
    a = values((300, 200), dtype)
    with budget(memory):
        for x in (store(tmp_path / "a", a, (25, 25)), store(tmp_path / "t", a.T, (25, 25)).T):
            operator = linalg.aslinearoperator(x)
            v, w = values((200,), operator.dtype, 1), values((300, 2), operator.dtype, 2)
            assert_same(operator @ v, a @ v, 300)
            assert_same(operator.H @ w, a.conj().T @ w, 300)


def test_a_kept_matrix_crosses_to_the_device_once_and_leaves_with_its_operator(fake_gpu):
    a, v = values((200, 200)), values((200,))
    operator = linalg.aslinearoperator(a)
    for _ in range(5):
        assert_same(operator @ v, a @ v, 200)
    assert a.nbytes == fake_gpu.used < fake_gpu.counts["bytes_in"] < 1.1 * a.nbytes
    del operator
    gc.collect()
    assert fake_gpu.used == 0


ROUTINES = {
    "matmul": (lambda x: daskblas.matmul(x, B), lambda: A @ B),
    "transposed": (lambda x: daskblas.matmul(x.T, x), lambda: A.T @ A),
    "chained": (lambda x: daskblas.gram(daskblas.matmul(x, B)), lambda: (A @ B).T @ (A @ B)),
    "vdot": (lambda x: daskblas.vdot(x, A), lambda: np.vdot(A, A)),
    "svdvals": (linalg.svdvals, lambda: np.linalg.svd(A, compute_uv=False)),
    "cholesky": (lambda x: linalg.cholesky(daskblas.gram(x)), lambda: np.linalg.cholesky(A.T @ A).T),
    "solve": (lambda x: linalg.solve(daskblas.gram(x), B), lambda: np.linalg.solve(A.T @ A, B)),
    "pinv": (linalg.pinv, lambda: np.linalg.pinv(A)),
}


@pytest.mark.parametrize("memory", ["40kB", None])
@pytest.mark.parametrize("routine", ROUTINES)
def test_cupy_chunks_give_cupy_chunks(gpu, tmp_path, routine, memory):
    function, wanted = ROUTINES[routine]
    with budget(memory), dask.config.set({"daskblas.device": "auto"}):
        result = function(da.from_array(gpu.put(A), (25, 7), asarray=False))
        daskblas.to_zarr(result, tmp_path / "c")
        got = result.compute()
        assert type(function(A).compute()) in (np.ndarray, np.float64)
    assert isinstance(result._meta, gpu.cupy.ndarray) and isinstance(got, gpu.cupy.ndarray)
    assert_same(got.get(), wanted())
    assert_same(load(tmp_path / "c"), wanted())


def test_panels_of_cupy_chunks_never_leave_the_device(fake_gpu):
    x, y = (da.from_array(standin.arrays.asarray(a), 7, asarray=False).persist() for a in (A, B))
    with budget(None, workers=1):
        c = daskblas.matmul(x, y)
    fake_gpu.counts.clear()
    c = c.compute()
    assert fake_gpu.counts["bytes_in"] == fake_gpu.counts["bytes_out"] == c.nbytes
    assert_same(c.get(), A @ B)


def test_other_ways_for_cupy_arrays_to_come_in(gpu):
    x = da.from_array(gpu.put(A), (25, 12), asarray=False)
    unsized = da.Array(x.dask, x.name, ((np.nan,) * 3, (12,)), meta=x._meta)
    for a in (gpu.put(A), x.persist(), unsized):
        assert_same(daskblas.matmul(a, B).compute().get(), A @ B)
        assert_stable(A, *(factor.compute().get() for factor in linalg.qr(a)))
    assert_same(linalg.aslinearoperator(x) @ B[:, 0], A @ B[:, 0])
    with budget("40kB"):
        large = values((200, 200))
        c = daskblas.matmul(da.from_array(gpu.put(large), 20, asarray=False), large[:, :90])
        assert "scratch" in daskblas.explain(c).algorithm
        assert_same(c.compute().get(), large @ large[:, :90], 200)
