"""Matrices of one wide block: their reflectors are kept, and the work on R takes all cores."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import daskblas
from daskblas import linalg
from daskblas.algorithms.tsqr import from_r as finishes
from daskblas.algorithms.tsqr import sized
from daskblas.errors import LinAlgError
from daskblas.kernels.cpu.threads import blas_threads_at_most
from tests.helpers import assert_same, load, store, values


@pytest.fixture(autouse=True)
def wide_is_small(monkeypatch):
    for module in (sized, finishes):
        monkeypatch.setattr(module, "WIDE", 8)


def assert_orthonormal(q):
    assert_same(q.conj().T @ q, np.eye(q.shape[1], dtype=q.dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(40, 40), (70, 40), (40, 70)])
@pytest.mark.parametrize("rank", [40, 9])
def test_factors_that_are_computed_apart_fit(dtype, shape, rank):
    a = values((shape[0], rank), dtype) @ values((rank, shape[1]), dtype, seed=1)
    q, r = (x.compute() for x in linalg.qr(a))
    assert_orthonormal(q)
    assert_same(q @ r, a)
    u, s, vh = (x.compute() for x in linalg.svd(a))
    assert_orthonormal(u)
    assert_same(u * s @ vh, a)
    assert_same(s, np.linalg.svd(a, compute_uv=False))


@pytest.mark.parametrize("routine", [linalg.qr, linalg.svd])
def test_it_is_read_once(client, tmp_path, routine):
    a = values((512, 512))  # the workers know only the real threshold
    factors = routine(store(tmp_path / "a", a, a.shape))
    plan = daskblas.explain(*factors)
    report = daskblas.to_zarr_many({tmp_path / str(i): x for i, x in enumerate(factors)})
    assert a.nbytes <= report.bytes_read < 1.1 * a.nbytes
    assert plan.flops > 2 * len(a) ** 3
    assert (plan.flops, plan.bytes_read) == pytest.approx((report.flops, report.bytes_read), rel=0.05)
    left, *middle, right = (load(tmp_path / str(i)) for i in range(len(factors)))
    assert_same(left * (middle[0] if middle else 1) @ right, a, terms=2 * len(a))


def test_what_an_svd_cannot_take_is_named():
    a = values((20, 20), "f4")
    with pytest.raises(LinAlgError, match="too large for float32"):
        dask.compute(linalg.svd(np.sign(a) * np.float32(2e38)))
    a[3, 4] = np.nan
    with pytest.raises(LinAlgError, match="NaN at row 3, column 4"):
        dask.compute(linalg.svd(a))


def test_a_task_that_is_alone_keeps_its_threads():
    def threads():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    def other(asking):
        asking.set()
        with blas_threads_at_most(1):
            return threads()

    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(1) as pool:
        before = threads()
        with blas_threads_at_most(2, alone=True):
            waiting = pool.submit(other, asking := threading.Event())
            asking.wait()
            assert threads() == before
        assert waiting.result() == {1}
