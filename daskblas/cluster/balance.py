"""The plugin that gives an idle worker a task that waits, or is overdue, on another.

Dask hands out all tagged tasks at once, and its stealing takes all workers to be equally fast and never
touches a running task. So without this, a run ends when its slowest worker has finished a tile.
"""

from __future__ import annotations

import heapq
import time
from dataclasses import dataclass, field
from typing import Any

from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from daskblas.cluster.affinities import Affinities
from daskblas.cluster.events import TOPIC
from daskblas.cluster.paces import LONG_SECONDS, SLOW, STUCK_SECONDS, Paces
from daskblas.cluster.states import place_again
from daskblas.cluster.tags import tag_of
from daskblas.core.summary import work_of

_MILLISECONDS_BETWEEN_CHECKS = 100
_LEAST_GAIN_SECONDS = 0.25
_LEAST_DELAY_SECONDS = 1.0
_MOST_RESTARTS = 2
_LOOKED_AT = 8  # tasks at the front of a worker's queue
_MUCH_SLOWER = 3


def install_balance(client: Any) -> None:
    client.register_plugin(Balance())


@dataclass
class _Watch:
    """A metered task that has been handed to a worker."""

    key: Any
    work: float
    flops: float
    worker: Any
    since: float
    started: float | None = None
    asked_for: bool = False
    restarts: int = 0
    course: list[tuple[float, float]] = field(default_factory=list)
    """What its meter has reported: the share of its flops that was done, and after how many seconds."""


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


class Balance(SchedulerPlugin):
    name = "daskblas-balance"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler, self._paces = scheduler, Paces()
        self._watched: dict[str, _Watch] = {}
        self._last_finish: dict[str, float] = {}
        self._affinities: list[Affinities] = []
        self._timer = PeriodicCallback(self._check, _MILLISECONDS_BETWEEN_CHECKS)
        self._timer.start()

    async def close(self) -> None:
        self._timer.stop()

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        self._affinities.append(Affinities(filter(None, map(scheduler.tasks.get, tasks))))

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._paces.forget(worker)
        self._last_finish.pop(worker, None)

    def transition(self, key: Any, start: str, finish: str, *_: Any, **news: Any) -> None:
        if "processing" not in (start, finish):
            return
        task, watch = self._scheduler.tasks.get(key), self._watched.pop(str(key), None)
        if finish == "processing":
            tag = tag_of(task.run_spec)
            if tag is not None and (cost := tag.cost) is not None and not task.loose_restrictions:
                work = 1 + work_of(cost._asdict())
                self._watched[str(key)] = _Watch(key, work, cost.flops, task.processing_on, time.time())
        elif finish == "memory" and (worker := news.get("worker")):
            self._last_finish[worker] = time.time()
            spans = [x["stop"] - x["start"] for x in news.get("startstops", ()) if x["action"] == "compute"]
            if watch is not None and task is not None and spans:
                self._paces.finished(task.group.name, watch.work, worker, sum(spans), watch.course)

    def log_event(self, topic: str, msg: Any) -> None:
        watch = self._watched.get(msg["scheduled_as"]) if topic == TOPIC else None
        task = None if watch is None else self._scheduler.tasks.get(watch.key)
        if task is not None and task.processing_on.address == msg["worker"]:
            watch = self._watch(task)
            if watch is not None and watch.flops:
                watch.course.append((msg["counts"].get("flops", 0) / watch.flops, msg["seconds"]))

    def _check(self) -> None:
        scheduler, paces = self._scheduler, self._paces
        self._affinities = [affinities for affinities in self._affinities if affinities.is_live]
        for affinities in self._affinities:
            affinities.share_out(scheduler, paces.slowness)
        idle = [w for w in scheduler.running if len(w.processing) < w.nthreads] if self._watched else []
        if not idle:
            return
        idle.sort(key=lambda worker: paces.slowness(worker.address))
        busy = [worker for worker in scheduler.workers.values() if worker.processing]
        busy.sort(key=lambda w: -len(w.processing) * paces.slowness(w.address) / w.nthreads)
        for worker in busy:
            self._relieve(worker, [w for w in idle if w is not worker and len(w.processing) < w.nthreads])

    def _relieve(self, worker: Any, idle: list[Any]) -> None:
        """Move to the `idle` workers, the fastest first, what would be finished sooner there."""
        if not idle:
            return
        running, waiting = self._tasks_of(worker)
        for task, elapsed in running.items():
            if (watch := self._watched.get(str(task.key))) is not None:
                done = watch.course[-1][0] if watch.course and elapsed > _LEAST_DELAY_SECONDS else 1.0
                self._paces.running(task.group.name, watch.work, worker.address, elapsed, done)
        ahead = max(running.values(), default=0.0)
        for task in waiting:
            takers = [w for w in idle if len(w.processing) + self._on_their_way(w) < w.nthreads]
            if takers and (watch := self._watch(task)) is not None and not watch.asked_for:
                for taker in self._allowed(task, takers):
                    if self._gain(task, taker, ahead) > _LEAST_GAIN_SECONDS:
                        self._take(task, taker)
                    break
        for task, elapsed in running.items():
            takers = [w for w in idle if len(w.processing) < w.nthreads]
            # Asking who may run a task is costly, so first see whether the fastest would be worth it.
            if takers and self._watch(task) is not None and self._is_overdue(task, takers[0], elapsed):
                for taker in self._allowed(task, takers):
                    if self._is_overdue(task, taker, elapsed):
                        self._restart(task, taker)
                    break

    def _watch(self, task: Any) -> _Watch | None:
        watch = self._watched.get(str(task.key))
        if watch is not None and watch.worker is not task.processing_on:  # stolen, which is no transition
            watch = self._watched[str(task.key)] = _Watch(
                task.key, watch.work, watch.flops, task.processing_on, time.time(), restarts=watch.restarts
            )
        return watch

    def _tasks_of(self, worker: Any) -> tuple[dict[Any, float], list[Any]]:
        """The running tasks with their seconds so far, and the next ones.

        Heartbeats say which are running. Where they leave threads over, as they do when a worker hangs, the
        first in line count as running.
        """
        now, running = time.time(), {}
        for task, seconds in worker.executing.items():
            if task.processing_on is worker:
                started = worker.last_seen - seconds
                if (watch := self._watch(task)) is not None:
                    started = watch.started = watch.started or max(started, watch.since)
                running[task] = now - started
        others = (task for task in worker.processing if task not in running)
        line = heapq.nsmallest(worker.nthreads + _LOOKED_AT, others, key=lambda task: task.priority)
        free = max(0, worker.nthreads - len(running))
        for task in line[:free]:
            since = now if (watch := self._watch(task)) is None else watch.since
            running[task] = now - max(since, self._last_finish.get(worker.address, 0.0))
        return running, line[free:]

    def _allowed(self, task: Any, workers: list[Any]) -> list[Any]:
        valid = self._scheduler.valid_workers(task)
        return [worker for worker in workers if valid is None or worker in valid]

    def _seconds(self, task: Any, worker: Any, proven: bool = False) -> float | None:
        return self._paces.seconds(task.group.name, self._watched[str(task.key)].work, worker.address, proven)

    def _gain(self, task: Any, taker: Any, ahead: float) -> float:
        """How much sooner `taker` would finish a waiting task than its worker would the last in its line."""
        worker, slowness = task.processing_on, self._paces.slowness
        here, there = self._seconds(task, worker), self._seconds(task, taker)
        if here is None or there is None:  # then it takes at least as long as the one ahead has so far
            here, there = ahead, ahead * slowness(taker.address) / slowness(worker.address)
        line = (len(worker.processing) - worker.nthreads + self._on_their_way(worker)) / worker.nthreads
        left = ahead if ahead >= here else here - ahead
        fetching = self._scheduler.get_comm_cost(task, taker) - self._scheduler.get_comm_cost(task, worker)
        return left + max(line, 1) * here - there - fetching

    def _is_overdue(self, task: Any, taker: Any, elapsed: float) -> bool:
        worker, slowness = task.processing_on, self._paces.slowness
        if self._watched[str(task.key)].restarts >= _MOST_RESTARTS:
            return False
        if (there := self._seconds(task, taker)) is not None:
            there += self._scheduler.get_comm_cost(task, taker)
        here, proven = self._seconds(task, worker), self._seconds(task, worker, proven=True)
        slower = slowness(worker.address, proven=there is None) / slowness(taker.address)
        return is_overdue(elapsed, here, proven, there, slower)

    def _on_their_way(self, worker: Any) -> int:
        stealing = self._scheduler.extensions.get("stealing")
        return 0 if stealing is None else stealing.in_flight_tasks.get(worker, 0)

    def _take(self, task: Any, taker: Any) -> None:
        """Dask's stealing first asks the task's worker, which keeps it if it has started meanwhile."""
        self._watched[str(task.key)].asked_for = True
        if (stealing := self._scheduler.extensions.get("stealing")) is None:
            self._restart(task, taker)
        else:
            stealing.move_task_request(task, task.processing_on, taker)

    def _restart(self, task: Any, taker: Any) -> None:
        """The first attempt is cancelled, and ends at its next read or write."""
        restarts = self._watched[str(task.key)].restarts + 1
        place_again(self._scheduler, task, taker)
        if (watch := self._watched.get(str(task.key))) is not None:
            watch.restarts = restarts
