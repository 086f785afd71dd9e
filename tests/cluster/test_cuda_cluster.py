"""GEMM, TSQR and Jacobi on dask-cuda's workers."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client

import daskblas
from asv_bench.benchmarks.gpu import cuda_cluster
from daskblas.kernels.dispatch import local_gpu
from tests.helpers import assert_same, assert_stable, load, store, values, with_spectrum
from tests.stencil_reference import jacobi_steps

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def workers():
    if isinstance(reason := local_gpu(), str):
        pytest.skip(f"there is no GPU ({reason})")
    pytest.importorskip("dask_cuda")
    with cuda_cluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True, params=["20MB", None])
def _on_workers(workers, request):
    with Client(workers), dask.config.set({"daskblas.device": "gpu", "daskblas.memory": request.param}):
        yield


def test_gemm(tmp_path):
    a = values((2000, 2000))
    x = store(tmp_path / "a", a, (250, 250))
    daskblas.to_zarr_many({tmp_path / "c": daskblas.matmul(x, x), tmp_path / "gram": daskblas.gram(x)})
    assert_same(load(tmp_path / "c"), a @ a, 2000)
    assert_same(load(tmp_path / "gram"), a.T @ a, 2000)


def test_tsqr(tmp_path):
    a = with_spectrum((100_000, 32), np.logspace(0, -15, 32))
    q, r = daskblas.linalg.qr(store(tmp_path / "a", a, (5000, 32)))
    daskblas.to_zarr(q, tmp_path / "q", chunks=(3333, 32))
    assert_stable(a, load(tmp_path / "q"), r.compute())


def test_jacobi(tmp_path):
    u = values((750, 500))
    daskblas.to_zarr(daskblas.jacobi(store(tmp_path / "u", u, (250, 250)), 8), tmp_path / "x")
    np.testing.assert_array_equal(load(tmp_path / "x"), jacobi_steps(u, 8))


def test_cupy_chunks():
    cupy, a = local_gpu().cupy, values((1000, 1000))
    c = daskblas.gram(da.from_array(a, 250).map_blocks(cupy.asarray, meta=cupy.empty((0, 0)))).compute()
    assert isinstance(c, cupy.ndarray)
    assert_same(c.get(), a.T @ a, 1000)
