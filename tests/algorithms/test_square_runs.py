"""How the square factorisations run: their plans, their memory, clusters, and resuming."""

import os
import threading
import time
import tracemalloc
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from distributed import Client

import daskblas
from daskblas import linalg
from daskblas.algorithms.gemm import update
from daskblas.cli import main
from daskblas.engine.tiles import results
from daskblas.engine.tiles.steps import consistent_digests
from daskblas.engine.tiles.store import StepOutput
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.storage.bucket import S3Folder
from tests.algorithms.gemm.test_planning import metadata_only
from tests.algorithms.test_square import assert_solves, definite
from tests.conftest import local_cluster
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, assert_stable, budget, load, no_computing, store, values

N = 480
A, S, B = values((N, N)), definite(N), values((N, 100), seed=1)

ROUTINES = {
    "upper": (lambda a, s, b: linalg.cholesky(s), lambda: scipy.linalg.cholesky(S)),
    "lower": (lambda a, s, b: linalg.cholesky(s, lower=True), lambda: np.linalg.cholesky(S)),
    "pos": (lambda a, s, b: linalg.solve(s, b, assume_a="pos"), lambda: np.linalg.solve(S, B)),
    "triangular": (
        lambda a, s, b: linalg.solve_triangular(s, b, trans=1),
        lambda: scipy.linalg.solve_triangular(S, B, 1),
    ),
    "solve": (lambda a, s, b: linalg.solve(a, b), lambda: np.linalg.solve(A, B)),
    "inv": (lambda a, s, b: linalg.inv(a), lambda: np.linalg.inv(A)),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("square")
    return [store(path / name, x, (40, 40)) for name, x in {"a": A, "s": S, "b": B}.items()]


@pytest.fixture
def scratch(tmp_path):
    with dask.config.set({"daskblas.scratch": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


@pytest.mark.parametrize("memory", [1_000_000, 100_000_000])
@pytest.mark.parametrize("name", ROUTINES)
def test_the_plan_is_what_happens(name, memory, stored, tmp_path, scratch):
    build, wanted = ROUTINES[name]
    with budget(memory), dask.config.set(scheduler="sync"):
        with no_computing():
            plan = daskblas.explain(x := build(*stored))
        report = daskblas.to_zarr(x, tmp_path / "x")
    assert_same(load(tmp_path / "x"), wanted(), terms=1e7)
    assert report.tasks == plan.tasks
    for figure in ("flops", "bytes_read", "bytes_written", "requests"):
        assert getattr(plan, figure) == pytest.approx(getattr(report, figure), rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= memory
    assert plan.lower_bound_bytes <= plan.bytes_read
    assert ("scratch" in plan.algorithm) == (memory < A.nbytes)


@pytest.mark.parametrize(("memory", "by_columns"), [(180_000, True), (70_000, False)])
def test_either_form_of_lu_keeps_to_its_plan_and_resumes(memory, by_columns, tmp_path, scratch):
    x = store(tmp_path / "a", A[:160, :160], (20, 20))
    with budget(memory), dask.config.set(scheduler="sync"):
        plan = daskblas.explain(packed := linalg.lu_factor(x)[0])
        with mock.patch("os.replace", wraps=os.replace) as writes:
            whole = daskblas.to_zarr(packed, tmp_path / "whole")
        with killed_at(writes.call_count // 2):
            daskblas.to_zarr(packed, tmp_path / "lu")
        rest = daskblas.to_zarr(packed, tmp_path / "lu")
    assert ("tiles of 160 x" in plan.algorithm) == by_columns
    for figure in ("flops", "bytes_read", "bytes_written", "requests"):
        assert getattr(plan, figure) == pytest.approx(getattr(whole, figure), rel=0.05)
    assert whole.task_memory_bytes <= plan.task_memory_bytes <= memory
    assert rest.flops < 0.7 * whole.flops
    np.testing.assert_array_equal(load(tmp_path / "lu"), load(tmp_path / "whole"))


def test_lu_by_columns_reads_its_input_once_and_rounds_alike_on_any_cluster(stored, tmp_path):
    with budget("1MB", workers=1):
        packed, pivots = linalg.lu_factor(stored[0])
        wanted = packed.compute()
    with budget("1GB", workers=7):
        report = daskblas.to_zarr(packed, tmp_path / "lu")
    assert "480 x 40, looking ahead" in report.algorithm
    assert report.bytes_read == pytest.approx(A.nbytes, rel=0.01)
    np.testing.assert_array_equal(load(tmp_path / "lu"), wanted)
    np.testing.assert_array_equal(pivots.compute(), scipy.linalg.lu_factor(A)[1])


@pytest.mark.parametrize("name", ["cholesky", "inv"])
def test_python_sees_no_more_memory_than_the_budget(name, tmp_path):
    x, memory = store(tmp_path / "a", definite(1200), (100, 100)), 6_000_000
    with budget(memory), dask.config.set(scheduler="sync"):
        result = getattr(linalg, name)(x)
        tracemalloc.start()
        daskblas.to_zarr(result, tmp_path / "x")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < memory + 1_000_000  # the graph


@pytest.mark.parametrize("lower", [False, True])
def test_chunks_of_the_other_triangle_need_not_exist(lower, tmp_path):
    store(tmp_path, S, (40, 40))
    for i, j in zip(*np.triu_indices(N // 40, 1), strict=True):
        (tmp_path / "c" / (f"{i}/{j}" if lower else f"{j}/{i}")).unlink()
    x = daskblas.from_zarr(tmp_path, missing_chunks="raise")
    for memory in ("2MB", "1GB"):
        with budget(memory):
            assert_same(linalg.cholesky(x, lower).compute(), scipy.linalg.cholesky(S, lower))


def test_a_brief_factorisation_is_one_step():
    a = da.ones((2000, 2000), chunks=500)
    with budget("500MB", workers=8):
        for x in (linalg.cholesky(a), linalg.lu(a)[1], linalg.solve(a, a[0])):
            assert "tiles of 2000 x 2000" in daskblas.explain(x).algorithm
        assert "4000 x 4000" not in daskblas.explain(linalg.inv(da.ones((4000, 4000), chunks=500))).algorithm


@pytest.mark.parametrize(
    ("routine", "dtype", "sides"),
    [
        (linalg.cholesky, "f8", range(4000, 5101, 50)),
        (linalg.cholesky, "f4", range(5000, 7101, 150)),
        (lambda a: linalg.solve(a, a[0], assume_a="pos"), "f8", range(4000, 5101, 100)),
        (lambda a: linalg.solve(a, a[0]), "f8", range(2400, 3701, 100)),
        (linalg.inv, "f8", range(1600, 3701, 300)),
    ],
)
def test_tiles_do_not_dwindle_just_to_stay_in_memory(routine, dtype, sides, tmp_path):
    """The sizes cross the point from which a fifth of the budget no longer holds the factors."""
    with budget("500MB", workers=2):
        plans = [
            daskblas.explain(routine(metadata_only(tmp_path / str(n), (n, n), (500, 500), dtype)))
            for n in sides
        ]
    assert "scratch" not in plans[0].algorithm and "scratch" in plans[-1].algorithm
    assert max(plan.tasks for plan in plans) < 150


def test_scratch_that_a_worker_may_not_see_is_the_last_resort(client, tmp_path, monkeypatch):
    a = metadata_only(tmp_path, (4700, 4700), (500, 500))

    def uses_scratch(scratch):
        with dask.config.set({"daskblas.scratch": scratch}):
            factor = linalg.cholesky(a)
            assert "scratch" in daskblas.explain(factor).algorithm  # `to_zarr` has one beside its output
            return "scratch" in factor.dask.layers[factor.name].algorithm

    assert uses_scratch(None)
    info = client.scheduler_info(n_workers=-1)
    info["workers"] = {f"tcp://node-{i}:1": worker for i, worker in enumerate(info["workers"].values())}
    monkeypatch.setattr(client, "scheduler_info", lambda n_workers: info)
    assert not uses_scratch(None) and uses_scratch(str(tmp_path / "shared"))


@pytest.mark.parametrize("chunks", [120, ((200, 0, 280), (0, 100, 380, 0)), (480, 77)])
@pytest.mark.parametrize("memory", ["2MB", "1GB"])
def test_large_chunks_come_straight_from_the_factors(chunks, memory, monkeypatch):
    monkeypatch.setattr(results, "_WORTH_A_TASK", 0)
    a, s = (da.from_array(x, chunks) for x in (A, S))
    with budget(memory):
        u, (p, lower, upper), x = linalg.cholesky(s), linalg.lu(a), linalg.solve(a, B[:, 0])
    if (chunks, memory) == (120, "1GB"):
        layer = u.dask.layers[u.name]
        assert all("seal" in key for i in np.ndindex(4, 4) for key in layer[u.name, *i].dependencies)
    assert u.chunks == s.chunks
    assert_same(u, scipy.linalg.cholesky(S))
    np.testing.assert_allclose(np.linalg.multi_dot(dask.compute(p, lower, upper)), A, atol=1e-11)
    np.testing.assert_allclose(A @ x.compute(), B[:, 0], atol=1e-9)


def test_tiles_follow_blocks_that_are_in_memory():
    with budget("500MB", workers=2):
        blocks = da.from_array(np.broadcast_to(1.0, (6144, 6144)), 1024, name=False).persist(scheduler="sync")
        assert "1024 x 1024" in daskblas.explain(linalg.cholesky(blocks)).algorithm


def test_results_share_their_factorisation(stored):
    a, s, b = stored
    with budget("1MB"):
        c = linalg.cho_factor(s)
        both = daskblas.explain(c[0], linalg.cho_solve(c, b)).flops
        assert both == pytest.approx(N**3 / 3 + 2 * N * B.size, rel=0.02)
        assert daskblas.explain(*linalg.lu(a)).flops == daskblas.explain(*linalg.slogdet(a)).flops


@pytest.mark.parametrize("name", ["upper", "solve"])
@pytest.mark.parametrize("share", [0.3, 0.95])
def test_a_killed_run_goes_on_from_its_scratch(name, share, stored, tmp_path, scratch):
    build, wanted = ROUTINES[name]
    with budget("1MB"):
        with mock.patch("os.replace", wraps=os.replace) as writes:
            whole = daskblas.to_zarr(build(*stored), tmp_path / "whole")
        with killed_at(int(writes.call_count * share)):
            daskblas.to_zarr(build(*stored), tmp_path / "x")
        rest = daskblas.to_zarr(build(*stored), tmp_path / "x")
    assert rest.flops < (0.95 if share < 0.5 else 0.1) * whole.flops
    np.testing.assert_array_equal(load(tmp_path / "x"), load(tmp_path / "whole"))
    assert_same(load(tmp_path / "x"), wanted(), terms=1e7)
    assert not [path for path in scratch.rglob("*.json") if path.name != "daskblas-scratch.json"]


def test_tiles_of_two_different_factorisations_are_never_mixed(stored, tmp_path, scratch):
    with budget("1MB"), mock.patch("os.replace", wraps=os.replace) as writes:
        daskblas.to_zarr(linalg.lu_factor(stored[0])[0], tmp_path / "first")
    with budget("1MB"), killed_at(writes.call_count - 50):
        daskblas.to_zarr(linalg.lu_factor(stored[0])[0], tmp_path / "lu")
    with budget("1GB"), pytest.warns(RuntimeWarning, match="starting again"):
        daskblas.to_zarr(linalg.lu_factor(stored[0])[0], tmp_path / "lu")
    assert_same(load(tmp_path / "lu"), scipy.linalg.lu_factor(A)[0], terms=1e6)


def test_the_factors_of_one_call_fit_when_written_on_different_clusters(stored, tmp_path):
    with budget("1MB"):
        packed, pivots = linalg.lu_factor(stored[0])
        daskblas.to_zarr(packed, tmp_path / "lu")
    with budget("1GB", workers=7):
        daskblas.to_zarr(pivots, tmp_path / "piv")
    assert_solves(A, scipy.linalg.lu_solve((load(tmp_path / "lu"), load(tmp_path / "piv")), B), B)


def test_no_factor_is_begun_before_its_fellow_has_a_witness(stored, tmp_path):
    with budget("1MB"), mock.patch("daskblas.engine.write_run.run", side_effect=KeyboardInterrupt) as run:
        factors = dict(zip((tmp_path / "lu", tmp_path / "piv"), linalg.lu_factor(stored[0]), strict=True))
        with pytest.raises(KeyboardInterrupt):
            daskblas.to_zarr_many(factors)
    graph, keys, *_ = run.call_args.args
    assert all(sum("witness" in str(below) for below in graph[key].dependencies) == 2 for key in keys)


def test_a_matrix_with_no_factor_leaves_no_scratch(stored, tmp_path, scratch):
    with budget("1MB"), pytest.raises(LinAlgError, match="order 41"):
        daskblas.to_zarr(linalg.cholesky(stored[1] - 1e9 * np.diag(np.arange(N) == 40)), tmp_path / "x")
    assert not [
        path for path in scratch.rglob("*") if path.is_file() and path.name != "daskblas-scratch.json"
    ]


def test_the_commands(tmp_path):
    a, b, c, x = (str(tmp_path / name) for name in "abcx")
    store(a, np.tril(S), (100, 100)), store(b, B, (100, 100))
    assert main(["cholesky", a, c, "--lower", "--memory", "3MB"]) == 0
    assert main(["solve", a, b, x, "--assume-a", "pos", "--lower"]) == 0
    assert_same(load(c), np.linalg.cholesky(S))
    assert_solves(S, load(x), B)
    assert main(["solve", b, a, x, "--overwrite"]) == 1


@pytest.mark.parametrize("routine", [linalg.lu_factor, linalg.qr])
def test_a_finished_factor_of_another_plan_is_not_kept_beside_a_new_one(routine, tmp_path):
    x, first, second = store(tmp_path / "a", A[:90, :90], (10, 10)), tmp_path / "1", tmp_path / "2"
    with budget("60kB"):
        daskblas.to_zarr(routine(x)[0], first, chunks=(10, 10))
    with budget("120kB"), pytest.warns(RuntimeWarning, match="starting again"):
        factors = routine(x)
        daskblas.to_zarr_many({first: factors[0], second: factors[1]})
    for path, factor in zip((first, second), factors, strict=True):
        np.testing.assert_array_equal(load(path), factor.compute())


def test_a_step_that_was_repeated_with_another_outcome_is_noticed():
    first, second = (StepOutput("potrf", digest, {}, {}, {}) for digest in "ab")
    below = StepOutput("trsm", "c", {"potrf": "a"}, {}, {})
    assert consistent_digests([first, below]) == {"potrf": "a", "trsm": "c"}
    with pytest.raises(LinAlgError, match="repeated"):
        consistent_digests([second, below])


def test_a_changed_input_is_factored_afresh(tmp_path):
    with budget("200kB"):
        factor = linalg.cholesky(store(tmp_path, S[:120, :120], (20, 20)))
        first = factor.compute()
        store(tmp_path, 4 * S[:120, :120], (20, 20), overwrite=True)
        assert_same(factor.compute(), 2 * first)


def test_on_a_cluster(client, stored):
    a, s, b = stored
    with budget("3MB"):
        x, y = dask.compute(linalg.solve(a, b), linalg.cho_solve(linalg.cho_factor(s), b))
    assert_solves(A, x, B)
    assert_solves(S, y, B)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="working precision"):
        linalg.solve(scipy.linalg.hilbert(20), np.ones(20)).compute()


def test_a_killed_worker_changes_nothing(stored):
    with local_cluster() as cluster, Client(cluster) as client, budget("1MB"):
        x = linalg.solve(stored[0], stored[2])
        wanted = x.compute(scheduler="sync")
        future = client.compute(x)
        while sum(map(len, (held := client.has_what()).values())) < 20:
            assert not future.done()
            time.sleep(0.01)
        client.restart_workers([max(held, key=lambda worker: len(held[worker]))])
        np.testing.assert_array_equal(future.result(), wanted)


def test_swaps_and_orders_are_inverse():
    order = np.random.default_rng(0).permutation(50)
    np.testing.assert_array_equal(triangles.order_of(triangles.swaps_of(order), 50), order)


def test_q_and_r_on_tiles_fit_when_written_on_different_clusters(tmp_path):
    a = values((120, 30)) @ values((30, 100), seed=1)
    with budget("200kB"):
        q, r = linalg.qr(a)
        assert "tiles" in daskblas.to_zarr(q, tmp_path / "q").algorithm
    with budget("1GB", workers=7):
        daskblas.to_zarr(r, tmp_path / "r")
    assert_stable(a, load(tmp_path / "q"), load(tmp_path / "r"))


@pytest.mark.parametrize(("dtype", "lower"), [("f8", True), ("f4", False), ("c16", False), ("c8", True)])
def test_cholesky_sums_while_its_input_crosses_a_link(dtype, lower, s3, s3_folder, tmp_path, monkeypatch):
    a, summing, get, multiply = definite(96, dtype), threading.Event(), S3Folder._get, update.multiply
    half = np.where(np.tri(96, dtype=bool) if lower else np.tri(96, dtype=bool).T, a, np.nan)
    x = store(f"{s3_folder}/a", half, (24, 24), storage_options=s3.options)

    def getting(folder, key, *span):
        assert key != "c/1/1" or summing.wait(60)  # the first step that has a sum
        return get(folder, key, *span)

    monkeypatch.setattr(S3Folder, "_get", getting)
    monkeypatch.setattr(update, "multiply", lambda *args: summing.set() or multiply(*args))
    with budget(16 * 24**2 * a.itemsize), dask.config.set(scheduler="sync"):
        plan = daskblas.explain(factor := linalg.cholesky(x, lower))
        report = daskblas.to_zarr(factor, tmp_path / "factor")
    assert "24 x 24" in plan.algorithm and report.task_memory_bytes <= plan.task_memory_bytes
    assert_same(load(tmp_path / "factor"), scipy.linalg.cholesky(a, lower))
