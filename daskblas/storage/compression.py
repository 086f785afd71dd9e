"""Undoing zarr's two default compressors, zstd and Blosc, into a given buffer.

zarr's pipeline hands each chunk to its event loop and on to another thread, and decodes into fresh memory.
Given a buffer, a compressor fills only as much as the chunk has, so the chunk's header is read first.
"""

from __future__ import annotations

from typing import Any

from numcodecs import blosc, zstd
from numpy.typing import NDArray

from daskblas.storage.folder import Bytes

COMPRESSORS = ("zstd", "blosc")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOSC_HEADER = 16


def decompress_into(compressor: str, data: Bytes, out: NDArray[Any]) -> bool:
    """Fill the flat bytes `out`. False, with nothing done, unless `data` says that it holds just as many."""
    size_of, module = (_zstd_size, zstd) if compressor == "zstd" else (_blosc_size, blosc)
    if size_of(data) != len(out):
        return False
    module.decompress(data, out)
    return True


def _zstd_size(data: Bytes) -> int | None:
    """The content size in the first frame's header (RFC 8878, 3.1.1.1)."""
    if len(data) < 5 or bytes(data[:4]) != _ZSTD_MAGIC:
        return None
    flags = data[4]
    is_one_segment = flags >> 5 & 1
    start, width = 6 - is_one_segment + (0, 1, 2, 4)[flags & 3], (is_one_segment, 2, 4, 8)[flags >> 6]
    return int.from_bytes(data[start : start + width], "little") + 256 * (width == 2) if width else None


def _blosc_size(data: Bytes) -> int | None:
    """Blosc reads as far as its header says, so a chunk that was cut short must not reach it."""
    if len(data) < _BLOSC_HEADER or int.from_bytes(data[12:16], "little") > len(data):
        raise ValueError("it is shorter than its header says")
    return int.from_bytes(data[4:8], "little")
