"""What a run reads and holds, and what an interruption costs."""

import os
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client, WorkerPlugin

import daskblas
from daskblas.algorithms.pca import passes, projection
from daskblas.linalg import pca
from tests.algorithms.pca.reference import NAMES, assert_fit, planted
from tests.conftest import local_cluster
from tests.helpers import budget, load, store

A = planted((2000, 100))
WANTED = (*NAMES, "accuracy", "passes")


def write(fit, folder):
    return daskblas.to_zarr_many({str(folder / name): getattr(fit, name) for name in WANTED})


def written(folder):
    return {name: load(folder / name) for name in WANTED}


@pytest.mark.parametrize("a", [planted((4000, 60)), planted((60, 4000))], ids=["tall", "wide"])
@pytest.mark.parametrize("method", ["covariance", "tsqr"])
def test_all_results_take_two_passes_as_planned(tmp_path, a, method):
    with budget("2MB"):
        fit = pca(store(tmp_path / "a", a, (60, 60)), 3, scale=True, method=method)
        plan, report = daskblas.explain(fit.scores, fit.components), write(fit, tmp_path)
        assert write(fit, tmp_path).tasks == 0
    assert_fit(written(tmp_path), a, 3, scale=True)
    assert report.bytes_read == pytest.approx(2 * a.nbytes, rel=0.05)
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= 2e6


class Killed(BaseException):
    pass


def counted(calls, function, die_at=None):
    def wrapped(*args):
        calls.append(function.__name__)
        if len(calls) == die_at:
            raise Killed
        return function(*args)

    return wrapped


@pytest.mark.parametrize(
    "die_at", [pytest.param(2, marks=pytest.mark.long), 6, -1], ids=["moments", "krylov", "scores"]
)
def test_a_killed_run_repeats_one_pass_at_most(tmp_path, die_at):
    x = store(tmp_path / "a", A, (100, 100))

    def tasks_run(folder, die_at=None):
        with (
            mock.patch.object(passes, "_scatter", counted(calls := [], passes._scatter, die_at)),
            mock.patch.object(passes, "_multiplied", counted(calls, passes._multiplied, die_at)),
            mock.patch.object(projection, "_scores", counted(calls, projection._scores, die_at)),
        ):
            write(pca(x, 3, method="krylov", maxiter=10), folder)
        return len(calls)

    with budget("20MB"), dask.config.set({"scheduler": "sync", "daskblas.scratch": tmp_path / "scratch"}):
        whole = tasks_run(tmp_path / "whole")
        die_at %= whole + 1
        with pytest.raises(Killed):
            tasks_run(tmp_path / "out", die_at)
        assert die_at + tasks_run(tmp_path / "out") <= whole + 2  # a pass is two tasks
    np.testing.assert_equal(written(tmp_path / "out"), written(tmp_path / "whole"))
    assert not os.listdir(tmp_path / "scratch")


def test_a_damaged_checkpoint_is_not_used(tmp_path):
    fit = pca(store(tmp_path / "a", A, (100, 100)), 3, method="krylov", maxiter=10)
    with budget("20MB"), dask.config.set({"scheduler": "sync", "daskblas.scratch": tmp_path / "scratch"}):
        with (
            mock.patch.object(passes, "_multiplied", counted([], passes._multiplied, 4)),
            pytest.raises(Killed),
        ):
            write(fit, tmp_path)
        [state] = [x for x in (tmp_path / "scratch").glob("*/pca-*") if not x.suffix]
        state.write_bytes(state.read_bytes()[:-8] + b"damaged!")
        write(fit, tmp_path)
    assert_fit(written(tmp_path), A, 3)


@pytest.mark.long
def test_on_a_cluster(client, tmp_path):
    fit = pca(store(tmp_path / "a", A, (100, 50)), 3, method="krylov", maxiter=10)
    write(fit, tmp_path)
    assert_fit(written(tmp_path), A, 3)
    assert_fit(fit.persist(), A, 3)


@pytest.mark.long
def test_the_loss_of_all_workers_repeats_one_pass_at_most(tmp_path):
    log = tmp_path / "log"

    def watch():
        def multiplied(*args, function=passes._multiplied):
            with open(log, "a") as file:
                file.write(".")
            if log.stat().st_size == 3:
                os._exit(1)
            return function(*args)

        passes._multiplied = multiplied

    class Watch(WorkerPlugin):
        def setup(self, worker):
            watch()

    with local_cluster(n_workers=1, threads_per_worker=1) as cluster, Client(cluster) as client:
        client.register_plugin(Watch())
        write(pca(store(tmp_path / "a", A, (100, 100)), 3, method="krylov", maxiter=10), tmp_path)
    got = assert_fit(written(tmp_path), A, 3)
    assert 3 < log.stat().st_size == got["passes"]  # that has the moments in place of the repeated pass
