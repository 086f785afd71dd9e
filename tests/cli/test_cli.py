import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import zarr

from daskblas.cli import main
from tests.helpers import assert_same, load, snapshot, store, values

A, B = values((30, 20)), values((20, 10), seed=1)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("a", A, (8, 8))
    store("b", B, (8, 8))
    return tmp_path


def test_matmul(here, capsys):
    assert main(["matmul", "a", "b", "c", "--explain", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["flops"] == 2 * 30 * 20 * 10
    assert not (here / "c").exists()
    assert main(["matmul", "a", "b", "c", "--memory", "20kB"]) == 0
    assert "tiles skipped" in capsys.readouterr().out
    assert_same(load("c"), A @ B)
    assert main(["matmul", "a", "a", "c", "--transpose-b", "--dtype", "f4", "--overwrite"]) == 0
    assert_same(load("c"), (A @ A.T).astype("f4"))


def test_matmul_from_s3_to_s3_on_a_cluster(s3, s3_folder, shared_cluster):
    store(f"{s3_folder}/a", A, (8, 8), storage_options=s3.options)
    settings = {f"FSSPEC_S3_{name.upper()}": value for name, value in s3.options.items()}
    urls = [f"{s3_folder}/{name}" for name in "aac"]
    command = ["matmul", *urls, "--transpose-a", "--scheduler", shared_cluster.scheduler_address]
    subprocess.run([sys.executable, "-m", "daskblas", *command], env=os.environ | settings, check=True)
    assert_same(load(urls[2], storage_options=s3.options), A.T @ A)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("b a c", "b has 30 rows but a has 10 columns"),
        ("a nowhere c", "no zarr array or group, and no HDF5 file, at"),
        ("a group c", "its arrays: u"),
        ("a b old", "pass --overwrite"),
        ("a b a --overwrite", "overlaps the input"),
        ("a b c --memory 100B", "raise --memory"),
        ("a b c --memory plenty", "--memory must be"),
        ("a b c --dtype int8", "cannot be cast"),
        ("a broken c", "chunk c/0/0"),
    ],
)
def test_a_failure_is_one_line(here, capsys, arguments, message):
    zarr.create_group("group").create_array("u", data=B)
    store("old", A, (8, 8))
    store("broken", B, (8, 8))
    Path("broken/c/0/0").write_bytes(b"junk")
    before = snapshot(here)
    assert main(["matmul", *arguments.split()]) == 1
    shown = capsys.readouterr()
    assert shown.out == "" and shown.err.count("\n") == 1 and message in shown.err
    assert before.items() <= snapshot(here).items()


def test_a_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["matmul", "a"])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.long
def test_demo():
    command = [sys.executable, "-m", "daskblas", "demo", "--size", "500", "--json"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert figures["report"]["flops"] == 2 * 500**3
    assert figures["plan"]["task_memory_bytes"] < 500 * 500 * 8
    assert figures["error"] < 1e-13
