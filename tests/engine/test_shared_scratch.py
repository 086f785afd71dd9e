"""A cluster on other machines, with no `daskblas.scratch`."""

from unittest import mock

import dask
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.cluster import machine
from daskblas.errors import AccessError
from daskblas.storage.local import LocalFolder
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, load, store, values

X = values((400, 400))
A = X @ X.T + 400 * np.eye(400)


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch, tmp_path):
    offer = machine._local_offer
    monkeypatch.setattr(machine, "_local_offer", lambda device: offer(device)._replace(is_on_this_host=False))
    with dask.config.set(
        {"daskblas.scratch": None, "temporary-directory": str(tmp_path / "private"), "scheduler": "sync"}
    ):
        yield


def test_scratch_lies_beside_the_output_and_a_rerun_finds_it(tmp_path):
    a, out = store(tmp_path / "a", A, (50, 50)), tmp_path / "results" / "factor"
    with budget("500kB"):
        with killed_at(30):
            daskblas.to_zarr(linalg.cholesky(a, lower=True), out)
        assert list(out.parent.glob("daskblas-*/*")) and not list(tmp_path.glob("private/*/*"))
        plan, report = (
            daskblas.explain(factor := linalg.cholesky(a, lower=True)),
            daskblas.to_zarr(factor, out),
        )
    assert report.flops < plan.flops and report.algorithm == plan.algorithm
    assert [x.name for x in out.parent.iterdir()] == ["factor"]
    assert_same(load(out), np.linalg.cholesky(A))


def test_scratch_beside_an_output_on_s3(s3, s3_folder, tmp_path):
    with budget("500kB"):
        factor = linalg.cholesky(store(tmp_path / "a", A, (100, 100)), lower=True)
        report = daskblas.to_zarr(factor, f"{s3_folder}/l", storage_options=s3.options)
    assert "through scratch" in report.algorithm and not list(tmp_path.glob("private/*/*"))
    assert_same(daskblas.from_zarr(f"{s3_folder}/l", storage_options=s3.options), np.linalg.cholesky(A))


def test_small_tiles_in_memory_come_with_a_warning(tmp_path):
    a = store(tmp_path / "a", A, (400, 400))
    check = LocalFolder.check_deletable

    def refusing(folder):
        if folder.path == str(tmp_path):
            raise AccessError("denied")
        check(folder)

    with budget("3.5MB"), mock.patch("daskblas.engine.tiles.plan._NOTICEABLE_SECONDS", 0):
        with pytest.warns(RuntimeWarning, match="set daskblas.scratch"):
            assert_same(linalg.cholesky(a, lower=True), np.linalg.cholesky(A))
        with (
            mock.patch.object(LocalFolder, "check_deletable", refusing),
            pytest.warns(RuntimeWarning, match="times as long"),
        ):
            daskblas.to_zarr(linalg.cholesky(a), tmp_path / "slow")
        assert "through scratch" in daskblas.to_zarr(linalg.cholesky(a), tmp_path / "quick").algorithm
