import itertools
import logging
import pickle
import threading
import traceback

import dask
import dask.array as da
import pytest
import xarray as xr
import zarr

import daskblas
from daskblas.bench.servers import SECRET
from daskblas.errors import (
    AccessError,
    NotFoundError,
    OutputExistsError,
    OverlapError,
    StoreError,
    UnfinishedError,
)
from daskblas.storage.output import Output
from tests.helpers import assert_same, budget, load, store, values
from tests.proxy import proxy_to, retrying_at_once

A = values((512, 512))


@pytest.fixture
def proxy(s3, request):
    client = request.getfixturevalue("client") if "client" in request.fixturenames else None
    with proxy_to(s3) as proxy, retrying_at_once(client):
        yield proxy


@pytest.fixture
def x(s3, s3_folder, proxy):
    """A on the server, opened through the proxy."""
    store(f"{s3_folder}/a", A, (128, 128), storage_options=s3.options)
    return daskblas.from_zarr(f"{s3_folder}/a", storage_options=proxy.options)


@pytest.mark.parametrize("opener", [daskblas.from_zarr, da.from_zarr])
@pytest.mark.parametrize("shards", [None, (256, 256)])
def test_the_plan_is_what_a_counter_outside_sees(client, s3, s3_folder, proxy, opener, shards):
    store(f"{s3_folder}/a", A, (128, 128), shards=shards, storage_options=s3.options)
    a = opener(f"{s3_folder}/a", storage_options=proxy.options)
    # On a busy machine an overdue tile would be started again on the other worker, and read twice.
    with budget("2MB"), dask.config.set({"daskblas.plugins.balance": False}):
        c = daskblas.matmul(a, a)
        proxy.reset()
        plan = daskblas.explain(c)
        assert not proxy.log
        report = daskblas.to_zarr(c, f"{s3_folder}/c", storage_options=proxy.options)
    for figures in (plan, report):
        assert figures.bytes_read == pytest.approx(proxy.bytes_out, rel=0.05)
        assert figures.bytes_written == pytest.approx(proxy.bytes_in, rel=0.05)
        assert figures.requests == pytest.approx(len(proxy.log), rel=0.05)
    assert_same(load(f"{s3_folder}/c", storage_options=s3.options), A @ A, terms=512)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_on_s3(s3, s3_folder):
    data = xr.Dataset({"t": (("y", "x"), A)})
    data.to_zarr(s3_folder, storage_options=s3.options, encoding={"t": {"chunks": (200, 200)}})
    c = daskblas.gram(xr.open_zarr(s3_folder, storage_options=s3.options).t)
    daskblas.to_zarr(c, s3_folder, "gram", s3.options)
    assert_same(daskblas.from_zarr(s3_folder, "gram", s3.options), A.T @ A, terms=512)
    with pytest.raises(StoreError, match="its arrays: gram, t"):
        daskblas.from_zarr(s3_folder, storage_options=s3.options)


@pytest.mark.parametrize(
    "options", [{}, {"compressors": "auto"}, {"chunks": (256, 256), "shards": (512, 512)}]
)
def test_bodies_that_are_streamed(s3, s3_folder, options):
    daskblas.to_zarr(A, s3_folder, storage_options=s3.options, attributes={"long": "x" * 200_000}, **options)
    assert_same(load(s3_folder, storage_options=s3.options), A)
    assert_same(daskblas.from_zarr(s3_folder, storage_options=s3.options), A)


def test_an_object_that_is_uploaded_in_parts(s3, s3_folder):
    a = values((3700, 3700))
    daskblas.to_zarr(a, s3_folder, storage_options=s3.options, chunks=a.shape)
    assert (load(s3_folder, storage_options=s3.options) == a).all()


def test_a_stale_listing_hides_no_chunk(s3, s3_folder):
    array = zarr.create_array(s3_folder, shape=(4, 4), chunks=(2, 2), dtype="f8", storage_options=s3.options)
    array[:, :2] = 1
    zarr.core.sync.sync(array.store.fs._find(array.store.path))
    s3.filesystem().copy(f"{s3_folder}/c/0/0", f"{s3_folder}/c/0/1")
    assert daskblas.vdot(array, array).compute() == 12


@pytest.mark.parametrize("fault", [500, 503, "truncate"])
def test_passing_faults_are_retried_and_counted(x, s3_folder, proxy, fault):
    faults = iter([fault] * 2)
    proxy.fault = lambda method, path: next(faults, None) if path.endswith("/a/c/1/1") else None
    assert daskblas.to_zarr(daskblas.gram(x), f"{s3_folder}/c", storage_options=proxy.options).retries == 2
    assert_same(load(f"{s3_folder}/c", storage_options=proxy.options), A.T @ A, terms=512)


def test_a_failed_run_resumes_until_an_input_changes(client, x, s3, s3_folder, proxy):
    out, puts = f"{s3_folder}/c", itertools.count()
    proxy.fault = lambda method, path: 403 if method == "PUT" and next(puts) > 10 else None
    with budget("1MB"):
        with pytest.raises(AccessError):
            daskblas.to_zarr(daskblas.matmul(x, x), out, storage_options=proxy.options)
        with pytest.raises(UnfinishedError):
            daskblas.from_zarr(out, storage_options=s3.options)
        assert daskblas.to_zarr(daskblas.matmul(x, x), out, storage_options=s3.options).tiles_skipped > 0
    assert_same(daskblas.from_zarr(out, storage_options=s3.options), A @ A, terms=512)
    zarr.open_array(f"{s3_folder}/a", storage_options=s3.options)[0, 0] = 1
    with pytest.raises(OutputExistsError, match="changed"):
        daskblas.to_zarr(daskblas.matmul(x, x), out, storage_options=s3.options)
    daskblas.to_zarr(x[:3], out, storage_options=s3.options, overwrite=True)
    assert len(s3.filesystem().find(out)) == 1 + 4


@pytest.mark.parametrize("name", ["a", "a/", "/a"])
def test_the_input_under_another_name_is_still_the_input(x, s3, s3_folder, name):
    with pytest.raises(StoreError if name == "/a" else OverlapError):
        daskblas.to_zarr(daskblas.gram(x), f"{s3_folder}/{name}", storage_options=s3.options, overwrite=True)
    assert_same(x, A)


def test_a_missing_bucket_or_array(s3, s3_folder):
    with pytest.raises(NotFoundError, match="bucket 'absent' does not exist"):
        daskblas.from_zarr("s3://absent/a", storage_options=s3.options)
    with pytest.raises(NotFoundError, match="bucket 'absent' does not exist"):
        daskblas.to_zarr(A, "s3://absent/a", storage_options=s3.options)
    with pytest.raises(NotFoundError, match="no zarr array"):
        daskblas.from_zarr(s3_folder, storage_options=s3.options)


def test_wrong_credentials(s3, s3_folder):
    if not s3.is_minio:
        pytest.skip("moto accepts any secret")
    wrong = s3.options | {"secret": "wrong-" + SECRET}
    for call in (daskblas.from_zarr, lambda *args: daskblas.to_zarr(A, *args)):
        with pytest.raises(PermissionError, match="check the credentials") as caught:
            call(s3_folder, None, wrong)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_secrets_stay_out_of_graphs_logs_and_errors(client, x, s3_folder, proxy):
    client.run(lambda: logging.getLogger("distributed.worker").setLevel(logging.INFO))
    c = daskblas.matmul(x, x)
    proxy.fault = lambda method, path: 500 if "/a/c/" in path else None
    shown = [
        repr(dict(c.dask)),
        str(daskblas.explain(c)),
        repr([task.args for task in c.dask.layers[c.name].values()]),
    ]
    for call in (c.compute, x.compute, lambda: daskblas.to_zarr(c, f"{s3_folder}/c", None, proxy.options)):
        with pytest.raises(StoreError, match=r"cannot read s3://.*/a/c/") as caught:
            call()
        shown += [*traceback.format_exception(caught.value), repr(pickle.dumps(caught.value))]
    logs = repr(client.get_worker_logs())
    assert "Compute Failed" in logs
    assert SECRET not in "".join(shown) + logs + repr(client.get_events())


def test_credentials_in_a_url_are_refused_without_being_repeated(s3):
    with pytest.raises(ValueError, match="storage_options") as caught:
        daskblas.from_zarr(f"s3://key:{SECRET}/x@bucket/a", storage_options=s3.options)
    assert SECRET not in str(caught.value)


def test_outputs_are_begun_and_finished_side_by_side(x, s3, s3_folder, monkeypatch):
    together, save = threading.Barrier(3, timeout=60), Output._save
    monkeypatch.setattr(Output, "_save", lambda *args: (together.wait(), save(*args))[1])
    daskblas.to_zarr_many({f"{s3_folder}/{i}": x * i for i in range(3)}, s3.options)
    for i in range(3):
        assert_same(load(f"{s3_folder}/{i}", storage_options=s3.options), A * i)
