"""Other people's work on the same cluster, and clusters and clients that do not suit daskblas."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, Worker, get_task_stream, get_worker, wait

import daskblas
from daskblas.cluster.plugins import queues
from daskblas.errors import BudgetError, UsageError
from tests.conftest import local_cluster
from tests.helpers import assert_same, budget, load, store, values
from tests.saboteur import until

A = values((64, 64))
WITHOUT = """
class Hide:
    def find_spec(self, name, *_):
        if name == "daskblas":
            raise ModuleNotFoundError("No module named 'daskblas'", name=name)
sys.meta_path.insert(0, Hide())
"""


@contextmanager
def in_process(**options):
    with local_cluster(processes=False, memory_limit=0, **options) as cluster, Client(cluster) as client:
        yield cluster.scheduler, client


@contextmanager
def foreign_worker(address, setup):
    """A worker in a process that first runs `setup`."""
    program = f"""
import asyncio, sys
from distributed import Worker
{setup}
async def serve():
    options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", nthreads=1, name="foreign")
    async with Worker({address!r}, **options) as worker:
        await worker.finished()
asyncio.run(serve())
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def plugins(scheduler):
    return {name for name in (*scheduler.plugins, *scheduler.worker_plugins) if name.startswith("daskblas")}


def test_another_clients_tasks_wait_for_one_task_at_most(client, shared_cluster, tmp_path):
    gate, scheduler = tmp_path / "gate", shared_cluster.scheduler

    def held(rows, columns):
        until(gate.exists)
        return np.ones((rows.stop - rows.start, columns.stop - columns.start))

    with (
        budget("100kB"),
        Client(shared_cluster, set_as_default=False) as other,
        get_task_stream(client) as stream,
    ):
        x = daskblas.from_function(held, (256, 256), float, token="ones")
        ours = daskblas.matmul(x, x).persist()
        until(lambda: all(len(w.processing) > 4 for w in scheduler.workers.values()))
        theirs = other.map(abs, range(5), priority=100)
        until(
            lambda: (
                sum(getattr(scheduler.tasks.get(x.key), "state", "") == "processing" for x in theirs) >= 4
            ),
            10,
        )
        other.run(int)
        gate.touch()
        wait(ours), other.gather(theirs)
    for worker in scheduler.workers:
        order = sorted(
            (x["startstops"][-1]["start"], str(x["key"])) for x in stream.data if x["worker"] == worker
        )
        names = [key for _, key in order if "gemm" in key or key.startswith("abs")]
        assert any(key.startswith("abs") for key in names[:2])


def test_a_users_resource_keeps_its_meaning():
    with in_process() as (scheduler, client):

        async def start():
            return await Worker(scheduler.address, host="127.0.0.1", memory_limit=0, resources={"MEMORY": 32})

        large = client.sync(start)
        assert_same(daskblas.matmul(A, A), A @ A)
        places = client.map(lambda _: get_worker().address, range(12), resources={"MEMORY": 32})
        assert set(client.gather(places)) == {large.address}
        client.sync(large.close)


@pytest.mark.parametrize("setup", [WITHOUT, "import daskblas; daskblas.__version__ = '9'"], ids=["none", "9"])
def test_an_unfit_worker_joins_and_serves_others(tmp_path, setup):
    x, gate = store(tmp_path / "a", A, (8, 8)), tmp_path / "gate"
    with ThreadPoolExecutor(1) as pool, in_process(n_workers=1) as (scheduler, client), budget("30kB"):
        daskblas.explain(daskblas.gram(x))
        blocker = client.submit(until, gate.exists)
        until(lambda: any(w.processing for w in scheduler.workers.values()))
        early = client.compute([x.sum(), daskblas.gram(x)])
        with foreign_worker(scheduler.address, setup) as process:
            until(lambda: len(scheduler.running) == 2)
            assert pool.submit(client.submit(abs, -1, workers=["foreign"]).result).result(60) == 1
            gate.touch()
            for found, wanted in zip(client.gather([*early]), [A.sum(), A.T @ A], strict=True):
                assert_same(found, wanted, terms=4096)
            daskblas.to_zarr(daskblas.jacobi(daskblas.matmul(x.map_blocks(np.copy), x), 0), tmp_path / "c")
            assert_same(load(tmp_path / "c"), A @ A)
            assert_same(daskblas.linalg.aslinearoperator(x) @ A[0], A @ A[0])
            assert process.poll() is None and len(scheduler.running) == 2 and blocker.done()


def test_with_only_unfit_workers_the_work_fails(tmp_path):
    message = rf"worker tcp://127.0.0.1:\d+ lacks daskblas: install daskblas {daskblas.__version__}"
    with ThreadPoolExecutor(1) as pool, in_process(n_workers=0) as (scheduler, client):
        waiting = pool.submit(daskblas.to_zarr, daskblas.matmul(A, A), tmp_path / "c")
        until(lambda: scheduler.unrunnable or scheduler.queued)
        with foreign_worker(scheduler.address, WITHOUT):
            with pytest.raises(UsageError, match=message):
                waiting.result(timeout=60)
            with pytest.raises(UsageError, match=message):
                daskblas.matmul(A, A)
            assert client.submit(abs, -1).result() == 1


def test_plugins_are_turned_off_and_removed(tmp_path):
    gate = tmp_path / "gate"
    with in_process() as (scheduler, client):
        with dask.config.set({f"daskblas.plugins.{name}": False for name in ("tags", "balance", "deaths")}):
            assert_same(daskblas.matmul(A, A), A @ A)
        assert plugins(scheduler) <= {"daskblas-memory", "daskblas-device", "daskblas-dashboard"}
        held = da.from_array(A).map_blocks(lambda block: until(gate.exists) or block, meta=A[:0])
        product = daskblas.matmul(held, A).persist()
        until(lambda: scheduler.tasks)
        with pytest.raises(UsageError, match="tasks of daskblas are unfinished"):
            daskblas.detach()
        gate.touch()
        wait(product)
        daskblas.detach(client)
        assert not plugins(scheduler) and not any(
            client.run(lambda dask_worker: [x for x in dask_worker.plugins if "daskblas" in x]).values()
        )
        assert_same(daskblas.matmul(A, A), A @ A)
        assert "daskblas-tags" in plugins(scheduler)
    with pytest.raises(UsageError, match="needs a Client"):
        daskblas.detach()


def test_a_worker_that_its_libraries_fill_does_not_hang_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(queues, "SECONDS_PAUSED", 0.3)
    with local_cluster(n_workers=1) as cluster, Client(cluster) as client:
        x = daskblas.matmul(A, A)

        def shrink(dask_worker):
            dask_worker.memory_manager.memory_limit = limit = dask_worker.monitor.get_process_memory()
            return limit

        [(address, limit)] = client.run(shrink).items()
        cluster.scheduler.workers[address].memory_limit = limit
        until(lambda: not cluster.scheduler.running)
        with pytest.raises(BudgetError, match=r"paused for good.* memory limit of at least") as caught:
            daskblas.to_zarr(x, tmp_path / "c")
        assert caught.value.needed > limit / 0.8


def test_without_fusion(client, tmp_path):
    with dask.config.set({"optimization.fuse.active": False}):
        daskblas.to_zarr(da.from_array(np.eye(2)), tmp_path / "c")
    assert_same(load(tmp_path / "c"), np.eye(2))


def test_an_asynchronous_client(tmp_path):
    async def main():
        options = {
            "host": "127.0.0.1",
            "dashboard_address": "127.0.0.1:0",
            "threads_per_worker": 1,
            "protocol": "tcp://",
        }
        async with (
            LocalCluster(
                n_workers=1, processes=False, memory_limit="4GB", asynchronous=True, **options
            ) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            large = da.ones((40_000, 40_000), chunks=1000)
            assert 1e9 < daskblas.explain(daskblas.matmul(large, large + 1)).task_memory_bytes <= 2.6e9
            assert_same(await client.compute(daskblas.matmul(A, A)), A @ A)
            for call in (lambda: daskblas.to_zarr(A, tmp_path / "c"), lambda: daskblas.solve_poisson(A)):
                with pytest.raises(UsageError, match="cannot use an asynchronous Client"):
                    call()

    asyncio.run(main())
    assert not (tmp_path / "c").exists()
