"""Counters of what a task really does. Every layer adds to the meter of the task it runs in."""

from __future__ import annotations

import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

PHASES = ("read", "device", "kernel", "write")
"""Waiting for input, copying between host and device, computing, and storing."""

MOST_STRETCHES = 200
_NEGLIGIBLE_SECONDS = 1e-3

Stretch = tuple[float, float, str]
"""Time without a break in one phase: its seconds, its start on the meter's clock, and the phase."""


class Meter:
    """Sums by name (`flops`, `bytes_read`, `requests`, ...), and the peak of the bytes held.

    It also times the phases of the thread that made it, and keeps the longest stretches for a trace.
    """

    def __init__(self, on_change: Callable[[Meter], None] | None = None) -> None:
        self.thread = threading.get_ident()
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._held = 0
        self._on_change = on_change
        self._origin = time.perf_counter()
        self._phase: str | None = None
        self._since = 0.0
        self._stretches: list[Stretch] = []

    def seconds(self) -> float:
        return time.perf_counter() - self._origin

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

    def switch(self, name: str | None) -> str | None:
        """Go over to the phase `name`, or to none. Returns the phase that this ends."""
        with self._lock:
            ended, start, now = self._phase, self._since, self.seconds()
            self._phase, self._since = name, now
            if ended is not None:
                self._counts[f"seconds_{ended}"] += now - start  # type: ignore[assignment]
                self._note(ended, start, now)
        return ended

    def _note(self, name: str, start: float, stop: float) -> None:
        seconds, began, before = self._stretches[-1] if self._stretches else (0.0, 0.0, "")
        if before == name and start - (began + seconds) < _NEGLIGIBLE_SECONDS:
            start = self._stretches.pop()[1]
        elif len(self._stretches) >= 2 * MOST_STRETCHES:
            self._stretches = heapq.nlargest(MOST_STRETCHES, self._stretches)
        self._stretches.append((stop - start, start, name))

    def stretches(self) -> list[Stretch]:
        """The longest of the finished stretches."""
        with self._lock:
            return heapq.nlargest(MOST_STRETCHES, self._stretches)

    def snapshot(self) -> dict[str, float]:
        with self._lock:
            counts: dict[str, float] = dict(self._counts)
            if self._phase is not None:
                name = f"seconds_{self._phase}"
                counts[name] = counts.get(name, 0) + self.seconds() - self._since
            return counts


_active: ContextVar[Meter] = ContextVar("daskblas_meter")
_UNREAD = Meter()


def current_meter() -> Meter:
    """That of the calling task. Outside a task, one that nobody reads."""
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
    """Add the time spent in the block to `seconds_<name>`. In the task's thread, an outer phase pauses."""
    meter = current_meter()
    if meter.thread == threading.get_ident():
        outer = meter.switch(name)
        try:
            yield
        finally:
            meter.switch(outer)
    else:
        start = time.perf_counter()
        try:
            yield
        finally:
            meter.add(**{f"seconds_{name}": time.perf_counter() - start})


@contextmanager
def holding(nbytes: int) -> Iterator[None]:
    """Count `nbytes` of buffers as alive during the block."""
    meter = current_meter()
    meter.hold(nbytes)
    try:
        yield
    finally:
        meter.hold(-nbytes)
