"""What the planner chooses, and what several passes move, hold and survive."""

import os
from collections import defaultdict
from unittest import mock

import dask
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from distributed import Client, get_task_stream
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.algorithms.stencil.tasks import Patch
from daskblas.errors import NotFoundError
from daskblas.storage.scratch import Scratch
from tests.conftest import local_cluster
from tests.helpers import budget, folder, load, store, values
from tests.stencil_reference import forced, jacobi_steps

same_bits = np.testing.assert_array_equal


@pytest.mark.parametrize(
    ("side", "steps", "wanted"),
    [
        (8192, 200, "1 pass of 200"),
        (4096, 50_000, "kept on their workers"),
        (25_000, 20_000, "through scratch"),
    ],
)
def test_passes_follow_from_the_grid_and_the_memory(tmp_path, side, steps, wanted):
    zarr.create_array(str(tmp_path), shape=(side, side), chunks=(1024, 1024), dtype="f8", compressors=None)
    with budget("500MB"):
        plan = daskblas.explain(daskblas.jacobi(daskblas.from_zarr(tmp_path), steps))
    assert wanted in plan.algorithm and plan.task_memory_bytes <= 500e6
    assert plan.flops < 1.5 * 4 * side**2 * steps


@settings(max_examples=12)
@given(
    st.sampled_from([((6000,), (500,)), ((120, 150), (20, 25)), ((24, 24, 30), (6, 8, 10))]),
    st.sampled_from([3, 12, 40]),
    st.sampled_from([80_000, 200_000, 10**6]),
    st.sampled_from(["fixed", "periodic", "reflect"]),
    st.sampled_from(["f4", "f8"]),
    st.booleans(),
)
def test_a_run_costs_what_was_planned(layout, steps, memory, boundary, dtype, has_source):
    (shape, chunks), u = layout, values(layout[0], dtype)
    if len(shape) == 3:
        steps, memory = steps // 3, 2 * memory
    with folder() as path, budget(memory):
        f = store(path / "f", values(shape, seed=1), chunks) if has_source else None
        x = daskblas.jacobi(store(path / "u", u, chunks), steps, boundary=boundary, source=f)
        plan, report = daskblas.explain(x), daskblas.to_zarr(x, path / "out")
        same_bits(
            load(path / "out"), jacobi_steps(u, steps, f if f is None else f.compute(), boundary=boundary)
        )
    assert (report.tasks, report.flops) == (plan.tasks, plan.flops)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= memory
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05, abs=2000)
    assert report.bytes_written == pytest.approx(plan.bytes_written, rel=0.05, abs=2000)


def test_a_grid_beyond_memory_goes_through_scratch_once_a_pass_and_scratch_stays_flat(tmp_path):
    before, scratch, sizes = values((400, 400)), tmp_path / "scratch", []
    u = store(tmp_path / "u", before, (50, 50))

    def measure(*_):
        sizes.append(sum(file.stat().st_size for file in scratch.glob("*/*")))

    with budget(500_000), dask.config.set({"daskblas.scratch": str(scratch)}, scheduler="sync"):
        x = daskblas.jacobi(u, 300)
        with Callback(posttask=measure):
            report = daskblas.to_zarr(x, tmp_path / "out")
    passes = int(report.algorithm.split(" passes")[0].split()[-1])
    assert "through scratch" in report.algorithm and passes > 4
    assert report.bytes_written == pytest.approx(passes * before.nbytes, rel=0.01)
    assert before.nbytes <= max(sizes) <= 2.01 * before.nbytes
    assert not list(scratch.iterdir())
    same_bits(load(tmp_path / "out"), jacobi_steps(before, 300))


def test_a_lost_scratch_object_raises(tmp_path):
    u = store(tmp_path / "u", values((40, 40)), (20, 20))
    with (
        forced((2, False, 2)),
        mock.patch.object(Scratch, "store"),
        pytest.raises(NotFoundError, match="scratch"),
    ):
        daskblas.to_zarr(daskblas.jacobi(u, 4), tmp_path / "out")


def test_without_a_client_about_one_grid_is_held(tmp_path):
    u, held = store(tmp_path / "u", values((80, 80)), (20, 20)), []

    def count(key, result, graph, state, worker):
        held.append(sum(isinstance(value, Patch) for value in state["cache"].values()))

    # With two threads, how far one gets ahead of the other is up to the operating system.
    with forced((2, True, 4)), Callback(posttask=count), dask.config.set(scheduler="sync"):
        daskblas.to_zarr(daskblas.jacobi(u, 40), tmp_path / "out")
    assert 4 < max(held) <= 16 + 2


def sent(dask_worker):
    return dask_worker.transfer_outgoing_bytes_total


def test_on_a_cluster_tiles_stay_and_only_halos_move(client, tmp_path):
    before, f = values((600, 600)), values((600, 600), seed=1)
    u, source = store(tmp_path / "u", before, (150, 150)), store(tmp_path / "f", f, (150, 150))
    start = sum(client.run(sent).values())
    with forced((4, True, 4)), get_task_stream(client) as stream:
        x = daskblas.jacobi(u, 32, source=source)
        plan, report = daskblas.explain(x), daskblas.to_zarr(x, tmp_path / "out")
    workers, turns = defaultdict(set), defaultdict(list)
    for task in stream.data:
        if task["key"][0].startswith("stencil-") and len(task["key"]) == 3:
            workers[task["key"][2]].add(task["worker"])
            turns[task["key"][1]].append(task["startstops"][-1])
    assert len(workers) == 16 and all(len(places) == 1 for places in workers.values())
    assert len(set().union(*workers.values())) == 2
    # No tile gets further ahead than the four rows of tiles allow.
    assert all(max(t["stop"] for t in turns[p]) < min(t["start"] for t in turns[p + 4]) for p in range(4))
    halos = 7 * 2 * 4 * 600 * 8
    assert halos <= sum(client.run(sent).values()) - start < 2 * halos
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    same_bits(load(tmp_path / "out"), jacobi_steps(before, 32, f))


def die_once(marker):
    """On a worker: end this process, which the test started, in the middle of the run."""
    from daskblas.kernels.backend import HOST

    advance, calls = HOST.sweep, iter(range(10**6))

    def dying(*args):
        if next(calls) == 9 and not os.path.exists(marker):
            open(marker, "w").close()
            os._exit(1)
        return advance(*args)

    HOST.sweep = dying


def test_a_worker_that_dies_between_passes_changes_nothing(tmp_path):
    before = values((90, 90))
    u = store(tmp_path / "u", before, (30, 30))
    with local_cluster() as cluster, Client(cluster) as client:
        for resident in (True, False):
            client.wait_for_workers(2, timeout=60)
            client.run(die_once, str(marker := tmp_path / f"died-{resident}"))
            with forced((2, resident, 3)):
                daskblas.to_zarr(daskblas.jacobi(u, 16), tmp_path / "out", overwrite=True)
            assert marker.exists()
            same_bits(load(tmp_path / "out"), jacobi_steps(before, 16))


def test_scratch_on_s3(s3, s3_folder, tmp_path):
    before = values((60, 60))
    u = store(tmp_path / "u", before, (30, 30))
    with (
        mock.patch.dict("fsspec.config.conf", s3=s3.options),
        dask.config.set({"daskblas.scratch": s3_folder}),
        forced((2, False, 2)),
    ):
        daskblas.to_zarr(daskblas.jacobi(u, 7), tmp_path / "out")
    same_bits(load(tmp_path / "out"), jacobi_steps(before, 7))
