"""Products on the CUDA back end."""

import itertools

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.core.meter import Meter, metering
from daskblas.errors import BudgetError
from tests import standin
from tests.helpers import FLOATS, assert_same, budget, folder, load, presented, store, values

A, B = values((96, 160)), values((160, 64), seed=1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), [(19, 4, 3), (1, 4, 3), (5, 1, 3), (5, 4, 1), (1, 1, 1), (2, 2, 0)])
def test_the_back_end_accumulates_in_place_for_both_orders(gpu, dtype, m, n, k):
    a, b, start = values((m, k), dtype), values((n, k), dtype, 1), values((m, n), dtype, 2)
    for first, second in itertools.product("CF", repeat=2):
        with gpu.resident(c := start.copy()) as sums:
            gpu.gemm(sums, gpu.put(a.copy(first)), gpu.put(b.copy(second)), alpha=2)
        assert_same(c, start + 2 * a @ b.T)
    for order, hermitian in itertools.product("CF", {False, dtype[0] == "c"}):
        with gpu.resident(c := np.ones((m, m), dtype)) as sums:
            gpu.syrk(sums, gpu.put(a.copy(order)), 2, hermitian)
        assert_same(np.tril(c), np.tril(1 + 2 * a @ (a.conj() if hermitian else a).T))


@settings(max_examples=30)
@given(data=st.data())
def test_any_product(gpu, data):
    dtype = data.draw(st.sampled_from([*FLOATS, "?", "i4", "i8", "u8"]))
    m, n, k = (data.draw(st.integers(1, 40)) for _ in range(3))
    stack = data.draw(st.sampled_from([(), (), (3,)]))
    a, b, c = (values(stack + shape, dtype, i) for i, shape in enumerate([(m, k), (k, n), (m, n)]))
    with folder() as path, budget(data.draw(st.sampled_from(["1MB", "10MB"])), data.draw(st.integers(1, 5))):
        x, y = data.draw(presented(a, path / "a")), data.draw(presented(b, path / "b"))
        assert_same(daskblas.matmul(x, y), a @ b)
        if dtype != "?":
            assert_same(daskblas.gemm(x, y, c, alpha=2, beta=3), 2 * a @ b + 3 * c)


@pytest.mark.parametrize("dtype", ["f2", "g", "f8", "c16", "i8"])
def test_symmetric_products_are_exactly_symmetric(gpu, tmp_path, dtype):
    a = values((50, 150), dtype)
    x = da.from_array(a, 16) if dtype == "g" else store(tmp_path / "a", a, (16, 16))
    with budget("120kB"):
        assert dtype == "g" or "syrk" in daskblas.explain(daskblas.gram(x)).algorithm
        c = daskblas.gram(x).compute()
    assert_same(c, a.conj().T @ a)
    assert (c == c.conj().T).all()


def test_blocks_of_unknown_size(gpu):
    x = da.from_array(A, 40)[da.from_array(A[:, 0] > 0, 40)]
    assert_same(daskblas.matmul(x, B).compute(), A[A[:, 0] > 0] @ B)


def test_the_tile_stays_while_panels_stream_through_pinned_memory(fake_gpu, tmp_path):
    x, y = store(tmp_path / "a", A, (16, 16)), store(tmp_path / "b", B, (16, 16))
    with budget("60kB"):
        c = daskblas.matmul(x, y)
        plan, report = daskblas.explain(c), daskblas.to_zarr(c, tmp_path / "c")
    assert_same(load(tmp_path / "c"), A @ B)
    counts = fake_gpu.counts
    assert counts["gemm"] > 2 * plan.tasks and counts["copies"] == 0
    assert counts["bytes_out"] == (A @ B).nbytes
    assert counts["bytes_in"] == counts["bytes_streamed"] == pytest.approx(plan.bytes_read, rel=0.05)
    assert (report.flops, report.retries, fake_gpu.used) == (plan.flops, 0, 0)


def test_work_on_the_device_is_metered(gpu):
    with metering(Meter()) as meter, gpu.resident(np.ones((2, 2))) as c, gpu.working(16):
        gpu.gemm(c, gpu.put(np.eye(2)), gpu.put(np.eye(2)))
    counts = meter.snapshot()
    assert counts["gpu_flops"] == counts["flops"] == 16
    assert counts["seconds_device"] > 0 < counts["seconds_kernel"]


@pytest.mark.parametrize("dtype", ["f8", "c16", "i8"])
@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_tiles_are_planned_from_the_memory_of_the_device(tmp_path, device, dtype):
    a = values((256, 256), dtype)
    x = store(tmp_path / "a", a, (32, 32))
    with standin.installed(2_000_000) as gpu, dask.config.set({"daskblas.device": device}):
        for name, c, wanted in [
            ("c", daskblas.matmul(x, x), a @ a),
            ("gram", daskblas.gram(x), a.conj().T @ a),
        ]:
            assert daskblas.to_zarr(c, tmp_path / name).retries == 0
            assert_same(load(tmp_path / name), wanted, 256)
    assert 50_000 < gpu.peak <= 1_000_000


def test_a_full_gpu(fake_gpu, tmp_path):
    fake_gpu.taken = fake_gpu.memory - 1000
    report = daskblas.to_zarr(daskblas.matmul(A, B), tmp_path / "c")
    assert_same(load(tmp_path / "c"), A @ B)
    assert report.retries > 0
    with dask.config.set({"daskblas.device": "gpu"}), pytest.raises(BudgetError, match="GPU has no room"):
        daskblas.matmul(A, B).compute()
