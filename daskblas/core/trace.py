"""What is recorded of each attempt at a task, and those records in Chrome's trace event format."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from daskblas.core.meter import PHASES, Stretch

_STRETCH = struct.Struct("<ddB")


class Event(TypedDict):
    """One attempt at one task, so far."""

    key: str
    scheduled_as: str
    """The key under which the scheduler knows the task, which Dask may have renamed."""
    name: str
    """The key without its hash and indices, as the task stream shows it."""
    attempt: str
    worker: str
    thread: int
    start: float
    """On the scheduler's clock."""
    seconds: float
    counts: dict[str, float]
    stretches: bytes
    """Packed, because a report keeps those of every task. Empty until the attempt has ended."""
    ended: bool
    done: bool
    """Whether it ended with a result."""


def packed(stretches: Iterable[Stretch]) -> bytes:
    known = (stretch for stretch in stretches if stretch[2] in PHASES)
    return b"".join(_STRETCH.pack(seconds, start, PHASES.index(name)) for seconds, start, name in known)


def chrome_trace(attempts: Sequence[Event]) -> list[dict[str, Any]]:
    """A process for each worker, a track for each of its threads, and each task above its phases."""
    origin = min((attempt["start"] for attempt in attempts), default=0.0)
    tracks: dict[tuple[str, int], dict[str, int]] = {}
    free_from: dict[tuple[str, int], int] = {}
    workers: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    for attempt in sorted(attempts, key=lambda attempt: attempt["start"]):
        worker = attempt["worker"]
        if worker not in workers:
            workers[worker] = pid = len(workers) + 1
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": worker}})
        thread = worker, attempt["thread"]
        track = tracks.setdefault(thread, {"pid": workers[worker], "tid": len(tracks) + 1})
        # A worker's idea of the scheduler's clock wavers, and viewers drop slices that overlap.
        start = max(_micro(attempt["start"] - origin), free_from.get(thread, 0))
        length = _micro(attempt["seconds"])
        free_from[thread] = start + length
        details = {"key": attempt["key"], "finished": attempt["done"], **attempt["counts"]}
        events.append(_slice(attempt["name"], "task", start, length) | track | {"args": details})
        for seconds, offset, phase in _STRETCH.iter_unpack(attempt["stretches"]):
            first, last = _micro(offset), _micro(offset + seconds)
            if last > first:
                events.append(_slice(PHASES[phase], "phase", start + first, last - first) | track)
    return events


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)


def _slice(name: str, category: str, start: int, length: int) -> dict[str, Any]:
    return {"ph": "X", "name": name, "cat": category, "ts": start, "dur": length}
