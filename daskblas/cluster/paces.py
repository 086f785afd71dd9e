"""How fast each worker is, judged by the planned work of its tasks and the time that they take."""

from __future__ import annotations

import math
import time
from collections import OrderedDict, deque
from collections.abc import Hashable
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


class Paces:
    """Tasks of one `kind` take times in proportion to their `work`. Workers are known by their addresses."""

    def __init__(self) -> None:
        self._samples: OrderedDict[Hashable, dict[str, deque[float]]] = OrderedDict()
        self._usual: dict[Hashable, list[tuple[float, str]]] = {}
        self._slow: dict[tuple[str, bool], tuple[float, float]] = {}
        """By worker, and whether it is proven: found from several tasks that have finished."""

    def slowness(self, worker: str, proven: bool = False) -> float:
        """How many times the fastest worker's time it takes. In the end a slow one gets another chance."""
        noted = [self._slow.get((worker, sure), (1.0, 0.0)) for sure in {True, proven}]
        return max(ratio if time.monotonic() < until else 1.0 for ratio, until in noted)

    def seconds(self, kind: Hashable, work: float, worker: str, proven: bool = False) -> float | None:
        """What a task should take there, or None if none of its kind has finished.

        With `proven`, tasks that the worker has not finished are no evidence.
        """
        if own := self._samples.get(kind, {}).get(worker):
            return work * median_low(own)
        usual = self._usual_pace(kind, but=worker)
        return None if usual is None else work * usual * self.slowness(worker, proven)

    def finished(self, kind: Hashable, work: float, worker: str, seconds: float) -> None:
        samples = self._samples.setdefault(kind, {}).setdefault(worker, deque(maxlen=_SAMPLES))
        samples.append(seconds / work)
        self._samples.move_to_end(kind)
        if len(self._samples) > _KINDS_REMEMBERED:
            self._usual.pop(self._samples.popitem(last=False)[0], None)
        pace = median_low(samples)
        others = [entry for entry in self._usual.get(kind, ()) if entry[1] != worker]
        self._usual[kind] = sorted([*others, (pace / self.slowness(worker), worker)])[:2]
        if (usual := self._usual_pace(kind, but=worker)) is None:
            return
        steady = len(samples) == _SAMPLES and work * min(samples) >= _MEASURABLE_SECONDS
        if steady or work * usual >= LONG_SECONDS:
            self.forget(worker)
            self._note(worker, len(samples) > 1, pace / usual, seconds)

    def running(self, kind: Hashable, work: float, worker: str, seconds: float) -> None:
        """A task has taken `seconds` so far, so its worker is at least that slow."""
        if (usual := self._usual_pace(kind, but=worker)) is None:
            return
        ratio = seconds / (work * usual)
        if ratio > self.slowness(worker) and (work * usual >= LONG_SECONDS or seconds >= STUCK_SECONDS):
            self._note(worker, False, ratio, seconds)

    def forget(self, worker: str) -> None:
        for proven in (True, False):
            self._slow.pop((worker, proven), None)

    def _usual_pace(self, kind: Hashable, but: str) -> float | None:
        """Seconds for a unit of work on the fastest of the other workers."""
        pace = min((pace for pace, worker in self._usual.get(kind, ()) if worker != but), default=math.inf)
        return pace if 0 < pace < math.inf else None

    def _note(self, worker: str, proven: bool, ratio: float, seconds: float) -> None:
        until = time.monotonic() + max(_SECONDS_REMEMBERED, _TASKS_REMEMBERED * seconds)
        self._slow[worker, proven] = (ratio if ratio >= SLOW else 1.0), until
