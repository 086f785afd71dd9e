import copy
import os
import signal
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import threadpoolctl
import xarray as xr
import zarr
from distributed import Client, SchedulerPlugin, Worker, wait

import daskblas
from daskblas.errors import BudgetError
from daskblas.kernels.cpu import blas
from tests.conftest import local_cluster
from tests.helpers import assert_same, budget, load, store, values

A = values((128, 128))


@pytest.fixture
def x(tmp_path):
    return store(tmp_path / "a", A, (16, 16))


class Spy(SchedulerPlugin):
    """Notes what the scheduler knows of each task as it is handed to a worker."""

    name = "spy"

    def __init__(self, scheduler):
        self.scheduler, self.seen = scheduler, {}

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "processing" and key[0].startswith(("gemm", "matmul")):
            task = self.scheduler.tasks[key]
            self.seen[key] = -task.priority[0], (task.resource_restrictions or {}).get("DASKBLAS_MEMORY")


@pytest.fixture
def spy(client, shared_cluster):
    spy = Spy(shared_cluster.scheduler)
    shared_cluster.scheduler.add_plugin(spy)
    yield spy
    shared_cluster.scheduler.remove_plugin("spy")


ROUTES = {
    "compute": lambda c, path: c.compute(),
    "persist": lambda c, path: wait(c.persist()),
    "to_zarr": daskblas.to_zarr,
    "to_zarr of an expression": lambda c, path: daskblas.to_zarr(c / 2, path),
    "dask's to_zarr": lambda c, path: c.to_zarr(str(path)),
    "downstream": lambda c, path: (c[3:] + 1).sum().compute(),
    "two results": lambda c, path: (c + daskblas.gram(daskblas.from_zarr(path.parent / "a"))).compute(),
    "xarray": lambda c, path: xr.DataArray(c).mean().compute(),
    "delayed": lambda c, path: dask.delayed(np.sum)(c).compute(),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("memory", ["100kB", None])
def test_tags_reach_the_scheduler(spy, x, tmp_path, route, memory):
    with budget(memory):
        settings = copy.deepcopy(dask.config.config)
        ROUTES[route](daskblas.matmul(x, x), tmp_path / "c")
        assert dask.config.config == settings
    assert any(key[0].startswith("gemm") for key in spy.seen)
    assert all(priority != 0 and 0 < needed < 10**6 for priority, needed in spy.seen.values())


def test_a_users_priority_outranks_the_tags(client, spy, x):
    client.compute(daskblas.matmul(x, x), priority=7).result()
    assert spy.seen and all(6.5 <= priority <= 7.5 for priority, _ in spy.seen.values())


def test_the_budget_comes_from_the_workers(client, tmp_path):
    zarr.create_array(tmp_path / "big", shape=(40_000, 40_000), chunks=(1000, 1000), dtype="f8")
    big = daskblas.from_zarr(tmp_path / "big")
    assert 300e6 < daskblas.explain(daskblas.matmul(big, big)).task_memory_bytes <= 500e6
    with budget("16GB"):
        c = daskblas.matmul(big, big)
        with pytest.raises(BudgetError, match=r"a task needs .* GB, but the largest worker .* 1\.00 GB"):
            daskblas.to_zarr(c, tmp_path / "c")
    assert not (tmp_path / "c").exists()
    with pytest.raises(BudgetError, match=r"a task needs .* GB, but worker .* 1\.00 GB"):
        c[0, 0].compute()


def test_no_matrix_data_moves_between_workers(client, x, tmp_path):
    def sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    before = sent()
    with budget("100kB"):
        c = daskblas.matmul(x, x)
        plan, report = daskblas.explain(c), daskblas.to_zarr(c, tmp_path / "c")
    assert sent() - before < 16 * 16 * 8
    assert (report.tasks, report.flops, report.retries) == (plan.tasks, plan.flops, 0)
    assert_same(load(tmp_path / "c"), A @ A)


@pytest.mark.parametrize("memory", ["60kB", None])
def test_every_kind_of_operand_on_a_cluster(client, x, tmp_path, memory):
    generated = da.random.default_rng(0).random((128, 128), chunks=20)
    with budget(memory):
        c = daskblas.gemm(x - x.mean(0), generated, da.from_array(A, 24).persist(), beta=2)
        daskblas.to_zarr(c, tmp_path / "c")
        wanted = (A - A.mean(0)) @ generated.compute() + 2 * A
        assert_same(c, wanted)
        assert_same(load(tmp_path / "c"), wanted)
        reports = [daskblas.to_zarr(daskblas.gram(x - x.mean(0)), tmp_path / "k") for _ in range(2)]
    assert reports[0].tasks > reports[1].tasks == 0
    assert_same(load(tmp_path / "k"), 127 * np.cov(A.T))


def test_a_result_built_before_its_client(x):
    c = daskblas.matmul(x, x)
    with local_cluster(processes=False, memory_limit=0) as cluster, Client(cluster):
        assert_same(c, A @ A)


@pytest.mark.parametrize("declared", [1, 16, 1e12])
def test_a_users_own_memory_resource_cannot_hang_a_run(x, declared):
    with (
        local_cluster(processes=False, memory_limit=0, resources={"MEMORY": declared}) as cluster,
        Client(cluster),
    ):
        assert_same(daskblas.matmul(x, x), A @ A)
        assert {w.resources["MEMORY"] for w in cluster.scheduler.workers.values()} == {declared}


@pytest.mark.parametrize("loose", [False, True])
def test_tasks_pinned_to_a_small_worker_or_left_by_a_large_one(x, loose):
    with (
        local_cluster(
            n_workers=1, processes=False, memory_limit=0, resources={"DASKBLAS_MEMORY": 10}
        ) as cluster,
        Client(cluster) as client,
    ):
        [small] = cluster.scheduler.workers

        async def start():
            return await Worker(cluster.scheduler_address, nthreads=1, host="127.0.0.1", memory_limit=0)

        large = client.sync(start)
        pinned = client.compute(daskblas.matmul(x, x), workers=[small], allow_other_workers=loose)
        assert_same(pinned.result(), A @ A)
        with budget("30kB"):
            orphaned = client.compute(daskblas.matmul(x, x + 1))
        client.sync(large.close)
        assert_same(orphaned.result(), A @ (A + 1))


def test_workers_that_arrive_after_the_graph(x, tmp_path):
    with local_cluster(n_workers=0) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c")
    assert_same(load(tmp_path / "c"), A @ A)


def test_the_only_worker_is_killed(x, tmp_path):
    def die_in_the_first_product(marker):
        gemm = blas.gemm

        def dying(*args, **kwargs):
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
            gemm(*args, **kwargs)

        blas.gemm = dying

    with local_cluster(n_workers=1) as cluster, Client(cluster) as client, budget("100kB"):
        client.run(die_in_the_first_product, tmp_path / "died")
        daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c")
    assert (tmp_path / "died").exists()
    assert_same(load(tmp_path / "c"), A @ A)


def test_tasks_that_share_a_process_share_its_cores(x, monkeypatch):
    seen, gemm = set(), blas.gemm

    def threads():
        return {info["num_threads"] for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas"}

    monkeypatch.setattr(blas, "gemm", lambda *a, **k: (seen or seen.update(threads()), gemm(*a, **k)))
    with threadpoolctl.threadpool_limits(2), budget("100kB", workers=os.cpu_count()):
        with dask.config.set(num_workers=os.cpu_count()):
            daskblas.matmul(x, x).compute()
        assert (seen, threads()) == ({1}, {2})


def test_the_profiler_cannot_deadlock_a_worker_whose_threads_come_and_go():
    program = """
import gc, sys, threading, time
from daskblas.cluster.frames import guard_profiler
from daskblas.storage.lanes import for_each
guard_profiler()
def frames(): return sys._current_frames()
gc.callbacks.append(lambda *_: time.sleep(1e-5))  # as a worker's own callback, it lets go of the GIL
gc.set_threshold(2)
lanes = threading.Thread(target=lambda: [for_each(time.sleep, [1e-4] * 4, 4) for _ in range(100)])
lanes.start()
while lanes.is_alive():
    frames()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.mark.parametrize("step", [daskblas.gram, lambda x: x.mean(0)])
def test_to_zarr_takes_nothing_that_the_cluster_remembers_of_old_data(client, x, tmp_path, step):
    remembered = step(x).persist()
    wait(remembered)
    zarr.open_array(tmp_path / "a")[...] = 2 * A
    daskblas.to_zarr(daskblas.matmul(x - step(x), A), tmp_path / "c")
    assert_same(load(tmp_path / "c"), (2 * A - np.asarray(step(2 * A))) @ A)
    daskblas.to_zarr(remembered, tmp_path / "old")
    assert_same(load(tmp_path / "old"), step(A))


def test_to_zarr_of_a_shuffle(client, tmp_path):
    x = da.from_array(A, (8, 128)).cumsum(1).rechunk((128, 8), method="p2p")
    daskblas.to_zarr(x, tmp_path / "c")
    assert_same(load(tmp_path / "c"), A.cumsum(1))
