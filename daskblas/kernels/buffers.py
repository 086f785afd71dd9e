"""Large buffers that pass from one short task to the next.

Fresh memory is zeroed and faulted in page by page, which can take a quarter of a task that works on it only
once, and pinning it for a GPU takes longer still. Spare buffers are dropped as soon as one of another size is
needed, and a moment after the last use, so they add nothing to the peak.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

KERNEL_ROWS = 512
"""Kernels that cannot accumulate in place make their temporary products for this many rows at a time."""
_SMALLEST = 2**17
_SMALLEST_LARGE = 2**22  # smaller buffers have their own pool, so that they drive out no large ones
_SECONDS_KEPT = 1.5

_pools: list[Pool] = []
_lock = threading.RLock()
_deadline = 0.0
_reaper: threading.Thread | None = None


class Pool(deque[NDArray[np.uint8]]):
    """The spare buffers of one kind of memory, of which `allocate` gives so many bytes."""

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
        super().__init__()
        self._allocate = allocate
        _pools.append(self)

    def empty(self, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """A flat array. The memory is used again once the array and all its views are gone."""
        memory = self._take(max(size, 1) * dtype.itemsize)
        array = np.frombuffer(memory.data, dtype, size)  # views of it keep it alive, not `memory`
        weakref.finalize(array, self._give_back, memory).atexit = False
        return array

    def _take(self, nbytes: int) -> NDArray[np.uint8]:
        with _lock, suppress(IndexError):
            keep_spare_buffers()
            for _ in range(len(self)):
                if nbytes <= len(memory := self.popleft()) <= nbytes + nbytes // 64:
                    return memory
                self.append(memory)
                del memory
        self.clear()
        return self._allocate(nbytes)

    def _give_back(self, memory: NDArray[np.uint8]) -> None:
        """It can run inside any allocation, so it takes no lock."""
        if time.monotonic() < _deadline:
            self.append(memory)


def _allocate_large(nbytes: int) -> NDArray[np.uint8]:
    _small.clear()
    return np.empty(nbytes, np.uint8)


_small, _spare = Pool(lambda nbytes: np.empty(nbytes, np.uint8)), Pool(_allocate_large)


def recycled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `numpy.empty`. The memory is used again once the array and all its views are gone."""
    nbytes = (size := math.prod(shape)) * dtype.itemsize
    if nbytes < _SMALLEST or dtype.kind not in "biufc":
        return np.empty(shape, dtype)
    return (_small if nbytes < _SMALLEST_LARGE else _spare).empty(size, dtype).reshape(shape)


def keep_spare_buffers() -> None:
    """Note that buffers are still being used."""
    global _deadline, _reaper
    with _lock:
        _deadline = time.monotonic() + _SECONDS_KEPT
        if _reaper is None or not _reaper.is_alive():
            _reaper = threading.Thread(target=_reap, name="daskblas-buffers", daemon=True)
            _reaper.start()


def drop_spare_buffers() -> None:
    for pool in _pools:
        pool.clear()


def _reap() -> None:
    while (left := _deadline - time.monotonic()) > 0:
        time.sleep(left + 0.01)
    drop_spare_buffers()


def padding(row_bytes: Any) -> Any:
    """Bytes to leave after each row of a tile: rows 4 kB apart share cache sets, which costs BLAS 7%."""
    return 64 * (row_bytes % 2048 == 0)


def padded_length(length: int, dtype: np.dtype[Any]) -> int:
    """The elements of a row with its `padding`."""
    return length + padding(length * dtype.itemsize) // dtype.itemsize
