"""The short way to S3: when it is taken, and that it changes nothing but the cost."""

import itertools
import uuid

import numpy as np
import pytest

from daskblas.core.meter import Meter, metering
from daskblas.errors import AccessError, NotFoundError
from daskblas.storage import wire
from daskblas.storage.locate import locate
from tests.proxy import proxy_to, retrying_at_once

DATA = np.random.default_rng(0).bytes(3 * 2**20 + 5)


@pytest.fixture
def proxy(s3):
    with proxy_to(s3) as proxy, retrying_at_once():
        yield proxy


@pytest.fixture
def sent(monkeypatch):
    """The methods of the requests that go by wire."""
    methods, exchange = [], wire.Wire._exchange
    monkeypatch.setattr(wire.Wire, "_exchange", lambda *args: methods.append(args[1]) or exchange(*args))
    return methods


def opened(url, options, **config):
    """A folder with a file system of its own, that has made its first read."""
    config = {"user_agent_extra": uuid.uuid4().hex, **config}
    folder = locate(url, None, options | {"config_kwargs": config})
    folder.put("first", b"1")
    assert folder.get("first") == b"1"
    return folder


@pytest.mark.parametrize("checksums", ["when_supported", "when_required"])
@pytest.mark.parametrize("key", ["c/0/1", "a b+c%20=ü/~(1)&x"])
def test_the_wire_and_s3fs_see_the_same_objects(s3, s3_folder, sent, checksums, key):
    folder, fs = opened(s3_folder, s3.options, request_checksum_calculation=checksums), s3.filesystem()
    with metering(Meter()) as meter:
        for data in (DATA, b""):
            folder.put(key, data)
            assert fs.cat_file(f"{s3_folder}/{key}") == data == folder.get(key)
        fs.pipe_file(f"{s3_folder}/{key}", DATA)
        assert (folder.get(key, 5, 99), folder.get(key, -7)) == (DATA[5:99], DATA[-7:])
        assert folder.get(f"{key}-absent") is None
    assert sent == ["PUT", "GET"] * 2 + ["GET"] * 3
    assert "retries" not in meter.snapshot()


@pytest.mark.parametrize(
    "options",
    [
        {"s3_additional_kwargs": {"Metadata": {"owner": "me"}}},
        {"requester_pays": True},
        {"client_kwargs": {"verify": False}},
    ],
)
def test_anything_unusual_stays_with_s3fs(s3, s3_folder, sent, options):
    folder = opened(s3_folder, s3.options | options)
    folder.put("x", DATA)
    assert folder.get("x") == DATA
    assert not sent


def test_a_refused_wire_is_given_up(s3_folder, proxy, sent):
    folder, faults = opened(s3_folder, proxy.options), iter([403])
    proxy.fault = lambda method, path: next(faults, None)
    folder.put("x", DATA)
    assert folder.get("x") == DATA
    assert sent == ["PUT"]


def test_s3fs_names_the_cause(s3, s3_folder, proxy):
    folder = opened(s3_folder, proxy.options)
    proxy.fault = lambda method, path: 403
    with pytest.raises(AccessError, match="check the credentials"):
        folder.get("first")

    s3.filesystem().mkdir(bucket := uuid.uuid4().hex)
    folder = opened(f"s3://{bucket}/a", s3.options)
    s3.filesystem().rm(bucket, recursive=True)
    with pytest.raises(NotFoundError, match="does not exist"):
        folder.get("first")


def test_a_body_that_is_damaged_on_its_way_is_sent_again(s3, s3_folder, proxy, sent):
    if not s3.is_minio:
        pytest.skip("moto checks no checksum")
    folder, faults = opened(s3_folder, proxy.options), itertools.cycle(["flip", None])
    folder.put("x", b"")
    proxy.fault = lambda method, path: next(faults)
    with metering(Meter()) as meter:
        folder.put("x", DATA)
        assert folder.get("x") == DATA
    assert meter.snapshot()["retries"] == 2
    assert sent == ["PUT", "PUT", "GET"]
