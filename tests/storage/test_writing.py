import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import daskblas
from daskblas.errors import BudgetError, OutputExistsError, OverlapError, StoreError
from tests.helpers import (
    assert_same,
    budget,
    folder,
    load,
    ragged_chunks,
    regular_chunks,
    snapshot,
    store,
    values,
)


@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=12), st.booleans())
def test_round_trip_whatever_the_two_chunkings(data, shape, sharded):
    a = values(shape, data.draw(st.sampled_from(["f8", "c8", "i2", "?"])))
    x = da.from_array(a, data.draw(ragged_chunks(shape))).map_blocks(np.copy)
    options = {"chunks": data.draw(regular_chunks(shape))}
    if sharded and shape:
        options["shards"] = tuple(2 * n for n in options["chunks"])
    with folder() as path:
        daskblas.to_zarr(x, path, **options)
        np.testing.assert_array_equal(load(path), a, strict=True)
        np.testing.assert_array_equal(daskblas.from_zarr(path).compute(), a, strict=True)


def test_each_object_has_one_writer_on_a_cluster(client, tmp_path):
    a = values((100, 100))
    report = daskblas.to_zarr(da.from_array(a, 7), tmp_path, chunks=(10, 10), shards=(50, 20))
    np.testing.assert_array_equal(load(tmp_path), a)
    assert report.bytes_written == pytest.approx(sum(map(len, snapshot(tmp_path).values())), rel=0.02)


def test_rows_become_columns_within_the_budget(tmp_path):
    x = da.random.default_rng(0).random((200, 200), chunks=(4, 200)).map_blocks(np.copy)
    with budget("60kB"):
        report = daskblas.to_zarr(x, tmp_path / "out", chunks=(200, 4))
    assert "scratch" in report.algorithm and report.task_memory_bytes <= 60_000
    assert_same(load(tmp_path / "out"), x.compute())


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("a", [np.arange(5).astype("M8[s]"), np.array(["ab", "c", ""])])
def test_dtypes_that_are_not_numbers(tmp_path, a):
    daskblas.to_zarr(da.from_array(a, 2), tmp_path)
    assert_same(load(tmp_path), a)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_component_joins_its_group(tmp_path, zarr_format):
    daskblas.to_zarr(np.eye(3), tmp_path, "deep/u", zarr_format=zarr_format, attributes={"units": "m"})
    daskblas.to_zarr(np.ones(3), tmp_path, "v")
    group = zarr.open_group(tmp_path, mode="r")
    assert group["deep/u"].attrs["units"] == "m"
    assert_same(group["v"][...], np.ones(3))
    with pytest.raises(StoreError, match="is an array"):
        daskblas.to_zarr(np.ones(3), tmp_path, "v/below")


def test_xarray_opens_a_result(tmp_path):
    daskblas.to_zarr(daskblas.gram(np.eye(3)), tmp_path, "k", dimension_names=["i", "j"])
    assert_same(xr.open_zarr(tmp_path, consolidated=False).k.values, np.eye(3))


def test_many_results_share_their_work(tmp_path):
    a = values((40, 40))
    c = daskblas.matmul(store(tmp_path / "a", a, (10, 10)), a)
    report = daskblas.to_zarr_many({tmp_path / "double": c * 2, tmp_path / "sums": c.sum(0)})
    assert report.flops == 2 * 40**3
    assert_same(load(tmp_path / "double"), 2 * a @ a)
    assert_same(load(tmp_path / "sums"), (a @ a).sum(0))


def test_a_result_chunk_larger_than_the_budget(tmp_path):
    a = values((300, 4))
    x = store(tmp_path / "a", a, (300, 1))
    with budget("100kB"):
        c = daskblas.matmul(x, x.T)
        assert c.numblocks == (1, 1)
        assert daskblas.to_zarr(c, tmp_path / "c").task_memory_bytes <= 100_000
    assert_same(c, a @ a.T)
    assert_same(load(tmp_path / "c"), a @ a.T)


@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 2), (3, 3)])
def test_overwrite_leaves_nothing_of_the_old_array(tmp_path, old, new):
    store(tmp_path, values((6, 6, 6)), (2, 2, 2), zarr_format=old)
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        daskblas.to_zarr(np.eye(2), tmp_path)
    assert snapshot(tmp_path) == before
    daskblas.to_zarr(np.eye(2), tmp_path, overwrite=True, zarr_format=new)
    assert_same(load(tmp_path), np.eye(2))
    assert len(snapshot(tmp_path)) == {2: 3, 3: 2}[new]


def test_overwrite_deletes_only_arrays(tmp_path):
    zarr.create_group(tmp_path / "group").create_array("u", data=np.eye(2))
    (tmp_path / "home").mkdir()
    (tmp_path / "home/thesis.tex").write_text("years of work")
    before = snapshot(tmp_path)
    for name, error in [
        ("group", OutputExistsError),
        ("home", OutputExistsError),
        ("home/thesis.tex", StoreError),
    ]:
        with pytest.raises(error, match=name):
            daskblas.to_zarr(np.eye(2), tmp_path / name, overwrite=True)
    assert snapshot(tmp_path) == before


def test_nothing_is_deleted_before_a_refusal(tmp_path):
    x = store(tmp_path / "a", values((64, 64)), (32, 32))
    store(tmp_path / "out", values((4, 4)), (2, 2))
    c, gone = daskblas.gram(x), store(tmp_path / "gone", values((4, 4)), (2, 2))
    (tmp_path / "gone/zarr.json").unlink()
    before = snapshot(tmp_path)
    with budget("5kB"), pytest.raises(BudgetError, match=r"needs .* kB, but a task may use 5\.00 kB"):
        daskblas.to_zarr(c, tmp_path / "out", overwrite=True)
    for options in (
        {"chunks": (3, 3), "shards": (4, 4)},
        {"nonsense": 1},
        {"dtype": "f4"},
        {"chunks": (0, 1)},
    ):
        with pytest.raises(ValueError, match=r"options|cannot be given"):
            daskblas.to_zarr(c, tmp_path / "out", overwrite=True, **options)
    with pytest.raises(FileNotFoundError):
        daskblas.to_zarr(gone, tmp_path / "out", overwrite=True)
    with pytest.raises(OverlapError):
        daskblas.to_zarr_many({tmp_path / "out": c, tmp_path / "a": c}, overwrite=True)
    with pytest.raises(OverlapError):
        daskblas.to_zarr_many({tmp_path / "out": c, f"{tmp_path}/./out/": x}, overwrite=True)
    assert snapshot(tmp_path) == before


def _through_a_closure(path):
    array = zarr.open_array(path)
    return da.zeros((8, 8), chunks=8).map_blocks(lambda _: array[...], meta=np.empty((0, 0)))


@pytest.mark.parametrize(
    "reader",
    [
        daskblas.from_zarr,
        lambda path: daskblas.gram(daskblas.from_zarr(path)),
        lambda path: daskblas.gram(da.from_zarr(str(path)).cumsum(0)) + 1,
        lambda path: dask.optimize(da.from_zarr(str(path)) + 1)[0],
        lambda path: da.from_delayed(dask.delayed(zarr.load)(str(path)), (8, 8), float),
        lambda path: zarr.open_array(zarr.storage.WrapperStore(zarr.storage.LocalStore(path))),
        _through_a_closure,
    ],
)
@pytest.mark.parametrize("spelling", ["{}/a", "file://{}/a/", "{}/link"])
def test_an_output_that_is_an_input(tmp_path, reader, spelling):
    store(tmp_path / "a", values((8, 8)), (4, 4))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    before = snapshot(tmp_path)
    with pytest.raises(OverlapError, match="input"):
        daskblas.to_zarr(reader(tmp_path / "a"), spelling.format(tmp_path), overwrite=True)
    assert snapshot(tmp_path) == before


def test_an_output_inside_an_input(tmp_path):
    with pytest.raises(OverlapError):
        daskblas.to_zarr(daskblas.gram(store(tmp_path, np.eye(4), (2, 2))), tmp_path / "inside")


def test_an_output_that_workers_cannot_see(client):
    with pytest.raises(StoreError, match="did not arrive"):
        daskblas.to_zarr(np.eye(3), zarr.storage.WrapperStore(zarr.storage.MemoryStore()))


def test_a_progress_bar_shows_on_a_terminal_only(tmp_path):
    program = f"import daskblas, numpy; daskblas.to_zarr(numpy.eye(9), {str(tmp_path)!r}, overwrite=True)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, "-c", program], stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while text := os.read(screen, 4096):
            shown += text
    os.close(screen)
    assert b"100%" in shown


def test_overwrite_leaves_other_files_in_the_folder(tmp_path):
    daskblas.to_zarr(np.eye(4), tmp_path, chunks=(1, 1))
    (tmp_path / "notes.txt").write_text("mine")
    store(tmp_path / "inner", np.ones(3), (1,))
    daskblas.to_zarr(np.ones((2, 2)), tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_same(load(tmp_path / "inner"), np.ones(3))
    assert len(snapshot(tmp_path / "c")) == 1


def test_xarray_masks_no_zero_of_an_integer_result(tmp_path):
    names = {"_ARRAY_DIMENSIONS": ["a", "b"]}
    daskblas.to_zarr(np.eye(4, dtype="i8"), tmp_path, "g", zarr_format=2, attributes=names)
    assert_same(xr.open_zarr(tmp_path, consolidated=False).g, np.eye(4, dtype="i8"))


def test_filters(tmp_path):
    a = np.arange(49.0).reshape(7, 7)
    daskblas.to_zarr(a, tmp_path, chunks=(5, 5), zarr_format=2, filters=[numcodecs.Delta("f8")])
    with pytest.raises(ValueError, match="with these options"):
        daskblas.to_zarr(a, tmp_path, zarr_format=2, filters=[numcodecs.Delta("U3")], overwrite=True)
    assert_same(load(tmp_path), a)


def test_new_attributes_reach_a_finished_result(tmp_path):
    reports = [daskblas.to_zarr(np.eye(2), tmp_path, attributes={"units": units}) for units in "mK"]
    assert (reports[1].tasks, zarr.open_array(tmp_path).attrs["units"]) == (0, "K")
    assert_same(daskblas.from_zarr(tmp_path), np.eye(2))


@pytest.mark.parametrize("odd", [0.0, -0.0, 1e-300])
def test_large_chunks_of_zeros_come_back_bit_for_bit(tmp_path, odd):
    a = np.zeros((800, 400))
    a[401, 7] = odd
    daskblas.to_zarr(a, tmp_path / "a", chunks=(400, 400))
    assert load(tmp_path / "a").tobytes() == a.tobytes()


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")
def test_a_filter_goes_with_a_sharding_serializer(tmp_path):
    a, codecs = values((20, 30)), zarr.codecs
    options = {
        "serializer": codecs.ShardingCodec(chunk_shape=(5, 2)),
        "filters": [codecs.TransposeCodec(order=(1, 0))],
    }
    daskblas.to_zarr(a, tmp_path / "a", chunks=(10, 10), **options)
    np.testing.assert_array_equal(load(tmp_path / "a"), a)
