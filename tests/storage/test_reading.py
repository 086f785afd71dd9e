import os
import shutil
from unittest import mock

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

import daskblas
from daskblas.core.meter import Meter, metering
from daskblas.errors import CorruptChunkError, NotFoundError, StoreError
from daskblas.storage import local
from daskblas.storage.locate import locate
from daskblas.storage.reader import StoredArray
from tests.helpers import assert_same, budget, folder, load, store, values

ENCODINGS = {
    "plain": {},
    "zstd": {"compressors": ZstdCodec()},
    "blosc and checksum": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "blosc": {"compressors": BloscCodec()},
    "big-endian zstd": {"serializer": BytesCodec(endian="big"), "compressors": ZstdCodec(checksum=True)},
    "v2 Fortran blosc": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "dotted keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "sharded": {"shards": (14, 15)},
    "sharded zstd": {"shards": (14, 15), "compressors": ZstdCodec()},
    "index first": {"serializer": ShardingCodec(chunk_shape=(1, 5), index_location="start")},
    "compressed shard": {"serializer": ShardingCodec(chunk_shape=(1, 5)), "compressors": GzipCodec()},
    "v2": {"zarr_format": 2},
    "v2 Fortran": {"zarr_format": 2, "order": "F"},
    "v2 Fortran zlib": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()},
    "v2 shuffled": {"zarr_format": 2, "filters": [numcodecs.Shuffle(8)]},
    "v2 nested keys": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}

pytestmark = pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("opener", [daskblas.from_zarr, da.from_zarr])
def test_every_encoding_is_read_and_written(tmp_path, name, opener):
    a = values((30, 23))
    store(tmp_path / "a", a, (7, 5), **ENCODINGS[name])
    x = opener(str(tmp_path / "a"))
    assert_same(x, a)
    with budget("30kB"):
        daskblas.to_zarr(daskblas.matmul(x, x.T[:, 3:]), tmp_path / "c", chunks=(7, 5), **ENCODINGS[name])
    assert_same(load(tmp_path / "c"), a @ a.T[:, 3:])
    assert daskblas.to_zarr(
        daskblas.matmul(x, x.T[:, 3:]), tmp_path / "c", chunks=(7, 5), **ENCODINGS[name]
    ).tiles_skipped


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [">f8", "<f8", ">i4", ">c8"])
@pytest.mark.parametrize("compressors", [None, numcodecs.Zstd()])
def test_v2_orders_and_endianness_with_long_rows(tmp_path, order, dtype, compressors):
    a = (values((700, 600)) * 10).astype(dtype)
    x = store(tmp_path, a, (300, 300), zarr_format=2, order=order, compressors=compressors)
    assert_same(daskblas.matmul(x[:300, :], x.T), a[:300] @ a.T, terms=600)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_groups(tmp_path, zarr_format):
    group = zarr.create_group(tmp_path, zarr_format=zarr_format)
    group.create_array("u", data=np.eye(3))
    group.create_group("deep").create_array("v", data=2 * np.eye(3))
    (tmp_path / "notes.txt").write_text("not an array")
    assert_same(daskblas.from_zarr(tmp_path, "deep/v"), 2 * np.eye(3))
    with pytest.raises(StoreError, match=r"is a group.*deep/v, u"):
        daskblas.from_zarr(tmp_path)


@pytest.mark.parametrize("kind", ["memory", "zip", "fsspec"])
def test_other_stores(tmp_path, kind):
    a = values((9, 9))
    place = {
        "memory": zarr.storage.MemoryStore,
        "zip": lambda: zarr.storage.ZipStore(tmp_path / "a.zip", mode="w"),
        "fsspec": lambda: f"memory://{tmp_path.name}",
    }[kind]()
    array = zarr.create_array(place, data=a, chunks=(2, 2), shards=(4, 4))
    assert_same(daskblas.gram(array), a.T @ a)
    assert_same(daskblas.from_zarr(place), a)


def test_a_missing_path_is_named_and_not_created(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        daskblas.from_zarr(tmp_path / "nowhere")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["{", "[]", '{"zarr_format": 3, "node_type": "array"}'])
def test_corrupt_metadata(tmp_path, text):
    (tmp_path / "zarr.json").write_text(text)
    with pytest.raises(StoreError, match=tmp_path.name):
        daskblas.from_zarr(tmp_path)


@pytest.mark.parametrize("shards", [None, (4, 4)])
def test_missing_chunks(tmp_path, shards):
    a = values((8, 8))
    a[2:4, :2] = 7
    x = store(tmp_path, a, (2, 2), shards=shards, fill_value=7, config={"write_empty_chunks": False})
    assert_same(daskblas.gram(x), a.T @ a)
    strict = daskblas.from_zarr(tmp_path, missing_chunks="raise")
    for result in (strict, daskblas.gram(strict)):
        with pytest.raises(NotFoundError, match=r"(c/1/0|\(1, 0\) in shard c/0/0) of .* is missing"):
            result.compute()
    with pytest.raises(ValueError, match="missing_chunks"):
        daskblas.from_zarr(tmp_path, missing_chunks="skip")


@pytest.mark.parametrize("opener", [daskblas.from_zarr, da.from_zarr])
def test_a_result_never_has_missing_chunks_filled(tmp_path, opener):
    daskblas.to_zarr(np.zeros((4, 4), int), tmp_path, chunks=(2, 2))
    assert_same(daskblas.gram(opener(str(tmp_path))), np.zeros((4, 4), int))
    (tmp_path / "c/1/1").unlink()
    with pytest.raises(NotFoundError, match="c/1/1"):
        daskblas.gram(opener(str(tmp_path))).compute()


def test_a_store_that_is_gone_does_not_read_as_fill_values(tmp_path):
    c = daskblas.gram(store(tmp_path / "a", values((8, 8)), (4, 4)))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(NotFoundError):
        c.compute()


@pytest.mark.parametrize("name", ["plain", "zstd", "blosc", "sharded", "v2 Fortran zlib"])
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b"junk" + b])
def test_a_corrupt_chunk_is_named(tmp_path, name, damage):
    x = store(tmp_path, values((28, 30)), (7, 5), **ENCODINGS[name])
    key = "1.1" if name.startswith("v2") else "c/1/1"
    data = (tmp_path / key).read_bytes()
    if name == "sharded" and damage(data).endswith(data):
        data = data[:-1]  # only its index can tell that a plain shard is damaged
    (tmp_path / key).write_bytes(damage(data))
    with pytest.raises(CorruptChunkError, match=key):
        daskblas.gram(x).compute()


@pytest.mark.parametrize("name", ["zstd", "blosc"])
@pytest.mark.parametrize("rows", [1, 5, 700, 2000])  # zstd has four ways to state a size
def test_a_compressed_chunk_of_another_size_is_corrupt(tmp_path, name, rows):
    a = values((rows, 16))
    x = store(tmp_path / "a", a, a.shape, **ENCODINGS[name])
    assert_same(x, a)
    for columns in (15, 17):
        store(tmp_path / str(columns), values((rows, columns)), (rows, columns), **ENCODINGS[name])
        shutil.copy(tmp_path / str(columns) / "c/0/0", tmp_path / "a/c/0/0")
        with pytest.raises(CorruptChunkError):
            x.compute()


def test_a_zip_store_that_is_not_open_yet(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as place:
        zarr.create_array(place, data=np.eye(3))
    assert_same(daskblas.from_zarr(zarr.storage.ZipStore(tmp_path / "a.zip", mode="r")), np.eye(3))


@given(st.data(), st.sampled_from(["plain", "big-endian", "v2 Fortran"]), st.sampled_from("dfD"))
def test_parts_of_chunks_pass_through_a_small_buffer(data, name, dtype):
    chunks = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    a = values([data.draw(st.integers(1, 20)) for _ in chunks])
    box = tuple(range(data.draw(st.integers(0, n - 1)), n, data.draw(st.integers(1, 4))) for n in a.shape)
    out = np.empty([len(x) for x in box], dtype, data.draw(st.sampled_from("CF")))
    with folder() as path, mock.patch.object(local, "_BYTES_IN_CACHE", data.draw(st.integers(8, 400))):
        store(path / "a", a, tuple(chunks), **ENCODINGS[name])
        array = StoredArray.open(locate(path / "a"))
        with metering(Meter()) as meter:
            array.read(box, out)
    assert np.array_equal(out, a[np.ix_(*box)].astype(dtype))
    assert meter.snapshot()["bytes_read"] == len(array.objects_under([box])) * np.prod(chunks) * 8


@pytest.mark.parametrize("change", [-8, 8])
def test_a_part_of_a_large_chunk_of_the_wrong_size_is_refused(tmp_path, change):
    store(tmp_path / "a", values((400, 400)), (400, 400))
    os.truncate(tmp_path / "a/c/0/0", 400 * 400 * 8 + change)
    with pytest.raises(CorruptChunkError, match="c/0/0"):
        StoredArray.open(locate(tmp_path / "a"))[:3, :3]
