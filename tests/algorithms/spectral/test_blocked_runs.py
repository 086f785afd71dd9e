"""How the tiled decompositions run: their plans, memory and scratch, clusters, GPUs, and resuming."""

import os
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client

import daskblas
from daskblas import linalg
from daskblas.algorithms.spectral import block_jacobi, graph
from daskblas.engine.tiles import dag, steps
from daskblas.kernels.backend import HOST
from tests.algorithms.spectral.families import many_tiles
from tests.algorithms.spectral.test_blocked import assert_qr, assert_svd, on_tiles, tiles_of
from tests.algorithms.spectral.test_eigh import assert_eigh, hermitian
from tests.conftest import local_cluster
from tests.engine.test_resume import Killed, killed_at
from tests.helpers import assert_same, budget, load, store, values

A, S = values((100, 80)), hermitian(values(80))


@pytest.fixture
def scratch(tmp_path):
    with dask.config.set({"daskblas.scratch": str(tmp_path / "scratch"), "scheduler": "sync"}):
        yield tmp_path / "scratch"


def compile_the_chase(dtype):
    """What Numba allocates is no part of a task's arrays."""
    HOST.chase(np.zeros((2, 3), np.result_type(dtype, float)), 2, 1, True, range(1))


def written(path, results):
    report = daskblas.to_zarr_many({path / str(i): x for i, x in enumerate(results)})
    return report, [load(path / str(i)) for i in range(len(results))]


@pytest.mark.parametrize("shape", [(900, 300), (300, 500)])
def test_the_plan_of_a_qr_is_what_happens(shape, tmp_path, scratch):
    with budget("700kB"):
        results = linalg.qr(store(tmp_path / "a", values(shape), (50, 50)))
        plan, (report, _) = daskblas.explain(*results), written(tmp_path, results)
    assert report.tasks == plan.tasks
    for figure in ("flops", "bytes_read", "bytes_written", "requests"):
        assert getattr(plan, figure) == pytest.approx(getattr(report, figure), rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= 700_000


@pytest.mark.parametrize(
    "routine",
    [
        linalg.qr,
        linalg.svd,
        linalg.eigh,
        partial(linalg.svd, method="jacobi"),
        partial(linalg.eigh, method="jacobi"),
    ],
)
def test_the_plan_bounds_the_work_and_the_memory(routine, tmp_path, scratch):
    a, peaks, memory = hermitian(0.7 ** np.arange(400)), [], 4_000_000
    perform = dag.run_step
    compile_the_chase("f8")

    def watched(*args):
        tracemalloc.start()
        done = perform(*args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return done

    with budget(memory), mock.patch.object(dag, "run_step", watched):
        results = routine(store(tmp_path / "a", a, (100, 100)))
        plan, (report, _) = daskblas.explain(*results), written(tmp_path, results)
    assert report.flops <= 1.01 * plan.flops and report.bytes_read <= 1.05 * plan.bytes_read
    assert max(*peaks, report.task_memory_bytes) <= plan.task_memory_bytes <= memory
    assert plan.tasks < 400


@pytest.mark.parametrize(
    ("routine", "dtype", "workers", "copies"),
    [
        (linalg.eigh, "f8", 2, 3),
        pytest.param(linalg.eigh, "c8", 8, 3, marks=pytest.mark.long),
        pytest.param(linalg.svd, "f4", 2, 4, marks=pytest.mark.long),
        (linalg.svd, "c16", 1, 4),
    ],
)
def test_the_plan_of_two_stages_is_what_happens(routine, dtype, workers, copies, tmp_path, scratch):
    a, peaks, sizes, perform = hermitian(values(448), dtype), [], [], dag.run_step
    compile_the_chase(dtype)

    def watched(*args):
        tracemalloc.start()
        with mock.patch.object(steps, "write_note", partial(measured, steps.write_note)):
            done = perform(*args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return done

    def measured(write_note, where, *args):  # the step has written all, and deleted nothing
        with os.scandir(where.folder.path) as files:
            sizes.append(sum(x.stat().st_size for x in files if "." not in x.name))
        write_note(where, *args)

    with budget(a.nbytes * 5 // 4, workers):
        results = routine(store(tmp_path / "a", a, (64, 64)))
        # pathlib interns names, and now and then that table is made anew
        with mock.patch.object(dag, "run_step", watched), mock.patch("sys.intern", str):
            plan, (report, _) = daskblas.explain(*results), written(tmp_path, results)
    assert report.tasks == plan.tasks
    for figure in ("flops", "bytes_read", "bytes_written", "requests"):
        assert getattr(plan, figure) == pytest.approx(getattr(report, figure), rel=0.05), figure
    assert max(*peaks, report.task_memory_bytes) <= plan.task_memory_bytes <= a.nbytes * 5 // 4
    assert max(sizes) <= min(plan.scratch_bytes, copies * a.nbytes)


def test_sweeps_do_not_pile_up_in_scratch(scratch):
    sizes = []

    def measure(*_):
        sizes.append(sum(x.stat().st_size for x in scratch.rglob("*") if x.is_file() and not x.suffix))

    judge = block_jacobi._end_sweep
    with tiles_of(20, 80, "f8"), mock.patch.object(block_jacobi, "_end_sweep", lambda *a: measure(judge(*a))):
        linalg.eigvalsh(S, method="jacobi").compute()
    assert len(sizes) > 3 and max(sizes) <= 4 * S.nbytes


@pytest.fixture
def short_steps(monkeypatch):
    """The chase and the back-transformation take several steps, and the tiles lie in four classes."""
    plan = graph.plan_two_stage
    monkeypatch.setattr(
        graph, "plan_two_stage", lambda *a, **k: replace(plan(*a, **k), step_terms=150_000, classes=4)
    )


@pytest.mark.parametrize("stage", ["panel", "update", "sum", "chase", "merge", "right ", "left "])
def test_a_run_that_is_killed_in_any_stage_repeats_no_finished_step(stage, short_steps, tmp_path, scratch):
    x, computed, compute = store(tmp_path / "a", A[:60, :50], (10, 10)), [], steps._computed

    def dying(ctx, step):
        if stage in step.name and sum(stage in name for name in computed) == kills.get(stage):
            del kills[stage]
            with mock.patch.object(steps, "write_note", side_effect=Killed):
                compute(ctx, step)
        written = compute(ctx, step)
        computed.append(step.name)
        return written

    with many_tiles(x.shape, "f8"):
        (_, wanted), kills = written(tmp_path / "whole", linalg.svd(x)), {stage: 1}
        with mock.patch.object(steps, "_computed", dying):
            with pytest.raises(Killed):
                written(tmp_path / "x", linalg.svd(x))
            _, found = written(tmp_path / "x", linalg.svd(x))
    assert len(set(computed)) == len(computed)
    for got, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, expected)
    assert_svd(A[:60, :50], *found)


@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_killed_run_of_block_jacobi_goes_on_from_its_scratch(share, tmp_path, scratch):
    x = store(tmp_path / "a", A, (20, 20))
    with tiles_of(27, 80, "f8"):
        with mock.patch("os.replace", wraps=os.replace) as writes:
            whole, wanted = written(tmp_path / "whole", linalg.svd(x, method="jacobi"))
        with killed_at(int(writes.call_count * share)):
            written(tmp_path / "x", linalg.svd(x, method="jacobi"))
        rest, found = written(tmp_path / "x", linalg.svd(x, method="jacobi"))
    assert rest.flops < (1.25 - share) * whole.flops
    for got, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, expected)
    assert_svd(A, *found)


def test_a_changed_input_is_decomposed_afresh(tmp_path, scratch):
    changed = A.copy()
    changed[-1, -1] = 7
    with tiles_of(27, 80, "f8"):
        s = linalg.svdvals(store(tmp_path / "a", A, (20, 20)))
        for a in (A, changed, A):
            store(tmp_path / "a", a, (20, 20), overwrite=True)
            assert_same(s.compute(), np.linalg.svdvals(a))


def test_too_few_sweeps_raise(monkeypatch, scratch):
    monkeypatch.setattr(block_jacobi, "most_sweeps", lambda blocks: 0)
    with tiles_of(20, 80, "f8"):
        for x in (linalg.svdvals(A, method="jacobi"), linalg.eigvalsh(S, method="jacobi")):
            with pytest.raises(linalg.LinAlgError, match="did not converge in 2 sweeps"):
                x.compute()


@pytest.mark.parametrize(("method", "dtype"), [("auto", "c16"), ("auto", "f4"), ("jacobi", "c16")])
def test_on_a_gpu(method, dtype, gpu, tmp_path, scratch):
    a, counts, working = values((60, 48), dtype), [], gpu.working
    counted = mock.patch.object(gpu, "working", lambda flops: counts.append(flops) or working(flops))
    with tiles_of(12 + 4 * (method == "jacobi"), 48, dtype), counted:
        report, found = written(tmp_path, linalg.svd(a, method=method))
        assert_eigh(s := hermitian(values(64), dtype), *on_tiles(*linalg.eigh(s, method=method)))
    assert_svd(a, *found)
    assert sum(counts) > 0.3 * report.flops


def test_a_killed_worker_changes_nothing():
    with local_cluster() as cluster, Client(cluster) as client, many_tiles(S.shape, "f8"):
        futures = client.compute(list(linalg.eigh(S)))
        while sum("update" in str(key) for keys in client.has_what().values() for key in keys) < 10:
            assert not futures[0].done()
            time.sleep(0.01)
        held = client.has_what()
        client.restart_workers([max(held, key=lambda worker: len(held[worker]))])
        assert_eigh(S, *client.gather(futures))
        assert_qr(A, *on_tiles(*linalg.qr(A)))
