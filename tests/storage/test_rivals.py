"""Two runs at one output."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest

import daskblas
from daskblas.errors import OutputExistsError, StoreError, UnfinishedError
from daskblas.storage import claim
from daskblas.storage.locate import locate
from daskblas.storage.output import Output
from daskblas.storage.writer import Writer
from tests.engine.test_resume import killed_at
from tests.helpers import budget, load, store, values
from tests.proxy import proxy_to
from tests.saboteur import until

ONES, TWOS = np.ones((4, 4)), np.full((4, 4), 2.0)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(claim, "SECONDS_FOR_A_TIE", 0.3)
    monkeypatch.setattr(claim, "_SECONDS_BETWEEN_LOOKS", 0.02)
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A URL and its storage options."""
    if request.param == "disk":
        return str(tmp_path / "c"), None
    return request.getfixturevalue("s3_folder"), request.getfixturevalue("s3").options


def write(x, place, **options):
    return daskblas.to_zarr(x, place[0], None, place[1], **{"chunks": (2, 2)} | options)


def read(place):
    return daskblas.from_zarr(place[0], None, place[1]).compute()


@contextmanager
def paused_in(owner, name, action):
    """Do `action` in a thread, which waits within the block at its first call of that function."""
    reached, go_on, function = threading.Event(), threading.Event(), getattr(owner, name)

    def pausing(*args):
        if not reached.is_set():
            reached.set()
            go_on.wait()
        return function(*args)

    with mock.patch.object(owner, name, pausing), ThreadPoolExecutor(1) as pool:
        future = pool.submit(action)
        try:
            until(lambda: reached.is_set() or future.done())
            yield future
        finally:
            go_on.set()


@pytest.mark.parametrize(("owner", "name"), [(Output, "begin"), (Writer, "write"), (Output, "finish")])
def test_the_second_run_is_refused(place, owner, name):
    with paused_in(owner, name, lambda: write(ONES, place)) as first:
        with pytest.raises(OutputExistsError):
            write(TWOS, place)
        with pytest.raises(
            OutputExistsError, match=rf"another run \(process {os.getpid()} on .*\) is writing"
        ):
            write(TWOS, place, overwrite=True)
    first.result()
    assert (read(place) == ONES).all()
    assert locate(place[0], None, place[1]).names() == ["c", "zarr.json"]


def test_a_run_that_was_overtaken_before_its_claim_looks_again(place):
    with paused_in(Output, "claimed", lambda: write(ONES, place)) as first:
        write(TWOS, place)
    with pytest.raises(OutputExistsError, match="finished result of another computation"):
        first.result()
    assert (read(place) == TWOS).all()


@pytest.mark.parametrize("overwrite", [False, True])
def test_runs_that_start_at_the_same_moment(place, overwrite, monkeypatch):
    monkeypatch.setattr(claim, "SECONDS_FOR_A_TIE", 60)
    barrier, claimed, met = threading.Barrier(3), Output.claimed, threading.local()

    def together(output):
        if not hasattr(met, "others"):
            met.others = barrier.wait()
        return claimed(output)

    with mock.patch.object(Output, "claimed", together), ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(write, i * ONES, place, overwrite=overwrite) for i in range(3)]
    done = [i for i, run in enumerate(runs) if not isinstance(run.exception(), OutputExistsError)]
    assert len(done) == (3 if overwrite else 1) and all(runs[i].result() for i in done)
    [value] = np.unique(read(place))
    assert value in done


def test_the_same_run_twice_at_once(place):
    with paused_in(Writer, "write", lambda: write(ONES, place)) as first:
        write(ONES, place)
    first.result()
    assert (read(place) == ONES).all()


def left_elsewhere(path, age=0):
    """An unfinished run, with the claim of a client on another machine."""
    with killed_at(4):
        daskblas.to_zarr(ONES, path, chunks=(2, 2))
    [file] = path.glob(f"{claim.PREFIX}*")
    fields = json.loads(file.read_text()) | {"machine": "other", "host": "far", "time": time.time() - age}
    file.write_text(json.dumps(fields))
    return file, fields


def test_a_run_killed_on_another_machine_resumes_at_once(tmp_path, monkeypatch):
    file, _ = left_elsewhere(tmp_path)
    monkeypatch.setattr(claim.time, "sleep", None)
    daskblas.to_zarr(ONES, tmp_path)
    assert not file.exists() and (load(tmp_path) == ONES).all()


@pytest.mark.parametrize(("age", "silence"), [(0, 0.2), (1000, 1000)])
def test_a_silent_claim_from_another_machine_lapses(tmp_path, monkeypatch, age, silence):
    monkeypatch.setattr(claim, "SECONDS_OF_SILENCE", silence)
    file, _ = left_elsewhere(tmp_path, age)
    daskblas.to_zarr(TWOS, tmp_path, overwrite=True)
    assert not file.exists() and (load(tmp_path) == TWOS).all()


def test_a_claim_from_another_machine_that_is_renewed_holds(tmp_path, monkeypatch):
    file, fields = left_elsewhere(tmp_path)
    monkeypatch.setattr(
        claim.time, "sleep", lambda _: file.write_text(json.dumps(fields | {"time": time.time()}))
    )
    with pytest.raises(OutputExistsError, match=r"process \d+ on far"):
        daskblas.to_zarr(TWOS, tmp_path, overwrite=True)
    assert list(tmp_path.glob(f"{claim.PREFIX}*")) == [file]


def test_a_claim_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "SECONDS_BETWEEN_HEARTBEATS", 0.01)
    with paused_in(Writer, "write", lambda: daskblas.to_zarr(ONES, tmp_path)):
        [file] = tmp_path.glob(f"{claim.PREFIX}*.json")
        first = file.read_text()
        until(lambda: file.read_text() != first)
    assert sorted(os.listdir(tmp_path)) == ["c", "zarr.json"]


def orphan(place, zarr_format=3):
    """The writer of a task whose client is dead."""
    output = Output(locate(place[0], None, place[1]), None)
    output.prepare((4, 4), ONES.dtype, (2, 2), {"zarr_format": zarr_format}, overwrite=False, resume=True)
    output.begin()
    return lambda: output.writer.write((range(4), range(4)), ONES)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("call", ["write_bytes", "replace"])
def test_a_late_file_of_a_dead_run_spoils_nothing(tmp_path, call, zarr_format):
    with paused_in(Path, call, orphan((tmp_path, None), zarr_format)) as late:
        write(TWOS, (tmp_path, None), overwrite=True, zarr_format=zarr_format)
    with pytest.raises(StoreError, match="another run has replaced"):
        late.result()
    assert (load(tmp_path) == TWOS).all() and not list(tmp_path.rglob("*partial"))


@pytest.mark.parametrize("arrives", ["before the new object", "after the new run"])
def test_a_late_upload_of_a_dead_run_spoils_nothing(s3, s3_folder, arrives):
    place, gate = (s3_folder, s3.options), threading.Event()
    with proxy_to(s3) as proxy, ThreadPoolExecutor(1) as pool:
        proxy.fault = lambda method, path: gate if path.endswith("/c/0/0") else None
        late = pool.submit(orphan((s3_folder, proxy.options)))
        until(lambda: proxy.held)
        with paused_in(Writer, "write", lambda: write(TWOS, place, overwrite=True)) as new:
            if arrives == "before the new object":
                gate.set()
                late.exception()
        new.result()
        gate.set()
        late.exception()
    assert (read(place) == TWOS).all()


def test_a_server_without_conditional_writes(s3, s3_folder):
    with proxy_to(s3) as proxy:
        faults = iter([501])
        proxy.fault = lambda method, path: next(faults, None) if "/c/" in path else None
        for retries in (1, 0):
            assert write(ONES, (s3_folder, proxy.options), chunks=(4, 4), overwrite=True).retries == retries
    assert proxy.conditional == 1 and (read((s3_folder, s3.options)) == ONES).all()


def test_ctrl_c_without_a_client_ends_the_other_threads(tmp_path):
    x, calls, ended = store(tmp_path / "a", values((64, 64)), (8, 8)), iter(range(99)), threading.Event()
    write_object, outcome = Writer._put, []

    def interrupted(*args):
        if next(calls):
            raise KeyboardInterrupt
        ended.wait()
        try:
            outcome.append(write_object(*args))
        except Exception as error:
            outcome.append(error)

    with (
        mock.patch.object(Writer, "_put", interrupted),
        budget("30kB"),
        dask.config.set(scheduler="threads"),
    ):
        with pytest.raises(KeyboardInterrupt):
            daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c")
        ended.set()
        until(lambda: outcome)
    assert outcome != [None] and os.listdir(tmp_path / "c") == ["zarr.json"]
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path / "c")
