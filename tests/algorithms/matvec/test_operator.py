import os
import time
import warnings
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse.linalg as spla
import zarr
from distributed import Client, wait
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas.cluster.events import listening
from daskblas.errors import BudgetError, DtypeError, ShapeError, StoreError, UsageError
from daskblas.linalg import aslinearoperator
from tests.conftest import local_cluster
from tests.helpers import FLOATS, assert_same, budget, folder, no_computing, presented, store, values
from tests.proxy import proxy_to

A = values((128, 96))
X, Y = values(96, seed=1), values(128, seed=2)
TIGHT, AMPLE = "40kB", "10MB"
"""Budgets under which two workers cannot keep A, and can."""


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def impure(shape=A.shape):
    def draw(block):
        return np.random.default_rng().standard_normal(block.shape)

    return da.zeros(shape, chunks=16).map_blocks(draw, meta=np.empty((0, 0)))


@given(
    st.data(),
    st.tuples(st.integers(0, 70), st.integers(0, 70)),
    st.sampled_from([*FLOATS, "i1", "i8", "?", "f2"]),
    st.sampled_from([*FLOATS, "i2"]),
    st.sampled_from([0, 1, 3, 200]),
    st.sampled_from([4, 8, 1000]),
    st.integers(1, 5),
)
def test_products_equal_numpys(data, shape, dtype, x_dtype, k, chunks_in_budget, workers):
    a = values(shape, dtype)
    exact = a.astype(np.result_type("f4", a.dtype if a.dtype.kind in "fc" else "f8"))
    x, y = values((shape[1], k), x_dtype, 1), values((shape[0], k), x_dtype, 2)
    with folder() as path:
        operand = data.draw(presented(a, path / "a"))
        chunk = np.prod(getattr(operand, "chunksize", 1)) * a.itemsize
        with budget(int(12_000 + chunks_in_budget * chunk), workers):
            op = aslinearoperator(operand)
        assert (op.shape, op.dtype) == (shape, exact.dtype)
        assert_same(op.matmat(x), exact @ x)
        assert_same(op.rmatmat(y), exact.conj().T @ y)
        if k:
            assert_same(op @ x[:, 0], exact @ x[:, 0])
            assert_same(op.H @ y[:, :1], exact.conj().T @ y[:, :1])
            assert_same(op.T @ y[:, 0], exact.T @ y[:, 0])


@pytest.mark.parametrize("memory", ["30kB", AMPLE])
@pytest.mark.parametrize("dtype", ["f8", "c16", "i1"])
def test_scipys_solvers_run_on_it(tmp_path, dtype, memory):
    noise = values((80, 80), dtype) // 32 if dtype == "i1" else values((80, 80), dtype)
    a = noise + noise.conj().T + np.diag(np.r_[120, 110, [70] * 78]).astype(dtype)
    dense, b = a.astype(np.result_type(a, "f8")), values(80)
    with budget(memory):
        op = aslinearoperator(store(tmp_path / "a", a, (20, 20)))
        tall = aslinearoperator(daskblas.from_zarr(tmp_path / "a")[:, :30])
    for solver in (spla.cg, spla.gmres):
        x, info = solver(op, b, rtol=1e-11)
        assert info == 0
        np.testing.assert_allclose(x, np.linalg.solve(dense, b), atol=1e-10)
    w = spla.eigsh(op, k=2, v0=b, return_eigenvectors=False)
    np.testing.assert_allclose(np.sort(w), np.linalg.eigvalsh(dense)[-2:])
    u, s, vh = spla.svds(tall, k=2, v0=b[:30])
    np.testing.assert_allclose(np.sort(s), np.linalg.svd(dense[:, :30], compute_uv=False)[1::-1])
    np.testing.assert_allclose(dense[:, :30] @ vh.conj().T, u * s, atol=1e-9)


@pytest.mark.parametrize(("memory", "passes"), [(TIGHT, 3), (AMPLE, 1)])
def test_a_product_reads_the_store_once_or_not_at_all(s3, s3_folder, memory, passes):
    store(s3_folder, A, (32, 16), storage_options=s3.options)
    with proxy_to(s3) as proxy, budget(memory):
        a = daskblas.from_zarr(s3_folder, storage_options=proxy.options)
        proxy.reset()
        with no_computing():
            aslinearoperator(a)
        op = aslinearoperator(a)
        assert proxy.log == []
        assert_same(op @ X, A @ X)
        assert_same(op.H @ Y, A.T @ Y)
        assert_same(op @ A.T[:, :4], A @ A.T[:, :4])
        assert (proxy.bytes_out, len(proxy.log)) == (passes * A.nbytes, passes * 24)


def test_narrow_integers_stay_narrow_if_only_then_they_fit(tmp_path):
    a = values(A.shape, "i1")
    with budget(TIGHT):
        op = aslinearoperator(store(tmp_path / "a", a, (16, 16)))
    op @ X
    (tmp_path / "a").rename(tmp_path / "gone")
    assert_same(op @ X, a @ X)


@pytest.mark.parametrize("memory", [TIGHT, "100kB", AMPLE])
def test_tasks_stay_within_the_budget(tmp_path, memory):
    a, events = store(tmp_path / "a", A, (16, 16)), []
    with budget(memory), listening(None, events.append):
        got = aslinearoperator((a - a.mean(0)) * 2) @ A.T
    assert_same(got, (A - A.mean(0)) * 2 @ A.T)
    assert 0 < max(e["counts"].get("peak_bytes", 0) for e in events) <= dask.utils.parse_bytes(memory)


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("memory", [TIGHT, "100kB", AMPLE])
def test_an_impure_matrix_is_computed_once_and_its_scratch_goes(request, tmp_path, memory, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    with budget(memory), dask.config.set({"daskblas.scratch": str(tmp_path)}):
        op = aslinearoperator(impure())
    first = op @ X
    assert 0.7 < first.std() / np.linalg.norm(X) < 1.3
    np.testing.assert_array_equal(op @ X, first)
    np.testing.assert_allclose(op.rmatvec(Y) @ X, Y @ first)
    assert bool(os.listdir(tmp_path)) == (memory != AMPLE)
    del op
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("memory", [TIGHT, None])
def test_every_kind_of_operand_on_a_cluster(client, tmp_path, memory):
    a = store(tmp_path / "a", A, (16, 16))
    kinds = [
        (A, A),
        (zarr.open_array(tmp_path / "a"), A),
        (a.map_blocks(np.copy).persist(), A),
        (a - a.mean(0), A - A.mean(0)),
        (daskblas.matmul(a, 2 * np.eye(96)).rechunk(16), 2 * A),
    ]
    for operand, dense in kinds:
        with budget(memory):
            op = aslinearoperator(operand)
        assert_same(op @ X, dense @ X)
        assert_same(op.H @ Y, dense.T @ Y)


def test_tiles_stay_where_they_are_and_the_scheduler_keeps_nothing_else(client, shared_cluster, tmp_path):
    def sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    tasks, a = shared_cluster.scheduler.tasks, values((1500, 1500))
    eventually(lambda: not tasks)
    op, events = aslinearoperator(store(tmp_path / "a", a, (250, 250))), []
    op @ a[0]
    eventually(lambda: len(tasks) == 2)
    places, before = client.who_has(), sent()
    assert len({worker for workers in places.values() for worker in workers}) == 2
    with listening(client, events.append):
        for x in a[:10]:
            assert_same(op @ x, a @ x, 1500)
        eventually(lambda: len(tasks) == 2 and sum(event["done"] for event in events) == 20)
    assert not any(event["counts"].get("bytes_read") for event in events)
    assert client.who_has() == places
    assert sent() - before < a.nbytes / 50
    del op
    eventually(lambda: not tasks)


def test_a_new_operator_sees_changed_data_under_an_old_name(client, tmp_path):
    a = store(tmp_path / "a", A, (32, 32)).map_blocks(np.copy)
    remembered, old = a.persist(), aslinearoperator(a)
    wait(remembered)
    old @ X
    zarr.open_array(tmp_path / "a")[...] = 2 * A
    assert_same(aslinearoperator(a) @ X, 2 * A @ X)
    assert_same(old @ X, A @ X)


def test_a_lost_worker_is_made_good_or_noticed(tmp_path):
    a = store(tmp_path / "a", A, (16, 16))
    early = aslinearoperator(a)
    with (
        local_cluster(n_workers=1, processes=False, memory_limit=0) as cluster,
        Client(cluster) as client,
    ):
        with budget(TIGHT):
            unsteady = [aslinearoperator(impure()), aslinearoperator(a * impure((1, 96)))]
        unsteady.append(aslinearoperator(impure()))
        for op in (early, *unsteady):
            op @ X
        [worker] = cluster.workers.values()
        client.sync(worker.close)
        cluster.scale(2)
        assert_same(early @ X, A @ X)
        for op in unsteady:
            with pytest.raises(StoreError, match=r"lost with a worker, and has other values"):
                op @ X
    with pytest.raises(UsageError, match=r"client .* is closed"):
        early @ X


def test_a_worker_that_dies_while_it_loads_is_replaced(tmp_path):
    def die(dask_worker):
        daskblas.algorithms.matvec.tasks.read = lambda *args: os._exit(1)

    with local_cluster(n_workers=1) as cluster, Client(cluster) as client:
        op = aslinearoperator(store(tmp_path / "a", A, (16, 16)))
        client.run(die)
        before = client.nthreads()
        assert_same(op @ X, A @ X)
        assert client.nthreads().keys() != before.keys()


def test_long_vectors_travel_without_a_warning(client, tmp_path):
    a = values((1_400_000, 2))
    op = aslinearoperator(store(tmp_path / "a", a, (200_000, 2)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        assert_same(op.H @ a[:, 0], a.T @ a[:, 0], len(a))


@pytest.mark.parametrize("scheduler", ["sync", "processes"])
def test_dasks_other_schedulers(scheduler):
    with dask.config.set(scheduler=scheduler):
        assert_same(aslinearoperator(da.from_array(A, 40).map_blocks(np.copy)) @ X, A @ X)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_failed_first_product_can_be_tried_again(shared_cluster, tmp_path, on_cluster):
    with Client(shared_cluster) if on_cluster else nullcontext():
        op = aslinearoperator(store(tmp_path / "a", A, (32, 32)))
        (tmp_path / "a").rename(tmp_path / "away")
        with pytest.raises(StoreError):
            op @ X
        (tmp_path / "away").rename(tmp_path / "a")
        assert_same(op @ X, A @ X)


def test_bad_input(tmp_path):
    a = store(tmp_path / "a", A, (64, 96))
    with no_computing():
        with pytest.raises(ShapeError, match="must be 2D"):
            aslinearoperator(X)
        with pytest.raises(ShapeError, match="compute_chunk_sizes"):
            aslinearoperator(a[a[:, 0] > 0])
        with budget("10kB"), pytest.raises(BudgetError, match=r"one chunk of a is 49\.2 kB"):
            aslinearoperator(a)
        op = aslinearoperator(a)
        assert aslinearoperator(op) is op
        with pytest.raises(ValueError, match="imension mismatch"):
            op @ Y
        with pytest.raises(DtypeError, match="MaskedArray"):
            op.matvec(np.ma.masked_less(X, 0))
        with pytest.raises(DtypeError, match="dtype object"):
            op @ X.astype(object)


def test_a_masked_vector_is_refused_by_the_operator_sign_too():
    with pytest.raises(TypeError, match="MaskedArray"):
        daskblas.linalg.aslinearoperator(np.eye(2)) @ np.ma.masked_array([1.0, 2.0], [0, 1])
