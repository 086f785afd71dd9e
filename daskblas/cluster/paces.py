"""How fast each worker is, judged by the planned work of its tasks and the time that they take."""

from __future__ import annotations

import math
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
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
        self._courses: dict[Hashable, list[tuple[float, float]]] = {}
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

    def finished(
        self,
        kind: Hashable,
        work: float,
        worker: str,
        seconds: float,
        course: Sequence[tuple[float, float]] = (),
    ) -> None:
        """`course` pairs shares of the task's flops with the seconds after which they were done."""
        self._courses[kind] = [(done, at / seconds) for done, at in course if 0 < at < seconds]
        samples = self._samples.setdefault(kind, {}).setdefault(worker, deque(maxlen=_SAMPLES))
        samples.append(seconds / work)
        self._samples.move_to_end(kind)
        if len(self._samples) > _KINDS_REMEMBERED:
            oldest, _ = self._samples.popitem(last=False)
            del self._usual[oldest], self._courses[oldest]
        pace = median_low(samples)
        others = [entry for entry in self._usual.get(kind, ()) if entry[1] != worker]
        self._usual[kind] = sorted([*others, (pace / self.slowness(worker), worker)])[:2]
        if (usual := self._usual_pace(kind, but=worker)) is None:
            return
        least = _MEASURABLE_SECONDS if len(samples) == _SAMPLES else LONG_SECONDS
        steady = len(samples) > 1 and work * min(samples) >= least
        if steady or work * usual >= LONG_SECONDS:
            self.forget(worker)
            self._note(worker, len(samples) > 1, pace / usual, seconds)

    def running(self, kind: Hashable, work: float, worker: str, seconds: float, done: float = 1.0) -> None:
        """A task has taken `seconds` for the share `done` of its flops, which bounds its worker's speed."""
        if (usual := self._usual_pace(kind, but=worker)) is None:
            return
        # Flops do not come evenly, and the last report may be held back. So the task is only taken to be
        # short of the point at which a finished one made its second report of more than that.
        further = [share for flops, share in self._courses[kind] if flops > done]
        ratio = seconds / (work * usual * (further[1] if len(further) > 1 else 1.0))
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
