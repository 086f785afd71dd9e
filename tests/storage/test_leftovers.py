"""However a run ends, its rerun leaves no scratch."""

import itertools
import json
import os
import time
from contextlib import suppress
from unittest import mock

import dask
import fsspec
import numpy as np
import pytest

import daskblas
from daskblas.errors import StoreError
from daskblas.storage.local import LocalFolder
from daskblas.storage.locate import locate
from daskblas.storage.output import Output
from daskblas.storage.remote import RemoteFolder
from daskblas.storage.scratch import MARKER, Scratch
from tests.helpers import assert_same, budget, load, store, values

A = values((32, 32))


@pytest.fixture
def product(tmp_path):
    """Makes a product that stages its operand in scratch."""
    x = store(tmp_path / "a", A, (16, 16))
    with budget("14kB"), dask.config.set(scheduler="sync"):
        yield lambda: daskblas.matmul(x.map_blocks(np.copy), x)


@pytest.mark.parametrize("outage", [1, 1000])
@pytest.mark.long
def test_a_store_that_fails_from_any_request_on(product, tmp_path, outage):
    """`outage` is the number of requests that fail. With many, nothing can tidy up, as after a kill."""
    request = RemoteFolder._request
    for first in itertools.count():
        place, numbers = f"memory://{tmp_path.name}/{first}", itertools.count()

        def failing(*args, first=first, numbers=numbers, **options):
            if first <= next(numbers) < first + outage:
                raise StoreError("down")
            return request(*args, **options)

        with dask.config.set({"daskblas.scratch": f"{place}/scratch"}):
            with mock.patch.object(RemoteFolder, "_request", failing), suppress(StoreError):
                assert daskblas.to_zarr(product(), f"{place}/c").scratch_bytes
            daskblas.to_zarr(product(), f"{place}/c")
        assert not locate(f"{place}/scratch").listing(), first
        assert_same(daskblas.from_zarr(f"{place}/c"), A @ A)
        if next(numbers) <= first:
            break
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def test_overwriting_a_run_of_which_one_output_was_finished(product, tmp_path):
    results, finish, calls = {tmp_path / "c": product(), tmp_path / "d": A}, Output.finish, iter([True])

    def finishing_one(output):
        if not next(calls, False):
            raise StoreError("down")
        finish(output)

    with dask.config.set({"daskblas.scratch": str(tmp_path / "scratch")}):
        with mock.patch.object(Output, "finish", finishing_one), pytest.raises(StoreError):
            daskblas.to_zarr_many(results)
        assert os.listdir(tmp_path / "scratch")
        daskblas.to_zarr_many(results, overwrite=True)
    assert not os.listdir(tmp_path / "scratch")


def test_scratch_that_cannot_be_written_is_noticed_before_the_output_changes(product, tmp_path):
    result = product()
    daskblas.to_zarr(A, tmp_path / "c")
    (tmp_path / "file").touch()
    with dask.config.set({"daskblas.scratch": str(tmp_path / "file")}), pytest.raises(StoreError):
        daskblas.to_zarr(result, tmp_path / "c", overwrite=True)
    assert_same(load(tmp_path / "c"), A)


@pytest.mark.parametrize("kind", [LocalFolder, RemoteFolder])
def test_a_write_that_arrives_just_before_the_marker_goes(tmp_path, kind):
    root, delete = str(tmp_path) if kind is LocalFolder else f"memory://{tmp_path.name}", kind.delete
    late = []

    def deleting(folder, keys):
        if MARKER in (keys := list(keys)):
            late.append(scratch.put(A))
        delete(folder, keys)

    with mock.patch.object(kind, "delete", deleting), Scratch(root) as scratch:
        pass
    assert late and not locate(root).listing()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("marker", ["damaged", "gone", "of a client killed on another machine"])
def test_a_rerun_that_needs_no_scratch_removes_it_whatever_its_marker(product, tmp_path, marker, overwrite):
    with dask.config.set({"daskblas.scratch": str(tmp_path / "scratch")}):
        with mock.patch.object(Output, "finish", side_effect=StoreError), pytest.raises(StoreError):
            daskblas.to_zarr(product(), tmp_path / "c")
        [path] = tmp_path.glob(f"scratch/*/{MARKER}")
        user = {"name": "x", "host": "far", "machine": "other", "pid": 1, "started": 1, "time": time.time()}
        path.write_text("" if marker == "damaged" else json.dumps({"format": 1, "users": [user]}))
        if marker == "gone":
            path.unlink()
        daskblas.to_zarr(product(), tmp_path / "c", overwrite=overwrite)
    assert not os.listdir(tmp_path / "scratch")
