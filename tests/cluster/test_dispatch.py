"""`daskblas.device`, and clusters whose workers differ."""

import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, SchedulerPlugin, Worker

import daskblas
from daskblas import linalg
from daskblas.cluster.machine import current_machine
from daskblas.cluster.plugins import tagging, workers
from daskblas.core.cost import task_gains_on_gpu
from daskblas.core.summary import Cost
from daskblas.errors import BudgetError, UsageError
from daskblas.kernels import dispatch
from tests import standin
from tests.algorithms.test_square import assert_lu
from tests.conftest import local_cluster
from tests.helpers import assert_same, assert_stable, budget, load, store, values, with_spectrum
from tests.stencil_reference import forced, jacobi_steps

A = values((96, 96))
GPU_BYTES = 100_000_000


def device(name):
    return dask.config.set({"daskblas.device": name})


@pytest.fixture(autouse=True)
def _auto():
    with device("auto"):
        yield


@pytest.fixture
def x(tmp_path):
    return store(tmp_path / "a", A, (16, 16))


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    dispatch._opened.cache_clear()
    yield
    dispatch._opened.cache_clear()


def test_importing_daskblas_imports_neither_cupy_nor_numba():
    """`dask.array` and zarr themselves import CuPy where that is installed."""
    program = """
import sys, dask.array, distributed, zarr
class Spy:
    def find_spec(name, *_): assert name.split(".")[0] not in ("cupy", "cupyx", "numba"), name
sys.meta_path.insert(0, Spy)
import daskblas, daskblas.linalg
with dask.config.set({"daskblas.device": "cpu"}):
    daskblas.matmul([1.0], [2.0]).compute()
"""
    subprocess.run([sys.executable, "-c", program], timeout=120, check=True)


def test_the_setting_is_checked_at_once(no_cupy):
    with device("cuda"), pytest.raises(UsageError, match="must be 'auto', 'cpu' or 'gpu', not 'cuda'"):
        daskblas.matmul(A, A)
    with device("gpu"), pytest.raises(UsageError, match=r"this process has none .*extra cuda12"):
        daskblas.matmul(A, A)
    with device("auto"):
        assert_same(daskblas.matmul(A, A), A @ A)


def test_cpu_leaves_the_gpu_alone_and_names_tell_the_devices_apart(fake_gpu):
    names = set()
    for name in ("cpu", "auto", "gpu"):
        with device(name):
            c = daskblas.matmul(A, A)
        assert_same(c, A @ A)
        assert bool(fake_gpu.counts.pop("gemm", 0)) == (name != "cpu")
        names.add(c.name)
    assert len(names) == 3


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_gpu_that_does_not_work_is_not_used(fake_gpu, monkeypatch, fault):
    def gemm(*args, **kwargs):
        if fault == "missing":
            raise ImportError("libcublas.so.12: cannot open shared object file")

    monkeypatch.setattr(sys.modules["cupy.cublas"], "gemm", gemm)
    dispatch._opened.cache_clear()
    with pytest.warns(RuntimeWarning, match="cannot use the GPU .*(libcublas|came out wrong)"):
        assert_same(daskblas.matmul(A, A), A @ A)
    with device("gpu"), pytest.raises(UsageError, match=r"libcublas|came out wrong"):
        daskblas.matmul(A, A)


def test_auto_uses_the_gpu_only_where_it_gains():
    a = values((800, 800))
    with standin.installed(always_gains=False) as gpu:
        assert_same(daskblas.matmul(A, A), A @ A)
        assert_same(daskblas.matmul(a, a[0]), a @ a[0], 800)
        assert_same(linalg.svdvals(A), np.linalg.svd(A, compute_uv=False))
        assert_lu(A, *dask.compute(*linalg.lu(A)))
        assert not gpu.counts
        assert_same(daskblas.matmul(a, a), a @ a, 800)
        assert gpu.counts.pop("gemm")
        on_device = da.from_array(standin.arrays.asarray(A), asarray=False)
        assert_same(daskblas.matmul(on_device, A).compute().get(), A @ A)
        assert gpu.counts["gemm"]


@pytest.mark.parametrize(
    ("cost", "memory", "gains"),
    [
        pytest.param(Cost(2 * 10**9, bytes_read=8 * 10**9), 10**8, False, id="matrix times vector"),
        pytest.param(Cost(2 * 10**9), 8 * 10**9, True, id="kept matrix times vector"),
        pytest.param(Cost(2 * 10**8, bytes_read=160_000), 8 * 10**8, False, id="outer product"),
        pytest.param(Cost(), 10**5, False, id="small, of unknown work"),
        pytest.param(Cost(), 10**9, True, id="large, of unknown work"),
    ],
)
def test_what_the_model_says_of_a_task(cost, memory, gains):
    assert task_gains_on_gpu(cost, memory, 1) == gains


@pytest.mark.parametrize(
    ("name", "shape", "on_gpu"),
    [
        ("auto", (96, 96), False),
        ("auto", (50_000, 4), False),
        ("auto", (4000, 128), True),
        ("gpu", (9, 9), True),
    ],
)
def test_tasks_that_must_round_alike_decide_together(name, shape, on_gpu):
    a = values(shape)
    with standin.installed(always_gains=False) as gpu, device(name):
        q, r = linalg.qr(da.from_array(a, (2000, -1)))
        for factor in (q, r):
            factor.compute()
            assert bool(gpu.counts.pop("qr", 0)) == on_gpu


def test_cupy_shares_the_pool_of_rmm(fake_gpu):
    for pool in (0, fake_gpu.memory - 1000):
        with standin.rmm(pool), device("gpu"):
            dispatch._opened.cache_clear()
            assert_same(daskblas.matmul(A, A), A @ A)
        assert (fake_gpu.allocator is not None) == bool(pool)


@pytest.mark.parametrize("status", [None, "CUBLAS_STATUS_NOT_INITIALIZED", "CUSOLVER_STATUS_INTERNAL_ERROR"])
def test_no_room_to_pin_or_for_a_handle_counts_as_a_full_gpu(x, tmp_path, monkeypatch, status):
    with standin.installed() as gpu:
        if status:
            monkeypatch.setattr(
                sys.modules["cupy.cublas"], "gemm", mock.Mock(side_effect=RuntimeError(status))
            )
        gpu.can_pin = bool(status)
        assert daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c").retries
        assert_same(load(tmp_path / "c"), A @ A)
        with device("gpu"), pytest.raises(BudgetError, match="GPU has no room"):
            daskblas.matmul(x, x).compute()


def test_other_failures_of_a_gpu_are_raised(fake_gpu, monkeypatch):
    failure = RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")
    monkeypatch.setattr(sys.modules["cupy.cublas"], "gemm", mock.Mock(side_effect=failure))
    with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
        daskblas.matmul(A, A).compute()


def test_a_gpu_that_was_full_when_first_tried_is_used_later(fake_gpu):
    dispatch._opened.cache_clear()
    fake_gpu.taken = fake_gpu.memory
    with pytest.warns(RuntimeWarning, match="cannot use the GPU .*Out of memory"):
        assert_same(daskblas.matmul(A, A), A @ A)
    fake_gpu.taken = 0
    with device("gpu"):
        assert_same(daskblas.matmul(A, A), A @ A)


def test_work_that_no_tiling_fits_on_the_gpu(tmp_path):
    a = values((200, 200))
    x = store(tmp_path / "a", a, a.shape)
    with standin.installed(a.nbytes) as gpu:
        assert_same(daskblas.matmul(x, x), a @ a, 200)
        assert_stable(a, *dask.compute(*linalg.qr(x)))
        assert not gpu.counts
        with device("gpu"), pytest.raises(BudgetError):
            daskblas.matmul(x, x)


class Spy(SchedulerPlugin):
    """Notes where each task is sent, and what it asks for."""

    name = "spy"

    def __init__(self, scheduler):
        self.scheduler, self.seen = scheduler, []

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "processing":
            task = self.scheduler.tasks[key]
            self.seen.append((task.processing_on.address, dict(task.resource_restrictions or {})))


@contextmanager
def spying(cluster):
    cluster.scheduler.add_plugin(spy := Spy(cluster.scheduler))
    try:
        yield spy.seen
    finally:
        cluster.scheduler.remove_plugin("spy")


def _uses():
    gpu = standin.device.gpu
    assert not gpu.faults
    counts = gpu.counts.copy()
    gpu.counts.clear()
    return counts


class TestMixedCluster:
    """Two processes, of which one has a GPU."""

    @pytest.fixture(scope="class")
    @classmethod
    def processes(cls):
        with local_cluster(env={"CUDA_VISIBLE_DEVICES": ""}) as cluster, Client(cluster) as client:
            with_gpu = min(cluster.scheduler.workers)
            client.run(standin.install, GPU_BYTES, workers=[with_gpu])
            current_machine("auto")
            yield cluster, client, with_gpu

    @pytest.fixture
    def mixed(self, processes):
        cluster, client, with_gpu = processes

        def uses():
            return client.run(_uses, workers=[with_gpu])[with_gpu]

        uses()
        with spying(cluster) as seen:
            yield with_gpu, seen, uses

    def test_under_auto_each_task_uses_what_its_worker_has(self, processes, mixed, x, tmp_path):
        (cluster, client, _), (with_gpu, seen, uses) = processes, mixed
        for scale, worker in enumerate(cluster.scheduler.workers, 1):
            c, s = daskblas.matmul(scale * x, x), linalg.svdvals(scale * x)
            c, s = client.gather(client.compute([c, s], workers=[worker]))
            assert_same(c, scale * A @ A)
            assert_same(s, scale * np.linalg.svd(A, compute_uv=False))
            counts = uses()
            assert bool(counts["gemm"]) == bool(counts["qr"]) == (worker == with_gpu)
        with budget("60kB"):
            daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c")
        assert_same(load(tmp_path / "c"), A @ A)
        assert not any("DASKBLAS_GPU_MEMORY" in asked for _, asked in seen)

    def test_there_are_enough_tiles_to_share_by_speed(self, mixed, tmp_path):
        zarr.create_array(tmp_path / "a", shape=(1024, 1024), chunks=(128, 128), dtype="f8")
        a = daskblas.from_zarr(tmp_path / "a")
        with device("cpu"):
            alike = daskblas.explain(daskblas.matmul(a, a)).tasks
        assert daskblas.explain(daskblas.matmul(a, a)).tasks >= 3 * alike

    def test_under_gpu_tasks_are_sized_for_the_device_and_go_there(self, mixed, x, tmp_path):
        with_gpu, seen, uses = mixed
        with device("gpu"):
            assert current_machine().memory == GPU_BYTES // 4 and current_machine().slots == 1
            with budget("60kB"):
                assert_same(daskblas.matmul(x, x).persist().blocks[0, 0], (A @ A)[:16, :16])
                daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c")
        assert_same(load(tmp_path / "c"), A @ A)
        tagged = [(worker, asked) for worker, asked in seen if asked]
        assert tagged and uses()["gemm"]
        assert all(
            w == with_gpu and asked["DASKBLAS_GPU_MEMORY"] == 2 * asked["DASKBLAS_MEMORY"]
            for w, asked in tagged
        )

    @pytest.mark.parametrize("name", ["auto", "gpu"])
    def test_both_passes_of_a_qr_have_one_arithmetic(self, mixed, tmp_path, name):
        """The output's chunks cut across the leaves, so that different arithmetic could not be reconciled."""
        a = with_spectrum((3000, 12), np.logspace(0, -15, 12))
        with device(name), budget("400kB"):
            q, r = linalg.qr(store(tmp_path / "a", a, (250, 12)))
            daskblas.to_zarr(q, tmp_path / "q", chunks=(333, 12))
            assert_stable(a, load(tmp_path / "q"), r.compute())
        assert bool(mixed[2]()["qr"]) == (name == "gpu")

    @pytest.mark.skipif(not standin.rawkernel.COMPILER, reason="the stand-in needs g++")
    @pytest.mark.parametrize("name", ["auto", "gpu"])
    def test_a_stencil_has_the_same_bits(self, mixed, x, name):
        with device(name), forced((3, True, 2)):
            got = daskblas.jacobi(x, 6, boundary="periodic").compute()
        np.testing.assert_array_equal(got, jacobi_steps(A, 6, boundary="periodic"))
        assert mixed[2]()["launches"]

    @pytest.mark.parametrize("name", ["auto", "gpu"])
    def test_an_operator(self, mixed, x, name):
        with device(name):
            assert_same(linalg.aslinearoperator(x) @ A[0], A @ A[0])


@contextmanager
def in_process(**options):
    defaults = {"n_workers": 1, "processes": False, "memory_limit": 0}
    with local_cluster(**defaults | options) as cluster, Client(cluster) as client:
        yield cluster, client


@contextmanager
def another_worker(cluster, client, **options):
    async def start():
        return await Worker(cluster.scheduler_address, nthreads=1, host="127.0.0.1", **options)

    worker = client.sync(start)
    try:
        yield worker
    finally:
        client.sync(worker.close)


def test_gpu_on_a_cluster_without_one_is_refused_at_once(no_cupy, x):
    with in_process(), device("gpu"), pytest.raises(UsageError, match=r"no worker has one \(CuPy is not"):
        daskblas.matmul(x, x)


def test_a_task_waits_for_a_gpu_that_comes_but_not_for_ever(fake_gpu, x, monkeypatch):
    with device("gpu"):
        c, late = daskblas.matmul(x, x), daskblas.gram(x)
    with in_process(resources={"GPU_MEMORY": 0}) as (cluster, client):
        assert_same(daskblas.matmul(x, x), A @ A)
        assert not fake_gpu.counts["gemm"]
        future = client.compute(c)
        with another_worker(cluster, client, memory_limit=0, resources={"GPU_MEMORY": 10}):
            assert_same(future.result(), A @ A)
            del future
        assert fake_gpu.counts["gemm"]
        monkeypatch.setattr(tagging, "_SECONDS_WITHOUT_GPU", 0.2)
        monkeypatch.setattr(dispatch, "local_gpu", lambda: "it is gone")
        with pytest.raises(UsageError, match=r"planned for a GPU runs where there is none \(it is gone"):
            late.compute()


@pytest.mark.filterwarnings("ignore:daskblas cannot use the GPU")
def test_a_worker_offers_its_gpu_once_that_has_room(fake_gpu, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_BETWEEN_TRIES", 0.01)
    dispatch._opened.cache_clear()
    fake_gpu.taken = fake_gpu.memory
    with in_process():
        assert not current_machine().gpu_slots
        fake_gpu.taken = 0
        while not current_machine().gpu_slots:
            time.sleep(0.01)


def test_workers_of_unequal_memory(no_cupy, x, tmp_path):
    """Tasks are sized for all workers. What the small one could not hold is left to the large one."""
    no_limits = dict.fromkeys([f"distributed.worker.memory.{x}" for x in ("target", "spill", "pause")], False)
    a = values((400, 400))
    coarse = store(tmp_path / "coarse", a, a.shape)
    with (
        dask.config.set(no_limits),
        in_process(memory_limit="1GB") as (cluster, client),
        another_worker(cluster, client, memory_limit=800_000) as small,
        spying(cluster) as seen,
    ):
        assert daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c").task_memory_bytes <= 100_000
        assert_same(load(tmp_path / "c"), A @ A)
        assert small.address in {worker for worker, _ in seen}
        daskblas.to_zarr(daskblas.matmul(coarse, coarse), tmp_path / "d", chunks=a.shape)
        assert_same(load(tmp_path / "d"), a @ a, 400)
        assert_same(daskblas.matmul(coarse, da.from_array(a[0])), a @ a[0], 400)
        assert_stable(a, *dask.compute(*linalg.qr(coarse)))
        assert all(
            asked.get("DASKBLAS_MEMORY", 0) <= 100_000 for worker, asked in seen if worker == small.address
        )
