"""Large buffers that pass from one short task to the next.

Fresh memory is zeroed and faulted in page by page, which can take a quarter of a task that works on it only
once. Spare buffers are dropped as soon as one of another size is needed, and a moment after the last use,
so they add nothing to the peak.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

KERNEL_ROWS = 512
"""Kernels that cannot accumulate in place make their temporary products for this many rows at a time."""
_SMALLEST = 2**22
_SECONDS_KEPT = 1.5

_spare: deque[NDArray[np.uint8]] = deque()
_lock = threading.Lock()
_deadline = 0.0
_reaper: threading.Thread | None = None


def recycled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `numpy.empty`. The memory is used again once the array and all its views are gone."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST or dtype.kind not in "biufc":
        return np.empty(shape, dtype)
    memory = _take(nbytes)
    array = np.frombuffer(memory.data, dtype, math.prod(shape))  # views of it keep it alive, not `memory`
    weakref.finalize(array, _give_back, memory).atexit = False
    return array.reshape(shape)


def drop_spare_buffers() -> None:
    _spare.clear()


def _take(nbytes: int) -> NDArray[np.uint8]:
    global _deadline, _reaper
    with _lock, suppress(IndexError):
        _deadline = time.monotonic() + _SECONDS_KEPT
        if _reaper is None or not _reaper.is_alive():
            _reaper = threading.Thread(target=_reap, name="daskblas-buffers", daemon=True)
            _reaper.start()
        for _ in range(len(_spare)):
            if nbytes <= len(memory := _spare.popleft()) <= nbytes + nbytes // 64:
                return memory
            _spare.append(memory)
            del memory
    drop_spare_buffers()
    return np.empty(nbytes, np.uint8)


def _give_back(memory: NDArray[np.uint8]) -> None:
    """It can run inside any allocation, so it takes no lock."""
    if time.monotonic() < _deadline:
        _spare.append(memory)


def _reap() -> None:
    while (left := _deadline - time.monotonic()) > 0:
        time.sleep(left + 0.01)
    drop_spare_buffers()


def padding(row_bytes: Any) -> Any:
    """Bytes to leave after each row of a tile: rows 4 kB apart share cache sets, which costs BLAS 7%."""
    return 64 * (row_bytes % 2048 == 0)
