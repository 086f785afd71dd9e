"""The plugin that gives an idle worker a task that waits, or is overdue, on another.

Dask hands out all tagged tasks at once, and its stealing takes all workers to be equally fast and never
touches a running task. So without this, a run ends when its slowest worker has finished a tile.
"""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from daskblas.cluster.events import TOPIC, planned_work
from daskblas.cluster.plugins.affinity import Affinities
from daskblas.cluster.plugins.base import PollingPlugin
from daskblas.cluster.plugins.speeds import LONG_SECONDS, SLOW, STUCK_SECONDS, Speeds
from daskblas.cluster.tags import tag_of

_LEAST_GAIN_SECONDS = 0.25
_LEAST_DELAY_SECONDS = 1.0
_MOST_RESTARTS = 2
_LOOKED_AT = 8  # tasks at the front of a worker's queue
_MUCH_SLOWER = 3


@dataclass
class _Assignment:
    """A metered task that has been handed to a worker."""

    task: Any
    worker: Any
    work: float
    flops: float
    restarts: int = 0
    since: float = field(default_factory=time.time)
    started: float | None = None
    is_being_stolen: bool = False
    reports: list[tuple[float, float]] = field(default_factory=list)


def is_overdue(
    elapsed: float, here: float | None, proven: float | None, there: float | None, slower: float
) -> bool:
    """Whether to give up a running task and start it on another worker.

    `here` and `there` are the seconds that it should take on each, and the first is `slower` times slower.
    `proven` is `here` by finished tasks alone: only that can tell that this one is nearly done.
    """
    if here is None or proven is None or there is None:
        return slower >= _MUCH_SLOWER and elapsed > _LEAST_DELAY_SECONDS
    if slower >= SLOW and here - elapsed > max(1.5 * there, there + _LEAST_DELAY_SECONDS):
        return True
    if slower >= _MUCH_SLOWER and proven - elapsed > 1.5 * there + _LEAST_GAIN_SECONDS:
        return True
    late = elapsed > max(SLOW * there, there + _LEAST_DELAY_SECONDS, 1.25 * proven)
    return late and (there >= LONG_SECONDS or elapsed > STUCK_SECONDS or slower >= _MUCH_SLOWER)


class Balance(PollingPlugin):
    name = "daskblas-balance"

    def __init__(self) -> None:
        self._speeds = Speeds()
        self._assigned: dict[str, _Assignment] = {}
        self._last_finish: dict[str, float] = {}
        self._affinities: list[Affinities] = []

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        self._affinities.append(Affinities(self.tasks(tasks)))

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._speeds.forget(worker)
        self._last_finish.pop(worker, None)

    def transition(self, key: Any, start: str, finish: str, *_: Any, **news: Any) -> None:
        if finish == "processing":
            task = self.scheduler.tasks[key]
            if (tag := tag_of(task.run_spec)) and tag.cost is not None and not task.loose_restrictions:
                work = planned_work(tag.cost)
                self._assigned[str(key)] = _Assignment(task, task.processing_on, work, tag.cost.flops)
        elif start == "processing":
            job = self._assigned.pop(str(key), None)
            if finish == "memory" and (worker := news.get("worker")):
                self._last_finish[worker] = time.time()
                spans = [
                    x["stop"] - x["start"] for x in news.get("startstops", ()) if x["action"] == "compute"
                ]
                if job is not None and spans:
                    self._speeds.finished(job.task.group.name, job.work, worker, sum(spans), job.reports)

    def log_event(self, topic: str, msg: Any) -> None:
        job = self._assignment(msg["scheduled_as"]) if topic == TOPIC else None
        if job is not None and job.flops and job.worker.address == msg["worker"]:
            job.reports.append((msg["counts"].get("flops", 0) / job.flops, msg["seconds"]))

    def check(self) -> None:
        scheduler, slowness = self.scheduler, self._speeds.slowness
        self._affinities = [affinities for affinities in self._affinities if affinities.is_live]
        for affinities in self._affinities:
            affinities.rebalance(scheduler, slowness)
        if self._assigned and (idle := _idle(scheduler.running)):
            idle.sort(key=lambda worker: slowness(worker.address))
            busy = [worker for worker in scheduler.workers.values() if worker.processing]
            for worker in sorted(busy, key=lambda w: -len(w.processing) * slowness(w.address) / w.nthreads):
                if others := [w for w in _idle(idle) if w is not worker]:
                    self._relieve(worker, others)

    def _relieve(self, worker: Any, idle: list[Any]) -> None:
        """Move to the `idle` workers, the fastest first, what would be finished sooner there."""
        running, waiting = self._tasks_of(worker)
        ahead = max(running.values(), default=0.0)
        metered = [(job, seconds) for task, seconds in running.items() if (job := self._assignment(task.key))]
        for job, elapsed in metered:
            done = job.reports[-1][0] if job.reports and elapsed > _LEAST_DELAY_SECONDS else 1.0
            self._speeds.running(job.task.group.name, job.work, worker.address, elapsed, done)
        for job in filter(None, (self._assignment(task.key) for task in waiting)):
            free = [w for w in idle if len(w.processing) + self._in_flight(w) < w.nthreads]
            taker = None if job.is_being_stolen else self._first_allowed(job, free)
            if taker and self._gain(job, taker, ahead) > _LEAST_GAIN_SECONDS:
                self._steal(job, taker)
        for job, elapsed in metered:
            # Asking who may run a task is costly, so first see whether the fastest would be worth it.
            if (free := _idle(idle)) and self._is_overdue(job, free[0], elapsed):
                taker = self._first_allowed(job, free)
                if taker and self._is_overdue(job, taker, elapsed):
                    self._restart(job, taker)

    def _assignment(self, key: Any) -> _Assignment | None:
        job = self._assigned.get(str(key))
        # Dask's stealing moves a task without a transition.
        if job is not None and job.worker is not (worker := job.task.processing_on):
            job = self._assigned[str(key)] = _Assignment(job.task, worker, job.work, job.flops, job.restarts)
        return job

    def _tasks_of(self, worker: Any) -> tuple[dict[Any, float], list[Any]]:
        """The running tasks with their seconds so far, and the next ones.

        Heartbeats say which are running. Where they leave threads over, as they do when a worker hangs, the
        first in line count as running.
        """
        now, running = time.time(), {}
        for task, seconds in worker.executing.items():
            if task.processing_on is worker:
                started = worker.last_seen - seconds
                if (job := self._assignment(task.key)) is not None:
                    started = job.started = job.started or max(started, job.since)
                running[task] = now - started
        others = (task for task in worker.processing if task not in running)
        line = heapq.nsmallest(worker.nthreads + _LOOKED_AT, others, key=lambda task: task.priority)
        free = max(0, worker.nthreads - len(running))
        for task in line[:free]:
            since = now if (job := self._assignment(task.key)) is None else job.since
            running[task] = now - max(since, self._last_finish.get(worker.address, 0.0))
        return running, line[free:]

    def _first_allowed(self, job: _Assignment, workers: list[Any]) -> Any:
        allowed = self.allowed_workers(job.task) if workers else ()
        return next((worker for worker in workers if worker in allowed), None)

    def _seconds(self, job: _Assignment, worker: Any, proven: bool = False) -> float | None:
        return self._speeds.seconds(job.task.group.name, job.work, worker.address, proven)

    def _gain(self, job: _Assignment, taker: Any, ahead: float) -> float:
        """How much sooner `taker` would finish a waiting task than its worker would the last in its line."""
        worker, slowness, fetching = job.worker, self._speeds.slowness, self.scheduler.get_comm_cost
        here, there = self._seconds(job, worker), self._seconds(job, taker)
        if here is None or there is None:  # then it takes at least as long as the one ahead has so far
            here, there = ahead, ahead * slowness(taker.address) / slowness(worker.address)
        line = (len(worker.processing) - worker.nthreads + self._in_flight(worker)) / worker.nthreads
        left = ahead if ahead >= here else here - ahead
        return left + max(line, 1) * here + fetching(job.task, worker) - there - fetching(job.task, taker)

    def _is_overdue(self, job: _Assignment, taker: Any, elapsed: float) -> bool:
        worker, slowness = job.worker, self._speeds.slowness
        if (there := self._seconds(job, taker)) is not None:
            there += self.scheduler.get_comm_cost(job.task, taker)
        here, proven = self._seconds(job, worker), self._seconds(job, worker, proven=True)
        slower = slowness(worker.address, proven=there is None) / slowness(taker.address)
        return job.restarts < _MOST_RESTARTS and is_overdue(elapsed, here, proven, there, slower)

    def _in_flight(self, worker: Any) -> int:
        """The tasks that Dask's stealing is moving to the worker, less those that it is taking away."""
        stealing = self.scheduler.extensions.get("stealing")
        return 0 if stealing is None else stealing.in_flight_tasks.get(worker, 0)

    def _steal(self, job: _Assignment, taker: Any) -> None:
        """Dask's stealing first asks the task's worker, which keeps it if it has started meanwhile."""
        job.is_being_stolen = True
        if (stealing := self.scheduler.extensions.get("stealing")) is None:
            self._restart(job, taker)
        else:
            stealing.move_task_request(job.task, job.worker, taker)

    def _restart(self, job: _Assignment, taker: Any) -> None:
        """The first attempt is cancelled, and ends at its next read or write."""
        self.reschedule(job.task, taker)
        if (again := self._assignment(job.task.key)) is not None:
            again.restarts = job.restarts + 1


def _idle(workers: Iterable[Any]) -> list[Any]:
    return [worker for worker in workers if len(worker.processing) < worker.nthreads]
