"""Cholesky in blocks, and LU in columns, that stay on the device."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import zarr

import daskblas
from daskblas import linalg
from daskblas.algorithms.cholesky import blocks
from daskblas.algorithms.cholesky.plan import plan_cholesky
from daskblas.core.machine import Machine
from daskblas.engine.tiles import inputs
from daskblas.engine.tiles.plan import StepTimes
from daskblas.kernels import triangles
from daskblas.kernels.backend import HOST
from daskblas.kernels.cpu import blas, lapack
from daskblas.operands import reading
from daskblas.operands.layouts import layout_of
from daskblas.operands.tracing.surface import trace
from tests.helpers import assert_same, budget, load, store, values


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def definite(n, dtype="f8"):
    x = values((n, n), dtype)
    return x @ x.conj().T / n + np.eye(n, dtype=dtype)


@pytest.mark.parametrize(("dtype", "lower"), [("f8", True), ("c16", False), ("f4", False), ("c8", True)])
def test_blocks_give_the_factor(dtype, lower, gpu, tmp_path):
    a = definite(150, dtype)
    half = np.where(np.tri(150, dtype=bool) if lower else np.tri(150, dtype=bool).T, a, np.nan)
    with budget(a.nbytes // 4, 1):
        factor = linalg.cholesky(store(tmp_path / "a", half, (8, 8)), lower)
        plan, report = daskblas.explain(factor), daskblas.to_zarr(factor, tmp_path / "factor")
    assert "in blocks of" in report.algorithm and report.task_memory_bytes <= plan.task_memory_bytes
    for figure in ("flops", "bytes_read", "bytes_written"):
        assert getattr(plan, figure) == pytest.approx(getattr(report, figure), rel=0.05), figure
    assert_same(load(tmp_path / "factor"), scipy.linalg.cholesky(a, lower))


@pytest.mark.parametrize("lower", [True, False])
def test_the_host_can_take_a_block_over(lower, fake_gpu, monkeypatch):
    for module in (blocks, triangles):
        monkeypatch.setattr(module, "current_backend", lambda: HOST)
    with budget("100kB", 1), dask.config.set({"daskblas.device": "gpu"}):
        assert_same(linalg.cholesky(a := definite(120, "c16"), lower), scipy.linalg.cholesky(a, lower))


def test_blocks_name_what_is_wrong(gpu):
    a, b = definite(100), values(100)
    for scale in (1e-200, 1e200):
        assert_same(linalg.solve(a * scale, b * scale, assume_a="pos"), np.linalg.solve(a, b))
    a[70, 70] = -1
    with pytest.raises(linalg.LinAlgError, match="minor of order 71 "):
        linalg.cholesky(a).compute()
    a[3, 50] = np.nan
    with pytest.raises(linalg.LinAlgError, match="NaN or infinity at row 3, column 50"):
        linalg.cholesky(a).compute()


@pytest.mark.parametrize(
    ("share", "most"), [(0.8, 1.1), (0.15, 1.5), pytest.param(0.04, 1.5, marks=pytest.mark.long)]
)
def test_few_bytes_cross_the_bus_and_the_host_only_copies(share, most, fake_gpu, tmp_path):
    """The bound: a triangle comes out, and a triangle or n³/(3·√(2M)) entries go in."""
    n, a = 480, definite(480)
    x, memory = store(tmp_path / "a", a, (12, 12)), int(share * a.nbytes)
    refuse = mock.Mock(side_effect=AssertionError)
    with budget(memory, 1), dask.config.set({"daskblas.device": "gpu"}):
        factor = linalg.cholesky(x, lower=True)
        fake_gpu.counts.clear()
        fake_gpu.peak = 0
        with (
            mock.patch.object(blas, "call", refuse),
            mock.patch.object(lapack, "call", refuse),
            mock.patch.object(triangles, "frobenius", refuse),
            mock.patch.object(inputs, "frobenius", refuse),
        ):
            daskblas.to_zarr(factor, tmp_path / "factor", chunks=(24, 24))
    bound = 8 * (n * n / 2 + max(n * n / 2, n**3 / (3 * (2 * memory / 8) ** 0.5)))
    assert fake_gpu.counts["bytes_in"] + fake_gpu.counts["bytes_out"] <= most * bound
    assert fake_gpu.peak <= 2 * memory
    assert_same(load(tmp_path / "factor"), np.linalg.cholesky(a))


@pytest.mark.parametrize(("n", "count"), [(50_000, 1), (100_000, 1), (200_000, 3)])
def test_a_large_card_is_used(n, count):
    machine = Machine(34 * 10**9, 1, flops_per_second=2e12, device="gpu", gpu_slots=1)
    a = layout_of(
        trace(da.from_zarr(zarr.create_array({}, shape=(n, n), chunks=(2000, 2000), dtype="f8"))), "a"
    )
    assert len(plan_cholesky(a, StepTimes(machine, 8, 2, True)).blocks) - 1 == count


@pytest.mark.parametrize("lower", [True, False])
def test_the_device_evaluates_the_tiles_beside_the_diagonal(lower, fake_gpu, tmp_path, monkeypatch):
    a, w, on_host, evaluate = definite(240).astype("f4"), 2 + np.arange(240) / 240, [], reading._evaluate
    monkeypatch.setattr(reading, "_evaluate", lambda *args: on_host.append(args[2].size) or evaluate(*args))
    x = store(tmp_path / "a", a, (12, 12))
    with budget("400kB", 1), dask.config.set({"daskblas.device": "gpu"}):
        factor = linalg.cholesky(x * w * w[:, None], lower)
        fake_gpu.counts.clear()
        plan, report = daskblas.explain(factor), daskblas.to_zarr(factor, tmp_path / "factor")
    assert_same(load(tmp_path / "factor"), scipy.linalg.cholesky(a * w * w[:, None], lower))
    assert sum(on_host) < 0.1 * a.size and fake_gpu.counts["bytes_in"] < 0.8 * a.nbytes
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert fake_gpu.peak <= 2 * 400_000


@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_a_column_of_lu_stays_on_the_device(dtype, fake_gpu, tmp_path):
    a = values((240, 240), dtype)
    x = store(tmp_path / "a", a, (20, 20))
    with budget(memory := a.nbytes * 2 // 3, 1), dask.config.set({"daskblas.device": "gpu"}):
        packed, pivots = linalg.lu_factor(x)
        fake_gpu.counts.clear()
        fake_gpu.peak = 0
        report = daskblas.to_zarr_many({tmp_path / "lu": packed, tmp_path / "pivots": pivots})
    wanted = scipy.linalg.lu_factor(a)
    assert "tiles of 240 x 2" in report.algorithm and np.array_equal(load(tmp_path / "pivots"), wanted[1])
    assert_same(load(tmp_path / "lu"), wanted[0], terms=2000)
    # It comes back once after its eliminations, and its lower part once more, factored.
    assert fake_gpu.counts["bytes_out"] <= 1.7 * a.nbytes and fake_gpu.peak <= 2 * memory
