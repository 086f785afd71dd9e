"""Moving the bodies of S3 requests without large temporary copies: by `wire` if it can, else through s3fs.

A nanny makes its worker's allocator return each large block to the system at once. Whole-body `bytes`
objects then cost more in page faults than the transfer itself, and take that time from BLAS.
"""

from __future__ import annotations

import asyncio
import io
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from fsspec.asyn import sync

from daskblas.kernels.buffers import recycled
from daskblas.storage.folder import Bytes
from daskblas.storage.wire import Wire, crc32_of, learning, wire_to

_PACKET = 120_000  # just below the size from which glibc maps fresh pages for a block
_TIMEOUTS_FOR_AN_UPLOAD = 4  # the last megabytes wait in buffers, and a server takes time to join parts
_LARGEST_IN_ONE_PART = 100 * 2**20  # as in s3fs


def split(fs: Any, path: str) -> tuple[str, str]:
    """The bucket and the key, in which s3fs would look for a version."""
    bucket = fs.split_path(path)[0]
    return bucket, path[len(bucket) + 1 :]


class Download:
    """An object, or its slice [start:stop]. After a broken connection it goes on from where it was."""

    def __init__(self, start: int | None, stop: int | None) -> None:
        self._options = {}
        if start is not None:
            last = "" if stop is None else stop - 1
            self._options["Range"] = f"bytes={start}" if start < 0 else f"bytes={start}-{last}"
        self._data, self._done = memoryview(b""), 0
        self._offset, self._version = 0, None
        self._has_tried = False

    def progress(self) -> int:
        return self._done

    def go_on(self, fs: Any, path: str) -> Bytes:
        bucket, key = split(fs, path)
        options, is_first, self._has_tried = self._options, not self._has_tried, True
        if is_first and (wire := wire_to(fs, bucket)) is not None:
            return self._receive(wire, key)
        if self._version and 0 < self._done < len(self._data):
            first, last = self._offset + self._done, self._offset + len(self._data) - 1
            options = {"Range": f"bytes={first}-{last}", "IfMatch": self._version}
        else:
            self._done = 0
        with learning(fs, bucket, key):
            return sync(
                fs.loop, self._drain, fs.call_s3("get_object", fs.req_kw, Bucket=bucket, Key=key, **options)
            )

    def _begin(self, length: int, version: Any, content_range: str | None) -> None:
        self._data, self._version = recycled((length,), np.dtype(np.uint8)).data, version
        self._offset = int((content_range or "0-").split()[-1].split("-")[0])

    def _receive(self, wire: Wire, key: str) -> Bytes:
        with wire.get(key, self._options) as response:
            headers = response.headers
            if response.length is None or headers["Content-Encoding"]:
                wire.is_usable = False
                raise OSError("the server sent an encoded body")
            self._begin(response.length, headers["ETag"], headers["Content-Range"])
            while self._done < len(self._data):
                # A smaller step would cost calls, and a larger one lose more to a broken connection.
                if not (count := response.readinto(self._data[self._done : self._done + 2**20])):
                    raise OSError("the server did not send the rest of the object")
                self._done += count
        checksum = headers["x-amz-checksum-crc32"]  # that of an upload in parts ends in -N
        if checksum and "-" not in checksum and response.status == 200 and checksum != crc32_of(self._data):
            raise OSError("the object does not match its checksum")
        return self._data

    async def _drain(self, response: dict[str, Any]) -> Bytes:
        body, length = response["Body"], response.get("ContentLength")
        try:
            if not self._done:
                if length is None or length <= _PACKET or response.get("ContentEncoding"):
                    return await body.read()
                self._begin(length, response.get("ETag"), response.get("ContentRange"))
            elif (response.get("ETag"), length) != (self._version, len(self._data) - self._done):
                self._version = None
                raise OSError("the server did not send the rest of the object")
            with suppress(AttributeError):
                body._raw_stream.connection.transport.max_size = _PACKET
            while packet := await body.read(_PACKET):  # the last read checks length and checksum
                self._data[self._done : self._done + len(packet)] = packet
                self._done += len(packet)
            return self._data[: self._done]
        finally:
            body.close()


class Upload:
    """The attempts at writing one object."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._has_tried = data, False

    def attempt(self, fs: Any, path: str, only_new: bool = False) -> None:
        """With `only_new`, raises `FileExistsError` if there is an object."""
        data, condition = self._data, {"IfNoneMatch": "*"} if only_new else {}
        bucket, key = split(fs, path)
        timeout = fs.config_kwargs.get("read_timeout") or fs.read_timeout
        patience = timeout * (1 if len(data) <= _PACKET else _TIMEOUTS_FOR_AN_UPLOAD)
        is_first, self._has_tried = not self._has_tried, True
        if is_first and len(data) < _LARGEST_IN_ONE_PART and (wire := wire_to(fs, bucket)) is not None:
            wire.put(key, data, only_new, patience)
        elif len(data) <= _PACKET:
            fs.call_s3("put_object", fs.req_kw, Bucket=bucket, Key=key, Body=bytes(data), **condition)
        else:
            sync(fs.loop, _upload, partial(_call, fs, bucket, key), data, condition, patience)


async def _call(fs: Any, bucket: str, key: str, method: str, **arguments: Any) -> Any:
    return await fs._call_s3(method, fs.req_kw, Bucket=bucket, Key=key, **arguments)


async def _send(call: Any, body: _Body, condition: dict[str, str]) -> None:
    """Parts that no request completes or aborts would stay, and be billed."""
    if len(body) < _LARGEST_IN_ONE_PART:
        await call("put_object", Body=body, **condition)
        return
    name, size, parts = (await call("create_multipart_upload"))["UploadId"], _LARGEST_IN_ONE_PART // 2, []
    try:
        for number, start in enumerate(range(0, len(body), size), 1):
            part = await call(
                "upload_part", UploadId=name, PartNumber=number, Body=body[start : start + size]
            )
            parts.append({"PartNumber": number, "ETag": part["ETag"]})
        await call("complete_multipart_upload", UploadId=name, MultipartUpload={"Parts": parts}, **condition)
    except BaseException:
        with suppress(Exception):
            await call("abort_multipart_upload", UploadId=name)
        raise


async def _upload(call: Any, data: Bytes, condition: dict[str, str], patience: float) -> None:
    """The client's own timeout starts when the body is sent, which a server that stops reading prevents."""
    moved = time.monotonic()

    def on_read() -> None:
        nonlocal moved
        moved = time.monotonic()

    upload = asyncio.ensure_future(_send(call, _Body(data, on_read), condition))
    while not (await asyncio.wait([upload], timeout=patience / 2))[0]:
        if time.monotonic() - moved > patience:
            upload.cancel()
            await asyncio.wait([upload], timeout=patience)
            raise TimeoutError(f"the server took no data for {patience:g} seconds")
    upload.result()


class _Body(io.RawIOBase):
    """A file whose reads are views."""

    def __init__(self, data: Bytes, on_read: Callable[[], None]) -> None:
        self._data, self._position, self._on_read = memoryview(data), 0, on_read

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, part: slice) -> _Body:
        return _Body(self._data[part], self._on_read)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int | None = -1) -> Any:
        part = self._data[self._position :][: None if size is None or size < 0 else size]
        self._position += len(part)
        self._on_read()
        return part
