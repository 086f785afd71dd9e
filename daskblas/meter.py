"""Counters of what a task really does. Every layer adds to the meter of the task it runs in."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Meter:
    """Sums by name (`flops`, `bytes_read`, `requests`, ...), and the peak of the bytes held."""

    def __init__(self, on_change: Callable[[Meter], None] | None = None) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._held = 0
        self._on_change = on_change

    def add(self, **amounts: Any) -> None:
        with self._lock:
            self._counts.update(amounts)
        if self._on_change is not None:
            self._on_change(self)

    def hold(self, nbytes: int) -> None:
        """Note that `nbytes` more (or, if negative, fewer) bytes of buffers are alive."""
        with self._lock:
            self._held += nbytes
            self._counts["peak_bytes"] = max(self._counts["peak_bytes"], self._held)

    def snapshot(self) -> dict[str, float]:
        with self._lock:
            return dict(self._counts)


_active: ContextVar[Meter] = ContextVar("daskblas_meter")
_UNREAD = Meter()


def current_meter() -> Meter:
    return _active.get(_UNREAD)


@contextmanager
def metering(meter: Meter) -> Iterator[Meter]:
    token = _active.set(meter)
    try:
        yield meter
    finally:
        _active.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Add the time spent in the block to `seconds_<name>`."""
    start = time.perf_counter()
    try:
        yield
    finally:
        current_meter().add(**{f"seconds_{name}": time.perf_counter() - start})


@contextmanager
def holding(nbytes: int) -> Iterator[None]:
    meter = current_meter()
    meter.hold(nbytes)
    try:
        yield
    finally:
        meter.hold(-nbytes)
