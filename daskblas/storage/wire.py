"""A short way to the objects of a bucket, for the requests that carry the data.

Through s3fs every packet passes an event loop and two copies, and every request a chain of hooks. That takes
cores from BLAS. Here botocore only signs, and the calling thread moves the body between socket and buffer.

Nothing is guessed: a wire repeats the address, region and credentials of a plain request that s3fs has just
made, with botocore's timeouts and TLS settings. It explains no failure either: s3fs tries again.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import ssl
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit
from weakref import WeakKeyDictionary, finalize

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.httpsession import create_urllib3_context, get_cert_path
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync
from zlib_ng.zlib_ng import crc32

from daskblas.storage.folder import Bytes

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(.+)/\d+/([^/]+)/s3/aws4_request,")
_PLAIN_HEADERS = re.compile(
    "authorization|user-agent|host|range|if-match|amz-sdk-.*|x-amzn-trace-id"
    "|x-amz-(date|content-sha256|security-token|checksum-mode)"
)
_PASSING = (408, 409, 416, 429)
_SECONDS_IDLE = 4.0  # S3 closes a connection after five
_SLICE = 2**20  # a timeout applies to a whole `send`

_wires: WeakKeyDictionary[Any, dict[tuple[int, str], Wire | None]] = WeakKeyDictionary()
"""By file system, process and bucket. None where s3fs must do everything."""
_sent: ContextVar[list[Any] | None] = ContextVar("daskblas_sent", default=None)


class WireError(OSError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the server answered with status {status}")
        self.status = status


def crc32_of(data: Bytes) -> str:
    return base64.b64encode(crc32(data).to_bytes(4)).decode()


def wire_to(fs: Any, bucket: str) -> Wire | None:
    wire = _wires.get(fs, {}).get((os.getpid(), bucket))
    return wire if wire is not None and wire.is_usable else None


@contextmanager
def learning(fs: Any, bucket: str, key: str) -> Iterator[None]:
    """Lay a wire, if the block gets `key` through s3fs in the plainest way."""
    known = _wires.setdefault(fs, {})
    if (os.getpid(), bucket) in known:
        yield
        return
    client = fs._s3 or fs.connect()
    client.meta.events.register("before-send.s3.GetObject", _note, unique_id="daskblas-wire")
    token = _sent.set(sent := list[Any]())
    try:
        yield
    finally:
        _sent.reset(token)
    wire = None
    with suppress(
        AttributeError, IndexError, OSError
    ):  # another botocore, or certificates that it alone reads
        wire = _wire_like(sent[-1], key, fs, client)
    known.setdefault((os.getpid(), bucket), wire)


def _note(request: Any, **_: Any) -> None:
    if (sent := _sent.get()) is not None:
        sent.append(request)


def _wire_like(request: Any, key: str, fs: Any, client: Any) -> Wire | None:
    config, url, path = client.meta.config, request.url, f"/{quote(key, '/~')}"
    verify, credentials = client._endpoint.http_session._verify, client._request_signer._credentials
    unusual = fs.s3_additional_kwargs or fs.storage_options.get("session") or config.client_cert or not verify
    if unusual or config.proxies or get_environ_proxies(url) or "?" in url or not url.endswith(path):
        return None
    if not all(_PLAIN_HEADERS.fullmatch(name.lower()) for name in request.headers):
        return None
    region = None
    if signature := request.headers.get("Authorization"):
        found = _SIGNATURE.match(signature.decode() if isinstance(signature, bytes) else signature)
        if found is None or found[1] != sync(fs.loop, credentials.get_frozen_credentials).access_key:
            return None
        region = found[2]
    if tls := create_urllib3_context() if url.startswith("https:") else None:
        tls.check_hostname = True  # urllib3 does that itself
        certificates = get_cert_path(verify)
        tls.load_verify_locations(*(None, certificates) if os.path.isdir(certificates) else (certificates,))
    return Wire(url.removesuffix(path), tls, region, credentials, config, fs.loop)


class Wire:
    """`root` is the bucket's URL. Without a `region`, requests are not signed."""

    def __init__(
        self,
        root: str,
        tls: ssl.SSLContext | None,
        region: str | None,
        credentials: Any,
        config: Any,
        loop: Any,
    ) -> None:
        self._root, self._tls, self._region = root, tls, region
        self._credentials, self._config, self._loop = credentials, config, loop
        self._idle: deque[tuple[HTTPConnection, float]] = deque()
        self._working: set[str] = set()
        self.is_usable = True
        finalize(self, _close_all, self._idle)

    @contextmanager
    def get(self, key: str, headers: Mapping[str, str]) -> Iterator[HTTPResponse]:
        """The response, with its body still to be read."""
        if getattr(self._config, "response_checksum_validation", None) == "when_supported":
            headers = {**headers, "x-amz-checksum-mode": "ENABLED"}
        with self._exchange("GET", key, headers, b"", self._config.read_timeout) as response:
            yield response

    def put(self, key: str, data: Bytes, only_new: bool, patience: float) -> None:
        """The server checks the body: by a checksum where botocore would send one, else by the signature."""
        headers = {"Content-Length": str(len(data))} | ({"If-None-Match": "*"} if only_new else {})
        if getattr(self._config, "request_checksum_calculation", None) == "when_supported":
            headers |= {"x-amz-checksum-crc32": crc32_of(data), "x-amz-sdk-checksum-algorithm": "CRC32"}
        with self._exchange("PUT", key, headers, data, patience) as response:
            response.read()

    @contextmanager
    def _exchange(
        self, method: str, key: str, headers: Mapping[str, str], body: Bytes, patience: float
    ) -> Iterator[HTTPResponse]:
        url, view = f"{self._root}/{quote(key, '/~')}", memoryview(body)
        signed, connection = self._signed(method, url, headers, body), self._connection()
        try:
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(patience)
            slices = (view[i : i + _SLICE] for i in range(0, len(view), _SLICE))
            connection.request(method, urlsplit(url).path, slices if method == "PUT" else None, signed)
            with connection.getresponse() as response:
                if (status := response.status) in (200, 206):
                    yield response
                is_missing = status == 404 and b"<Code>NoSuchKey</Code>" in response.read()
                is_spent = response.isclosed()
        except BaseException as error:
            connection.close()
            self.is_usable &= method in self._working or isinstance(
                error, TimeoutError | ConnectionResetError
            )
            if isinstance(error, ssl.SSLCertVerificationError):  # whether that lasts is for botocore to say
                raise OSError(str(error)) from None
            raise
        if not is_spent:
            connection.close()
        self._idle.append((connection, time.monotonic()))
        if status in (200, 206):
            self._working.add(method)
        elif is_missing:
            raise FileNotFoundError(key)
        elif status == 412 and "If-None-Match" in headers:
            raise FileExistsError(key)
        else:
            self.is_usable &= (
                status >= 500 or status in _PASSING or (status == 400 and method in self._working)
            )
            raise WireError(status)

    def _signed(self, method: str, url: str, headers: Mapping[str, str], body: Bytes) -> dict[str, str]:
        if self._region is None:
            return dict(headers)
        request = AWSRequest(method, url, headers)
        is_checked = "x-amz-checksum-crc32" in headers
        request.context["payload"] = "UNSIGNED-PAYLOAD" if is_checked else hashlib.sha256(body).hexdigest()
        credentials = sync(self._loop, self._credentials.get_frozen_credentials)
        _Signer(credentials, "s3", self._region).add_auth(request)
        return dict(request.headers)

    def _connection(self) -> HTTPConnection:
        with suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _SECONDS_IDLE:
                    return connection
                connection.close()
        host, timeout = urlsplit(self._root).netloc, self._config.connect_timeout
        if self._tls is None:
            return HTTPConnection(host, timeout=timeout)
        return HTTPSConnection(host, timeout=timeout, context=self._tls)


class _Signer(S3SigV4Auth):
    def payload(self, request: Any) -> str:
        return request.context["payload"]


def _close_all(idle: deque[tuple[HTTPConnection, float]]) -> None:
    for connection, _ in idle:
        connection.close()
