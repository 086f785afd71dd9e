"""Moving the bodies of S3 requests through s3fs without large temporary copies.

A nanny makes its worker's allocator return each large block to the system at once. Whole-body `bytes`
objects then cost more in page faults than the transfer itself, and take that time from BLAS.
"""

from __future__ import annotations

import io
from contextlib import suppress
from typing import Any

import numpy as np
from fsspec.asyn import sync

from daskblas.storage.folder import Bytes

_PACKET = 120_000  # just below the size from which glibc maps fresh pages for a block


def get_object(fs: Any, path: str, start: int | None, stop: int | None) -> Bytes:
    bucket, key, _ = fs.split_path(path)
    span = {}
    if start is not None:
        span["Range"] = f"bytes={start}" if start < 0 else f"bytes={start}-{'' if stop is None else stop - 1}"
    return sync(fs.loop, _drain, fs.call_s3("get_object", Bucket=bucket, Key=key, **span))


async def _drain(response: dict[str, Any]) -> Bytes:
    body, length = response["Body"], response.get("ContentLength")
    try:
        if length is None or length <= _PACKET or response.get("ContentEncoding"):
            return await body.read()
        with suppress(AttributeError):
            body._raw_stream.connection.transport.max_size = _PACKET
        data, done = np.empty(length, np.uint8).data, 0
        while packet := await body.read(_PACKET):  # the last read checks length and checksum
            data[done : done + len(packet)] = packet
            done += len(packet)
        return data[:done]
    finally:
        body.close()


def put_object(fs: Any, path: str, data: Bytes) -> None:
    fs.pipe_file(path, bytes(data) if len(data) <= _PACKET else _Body(data))


class _Body(io.RawIOBase):
    """A file whose reads are views. s3fs slices it into the parts of a large upload."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._position = memoryview(data), 0

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, part: slice) -> _Body:
        return _Body(self._data[part])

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
        return part
