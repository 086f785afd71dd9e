import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.errors import OutputExistsError, StoreError, UnfinishedError
from daskblas.storage.local import LocalFolder
from daskblas.storage.writer import Writer
from tests.helpers import assert_same, budget, folder, load, snapshot, store, values

A = values((96, 64))


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step, within=""):
    """The run dies in place of its `step`-th change to a store, or to the folder `within`."""
    steps = iter(range(step))

    def dying(change):
        def wrapped(*args):
            heartbeat = threading.current_thread().name == "daskblas-heartbeat"  # also of earlier tests' runs
            if not heartbeat and str(within) in str(args[0]) and next(steps, None) is None:
                raise Killed
            change(*args)

        return wrapped

    with (
        mock.patch.object(LocalFolder, "_put", dying(LocalFolder._put)),
        mock.patch("os.remove", dying(os.remove)),
        dask.config.set(scheduler="sync"),
        pytest.raises(Killed),
    ):
        yield


def test_a_killed_process_resumes_with_only_the_missing_tiles(tmp_path):
    x, out = store(tmp_path / "a", A, (8, 8)), tmp_path / "c"
    program = f"""
import dask, daskblas, os, signal
dask.config.set({{"scheduler": "sync", "daskblas.memory": "20kB"}})
replace, left = os.replace, iter(range(81))
os.replace = lambda *a: replace(*a) if next(left, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
x = daskblas.from_zarr({str(tmp_path / "a")!r})
daskblas.to_zarr(daskblas.matmul(x, (x + 1).T), {str(out)!r})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    for opener in (daskblas.from_zarr, lambda path: daskblas.gram(da.from_zarr(str(path)))):
        with pytest.raises(UnfinishedError):
            opener(out)
    holes = np.isnan(load(out))
    assert holes.sum() == (144 - 79) * 64
    assert_same(load(out)[~holes], (A @ (A + 1).T)[~holes])

    with budget("20kB", workers=1):
        report = daskblas.to_zarr(daskblas.matmul(x, (x + 1).T), out)
    assert report.tiles_skipped > 0
    assert 2 * 64 * holes.sum() <= report.flops <= 2 * 64 * (holes.sum() + 8 * 64)
    assert_same(daskblas.from_zarr(out), A @ (A + 1).T)
    assert len(snapshot(out)) == 144 + 1


RESULTS = {
    "gemm": (lambda x: daskblas.matmul(x, x[:64]), A @ A[:64]),
    "symmetric": (lambda x: daskblas.matmul(x, x.T), A @ A.T),
    "hermitian": (lambda x: daskblas.gram(x + 1j * x[::-1]), (A - 1j * A[::-1]).T @ (A + 1j * A[::-1])),
    "centred": (lambda x: daskblas.gram(x - x.mean(0)) / 95, np.cov(A.T)),
    "numpy": (lambda x: daskblas.matmul(daskblas.matmul(x, A.T), x), A @ A.T @ A),
    "copy": (lambda x: x.T * 2, A.T * 2),
}


@settings(max_examples=settings().max_examples // 3)  # each is three runs
@given(
    st.sampled_from(list(RESULTS)),
    st.integers(1, 24),
    st.sampled_from([{"chunks": (8, 8)}, {"chunks": (16, 8)}, {"chunks": (4, 4), "shards": (12, 12)}]),
    st.lists(st.tuples(st.sampled_from(["50kB", "100kB", "1GB"]), st.integers(1, 5)), min_size=2, max_size=2),
)
def test_resuming_on_another_cluster(name, step, options, clusters):
    build, wanted = RESULTS[name]
    with folder() as path:
        x = store(path / "a", A, (16, 8))
        with budget(*clusters[0]), killed_at(step):
            daskblas.to_zarr(build(x), path / "c", **options)
        with budget(*clusters[1]):
            daskblas.to_zarr(build(da.from_zarr(str(path / "a"))), path / "c", **options)
            assert_same(daskblas.from_zarr(path / "c"), wanted)
            before = {file: file.stat().st_mtime_ns for file in (path / "c").rglob("*")}
            assert daskblas.to_zarr(build(x), path / "c", **options).tasks == 0
        assert before == {file: file.stat().st_mtime_ns for file in (path / "c").rglob("*")}


@pytest.mark.parametrize("step", range(2, 12))
def test_a_killed_overwrite_never_mixes_old_and_new(tmp_path, step):
    daskblas.to_zarr(np.ones((4, 4)), tmp_path, chunks=(2, 2))
    new = np.full((4, 4), 2.0)
    with killed_at(step):
        daskblas.to_zarr(new, tmp_path, chunks=(2, 2), overwrite=True)
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path)
    try:
        daskblas.to_zarr(new, tmp_path, chunks=(2, 2))
    except OutputExistsError:
        daskblas.to_zarr(new, tmp_path, overwrite=True)
    assert_same(daskblas.from_zarr(tmp_path), new)


@pytest.mark.parametrize("finished", [False, True])
def test_anything_but_the_same_run_is_refused(tmp_path, finished):
    x, shift, out = store(tmp_path / "a", A, (16, 16)), np.arange(64.0), tmp_path / "c"
    if finished:
        daskblas.to_zarr(daskblas.gram(x - shift), out)
    else:
        with killed_at(5):
            daskblas.to_zarr(daskblas.gram(x - shift), out)
    before = snapshot(out)
    for other, options in [
        (daskblas.gram(x + shift), {}),
        (daskblas.gram(x - shift[::-1]), {}),
        (daskblas.gram((x - shift)[1:]), {}),
        (daskblas.gram(x - shift, dtype="f4"), {}),
        (daskblas.gram((x - shift).map_blocks(np.copy)), {}),
        (daskblas.gram(x - shift), {"chunks": (8, 8)}),
        (daskblas.gram(x - shift), {"resume": False}),
    ]:
        with pytest.raises(OutputExistsError, match="overwrite=True"):
            daskblas.to_zarr(other, out, **options)
    zarr.open_array(tmp_path / "a")[0, 0] = 5
    with pytest.raises(OutputExistsError, match="inputs that have changed"):
        daskblas.to_zarr(daskblas.gram(x - shift), out)
    assert snapshot(out) == before


def test_a_result_with_no_fingerprint_never_resumes(tmp_path):
    x = daskblas.from_function(lambda rows, columns: A[rows, columns], A.shape, A.dtype)
    daskblas.to_zarr(x, tmp_path, resume=False)
    with pytest.raises(OutputExistsError, match="cannot be fingerprinted"):
        daskblas.to_zarr(x, tmp_path)


def test_overwrite_computes_everything_anew(tmp_path):
    c = daskblas.gram(store(tmp_path / "a", A, (16, 16)))
    first = daskblas.to_zarr(c, tmp_path / "c")
    assert daskblas.to_zarr(c, tmp_path / "c", overwrite=True).flops == first.flops > 0


def test_lost_and_short_objects_of_a_finished_result_are_made_again(tmp_path):
    c = daskblas.gram(store(tmp_path / "a", A, (16, 16)))
    daskblas.to_zarr(c, tmp_path / "c")
    (tmp_path / "c/c/0/1").unlink()
    (tmp_path / "c/c/3/3").write_bytes(b"short")
    daskblas.to_zarr(c, tmp_path / "c")
    assert_same(daskblas.from_zarr(tmp_path / "c"), A.T @ A)


def before_each_write(action):
    write = Writer.write
    return mock.patch.object(Writer, "write", lambda *args: (action(), write(*args)))


def test_an_input_that_changes_during_the_run(tmp_path):
    c = daskblas.gram(store(tmp_path / "a", A, (16, 16)))
    with (
        before_each_write(lambda: os.utime(tmp_path / "a/c/0/0", (1, 1))),
        pytest.raises(StoreError, match="changed during the run"),
    ):
        daskblas.to_zarr(c, tmp_path / "c")
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path / "c")


def test_an_input_that_was_replaced_since_it_was_opened(tmp_path):
    x = store(tmp_path / "a", A, (16, 16))
    store(tmp_path / "a", A.view("i8"), (16, 16), overwrite=True)
    with pytest.raises(StoreError, match="open it again"):
        daskblas.to_zarr(daskblas.gram(x), tmp_path / "c")


def test_a_task_does_not_write_into_the_array_that_replaced_its_own(tmp_path):
    with (
        before_each_write(lambda: store(tmp_path, np.ones((4, 4)), (4, 4), overwrite=True)),
        pytest.raises(StoreError, match="another run"),
    ):
        daskblas.to_zarr(np.eye(4), tmp_path)
    assert_same(load(tmp_path), np.ones((4, 4)))


def test_an_unfinished_result_in_record_format_1_resumes(tmp_path):
    """The file was written by the first release. Records and fingerprints must keep their meaning."""
    (tmp_path / "zarr.json").write_bytes(
        (Path(__file__).parents[1] / "data/unfinished-format-1.json").read_bytes()
    )
    (tmp_path / "c/0").mkdir(parents=True)
    (tmp_path / "c/0/0").write_bytes(np.full((2, 2), -1.0, "<f8").tobytes())
    with budget("1MB", workers=1):
        daskblas.to_zarr(format_1_recipe(), tmp_path)
    x = np.sqrt(np.arange(12.0).reshape(4, 3) + 1)
    assert_same(daskblas.from_zarr(tmp_path)[2:], (2 * x @ x.T + 0.5 * np.arange(4.0))[2:])


def format_1_recipe():
    x = da.sqrt(da.from_array(np.arange(12.0).reshape(4, 3), 2) + 1)
    return daskblas.gemm(x, x.T, np.arange(4.0), alpha=2, beta=0.5)


def test_a_newer_record_is_not_guessed_at(tmp_path):
    daskblas.to_zarr(np.eye(2), tmp_path)
    document = json.loads((tmp_path / "zarr.json").read_text())
    document["attributes"]["daskblas"] = json.dumps({"format": 3})
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(StoreError, match="upgrade daskblas"):
        daskblas.from_zarr(tmp_path)


def test_the_refusal_of_another_method_names_the_budget(tmp_path):
    a = values((64, 64))
    with budget("100kB"):
        daskblas.to_zarr(daskblas.linalg.qr(a, mode="r"), tmp_path)
    with pytest.raises(OutputExistsError, match="another memory budget"):
        daskblas.to_zarr(daskblas.linalg.qr(a, mode="r"), tmp_path)
