"""The life of scratch folders, and `daskblas clean`."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest

import daskblas
from daskblas.cli import main
from daskblas.engine.writing import WriteGraph
from daskblas.errors import StoreError
from daskblas.storage import scratch as module
from daskblas.storage.scratch import MARKER, Scratch
from daskblas.storage.writer import Writer
from tests.helpers import snapshot, store, values
from tests.saboteur import until
from tests.stencil_reference import forced

BLOCK = np.arange(1000.0)


@pytest.fixture
def clean(capsys):
    def clean(*arguments):
        assert main(["clean", "--json", *map(str, arguments)]) == 0
        rows = json.loads(capsys.readouterr().out)
        return {row["folder"].rsplit("/daskblas-", 1)[-1]: row["state"] for row in rows}

    return clean


def left(root, name, **beat):
    """A scratch folder whose user has this sign, or none."""
    scratch = Scratch(str(root), name)
    scratch.create()
    scratch.put(BLOCK, "block")
    marker = json.loads(bytes(scratch.folder.get(MARKER)))
    scratch.release()
    if beat:
        scratch.folder.put(MARKER, json.dumps(marker | {"users": [marker["users"][0] | beat]}).encode())


@pytest.mark.parametrize("on_s3", [False, True])
def test_only_the_scratch_of_dead_runs_goes(request, tmp_path, clean, on_s3):
    root = request.getfixturevalue("s3_folder") if on_s3 else str(tmp_path)
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    with mock.patch.dict("fsspec.config.conf", s3=request.getfixturevalue("s3").options if on_s3 else {}):
        left(root, "released")
        left(root, "killed", pid=ended.pid)
        left(root, "long-silent", machine="other", time=time.time() - 4000)
        left(root, "far", machine="other", pid=ended.pid, time=time.time() - 600)
        left(root, "clock-ahead", machine="other", time=time.time() + 10**6)
        dead, live = ["released", "killed", "long-silent"], dict.fromkeys(["far", "clock-ahead"], "in use")
        with Scratch(root, "mine") as mine, dask.config.set({"daskblas.scratch": root}):
            assert clean("--explain") == dict.fromkeys(dead, "dead") | live | {"mine": "in use"}
            assert clean() == dict.fromkeys(dead, "removed") | live | {"mine": "in use"}
            mine.check_visible()
        assert clean(root) == live


def test_nothing_but_scratch_goes(tmp_path, clean):
    root, outside = tmp_path / "root", tmp_path / "outside"
    left(outside, "linked")
    left(root, "dead")
    left(root / "deeper", "nested")
    left(root, "renamed")
    (root / "daskblas-renamed").rename(root / "mine")
    (root / "daskblas-link").symlink_to(outside / "daskblas-linked")
    (root / "daskblas-file").write_text("text")
    store(root / "daskblas-result.zarr", values((4, 4)), (2, 2))
    for name, marker in enumerate(["", "[]", "{}", '{"format": 2}', '{"format": 1, "users": [{}]}']):
        (root / f"daskblas-{name}").mkdir()
        (root / f"daskblas-{name}" / MARKER).write_text(marker)
    before = {file: data for file, data in snapshot(tmp_path).items() if "daskblas-dead" not in str(file)}
    (root / "daskblas-dead" / "link").symlink_to(outside)
    assert clean(root) == {"dead": "removed"}
    assert snapshot(tmp_path) == before and not (root / "daskblas-dead").exists()


def test_the_table_and_a_folder_that_cannot_be_removed(tmp_path, capsys):
    assert main(["clean", str(tmp_path / "absent")]) == 0
    assert "no scratch in" in capsys.readouterr().out
    left(tmp_path, "a")
    with mock.patch("os.remove", side_effect=PermissionError(13, "Permission denied")):
        assert main(["clean", str(tmp_path)]) == 1
    assert "cannot delete" in capsys.readouterr().err
    assert main(["clean", str(tmp_path)]) == 0
    assert capsys.readouterr().out.split()[::3] == ["removed", str(tmp_path / "daskblas-a")]


def test_a_named_folder_is_adopted_and_lives_while_any_user_does(tmp_path, clean):
    left(tmp_path, "name")
    first, second, out = Scratch(str(tmp_path), "name"), Scratch(str(tmp_path), "name"), np.empty(1000)
    first.create()
    second.create()
    second.release()
    pickle.loads(pickle.dumps(first)).remove()
    assert clean(tmp_path) == {"name": "in use"}
    first.load("block", (1000,), out.dtype, ..., out)
    assert (out == BLOCK).all()
    first.release()
    assert clean(tmp_path) == {"name": "removed"}


def test_heartbeats_are_renewed_but_bring_no_folder_back(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "SECONDS_BETWEEN_HEARTBEATS", 0.01)
    with Scratch(str(tmp_path)) as scratch:
        marker = Path(scratch.folder.path, MARKER)
        first = marker.read_text()
        until(lambda: marker.read_text() != first)
        with scratch._heartbeats._lock:
            scratch.folder.remove()
        scratch._mark(scratch._heartbeats.beat())
        scratch.put(BLOCK, "late")
        assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("keeps", "resumable"), [(True, True), (True, False), (False, True)])
def test_scratch_outlives_a_failure_only_for_a_run_that_resumes_from_it(tmp_path, clean, keeps, resumable):
    u = store(tmp_path / "u", values((40, 40)), (20, 20))
    with forced((2, False, 2)):
        x = daskblas.jacobi(
            u if resumable else daskblas.from_function(lambda *box: np.ones(u.shape)[box], u.shape, float), 4
        )
        with (
            dask.config.set({"daskblas.scratch": str(tmp_path / "scratch")}, scheduler="sync"),
            mock.patch.object(WriteGraph, "__getattribute__", _keeping(keeps)),
            mock.patch.object(Writer, "write", side_effect=StoreError),
            pytest.raises(StoreError),
        ):
            daskblas.to_zarr(x, tmp_path / "out", resume=resumable)
    assert list(clean(tmp_path / "scratch").values()) == ["removed"] * (keeps and resumable)


def _keeping(keeps):
    return lambda work, name: keeps if name == "keeps_scratch" else object.__getattribute__(work, name)
