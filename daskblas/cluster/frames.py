"""A guard against a deadlock of CPython 3.11 (python/cpython#106883).

A worker's profiler calls `sys._current_frames` a hundred times a second. If garbage is collected in that
call while another thread starts or ends, as the threads of a reader do, the process stops for ever.
Python 3.12 never collects inside the call; for 3.11 this holds the collector off.
"""

from __future__ import annotations

import gc
import sys
import threading
from types import FrameType

_original = sys._current_frames
_lock = threading.RLock()


def _without_collecting() -> dict[int, FrameType]:
    with _lock:
        enabled = gc.isenabled()
        gc.disable()
        try:
            return _original()
        finally:
            if enabled:
                gc.enable()


def guard_profiler() -> None:
    if sys.version_info < (3, 12):
        sys._current_frames = _without_collecting
