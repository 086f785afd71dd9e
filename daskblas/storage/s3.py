"""Downloads and uploads through s3fs: the general way, for every request that `wire` does not take.

s3fs's own `cat_file` and `pipe_file` would not do. They look for a version in the key, copy the whole body,
start a broken download again from its first byte, and leave the parts of a cancelled upload to be billed.
"""

from __future__ import annotations

import asyncio
import io
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from fsspec.asyn import sync

from daskblas._compat.s3fs import CALL_S3
from daskblas.kernels.buffers import recycled
from daskblas.storage.folder import Bytes

LARGEST_IN_ONE_PART = 100 * 2**20  # as in s3fs
_PACKET = 120_000  # just below the size from which glibc maps fresh pages for a block
_TIMEOUTS_FOR_AN_UPLOAD = 4  # the last megabytes wait in buffers, and a server takes time to join parts


class Download:
    """The state of reading an object, or its slice [start:stop], which outlasts a broken connection.

    The first `done` bytes of `buffer` have arrived, from the object whose ETag is `version`.
    """

    def __init__(self, start: int | None, stop: int | None) -> None:
        self._start, self._stop = start, stop
        self.buffer, self.done, self.version = memoryview(b""), 0, None

    def begin(self, length: int, version: Any) -> None:
        self.buffer, self.version = recycled((length,), np.dtype(np.uint8)).data, version

    def request_for_the_rest(self) -> dict[str, str]:
        """The arguments of a GetObject for what is missing. It starts again if it cannot go on."""
        start, condition = self._start, dict[str, str]()
        if self.version and 0 < self.done < len(self.buffer):
            start = max(start or 0, -len(self.buffer)) + self.done
            condition = {"IfMatch": self.version}
        else:
            self.done = 0
        if start is None:
            return {}
        last = "" if self._stop is None else self._stop - 1
        return {"Range": f"bytes={start}" if start < 0 else f"bytes={start}-{last}", **condition}


def get(fs: Any, bucket: str, key: str, download: Download) -> Bytes:
    """One attempt to complete `download`."""
    response = fs.call_s3("get_object", fs.req_kw, Bucket=bucket, Key=key, **download.request_for_the_rest())
    return sync(fs.loop, _receive, response, download)


async def _receive(response: dict[str, Any], download: Download) -> Bytes:
    body, length, version = response["Body"], response.get("ContentLength"), response.get("ETag")
    try:
        if not download.done:
            if length is None or response.get("ContentEncoding"):
                return await body.read()
            download.begin(length, version)
        elif (version, length) != (download.version, len(download.buffer) - download.done):
            download.version = None
            raise OSError("the server did not send the rest of the object")
        while packet := await body.read(_PACKET):  # the last read checks length and checksum
            download.buffer[download.done : download.done + len(packet)] = packet
            download.done += len(packet)
        return download.buffer[: download.done]
    finally:
        body.close()


def upload_timeout(fs: Any, data: Bytes) -> float:
    """The seconds for which a server may take none of `data`."""
    timeout = fs.config_kwargs.get("read_timeout") or fs.read_timeout
    return timeout * (1 if len(data) <= _PACKET else _TIMEOUTS_FOR_AN_UPLOAD)


def put(fs: Any, bucket: str, key: str, data: Bytes, only_new: bool) -> None:
    """One attempt to write an object. With `only_new`, raises `FileExistsError` if there is one."""
    call = partial(_call, fs, upload_timeout(fs, data), Bucket=bucket, Key=key)
    view, condition = memoryview(data), {"IfNoneMatch": "*"} if only_new else {}
    if len(view) < LARGEST_IN_ONE_PART:
        call("put_object", Body=_Body(view), **condition)
        return
    call = partial(call, UploadId=call("create_multipart_upload")["UploadId"])
    size, parts = LARGEST_IN_ONE_PART // 2, []
    try:
        for number, start in enumerate(range(0, len(view), size), 1):
            part = call("upload_part", PartNumber=number, Body=_Body(view[start : start + size]))
            parts.append({"PartNumber": number, "ETag": part["ETag"]})
        call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **condition)
    except BaseException:
        with suppress(Exception):
            call("abort_multipart_upload")
        raise


def _call(fs: Any, timeout: float, method: str, **arguments: Any) -> Any:
    """`fs.call_s3`, which is given up if the server takes none of its body for `timeout` seconds.

    botocore's timeout starts only when the body has been sent.
    """
    if (body := arguments.get("Body")) is None or CALL_S3.value is None:
        return fs.call_s3(method, fs.req_kw, **arguments)
    request = asyncio.run_coroutine_threadsafe(CALL_S3.value(fs, method, fs.req_kw, **arguments), fs.loop)
    try:
        while not wait([request], timeout / 2).done:
            if time.monotonic() - body.last_read > timeout:
                raise TimeoutError(f"the server took no data for {timeout:g} seconds")
        return request.result()
    finally:
        request.cancel()


class _Body(io.RawIOBase):
    """A request's body as a file whose reads copy nothing."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position, self.last_read = data, 0, time.monotonic()

    def __len__(self) -> int:
        return len(self._data)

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
        self.last_read = time.monotonic()
        return part
