"""Workers and clients that die, disks that fill and servers that fail, on a real cluster."""

import itertools
import json
import os
import signal
import sys
import threading

import dask
import fsspec
import numpy as np
import pytest
from distributed import Client

import daskblas
from daskblas.cli import main
from daskblas.errors import StoreError, UnfinishedError
from daskblas.storage import remote
from tests.conftest import forking
from tests.helpers import assert_same, budget, load, snapshot, store, values
from tests.proxy import proxy_to, retrying_at_once
from tests.saboteur import ROUTINES, routine, sabotaged_cluster, until
from tests.sweep import sweeping

A = values((512, 512))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with sabotaged_cluster(tmp_path_factory.mktemp("saboteur")) as rig:
        yield rig


@pytest.fixture
def client(rig):
    with Client(rig[0]) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture
def saboteur(rig, client):
    yield rig[1]
    rig[1].relent()


@pytest.fixture
def proxy(s3, client):
    with proxy_to(s3) as proxy, retrying_at_once(client):
        yield proxy


def is_idle(client):
    return not any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values())


def is_cancelled(client):
    states = client.run(lambda dask_worker: {task.state for task in dask_worker.state.tasks.values()})
    return set().union(*states.values()) <= {"cancelled", "released"}


def deaths(cluster):
    return sum(event.get("action") == "remove-worker" for _, event in cluster.scheduler.get_events("all"))


@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.long
def test_a_worker_killed_in_each_phase(client, saboteur, tmp_path, name):
    with routine(name, tmp_path) as (run, is_same):
        saboteur.order(step="none")
        run()
        steps = saboteur.steps()
        assert {step.split()[-1] for step in steps} == {"start", "read", "kernel", "write"}
        for step, count in sorted(steps.items()):
            kind, phase = step.split()
            if phase == "start" and sum(other.split()[0] == kind for other in steps) > 1:
                continue
            client.wait_for_workers(2, timeout=60)
            saboteur.order(step=step, die=[(count + 1) // 2])
            before = deaths(client.cluster)
            run()
            assert deaths(client.cluster) == before + 1, step
            assert is_same(), step
    assert not snapshot(tmp_path / "scratch")


@pytest.mark.parametrize("seed", [7, 8, 9, 10, 29, 30, 56])
def test_a_fault_at_a_random_point(rig, s3, tmp_path, seed):
    with sweeping(tmp_path, *rig, s3) as run:
        run(seed)


def command(arguments, options):
    """In a process of its own."""
    fsspec.config.conf["s3"] = options
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main(arguments))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_client_stopped_half_way(client, s3, s3_folder, proxy, how):
    x, out = store(f"{s3_folder}/a", A, (64, 64), storage_options=s3.options), f"{s3_folder}/c"
    writes, gate = itertools.count(), threading.Event()
    proxy.fault = lambda method, path: gate if "/c/c/" in path and next(writes) >= 32 else None
    address = client.scheduler.address
    arguments = ["matmul", *[f"{s3_folder}/a"] * 2, out, "--memory", "600kB", "--scheduler", address]
    with forking() as context:
        process = context.Process(target=command, args=(arguments, proxy.options))
        process.start()
    until(lambda: proxy.held)
    os.kill(process.pid, how)
    process.join()
    assert process.exitcode == {signal.SIGKILL: -9, signal.SIGINT: 130}[how]
    until(lambda: is_cancelled(client))
    gate.set()
    until(lambda: is_idle(client))
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(out, storage_options=s3.options)
    holes = np.isnan(load(out, storage_options=s3.options)).sum()
    assert 0.25 * A.size <= holes <= 0.5 * A.size

    with budget("600kB"):
        report = daskblas.to_zarr(daskblas.matmul(x, x), out, storage_options=s3.options)
    tile = A.size / (report.tasks + report.tiles_skipped)
    assert report.tiles_skipped > 0
    assert holes <= report.flops / (2 * 512) <= holes + 2 * tile  # two were being written
    assert_same(load(out, storage_options=s3.options), A @ A, terms=512)
    assert len(s3.filesystem().find(out)) == 64 + 1


def stencil_through_scratch(address, folder):
    with Client(address), routine("jacobi through scratch", folder) as (run, _):
        run()


def test_clean_removes_the_scratch_of_a_killed_client_only(client, saboteur, tmp_path, capsys):
    def clean():
        assert main(["clean", str(tmp_path / "scratch"), "--json"]) == 0
        return {row["state"] for row in json.loads(capsys.readouterr().out)}

    hanging = min(client.nthreads())
    saboteur.order(step="write", hang=hanging)
    with forking() as context:
        process = context.Process(target=stencil_through_scratch, args=(client.scheduler.address, tmp_path))
        process.start()
    until(lambda: any(step.endswith("write") for step in saboteur.steps(hanging)))
    assert clean() == {"in use"}
    process.kill()
    process.join()
    until(lambda: is_cancelled(client))
    saboteur.relent()
    until(lambda: is_idle(client))
    assert clean() == {"removed"}
    assert not os.listdir(tmp_path / "scratch")


def test_a_full_disk(client, saboteur, tmp_path):
    x = store(tmp_path / "a", A, (64, 64))
    saboteur.order(step="write", fill=32)
    with budget("600kB"):
        with pytest.raises(StoreError, match=r"cannot write .*c/c/\d/\d: No space left on device"):
            daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c")
        until(lambda: is_idle(client))
        assert not list(tmp_path.rglob("*partial"))
        saboteur.relent()
        assert daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c").tiles_skipped > 0
    assert_same(daskblas.from_zarr(tmp_path / "c"), A @ A, terms=512)


def test_a_full_scratch_disk_is_left_empty(client, saboteur, tmp_path):
    with routine("jacobi through scratch", tmp_path) as (run, _):
        saboteur.order(step="write", fill=5)
        with pytest.raises(StoreError, match=r"scratch/daskblas-.*No space left on device"):
            run()
        until(lambda: is_idle(client))
    assert not os.listdir(tmp_path / "scratch")


FAULTS = [500, 503, "reset", "truncate", "stall", "stall in the body"]


def test_each_passing_fault_at_each_kind_of_request(s3, s3_folder, proxy):
    options = proxy.options | {"config_kwargs": {"read_timeout": 1}}
    store(f"{s3_folder}/a", A, (128, 128), storage_options=s3.options)
    x = daskblas.from_zarr(f"{s3_folder}/a", storage_options=options)
    chunks = {f"{i // 4}/{i % 4}": fault for i, fault in enumerate(FAULTS)}
    faults = {("GET", f"/a/c/{key}"): [fault] for key, fault in chunks.items()}
    faults |= {("PUT", f"/c/c/{key}"): [fault] for key, fault in chunks.items()}
    for request in [
        ("GET", "zarr.json"),
        ("PUT", "zarr.json"),
        ("PUT", "claim"),
        ("GET", "?"),
        ("POST", "?"),
    ]:
        faults[request] = [500, "reset", 503]
    faults["GET", "zarr.json"] += ["truncate"]

    def fault(method, path):
        left = (left for (verb, part), left in faults.items() if left and verb == method and part in path)
        return next(left, [None]).pop()

    proxy.fault = fault
    with budget("2MB"):
        report = daskblas.to_zarr(daskblas.matmul(x, x), f"{s3_folder}/c", storage_options=options)
    assert not any(faults.values())
    assert report.retries >= 2 * len(FAULTS) - 2
    assert_same(load(f"{s3_folder}/c", storage_options=s3.options), A @ A, terms=512)
    assert len(s3.filesystem().find(f"{s3_folder}/c")) == 16 + 1


def test_a_lasting_fault_is_named_and_the_rerun_resumes(s3, s3_folder, proxy):
    a, out = A[:96, :96], f"{s3_folder}/c"
    store(f"{s3_folder}/a", a, (32, 32), storage_options=s3.options)
    x = daskblas.from_zarr(f"{s3_folder}/a", storage_options=proxy.options)
    written = {}

    def at_one_read(method, path):
        return "reset" if method == "GET" and path.endswith("a/c/2/0") else None

    def at_the_last_write(method, path):
        """Dask's threads take the tiles in any order."""
        is_chunk = method == "PUT" and "/c/c/" in path
        return 507 if is_chunk and written.setdefault(path, len(written)) == 8 else None

    with budget("70kB"):
        for proxy.fault, key in [(at_one_read, "a/c/2/0"), (at_the_last_write, r"c/c/\d/\d")]:
            with pytest.raises(StoreError, match=rf"cannot (read|write) s3://.*/{key}"):
                daskblas.to_zarr(daskblas.matmul(x, x), out, storage_options=proxy.options, overwrite=True)
        proxy.fault = lambda method, path: None
        assert daskblas.to_zarr(daskblas.matmul(x, x), out, storage_options=proxy.options).tiles_skipped > 0
    assert_same(load(out, storage_options=s3.options), a @ a)


def test_a_connection_cut_after_every_50_megabytes(s3, s3_folder, proxy):
    """One chunk is longer than that, so starting it again would never do."""
    a = values((64, 110_000))
    store(f"{s3_folder}/whole", a, a.shape, storage_options=s3.options)
    store(f"{s3_folder}/parts", a.T, (10_000, 64), storage_options=s3.options)
    x, y = (daskblas.from_zarr(f"{s3_folder}/{n}", storage_options=proxy.options) for n in ("whole", "parts"))
    proxy.cut_every = 50_000_000
    with budget("400MB", workers=1):
        report = daskblas.to_zarr(daskblas.matmul(x, y), f"{s3_folder}/c", storage_options=proxy.options)
    assert report.retries >= proxy.cuts >= 2
    assert_same(load(f"{s3_folder}/c", storage_options=s3.options), a @ a.T, terms=110_000)


@pytest.mark.parametrize("shards", [None, (512, 512)])
def test_a_read_that_is_cut_more_often_than_a_request_is_tried(s3, s3_folder, proxy, shards):
    store(f"{s3_folder}/a", A, (256, 512), shards=shards, storage_options=s3.options)
    x = daskblas.from_zarr(f"{s3_folder}/a", storage_options=proxy.options)
    proxy.cut_every = 100_000
    assert (x.compute(scheduler="sync") == A).all()
    assert proxy.cuts > 2 * (len(remote.RETRY_SECONDS) + 1)


def test_a_server_that_stops_taking_an_upload(s3, s3_folder, proxy):
    a, faults = values((1500, 1500)), iter(["stall"])
    proxy.fault = lambda method, path: next(faults, None) if path.endswith("/c/0/0") else None
    options = proxy.options | {"config_kwargs": {"read_timeout": 0.5}}
    with dask.config.set(scheduler="sync"):
        assert daskblas.to_zarr(a, s3_folder, storage_options=options, chunks=a.shape).retries >= 1
    assert (load(s3_folder, storage_options=s3.options) == a).all()
