"""A product's tile is written while its last panels are still being summed."""

import threading

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.algorithms.gemm.plan import order_of_steps
from daskblas.errors import StoreError, UnfinishedError
from daskblas.kernels.gemm import GemmKernel
from daskblas.storage.lanes import as_they_come
from daskblas.storage.local import LocalFolder
from tests.helpers import assert_same, budget, load, store, values

A, B = values((1536, 700)), values((700, 640), seed=1)


@pytest.fixture
def product(tmp_path):
    with budget("16MB", workers=1), dask.config.set(scheduler="sync"):
        yield store(tmp_path / "a", A, (256, 256)), store(tmp_path / "b", B, (256, 256))


@given(st.integers(1, 5), st.integers(1, 12), st.booleans())
def test_the_order_of_steps(panels, strips, holds_two):
    steps = order_of_steps(panels, strips, holds_two)
    for strip in range(strips):
        assert [p for p, s in steps if s == strip] == list(range(panels))
    assert [s for p, s in steps if p == panels - 1] == list(range(strips))
    for i, (panel, _) in enumerate(steps):  # taking a panel lets the next one overwrite the one before
        newest = max(p for p, _ in steps[: i + 1])
        assert panel == newest or (holds_two and panel + 1 == newest == panels - 1)


@pytest.mark.parametrize("chunks", [(256, 256), (100, 333), (700, 64)])
def test_objects_are_stored_before_the_last_strip_is_summed(product, tmp_path, monkeypatch, chunks):
    stored, put, accumulate, flops = threading.Event(), LocalFolder._put, GemmKernel.accumulate, []

    def putting(folder, key, *args):
        put(folder, key, *args)
        if key.startswith("c/"):
            stored.set()

    def accumulating(kernel, c, a, *args):
        flops.append(c.size * a.shape[2])
        assert sum(flops) < A.size * B.shape[1] or stored.wait(60)
        accumulate(kernel, c, a, *args)

    monkeypatch.setattr(LocalFolder, "_put", putting)
    monkeypatch.setattr(GemmKernel, "accumulate", accumulating)
    c = daskblas.gemm(*product, np.ones(640), alpha=2, beta=3)
    plan, report = daskblas.explain(c, chunks=chunks), daskblas.to_zarr(c, tmp_path / "c", chunks=chunks)
    assert plan.tasks == 1 and report.task_memory_bytes <= plan.task_memory_bytes
    assert report.bytes_written == pytest.approx(plan.bytes_written, rel=0.01)
    assert_same(load(tmp_path / "c"), 2 * A @ B + 3, terms=700)


def test_a_write_that_fails_behind_the_kernel_fails_the_run(product, tmp_path, monkeypatch):
    put = LocalFolder._put

    def putting(folder, key, *args):
        if key == "c/1/1":
            raise StoreError("no room")
        put(folder, key, *args)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="no room"):
        patch.setattr(LocalFolder, "_put", putting)
        daskblas.to_zarr(daskblas.matmul(*product), tmp_path / "c")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("daskblas-io")]
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path / "c")
    assert daskblas.to_zarr(daskblas.matmul(*product), tmp_path / "c").flops < 2 * A.size * B.shape[1]
    assert_same(load(tmp_path / "c"), A @ B, terms=700)


@given(st.lists(st.integers(0, 6), max_size=8), st.integers(1, 3), st.integers(1, 4))
def test_every_item_that_comes_is_done_once(sizes, early, lanes):
    batches, done = [[(i, j) for j in range(n)] for i, n in enumerate(sizes)], []
    as_they_come(done.append, iter(batches), early, lanes)
    assert sorted(done) == [item for batch in batches for item in batch]


@pytest.mark.parametrize("order", "CF")
def test_blocks_in_memory_are_multiplied_where_they_lie(monkeypatch, order):
    blocks, shares, accumulate = [np.array(x, order=order) for x in (A, B)], [], GemmKernel.accumulate

    def accumulating(kernel, c, a, b, *args):
        shares.append(a.base is not None and a.base.shape == A.shape and b.base.shape == B.shape)
        accumulate(kernel, c, a, b, *args)

    monkeypatch.setattr(GemmKernel, "accumulate", accumulating)
    assert_same(daskblas.matmul(*(da.from_array(x, -1) for x in blocks)), A @ B, terms=700)
    assert shares and all(shares)
