"""What is read back from scratch is checked, what is lost is computed again, and nothing is left behind."""

import gc
import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.cluster import lazy_scratch
from daskblas.errors import StoreError
from daskblas.storage.journal import Journal, read_note, write_note
from daskblas.storage.local import LocalFolder
from daskblas.storage.scratch import MARKER, Scratch
from daskblas.storage.writer import Writer
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, load, store, values
from tests.saboteur import until
from tests.stencil_reference import forced
from tests.storage.test_rivals import paused_in

A = values((64, 64))
DEFINITE = A @ A.T + 64 * np.eye(64)
FACTOR = np.linalg.cholesky(DEFINITE).T


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_scratch, "_SECONDS_BETWEEN_LOOKS", 0.01)
    (tmp_path / "scratch").mkdir()
    with budget("40kB"), dask.config.set({"daskblas.scratch": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


@pytest.fixture
def x(tmp_path, scratch):
    return store(tmp_path / "a", DEFINITE, (16, 16))


def flipped(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "zeroed": lambda path: path.write_bytes(bytes(min(512, path.stat().st_size)) + path.read_bytes()[512:]),
    "flipped": flipped,
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}
RESULTS = {
    "cholesky": (linalg.cholesky, FACTOR),
    "solve": (lambda x: linalg.solve(x, A[:, 0]), np.linalg.solve(DEFINITE, A[:, 0])),
    "tiled qr": (lambda x: abs(linalg.qr(x, mode="r")), abs(np.linalg.qr(DEFINITE, "r"))),
    "staged": (lambda x: daskblas.matmul(x.map_blocks(np.copy), x), DEFINITE @ DEFINITE),
}


def objects(scratch, notes=False):
    return sorted(x for x in scratch.glob("*/*") if x.name != MARKER and (x.suffix == ".json") == notes)


@pytest.mark.parametrize(
    ("name", "damage", "notes"),
    [("cholesky", damage, False) for damage in DAMAGES]
    + [(name, "flipped", notes) for name in list(RESULTS)[1:] for notes in (False, True)],
)
def test_a_rerun_computes_again_what_is_damaged(x, scratch, tmp_path, name, damage, notes):
    build, wanted = RESULTS[name]
    with killed_at(20, scratch):
        daskblas.to_zarr(build(x), tmp_path / "c")
    found = objects(scratch, notes)
    assert len(found) > 1
    for path in found[:: 2 if name == "cholesky" else 1]:
        DAMAGES[damage](path)
    daskblas.to_zarr(build(x), tmp_path / "c")
    assert_same(load(tmp_path / "c"), wanted, terms=1000)
    assert not os.listdir(scratch)


def test_a_changed_pivot_in_a_note_is_noticed(scratch, tmp_path):
    x = store(tmp_path / "a", A, (16, 16))
    with killed_at(30, scratch):
        daskblas.to_zarr(linalg.slogdet(x)[1], tmp_path / "c")
    for path in objects(scratch, notes=True):
        note = json.loads(path.read_text())
        note["facts"] = [[name, dtype, "11" * (len(data) // 2)] for name, dtype, data in note["facts"]]
        path.write_text(json.dumps(note))
    daskblas.to_zarr(linalg.slogdet(x)[1], tmp_path / "c")
    assert_same(load(tmp_path / "c"), np.linalg.slogdet(A)[1])


def damaging_the_third_object():
    put, numbers = Scratch.store, iter(range(10**6))

    def damaging(scratch, name, data):
        put(scratch, name, data)
        if not name.endswith(".json") and next(numbers) == 2:
            flipped(Path(scratch.folder.path, name))

    return mock.patch.object(Scratch, "store", damaging)


@pytest.mark.parametrize("name", [*RESULTS, "stencil"])
def test_damage_during_a_run(x, scratch, tmp_path, name):
    build, wanted = RESULTS.get(name) or (lambda x: daskblas.jacobi(x, 6), daskblas.jacobi(x, 6).compute())
    with dask.config.set(scheduler="sync"), forced((2, False, 2)):
        with damaging_the_third_object():
            daskblas.to_zarr(build(x), tmp_path / "c")
        assert_same(load(tmp_path / "c"), wanted, terms=1000)
        lazy = build(x)
        with damaging_the_third_object(), pytest.raises(StoreError, match=r"scratch object .* is damaged"):
            lazy.compute()
        assert_same(lazy.compute(), wanted, terms=1000)


def test_the_same_factorisation_twice_at_once(x, scratch, tmp_path):
    def write():
        return daskblas.to_zarr(linalg.cholesky(x), tmp_path / "c")

    with dask.config.set(scheduler="sync"):
        with paused_in(Writer, "write", write) as second:
            write()
        second.result()
    assert_same(load(tmp_path / "c"), FACTOR)
    assert not os.listdir(scratch)


def test_a_deleted_folder_is_made_again(x, scratch):
    first = linalg.cholesky(x)
    first.compute()
    shutil.rmtree(scratch)
    assert_same(linalg.cholesky(4 * x), 2 * FACTOR)
    assert_same(first, FACTOR)


def test_scratch_goes_with_the_last_array_that_refers_to_it(x, scratch):
    kept, dropped = linalg.cholesky(x) + 1, linalg.cholesky(store(scratch.parent / "b", DEFINITE, (16, 16)))
    assert not os.listdir(scratch)
    dask.compute(kept, dropped)
    assert len(os.listdir(scratch)) == 2
    del dropped
    gc.collect()
    until(lambda: len(os.listdir(scratch)) == 1)
    assert_same(kept, FACTOR + 1)


def test_or_with_the_last_task_on_a_cluster(client, x, scratch):
    gate = scratch.parent / "gate"
    held = x.map_blocks(lambda block: until(gate.exists) or block, meta=x._meta)
    future = client.compute(dask.delayed(np.array)(linalg.cholesky(held)))
    gc.collect()
    [name] = (folder.name.removeprefix("daskblas-") for folder in scratch.iterdir())
    client.cluster.scheduler.loop.add_callback(time.sleep, 0.5)  # a busy moment must not lengthen the pause
    wanted, pause = lazy_scratch._wanted({name})
    assert wanted == {name} and pause <= lazy_scratch._PAUSE_PER_TASK * 1000
    gate.touch()
    assert_same(future.result(), FACTOR)
    del future
    until(lambda: gc.collect() >= 0 and not os.listdir(scratch))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_result_is_synced_before_it_is_marked_finished(tmp_path, zarr_format):
    events, put, out = [], LocalFolder._put, tmp_path / "c"

    def putting(folder, key, data, guard):
        events.extend(["finished"] * (rb"\"complete\":true" in bytes(data)))
        put(folder, key, data, guard)

    with (
        mock.patch.object(LocalFolder, "_put", putting),
        mock.patch("os.fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino)),
    ):
        daskblas.to_zarr(da.from_array(A, 32), out, zarr_format=zarr_format)
    before, after = set(events[: events.index("finished")]), set(events[events.index("finished") :])
    metadata = {x for x in out.iterdir() if x.name in ("zarr.json", ".zattrs", ".zarray")}
    assert {x.stat().st_ino for x in {tmp_path, out, *out.rglob("*")} - metadata} <= before
    assert {x.stat().st_ino for x in {out, *metadata}} <= after


def test_the_note_of_another_step_is_ignored(tmp_path):
    (scratch := Journal(str(tmp_path))).create()
    write_note(scratch, "first", {}, {("order", 0): np.arange(3)})
    scratch.store("second.json", scratch.folder.get("first.json"))
    assert read_note(scratch, "first") is not None and read_note(scratch, "second") is None
    scratch.remove()
