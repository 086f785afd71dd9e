"""How the tiled decompositions run: their plans, memory and scratch, clusters, GPUs, and resuming."""

import os
import time
import tracemalloc
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client

import daskblas
from daskblas import linalg
from daskblas.algorithms.spectral import block_jacobi
from daskblas.engine.tiles import dag
from tests.algorithms.spectral.test_blocked import assert_qr, assert_svd, on_tiles, tiles_of
from tests.algorithms.spectral.test_eigh import assert_eigh, hermitian
from tests.conftest import local_cluster
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, load, store, values

A, S = values((100, 80)), hermitian(values(80))


@pytest.fixture
def scratch(tmp_path):
    with dask.config.set({"daskblas.scratch": str(tmp_path / "scratch"), "scheduler": "sync"}):
        yield tmp_path / "scratch"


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


@pytest.mark.parametrize("routine", [linalg.qr, linalg.svd, linalg.eigh])
def test_the_plan_bounds_the_work_and_the_memory(routine, tmp_path, scratch):
    a, peaks, memory = hermitian(0.7 ** np.arange(400)), [], 4_000_000
    perform = dag.run_step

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


def test_sweeps_do_not_pile_up_in_scratch(scratch):
    sizes = []

    def measure(*_):
        sizes.append(sum(x.stat().st_size for x in scratch.rglob("*") if x.is_file() and not x.suffix))

    judge = block_jacobi._end_sweep
    with tiles_of(20, 80, "f8"), mock.patch.object(block_jacobi, "_end_sweep", lambda *a: measure(judge(*a))):
        linalg.eigvalsh(S).compute()
    assert len(sizes) > 3 and max(sizes) <= 4 * S.nbytes


@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_killed_run_goes_on_from_its_scratch(share, tmp_path, scratch):
    x = store(tmp_path / "a", A, (20, 20))
    with tiles_of(27, 80, "f8"):
        with mock.patch("os.replace", wraps=os.replace) as writes:
            whole, wanted = written(tmp_path / "whole", linalg.svd(x))
        with killed_at(int(writes.call_count * share)):
            written(tmp_path / "x", linalg.svd(x))
        rest, found = written(tmp_path / "x", linalg.svd(x))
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
    monkeypatch.setattr(block_jacobi, "most_sweeps", lambda blocks: 2)
    with tiles_of(20, 80, "f8"):
        for x in (linalg.svdvals(A), linalg.eigvalsh(S)):
            with pytest.raises(linalg.LinAlgError, match="did not converge in 2 sweeps"):
                x.compute()


def test_on_a_gpu(gpu, tmp_path, scratch):
    a, counts, working = values((60, 48), "c16"), [], gpu.working
    counted = mock.patch.object(gpu, "working", lambda flops: counts.append(flops) or working(flops))
    with tiles_of(16, 48, "c16"), counted:
        report, found = written(tmp_path, linalg.svd(a))
    assert_svd(a, *found)
    assert sum(counts) > 0.3 * report.flops


def test_a_killed_worker_changes_nothing():
    with local_cluster() as cluster, Client(cluster) as client, tiles_of(20, 80, "f8"):
        futures = client.compute(list(linalg.eigh(S)))
        while sum("rotate" in str(key) for keys in client.has_what().values() for key in keys) < 10:
            assert not futures[0].done()
            time.sleep(0.01)
        held = client.has_what()
        client.restart_workers([max(held, key=lambda worker: len(held[worker]))])
        assert_eigh(S, *client.gather(futures))
        assert_qr(A, *on_tiles(*linalg.qr(A)))
