"""The plugin that keeps tasks from waiting for ever, or for a whole run of daskblas's."""

from __future__ import annotations

import math
import time
from typing import Any

from daskblas.cluster.memory import PAUSE_FRACTION
from daskblas.cluster.plugins.base import PollingPlugin, asked_of, is_fit
from daskblas.cluster.tags import tag_of
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError

SECONDS_PAUSED = 10.0


class KeepMoving(PollingPlugin):
    """Lets other jobs' tasks pass daskblas's, and fails daskblas's if every worker has paused for good."""

    name = "daskblas-queues"

    def __init__(self) -> None:
        self._ours: set[str] = set()
        """The groups of tasks in graphs that have tags."""
        self._paused_since: float | None = None
        self._is_due = False

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        new = self.tasks(tasks)
        if any(tag_of(task.run_spec) for task in new):
            self._ours = (self._ours & scheduler.task_groups.keys()) | {task.group.name for task in new}

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "memory" and self.scheduler.queued and self._ours and not self._is_due:
            self._is_due = True
            self.scheduler.loop.add_callback(self._serve_others)

    def check(self) -> None:
        if self._ours:
            self._serve_others()
            self._refuse_if_paused()

    def _serve_others(self) -> None:
        """Dask keeps root tasks in a queue until a worker has few others, but hands out all tagged ones.

        So without this, another job would wait for all of those, whatever its priority.
        """
        scheduler, self._is_due = self.scheduler, False
        if not scheduler.queued or scheduler.queued.peek().group.name in self._ours:
            return
        for worker in list(scheduler.running):
            ours = [task.priority for task in worker.processing if task.group.name in self._ours]
            others, last = len(worker.processing) - len(ours), max(ours, default=None)
            for _ in range(math.ceil(scheduler.WORKER_SATURATION * worker.nthreads) - others if ours else 0):
                task = scheduler.queued.peek() if scheduler.queued else None
                if task is None or task.group.name in self._ours or task.priority > last:
                    break
                self.reschedule(task, worker)

    def _refuse_if_paused(self) -> None:
        """A worker that is full with nothing to spill or to finish never goes on."""
        scheduler = self.scheduler
        workers = [] if scheduler.running else list(filter(is_fit, scheduler.workers.values()))
        if not workers or not all(map(_is_stuck, workers)):
            self._paused_since = None
            return
        self._paused_since = self._paused_since or time.monotonic()
        if time.monotonic() - self._paused_since < SECONDS_PAUSED:
            return
        for task in [x for worker in workers for x in worker.processing if x.group.name in self._ours]:
            if task.state == "processing":
                self.reschedule(task)
        waiting = [x for x in (*scheduler.unrunnable, *scheduler.queued) if x.group.name in self._ours]
        asked = max((asked_of(x) or 0 for x in waiting), default=0)
        worker = max(workers, key=lambda x: x.memory_limit)
        needed = math.ceil((worker.memory.process + asked) / PAUSE_FRACTION * 1.1)
        message = (
            "every worker has paused for good, since with its libraries alone it takes "
            f"{format_bytes(worker.memory.process)} of its {format_bytes(worker.memory_limit)}: "
            f"give workers a memory limit of at least {format_bytes(needed, up=True)}"
        )
        self.fail(waiting, BudgetError(message, needed))


def _is_stuck(worker: Any) -> bool:
    is_full = worker.memory.unmanaged > 0.95 * PAUSE_FRACTION * (worker.memory_limit or math.inf)
    return worker.status.name == "paused" and is_full and not worker.executing
