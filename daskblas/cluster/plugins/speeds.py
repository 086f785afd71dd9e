"""How fast each worker is, judged by the planned work of its tasks and the time that they take."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median_low

SLOW = 1.75
"""A worker is slow from this many times another's time. Less than that may be noise."""
LONG_SECONDS = 0.5
"""A shorter task may be delayed many times over by an import, a compilation or a busy machine."""
STUCK_SECONDS = 30.0
"""But not by this much."""
_MEASURABLE_SECONDS = 0.1
_SAMPLES = 3
_KINDS_REMEMBERED = 256
_SECONDS_REMEMBERED = 60.0
_TASKS_REMEMBERED = 20

Reports = Sequence[tuple[float, float]]
"""What a task's meter has sent: the share of its flops that was done, and after how many seconds."""


@dataclass
class _Timings:
    """What is known of one kind of task. Times are in seconds for a unit of work."""

    times: dict[str, deque[float]] = field(default_factory=dict)
    """Those of the latest tasks, by worker."""
    best: list[tuple[float, str]] = field(default_factory=list)
    """The two lowest, corrected for the slowness of their workers, and those workers."""
    progress: Sequence[tuple[float, float]] = ()
    """The latest task's reports: the share of its flops that was done, and the share of its time."""

    def best_time(self, but: str) -> float:
        """On the fastest of the other workers; 0 if none has finished such a task."""
        return next((seconds for seconds, worker in self.best if worker != but), 0.0)


class Speeds:
    """Tasks of one `kind` take times in proportion to their `work`. Workers are known by their addresses."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Timings] = {}
        self._slowness: dict[tuple[str, bool], tuple[float, float]] = {}
        """With the time until which it holds, by worker and by whether several finished tasks prove it."""

    def slowness(self, worker: str, proven: bool = False) -> float:
        """How many times the fastest worker's time it takes. In the end a slow one gets another chance."""
        noted = [self._slowness.get((worker, sure), (1.0, 0.0)) for sure in {True, proven}]
        return max(ratio if time.monotonic() < until else 1.0 for ratio, until in noted)

    def seconds(self, kind: Hashable, work: float, worker: str, proven: bool = False) -> float | None:
        """What a task should take there, or None if none of its kind has finished.

        With `proven`, tasks that the worker has not finished are no evidence.
        """
        timings = self._kinds.get(kind, _Timings())
        if own := timings.times.get(worker):
            return work * median_low(own)
        return work * timings.best_time(but=worker) * self.slowness(worker, proven) or None

    def finished(
        self, kind: Hashable, work: float, worker: str, seconds: float, reports: Reports = ()
    ) -> None:
        timings = self._kinds[kind] = self._kinds.pop(kind, _Timings())  # the least recent kind comes first
        if len(self._kinds) > _KINDS_REMEMBERED:
            del self._kinds[next(iter(self._kinds))]
        timings.progress = [(done, at / seconds) for done, at in reports if 0 < at < seconds]
        times = timings.times.setdefault(worker, deque(maxlen=_SAMPLES))
        times.append(seconds / work)
        others = [entry for entry in timings.best if entry[1] != worker]
        timings.best = sorted([*others, (median_low(times) / self.slowness(worker), worker)])[:2]
        usual = timings.best_time(but=worker)
        least = _MEASURABLE_SECONDS if len(times) == _SAMPLES else LONG_SECONDS
        is_steady = len(times) > 1 and work * min(times) >= least
        if usual > 0 and (is_steady or work * usual >= LONG_SECONDS):
            self.forget(worker)
            self._note(worker, len(times) > 1, median_low(times) / usual, seconds)

    def running(self, kind: Hashable, work: float, worker: str, seconds: float, done: float = 1.0) -> None:
        """A task has taken `seconds` for the share `done` of its flops, which bounds its worker's speed."""
        timings = self._kinds.get(kind, _Timings())
        if (usual := work * timings.best_time(but=worker)) <= 0:
            return
        # Flops do not come evenly, and the last report may be held back. So the task is only taken to be
        # short of the point at which a finished one made its second report of more than that.
        further = [share for flops, share in timings.progress if flops > done]
        ratio = seconds / (usual * (further[1] if len(further) > 1 else 1.0))
        if ratio > self.slowness(worker) and (usual >= LONG_SECONDS or seconds >= STUCK_SECONDS):
            self._note(worker, False, ratio, seconds)

    def forget(self, worker: str) -> None:
        for proven in (True, False):
            self._slowness.pop((worker, proven), None)

    def _note(self, worker: str, proven: bool, ratio: float, seconds: float) -> None:
        until = time.monotonic() + max(_SECONDS_REMEMBERED, _TASKS_REMEMBERED * seconds)
        self._slowness[worker, proven] = (ratio if ratio >= SLOW else 1.0), until
