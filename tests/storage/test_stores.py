"""Paths as literal text, arrays on several servers, narrow permissions, and the stores of other libraries."""

import datetime
import ipaddress
import itertools
import json
import uuid
from contextlib import nullcontext
from unittest import mock

import dask
import dask.array as da
import fsspec
import icechunk
import numpy as np
import obstore
import pytest
import zarr
from botocore.httpsession import create_urllib3_context
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import daskblas
from daskblas.bench.servers import BUCKET, KEY, SECRET, s3_server
from daskblas.errors import AccessError, OutputExistsError, StoreError, UsageError
from daskblas.storage import s3 as bodies
from daskblas.storage import wire
from daskblas.storage.leftovers import sweep
from daskblas.storage.locate import locate
from daskblas.storage.scratch import Scratch
from daskblas.storage.writer import Writer
from tests.helpers import assert_same, budget, load, store, values
from tests.proxy import proxy_to, retrying_at_once

A = values((8, 8))


@pytest.fixture
def proxy(s3):
    with proxy_to(s3) as proxy, retrying_at_once():
        yield proxy


@pytest.fixture
def bucket(s3):
    s3.filesystem().mkdir(name := uuid.uuid4().hex)
    return name


@pytest.mark.parametrize("name", ["run[1]", "r*", "run?", "run::1", "run%31"])
@pytest.mark.parametrize("kind", ["s3", "disk", "memory"])
def test_a_path_is_never_a_pattern(s3, s3_folder, tmp_path, kind, name):
    if kind == "memory" and "::" in name:
        pytest.skip("in fsspec's URLs, that chains file systems")
    root = {"s3": s3_folder, "disk": tmp_path, "memory": f"memory://{uuid.uuid4().hex}"}[kind]
    options = s3.options if kind == "s3" else None
    for folder, x in [("run1", A), (name, 2 * A), (name, 3 * A)]:
        daskblas.to_zarr(x, f"{root}/{folder}/out.zarr", None, options, overwrite=True, chunks=(4, 4))
    one, other = (daskblas.from_zarr(f"{root}/{x}/out.zarr", None, options) for x in ("run1", name))
    assert_same(daskblas.matmul(other - one, A), 2 * A @ A)

    with mock.patch.dict(fsspec.config.conf, s3=s3.options):
        for folder in ("run1", name):
            with Scratch(f"{root}/{folder}", "x") as scratch:
                scratch.put(A)
                scratch.release()
                scratch._created = False
        assert [x.state for x in sweep(locate(f"{root}/{name}"), remove=True)] == ["removed"]
        assert len(locate(f"{root}/run1/daskblas-x").listing()) == 2


def test_one_path_on_two_servers(s3, tmp_path, monkeypatch):
    url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    with s3_server(str(tmp_path / "second")) as second:
        keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
        profiles = (
            f"[profile p{x.port}]\nendpoint_url = {x.options['endpoint_url']}\n{keys}" for x in (s3, second)
        )
        (tmp_path / "config").write_text("".join(profiles))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        for server, value in [(s3, 3.0), (second, 1.0)]:
            store(url, np.full((4, 4), value), (2, 2), storage_options=server.options)
        for opener in (daskblas.from_zarr, da.from_zarr):
            a, b = (opener(url, storage_options={"profile": f"p{x.port}"}) for x in (s3, second))
            assert (daskblas.gram(a - b).compute() == 16).all()


@pytest.mark.parametrize("opaque", [False, True])
def test_requests_follow_what_is_read_and_an_archive_may_grow(s3, s3_folder, proxy, opaque):
    options = {"storage_options": s3.options, "compressors": None}
    archive = zarr.create_array(f"{s3_folder}/a", shape=(80_000, 8), chunks=(4, 8), dtype="f8", **options)
    archive[:8], write = A, Writer.write

    def run(change, place):
        x = daskblas.from_zarr(f"{s3_folder}/a", None, proxy.options)[:8]
        with mock.patch.object(Writer, "write", lambda *args: (change(), write(*args))):
            return daskblas.to_zarr(
                daskblas.gram(x.map_blocks(np.copy) if opaque else x), place, None, s3.options
            )

    run(lambda: archive.append(A), f"{s3_folder}/c")
    assert len(proxy.log) < 14 and not any("list-type" in path for _, path in proxy.log)
    assert_same(load(f"{s3_folder}/c", storage_options=s3.options), A.T @ A)
    assert run(list, f"{s3_folder}/c").tasks == 0
    with pytest.raises(StoreError, match="changed during the run"):
        run(lambda: archive.__setitem__(7, 0), f"{s3_folder}/d")
    with pytest.raises(OutputExistsError):
        run(list, f"{s3_folder}/c")


def test_each_page_of_a_listing_is_retried(s3, s3_folder, proxy, monkeypatch):
    s3.filesystem().pipe({f"{s3_folder}/{i}": b"1" for i in range(20)})
    folder, faults = locate(s3_folder, None, proxy.options), itertools.cycle([None, 503])
    call = folder._call
    monkeypatch.setattr(folder, "_call", lambda *args, **more: call(*args, MaxKeys=2, **more))
    proxy.fault = lambda method, path: next(faults)
    assert len(folder.listing()) == 20


@pytest.mark.parametrize("attempts", [3, 12])
def test_aws_max_attempts_counts(s3_folder, proxy, monkeypatch, attempts):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(attempts))
    proxy.fault = lambda method, path: 503
    with pytest.raises(StoreError, match="cannot list"):
        locate(s3_folder, None, proxy.options).listing()
    assert len(proxy.log) == attempts


def allowing(s3, bucket, *actions):
    """The options of an anonymous user who may do just that."""
    if not s3.is_minio:
        pytest.skip("moto lets everybody in")
    statements = [
        {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": [f"s3:{action}"],
            "Resource": [f"arn:aws:s3:::{bucket}" + "/*" * (action != "ListBucket")],
        }
        for action in actions
    ]
    s3.filesystem().call_s3(
        "put_bucket_policy",
        Bucket=bucket,
        Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
    )
    return {"endpoint_url": s3.options["endpoint_url"], "anon": True}


def test_without_permission_to_delete(s3, bucket):
    options, url = allowing(s3, bucket, "GetObject", "PutObject", "ListBucket"), f"s3://{bucket}/c"
    for _ in range(2):
        daskblas.to_zarr(da.from_array(A).map_blocks(np.copy), url, None, options)
    with pytest.raises(AccessError, match="s3:DeleteObject"):
        daskblas.to_zarr(2 * A, url, None, options, overwrite=True)
    assert_same(daskblas.from_zarr(url, None, options), A)


def test_without_permission_to_list(s3, bucket, tmp_path):
    options = allowing(s3, bucket, "GetObject", "PutObject", "DeleteObject")
    store(f"s3://{bucket}/a", A, (4, 4), storage_options=s3.options)
    product = daskblas.gram(daskblas.from_zarr(f"s3://{bucket}/a", None, options))
    assert [daskblas.to_zarr(product, tmp_path / "c").tasks > 0 for _ in range(2)] == [True, False]
    assert_same(load(tmp_path / "c"), A.T @ A)
    with pytest.raises(AccessError, match="s3:ListBucket"):
        daskblas.to_zarr(product, f"s3://{bucket}/c", None, options)


def test_where_an_absent_key_is_denied(s3, s3_folder, proxy, tmp_path):
    a = A * (np.arange(8) < 4)
    store(s3_folder, a, (8, 4), zarr_format=2, fill_value=0, storage_options=s3.options, config={})
    present = ("/.zarray", "/.zattrs", "/0.0")
    proxy.fault = lambda method, path: None if path.endswith(present) else 403
    assert_same(daskblas.from_zarr(s3_folder, None, proxy.options)[:, :4], a[:, :4])
    lenient = zarr.storage.FsspecStore.from_url(
        s3_folder, proxy.options, True, (FileNotFoundError, PermissionError)
    )
    daskblas.to_zarr(
        daskblas.gram(da.from_zarr(zarr.open_array(lenient, mode="r", zarr_format=2))), tmp_path / "c"
    )
    assert_same(load(tmp_path / "c"), a.T @ a)


@pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")
@pytest.mark.parametrize("kind", ["reference", "simplecache"])
def test_inputs_through_other_file_systems(client, s3, s3_folder, tmp_path, kind):
    store(s3_folder, A, (4, 4), zarr_format=2, storage_options=s3.options)
    type(s3.filesystem()).clear_instance_cache()  # one that is tied to fsspec's loop would fail on zarr's
    url, options = (
        f"simplecache::{s3_folder}",
        {"s3": s3.options, "simplecache": {"cache_storage": str(tmp_path / "cache")}},
    )
    if kind == "reference":
        references = {path.rsplit("/", 1)[1]: [f"s3://{path}"] for path in s3.filesystem().find(s3_folder)}
        remote = {"remote_protocol": "s3", "remote_options": s3.options | {"asynchronous": True}}
        url, options = "reference://", {"fo": references, **remote}
    for i, (opener, scheduler) in enumerate(
        itertools.product([da.from_zarr, daskblas.from_zarr], ["threads", client])
    ):
        with dask.config.set(scheduler=scheduler):
            daskblas.to_zarr(daskblas.gram(opener(url, storage_options=options)), tmp_path / str(i))
        assert_same(load(tmp_path / str(i)), A.T @ A)


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("kind", ["obstore", "obstore on s3", "icechunk"])
def test_outputs_in_other_stores(request, s3, s3_folder, tmp_path, kind, on_cluster):
    x = store(tmp_path / "a", a := values((40, 40)), (10, 10))
    if on_cluster:
        request.getfixturevalue("client")
    if kind == "icechunk":
        repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "out")))
    elif kind == "obstore":
        objects = obstore.store.LocalStore(tmp_path / "out", mkdir=True)
    else:
        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        objects = obstore.store.from_url(
            s3_folder, endpoint=s3.options["endpoint_url"], client_options={"allow_http": True}, **keys
        )

    def write(result, **options):
        session = repository.writable_session("main") if kind == "icechunk" else None
        target = session.store if session else zarr.storage.ObjectStore(objects)
        report = daskblas.to_zarr(result, target, "group/c", **options)
        if session and session.has_uncommitted_changes:
            session.commit("a product")
        if session:
            target = repository.readonly_session("main").store
        assert_same(
            daskblas.from_zarr(target, "group/c"),
            found := zarr.open_array(target, path="group/c", mode="r")[...],
        )
        return report, found

    with budget("20kB"):
        assert_same(write(daskblas.matmul(x, x))[1], a @ a)
        assert write(daskblas.matmul(x, x))[0].tasks == 0
        with pytest.raises(OutputExistsError):
            write(x)
        assert_same(write(x[:20].map_blocks(np.negative), overwrite=True)[1], -a[:20])
        q = write(daskblas.linalg.qr(x[:, :4])[0], overwrite=True)[1]
        assert_same(q.T @ q, np.eye(4))


def test_a_store_that_cannot_take_an_output_is_refused_by_name(client, tmp_path):
    (tmp_path / "c.zip").write_bytes(b"precious")
    with pytest.raises(StoreError, match="ZipStore, which cannot replace or delete"):
        daskblas.to_zarr(A, zarr.storage.ZipStore(tmp_path / "c.zip", mode="w"))
    assert (tmp_path / "c.zip").read_bytes() == b"precious"
    with pytest.raises(StoreError, match="MemoryStore, which lies in this process"):
        daskblas.to_zarr(A, zarr.storage.MemoryStore())
    session = icechunk.Repository.create(
        icechunk.local_filesystem_storage(str(tmp_path / "i"))
    ).writable_session("main")
    with pytest.raises(UsageError, match="only zarr version 3"):
        daskblas.to_zarr(A, session.store, zarr_format=2)


def test_a_private_certificate_authority(tmp_path):
    """Its certificate lacks the extensions on which Python 3.13's default context insists."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=private"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(True, None), False)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "public.crt").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "private.key").write_bytes(key.private_bytes(pem, *form))
    with s3_server(str(tmp_path / "s3"), str(tmp_path)) as server, retrying_at_once():
        url, a = f"s3://{BUCKET}/a", values((400, 200))
        daskblas.to_zarr(a, url, None, server.options, chunks=(200, 200))
        assert_same(daskblas.from_zarr(url, None, server.options), a)
        used = wire.wire_to(locate(url, None, server.options)._fs, BUCKET)
        assert used._working and used.tls.check_hostname
        assert used.tls.verify_flags == create_urllib3_context().verify_flags
        used.is_usable = False
        daskblas.to_zarr(-a, url, None, server.options, overwrite=True)
        assert_same(daskblas.from_zarr(url, None, server.options), -a)
        with pytest.raises(StoreError, match=r"(?i)certificate"):
            daskblas.from_zarr(url, None, server.options | {"client_kwargs": {}})


def test_every_request_says_that_the_requester_pays(s3_folder, proxy, monkeypatch):
    def as_in_2026_1(self, method, *lists, **arguments):
        return self._filter_kwargs(method, {k: v for x in (*lists, arguments) for k, v in x.items()})

    monkeypatch.setattr("s3fs.S3FileSystem._get_s3_method_kwargs", as_in_2026_1)
    options, a = proxy.options | {"requester_pays": True}, values((200, 200))
    for _ in range(2):
        daskblas.to_zarr(a, s3_folder, None, options, overwrite=True)
    assert_same(daskblas.from_zarr(s3_folder, None, options), a)
    assert proxy.paid == len(proxy.log)


@pytest.mark.parametrize("fault", [None, "stall", 403])
def test_an_upload_in_parts_is_completed_or_aborted(s3, bucket, proxy, monkeypatch, fault):
    monkeypatch.setattr(bodies, "LARGEST_IN_ONE_PART", 10 * 2**20)
    data, faults = np.random.default_rng(0).bytes(11 * 2**20), iter([fault])
    proxy.fault = lambda method, path: next(faults, None) if "partNumber=2" in path else None
    folder = locate(f"s3://{bucket}/a", None, proxy.options | {"config_kwargs": {"read_timeout": 0.3}})
    with pytest.raises(AccessError) if fault == 403 else nullcontext():
        folder.put("x", data)
        assert folder.get("x") == data
    assert not s3.filesystem().call_s3("list_multipart_uploads", Bucket=bucket).get("Uploads")


@pytest.mark.parametrize("protocol", ["file", "local", "memory"])
def test_two_colons_in_a_url_are_part_of_the_name(protocol, tmp_path):
    url = f"{protocol}://{tmp_path}/run"
    daskblas.to_zarr(da.ones(3), url)
    daskblas.to_zarr(da.zeros(3), f"{url}::v2", overwrite=True)
    assert [daskblas.from_zarr(x).sum().compute() for x in (url, f"{url}::v2")] == [3, 0]


def test_a_url_that_fsspec_would_cut_is_refused():
    with pytest.raises(UsageError, match="at '::'"):
        locate("gs://bucket/run::v2")
