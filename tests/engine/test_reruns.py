"""Whatever its operands, a killed run that is run again redoes only the algebra of its unfinished tasks."""

import itertools
import json
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.cluster.tags import TaggedTask
from daskblas.errors import OutputExistsError, StoreError, UnfinishedError
from daskblas.storage.output import Output
from daskblas.storage.scratch import LostScratchError
from tests.engine.test_resume import Killed
from tests.helpers import assert_same, budget, load, snapshot, store, values

pytestmark = pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")

A = values((4000, 40))
MASK = np.arange(4000) % 10 > 0


@pytest.fixture(autouse=True)
def scratch(tmp_path):
    with dask.config.set({"daskblas.scratch": str(tmp_path / "scratch")}, scheduler="sync"):
        yield tmp_path / "scratch"


@contextmanager
def killed_after(flops):
    """The run dies as it starts a task, once the finished ones were planned to do this much."""
    done, call = [0], TaggedTask.__call__

    def dying(task, *args):
        planned = task.tag.cost.flops if task.tag.cost else 0
        if planned and done[0] >= flops:
            raise Killed
        value = call(task, *args)
        done[0] += planned
        return value

    with mock.patch.object(TaggedTask, "__call__", dying), pytest.raises(Killed):
        yield done


def kinship(x):
    z = (x > 0).astype("i1").reshape(4000, 20, 2).sum(2)[MASK].astype("f8")
    return daskblas.gram((z - z.mean(1, keepdims=True)) / (1 + z.std(1, keepdims=True)))


def kriging(x):
    points = x[:240, :3]
    s = (points**2).sum(1)
    k = da.exp(-(s[:, None] + s - 2 * points @ points.T) / 2) + 0.1 * da.eye(240, chunks=40)
    return daskblas.matmul(k[:9], linalg.solve(k, x[:240, 3], assume_a="pos"))


def square(x):
    return x.ravel().reshape(400, 400)


def chain(x):
    return daskblas.matmul(daskblas.matmul(a := square(x), a) + 1, a.T)


def scores(x):
    u, s, _ = linalg.svd(x)
    return u[:, :3] * s[:3]


JOBS = {
    "kinship": kinship,
    "singular values": lambda x: linalg.svdvals((x - x.mean(0)).reshape(400, 10, 40).reshape(4000, 40)[MASK]),
    "regression": lambda x: linalg.lstsq(da.hstack([x[:, 1:], da.ones((4000, 1))]), x[:, 0])[0],
    "kriging": kriging,
    "chain": chain,
    "scores": scores,
    "q": lambda x: linalg.qr(x)[0],
    "randomized": lambda x: linalg.svd_compressed(square(x), 3, n_power_iter=2, seed=0)[0],
    "map_blocks streamed": lambda x: linalg.svdvals(x.map_blocks(np.copy)),
    "map_blocks staged": lambda x: daskblas.matmul(y := square(x).map_blocks(np.copy), y),
    "shifted": lambda x: linalg.cholesky(da.exp(-abs(x[:200, :1] - x[:200, 0])) + 0.01 * da.eye(200)),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_rerun_does_only_what_is_left(tmp_path, scratch, name):
    x, out = store(tmp_path / "a", A, (100, 40)), tmp_path / "out"
    with budget("500kB", workers=8):
        whole = daskblas.to_zarr(JOBS[name](x), tmp_path / "whole")
        with killed_after(0.8 * whole.flops) as done:
            daskblas.to_zarr(JOBS[name](x), out)
        rerun = daskblas.to_zarr(JOBS[name](daskblas.from_zarr(tmp_path / "a")), out)
        assert daskblas.to_zarr(JOBS[name](x), out).tasks == 0
    assert rerun.flops <= whole.flops - done[0] + 0.1 * whole.flops
    assert_same(load(out), load(tmp_path / "whole"))
    assert {file.name for file in snapshot(scratch)} <= {"daskblas-scratch.json"}
    assert {path.name for path in out.iterdir()} == {"c", "zarr.json"}


def test_another_process_goes_on_from_the_steps_of_a_formula(tmp_path, scratch):
    program = f"""
import sys, dask, daskblas, numpy as np
from tests.engine.test_reruns import killed_after
dask.config.set({{"daskblas.scratch": {str(scratch)!r}, "daskblas.memory": "200kB", "scheduler": "sync"}})
x = np.arange(200.0)
k = daskblas.from_function(lambda i, j: np.exp(-abs(x[i, None] - x[j])), (200, 200), float)
c = daskblas.linalg.solve(k, x, assume_a="pos")
"""
    first = f"{program}with killed_after(2e6): daskblas.to_zarr(c, sys.argv[1])"
    second = f"{program}assert daskblas.to_zarr(c, sys.argv[1]).flops < daskblas.explain(c).flops - 1.9e6"
    for code in (first, second):
        subprocess.run([sys.executable, "-c", code, tmp_path / "x"], check=True)


@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), lambda file: file.write_bytes(bytes(file.stat().st_size))]
)
@pytest.mark.parametrize("name", ["regression", "map_blocks staged"])
def test_a_damaged_partial_result_is_computed_again(tmp_path, scratch, name, damage):
    x = store(tmp_path / "a", A, (100, 40))
    with budget("500kB", workers=8):
        c = JOBS[name](x)
        with killed_after(daskblas.explain(c).flops / 2):
            daskblas.to_zarr(c, tmp_path / "out")
        for note in list(scratch.rglob("*.kept.json"))[:5]:
            damage(note.with_name(note.name.split(".")[0]))
        daskblas.to_zarr(c, tmp_path / "out")
        assert_same(load(tmp_path / "out"), c.compute())


def test_overwriting_a_killed_run_removes_its_scratch(tmp_path, scratch):
    c = JOBS["regression"](store(tmp_path / "a", A, (100, 40)))
    with budget("500kB", workers=8):
        with killed_after(daskblas.explain(c).flops / 2):
            daskblas.to_zarr(c, tmp_path / "out")
        assert list(scratch.rglob("*.kept.json"))
        daskblas.to_zarr(c, tmp_path / "out", overwrite=True)
    assert not list(scratch.rglob("*.kept.json"))


def test_a_run_needs_no_scratch_only_to_keep_partial_results(tmp_path, scratch):
    scratch.touch()
    with budget("500kB", workers=8):
        daskblas.to_zarr(linalg.svdvals(store(tmp_path / "a", A, (100, 40))), tmp_path / "s")
    assert_same(load(tmp_path / "s"), np.linalg.svdvals(A))


@pytest.mark.parametrize("finished", [False, True])
def test_another_function_is_refused(tmp_path, finished):
    x, out = store(tmp_path / "a", A, (100, 40)), tmp_path / "out"

    def write(function):
        return daskblas.to_zarr(linalg.svdvals(x.map_blocks(function, meta=x._meta)), out)

    with budget("500kB", workers=8):
        if finished:
            write(np.copy)
        else:
            with killed_after(1e6):
                write(np.copy)
        before = snapshot(out)
        for other in (np.flipud, lambda block: block + np.random.default_rng().random()):
            with pytest.raises(OutputExistsError, match="other values"):
                write(other)
        assert snapshot(out) == before
        write(lambda block: block * 1)
        (out / "c/0").unlink()
        write(np.copy)
        with pytest.raises(OutputExistsError, match="other values"):
            write(np.flipud)
    assert_same(load(out), np.linalg.svdvals(A))


def test_two_evaluations_are_never_mixed(tmp_path):
    """The function repeats itself while the rerun checks it, and then goes astray."""
    counter, limit = itertools.count(), [10**9]
    x = da.ones((400, 8), chunks=(20, 8)).map_blocks(
        lambda b: b + (next(counter) >= limit[0]), meta=np.empty((0, 0))
    )
    c = daskblas.matmul(x, x.T)
    with budget("1GB", workers=8):
        with killed_after(daskblas.explain(c).flops / 2):
            daskblas.to_zarr(c, tmp_path / "c")
        limit[0] = next(counter) + 1 + len(list((tmp_path / "c/daskblas-blocks").iterdir()))
        with pytest.raises(StoreError, match="computed twice"):
            daskblas.to_zarr(c, tmp_path / "c")
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path / "c")
    daskblas.to_zarr(c, tmp_path / "c", overwrite=True)
    assert_same(load(tmp_path / "c"), np.full((400, 400), 32.0))


def test_persisted_and_computed_blocks_are_known_again_on_a_cluster(tmp_path, client):
    with dask.config.set(scheduler=client):
        for name, make in {"held": lambda x: x.persist(), "made": lambda x: x.map_blocks(np.copy)}.items():
            x = da.from_array(A, (1000, 40)) + 1
            daskblas.to_zarr(daskblas.gram(make(x)), tmp_path / name)
            assert daskblas.to_zarr(daskblas.gram(make(x * 1)), tmp_path / name).tasks == 0
            with pytest.raises(OutputExistsError):
                daskblas.to_zarr(daskblas.gram(make(x * 2)), tmp_path / name)


@pytest.mark.parametrize("u", [da.zeros((9, 9), chunks=4), da.zeros((9, 9), chunks=4).map_blocks(np.copy)])
def test_a_checkpoint_of_any_operand_is_known_again(tmp_path, u):
    first, rounds = daskblas.solve_poisson(u, 1, checkpoint=tmp_path / "kept"), []
    again = daskblas.solve_poisson(u, 1, checkpoint=tmp_path / "kept", callback=lambda *x: rounds.append(x))
    assert again.steps == first.steps > 0 and not rounds


def test_the_fingerprints_of_expressions_keep_their_form(tmp_path):
    """It is stored with results, so a change here would turn away runs that users have begun."""
    x = da.from_array(np.arange(240.0).reshape(24, 10), 5)
    z = da.hstack([x.reshape(24, 5, 2).sum(2)[[3, 1, 4, 1, 5, 9, 2, 6]], da.ones((8, 1))])
    z = z - z.mean(0) + da.eye(8, 8, 6) + x[:8, :1] @ x[:1, :6] + da.arange(6) + z.map_blocks(np.copy)
    daskblas.to_zarr(z, tmp_path / "z")
    record = json.loads(json.loads((tmp_path / "z/zarr.json").read_text())["attributes"]["daskblas"])
    assert (record["fingerprint"][:16], record["content"]["digest"][:16]) == (
        "1dc1c100585acfee",
        "7237efa5ad373544",
    )


def test_scratch_that_is_lost_before_the_checks_gives_no_leave_to_overwrite(tmp_path):
    daskblas.to_zarr(np.ones(3), tmp_path / "precious")
    identify, losses = Output.identify, iter([LostScratchError])

    def losing(*args):
        if loss := next(losses, None):
            raise loss
        identify(*args)

    with mock.patch.object(Output, "identify", losing), pytest.raises(OutputExistsError):
        daskblas.to_zarr_many({tmp_path / "new": np.zeros(3), tmp_path / "precious": np.zeros(3)})
    assert (load(tmp_path / "precious") == 1).all()
