"""The plugin that keeps tasks from waiting for ever, or for a whole run of daskblas's."""

from __future__ import annotations

import math
import time
from typing import Any

from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from daskblas.cluster.memory import PAUSE_FRACTION, RESOURCE
from daskblas.cluster.states import fail, is_fit, place_again
from daskblas.cluster.tags import tag_of
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError

_MILLISECONDS_BETWEEN_CHECKS = 100
SECONDS_PAUSED = 10.0


class KeepMoving(SchedulerPlugin):
    name = "daskblas-queues"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._ours: set[str] = set()
        """The groups of tasks in graphs that have tags."""
        self._paused_since: float | None = None
        self._is_due = False
        self._timer = PeriodicCallback(self._check, _MILLISECONDS_BETWEEN_CHECKS)
        self._timer.start()

    async def close(self) -> None:
        self._timer.stop()

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        states = list(filter(None, map(scheduler.tasks.get, tasks)))
        if any(tag_of(state.run_spec) for state in states):
            self._ours = (self._ours & scheduler.task_groups.keys()) | {state.group.name for state in states}

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "memory" and self._scheduler.queued and self._ours and not self._is_due:
            self._is_due = True
            self._scheduler.loop.add_callback(self._serve_others)

    def _check(self) -> None:
        if self._ours:
            self._serve_others()
            self._refuse_if_paused()

    def _serve_others(self) -> None:
        """Dask keeps root tasks in a queue until a worker has few others, but hands out all tagged ones.

        So without this, another job would wait for all of those, whatever its priority.
        """
        scheduler, self._is_due = self._scheduler, False
        if not scheduler.queued or scheduler.queued.peek().group.name in self._ours:
            return
        for worker in list(scheduler.running):
            ours = [task.priority for task in worker.processing if task.group.name in self._ours]
            room = (
                math.ceil(scheduler.WORKER_SATURATION * worker.nthreads) - len(worker.processing) + len(ours)
            )
            last = max(ours, default=None)
            for _ in range(room if ours else 0):
                task = scheduler.queued.peek() if scheduler.queued else None
                if task is None or task.group.name in self._ours or task.priority > last:
                    break
                place_again(scheduler, task, worker)

    def _refuse_if_paused(self) -> None:
        """A worker that is full with nothing to spill or to finish never goes on."""
        scheduler = self._scheduler
        workers = [] if scheduler.running else list(filter(is_fit, scheduler.workers.values()))
        if not workers or not all(map(_is_stuck, workers)):
            self._paused_since = None
            return
        self._paused_since = self._paused_since or time.monotonic()
        if time.monotonic() - self._paused_since < SECONDS_PAUSED:
            return
        for task in [x for worker in workers for x in worker.processing if x.group.name in self._ours]:
            if task.state == "processing":
                place_again(scheduler, task)
        waiting = [x for x in (*scheduler.unrunnable, *scheduler.queued) if x.group.name in self._ours]
        asked = max(((x.resource_restrictions or {}).get(RESOURCE, 0) for x in waiting), default=0)
        worker = max(workers, key=lambda x: x.memory_limit)
        needed = math.ceil((worker.memory.process + asked) / PAUSE_FRACTION * 1.1)
        message = (
            "every worker has paused for good, since with its libraries alone it takes "
            f"{format_bytes(worker.memory.process)} of its {format_bytes(worker.memory_limit)}: "
            f"give workers a memory limit of at least {format_bytes(needed, up=True)}"
        )
        fail(scheduler, waiting, BudgetError(message, needed))


def _is_stuck(worker: Any) -> bool:
    is_full = worker.memory.unmanaged > 0.95 * PAUSE_FRACTION * (worker.memory_limit or math.inf)
    return worker.status.name == "paused" and is_full and not worker.executing
