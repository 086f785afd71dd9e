"""Workers that come late, hang, or have the wrong daskblas."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, KilledWorker

import daskblas
from daskblas.cluster.plugins import balance, speeds
from daskblas.cluster.plugins.balance import is_overdue
from daskblas.cluster.plugins.speeds import Speeds
from tests.helpers import assert_same, budget, load, store, values
from tests.saboteur import routine, sabotaged_cluster, until

NAMES = ["gemm", "tsqr", "jacobi", "jacobi through scratch"]
A = values((8, 8))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with sabotaged_cluster(tmp_path_factory.mktemp("saboteur"), n_workers=0) as rig:
        yield rig


@pytest.fixture
def client(rig):
    with Client(rig[0]) as client:
        yield client


@pytest.fixture
def saboteur(rig, client):
    yield rig[1]
    rig[1].relent()


def scale(client, count):
    """The addresses of the workers, once there are `count`."""
    cluster = client.cluster
    cluster.scale(count)
    cluster.sync(cluster._correct_state)
    until(lambda: len(cluster.scheduler.running) == len(cluster.scheduler.workers) == count)
    return sorted(cluster.scheduler.workers)


def has_computed(saboteur, worker):
    return any(step.endswith("kernel") for step in saboteur.steps(worker))


@pytest.mark.parametrize("name", NAMES)
def test_a_worker_that_joins_gets_work(client, saboteur, tmp_path, name):
    [first] = scale(client, 1)
    with routine(name, tmp_path) as (run, is_same), ThreadPoolExecutor(1) as pool:
        saboteur.order(step="kernel", hang=first)
        running = pool.submit(run)
        try:
            until(lambda: has_computed(saboteur, first))
            [late] = set(scale(client, 2)) - {first}
            until(lambda: has_computed(saboteur, late), seconds=25)  # before the first counts as stuck
        finally:
            saboteur.relent()
        running.result()
        assert is_same()


@pytest.mark.parametrize("name", NAMES)
def test_an_overdue_tile_is_run_again_and_its_first_attempt_ends(
    client, saboteur, tmp_path, name, monkeypatch
):
    for module in (balance, speeds):
        monkeypatch.setattr(module, "LONG_SECONDS", 0)
    scale(client, 0)
    hanging, _ = scale(client, 2)
    with routine(name, tmp_path) as (run, is_same):
        saboteur.order(step="kernel", hang=hanging)
        assert run().retries >= 1
        assert is_same()
    before = saboteur.steps(hanging)
    saboteur.relent()
    until(lambda: not client.run(lambda dask_worker: len(dask_worker.state.executing))[hanging])
    assert not any(step.endswith("write") for step in saboteur.steps(hanging) - before)


def test_a_death_costs_only_the_running_tile(client, saboteur, tmp_path):
    """More workers die than Dask allows for one task. But a task that kills each of them is given up."""
    scale(client, 1)
    a = values((64, 64))
    x = store(tmp_path / "a", a, (8, 8))
    with budget("6kB"):
        c = daskblas.matmul(x, x)
        tiles = daskblas.explain(c).tasks
        saboteur.order(step="write", die=[15, 30, 45, 60])
        daskblas.to_zarr(c, tmp_path / "c")
        assert_same(load(tmp_path / "c"), a @ a)
        writes = sum(count for step, count in saboteur.steps().items() if step.endswith("write"))
        assert tiles >= 16 and 64 + 4 <= writes < 64 + 60  # without the plugin, 64 + 150
        saboteur.order(step="kernel", die=list(range(100)))
        with pytest.raises(KilledWorker):
            daskblas.to_zarr(c, tmp_path / "c", overwrite=True)
    client.wait_for_workers(1, timeout=60)


@pytest.mark.parametrize("name", NAMES[:3])
def test_adapting_from_no_workers(client, tmp_path, name):
    scale(client, 0)
    adaptive = client.cluster.adapt(minimum=0, maximum=2, interval="50ms", target_duration="1s")
    try:
        with routine(name, tmp_path) as (run, is_same):
            run()
            assert is_same()
        until(lambda: not client.cluster.scheduler.workers)
    finally:
        adaptive.stop()


@pytest.mark.parametrize(
    ("elapsed", "here", "there", "slower", "wanted"),
    [
        (12, 10, 10, 1, False),
        (18, 10, 10, 1, True),
        (1, 100, 10, 10, True),
        (0.1, 1, 0.1, 10, True),
        (95, 100, 10, 10, False),  # nearly done
        (50, 10, 100, 0.1, False),  # the idle one is the slow one
        (5, 0.01, 0.01, 1, False),  # it may be compiling
        (31, 0.01, 0.01, 1, True),
        (1000, None, None, 1, False),
        (2, None, None, 10, True),
    ],
)
def test_when_a_tile_is_overdue(elapsed, here, there, slower, wanted):
    assert is_overdue(elapsed, here, here, there, slower) == wanted


def test_speeds_carry_over_to_other_kinds_of_task_and_noise_does_not():
    known = Speeds()
    for worker, seconds in [("fast", 1), ("slow", 10), ("noisy", 1.5)]:
        known.finished("first", 100, worker, seconds)
    known.finished("second", 1, "fast", 2)
    assert [known.seconds("second", 3, w) for w in ("fast", "slow", "noisy")] == pytest.approx([6, 60, 6])
    for worker, seconds in [("fast", 0.01), ("noisy", 5), ("noisy", 0.01), ("noisy", 0.03)]:
        known.finished("short", 1, worker, seconds)
    assert known.slowness("noisy") == 1
    known.finished("second", 1, "slow", 2)
    assert known.slowness("slow") == 1


@pytest.mark.parametrize(
    ("reports", "done", "slowness"),
    [
        ([(i / 10, i) for i in range(10)], 0.05, 5),
        ([(i / 10, i) for i in range(10)], 0.85, 1),
        ([(0, 1), (1, 9), (1, 9.5)], 0, 1),  # one long kernel says nothing until it ends
    ],
)
def test_a_running_task_is_judged_by_the_reports_of_a_finished_one(reports, done, slowness):
    known = Speeds()
    known.finished("kind", 1, "fast", 10, reports)
    known.running("kind", 1, "other", 10, done)
    assert known.slowness("other") == pytest.approx(slowness)
