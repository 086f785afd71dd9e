"""A guard against a deadlock of CPython 3.11 (python/cpython#106883).

A worker's profiler calls `sys._current_frames` a hundred times a second. If garbage is collected in that
call while another thread starts or ends, as the threads of a reader do, the process stops for ever.
Python 3.12 never collects inside the call; for 3.11 this holds the collector off.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_holders, _was_enabled = 0, True


@contextmanager
def without_collecting() -> Iterator[None]:
    """Also for building a large graph, whose objects the collector would walk again and again in vain."""
    global _holders, _was_enabled
    with _lock:
        _holders, _was_enabled = _holders + 1, _was_enabled if _holders else gc.isenabled()
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _was_enabled and not _holders:
                gc.enable()


_guarded_frames = without_collecting()(sys._current_frames)


def guard_profiler() -> None:
    if sys.version_info < (3, 12):
        sys._current_frames = _guarded_frames
