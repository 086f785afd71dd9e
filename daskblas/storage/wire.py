"""The fast path to plain S3: GET and PUT of objects with `http.client`, signed by botocore.

Through s3fs every packet passes an event loop and two copies, and every request a chain of hooks. That takes
6 to 7% of a product's time from BLAS. Here the calling thread moves the body between socket and buffer.

Nothing is guessed: a `Wire` repeats the address, region and credentials of a plain request that s3fs has just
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
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit
from weakref import WeakKeyDictionary, finalize

from fsspec.asyn import sync
from zlib_ng.zlib_ng import crc32

from daskblas._compat import botocore
from daskblas.storage.folder import Bytes
from daskblas.storage.s3 import Download

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(.+)/\d+/([^/]+)/s3/aws4_request,")
_PLAIN_HEADERS = re.compile(
    "authorization|user-agent|host|range|if-match|amz-sdk-.*|x-amzn-trace-id"
    "|x-amz-(date|content-sha256|security-token|checksum-mode)"
)
_TRANSIENT = (408, 409, 416, 429)
_SECONDS_IDLE = 4.0  # S3 closes a connection after five
_SLICE = 2**20  # a timeout applies to a whole `send`, and a broken connection loses a whole `readinto`

_wires: WeakKeyDictionary[Any, dict[tuple[int, str], Wire | None]] = WeakKeyDictionary()
"""By file system, process and bucket. None where s3fs must do everything."""
_sent: ContextVar[list[Any] | None] = ContextVar("daskblas_sent", default=None)


class WireError(OSError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the server answered with status {status}")
        self.status = status


def _crc32_of(data: Bytes) -> str:
    return base64.b64encode(crc32(data).to_bytes(4)).decode()


def wire_to(fs: Any, bucket: str) -> Wire | None:
    """The fast path to `bucket`, if `learning` has found one and it has not failed."""
    wire = _wires.get(fs, {}).get((os.getpid(), bucket))
    return wire if wire is not None and wire.is_usable else None


@contextmanager
def learning(fs: Any, bucket: str, key: str) -> Iterator[None]:
    """Watch s3fs get `key` within the block. If its request is a plain one, make a wire that repeats it."""
    known = _wires.setdefault(fs, {})
    if (os.getpid(), bucket) in known or not botocore.is_complete():
        yield
        return
    fs.s3.meta.events.register("before-send.s3.GetObject", _note, unique_id="daskblas-wire")
    token = _sent.set(sent := list[Any]())
    try:
        yield
    finally:
        _sent.reset(token)
    wire = None
    with suppress(AttributeError, IndexError, OSError):  # another botocore, or certificates only it reads
        wire = _wire_like(sent[-1], key, fs)
    known.setdefault((os.getpid(), bucket), wire)


def _note(request: Any, **_: Any) -> None:
    if (sent := _sent.get()) is not None:
        sent.append(request)


def _wire_like(request: Any, key: str, fs: Any) -> Wire | None:
    config, url, path = fs.s3.meta.config, request.url, f"/{quote(key, '/~')}"
    verify, credentials = botocore.verify_and_credentials(fs.s3)
    unusual = fs.s3_additional_kwargs or fs.storage_options.get("session") or config.client_cert or not verify
    if unusual or config.proxies or botocore.PROXIES.value(url) or "?" in url or not url.endswith(path):
        return None
    if not all(_PLAIN_HEADERS.fullmatch(name.lower()) for name in request.headers):
        return None
    region = None
    if signature := request.headers.get("Authorization"):
        found = _SIGNATURE.match(signature.decode() if isinstance(signature, bytes) else signature)
        if found is None or found[1] != sync(fs.loop, credentials.get_frozen_credentials).access_key:
            return None
        region = found[2]
    tls = botocore.tls_context(verify) if url.startswith("https:") else None
    return Wire(url.removesuffix(path), tls, region, credentials, config, fs.loop)


@dataclass(repr=False, eq=False)
class Wire:
    """A pool of connections to the bucket at the URL `root`. Without a `region`, requests are not signed."""

    root: str
    tls: ssl.SSLContext | None
    region: str | None
    credentials: Any
    config: Any
    loop: Any
    is_usable: bool = True

    def __post_init__(self) -> None:
        self._idle: deque[tuple[HTTPConnection, float]] = deque()
        self._working: set[str] = set()  # the methods that have succeeded
        finalize(self, _close_all, self._idle)

    def get(self, key: str, download: Download) -> Bytes:
        """The first attempt at `download`."""
        headers = download.request_for_the_rest()
        if getattr(self.config, "response_checksum_validation", None) == "when_supported":
            headers["x-amz-checksum-mode"] = "ENABLED"
        with self._exchange("GET", key, headers, b"", self.config.read_timeout) as response:
            if response.length is None or response.headers["Content-Encoding"]:
                self.is_usable = False
                raise OSError("the server sent an encoded body")
            download.begin(response.length, response.headers["ETag"])
            while rest := download.buffer[download.done :]:
                if not (count := response.readinto(rest[:_SLICE])):
                    raise OSError("the server did not send the rest of the object")
                download.done += count
        checksum = response.headers["x-amz-checksum-crc32"] if response.status == 200 else None
        # That of an upload in parts ends in -N, and is not the CRC of the object.
        if checksum and "-" not in checksum and checksum != _crc32_of(download.buffer):
            raise OSError("the object does not match its checksum")
        return download.buffer

    def put(self, key: str, data: Bytes, only_new: bool, timeout: float) -> None:
        """The server checks the body: by a checksum where botocore would send one, else by the signature."""
        headers = {"Content-Length": str(len(data))} | ({"If-None-Match": "*"} if only_new else {})
        if getattr(self.config, "request_checksum_calculation", None) == "when_supported":
            headers |= {"x-amz-checksum-crc32": _crc32_of(data), "x-amz-sdk-checksum-algorithm": "CRC32"}
        with self._exchange("PUT", key, headers, data, timeout) as response:
            response.read()

    @contextmanager
    def _exchange(
        self, method: str, key: str, headers: Mapping[str, str], body: Bytes, timeout: float
    ) -> Iterator[HTTPResponse]:
        """A successful response, with its body still to be read. A failure that may last retires the wire."""
        url, view = f"{self.root}/{quote(key, '/~')}", memoryview(body)
        signed, connection = self._signed(method, url, headers, body), self._connection()
        try:
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(timeout)
            slices = (view[i : i + _SLICE] for i in range(0, len(view), _SLICE))
            connection.request(method, urlsplit(url).path, slices if method == "PUT" else None, signed)
            with connection.getresponse() as response:
                if (status := response.status) in (200, 206):
                    yield response
                is_missing = status == 404 and b"<Code>NoSuchKey</Code>" in response.read()
                is_spent = response.isclosed()
        except BaseException as error:
            connection.close()
            is_transient = isinstance(error, TimeoutError | ConnectionResetError)
            self.is_usable &= is_transient or method in self._working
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
            is_transient = status >= 500 or status in _TRANSIENT
            self.is_usable &= is_transient or (status == 400 and method in self._working)
            raise WireError(status)

    def _signed(self, method: str, url: str, headers: Mapping[str, str], body: Bytes) -> dict[str, str]:
        if self.region is None:
            return dict(headers)
        payload = (
            "UNSIGNED-PAYLOAD" if "x-amz-checksum-crc32" in headers else hashlib.sha256(body).hexdigest()
        )
        credentials = sync(self.loop, self.credentials.get_frozen_credentials)
        return botocore.signed(method, url, headers, payload, credentials, self.region)

    def _connection(self) -> HTTPConnection:
        with suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _SECONDS_IDLE:
                    return connection
                connection.close()
        host, timeout = urlsplit(self.root).netloc, self.config.connect_timeout
        if self.tls is None:
            return HTTPConnection(host, timeout=timeout)
        return HTTPSConnection(host, timeout=timeout, context=self.tls)


def _close_all(idle: deque[tuple[HTTPConnection, float]]) -> None:
    for connection, _ in idle:
        connection.close()
