"""Storage without each private name of botocore, s3fs and zarr."""

import uuid

import numpy as np
import pytest
import zarr

import daskblas
from daskblas._compat import botocore, s3fs
from daskblas._compat import zarr as private_zarr
from daskblas.bench.servers import BUCKET
from daskblas.errors import StoreError
from daskblas.storage.wire import wire_to
from tests.helpers import assert_same, values
from tests.storage.test_wire import DATA, opened

A = values((8, 8))


@pytest.mark.parametrize("name", ["SIGNER", "REQUEST", "TLS_CONTEXT", "CERTIFICATES", "PROXIES"])
def test_without_a_name_of_botocore_s3fs_does_it_all(s3, s3_folder, monkeypatch, name):
    assert getattr(botocore, name).value is not None
    monkeypatch.setitem(vars(getattr(botocore, name)), "value", None)
    folder = opened(s3_folder, s3.options)
    folder.put("x", DATA)
    assert folder.get("x") == DATA and wire_to(folder._fs, BUCKET) is None


def test_a_client_that_hides_its_settings_gets_no_wire():
    with pytest.warns(RuntimeWarning, match="go through s3fs"):
        assert botocore.verify_and_credentials(object()) == (False, None)


def test_uploads_without_the_coroutine_of_s3fs(s3, s3_folder, monkeypatch):
    assert s3fs.CALL_S3.value is not None
    monkeypatch.setitem(vars(s3fs.CALL_S3), "value", None)
    folder = opened(s3_folder, s3.options | {"requester_pays": True})
    folder.put("x", DATA)
    assert folder.get("x") == DATA


def test_without_zarrs_loop_only_store_objects_are_lost(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(private_zarr.SYNC), "value", None)
    with pytest.raises(StoreError, match="cannot use a MemoryStore"):
        daskblas.to_zarr(A, zarr.storage.MemoryStore())
    for place in (zarr.storage.LocalStore(tmp_path), f"memory://{uuid.uuid4().hex}"):
        daskblas.to_zarr(A, place, compressors="auto")
        assert_same(daskblas.from_zarr(place), A)


def test_a_store_that_daskblas_cannot_open_or_unwrap(monkeypatch):
    assert private_zarr.ENSURE_OPEN.value is not None
    monkeypatch.setitem(vars(private_zarr.ENSURE_OPEN), "value", None)
    monkeypatch.setattr("daskblas.storage.locate.wrapped_by", lambda wrapper: None)
    daskblas.to_zarr(A, store := zarr.storage.WrapperStore(zarr.storage.MemoryStore()))
    assert np.array_equal(daskblas.from_zarr(store).compute(), A)
