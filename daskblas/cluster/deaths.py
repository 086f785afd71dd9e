"""The plugins that keep the cost of a worker's death to the tasks that it was running."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from dask.task_spec import TaskRef
from distributed import SchedulerPlugin

from daskblas.cluster.tags import TaggedTask, tag_of


def install_deaths(client: Any) -> None:
    client.register_plugin(BlameTheFirstInLine())
    client.register_plugin(RememberWrites())


class BlameTheFirstInLine(SchedulerPlugin):
    """Dask gives up on a task that was with four workers when they died, even if it only waited there.

    Tagged tasks are all handed out at once, so a long run on machines that come and go would soon fail.
    Every death still counts against some task, so one that kills its workers fails in the end.
    """

    name = "daskblas-blame"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._threads = {address: worker.nthreads for address, worker in scheduler.workers.items()}
        self._counted: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._orphans: list[Any] = []

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._threads[worker] = scheduler.workers[worker].nthreads

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        task = self._scheduler.tasks.get(key) if start == "processing" and finish != "erred" else None
        if task is not None and task.suspicious and task.suspicious > self._counted.get(task, 0):
            self._counted[task] = task.suspicious
            self._orphans.append(task)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        # One more than the threads: the news that the first has finished may have died with the worker.
        suspects = self._threads.pop(worker, 1) + 1
        orphans, self._orphans = [task for task in self._orphans if task.priority is not None], []
        for task in sorted(orphans, key=lambda task: task.priority)[suspects:]:
            if tag_of(task.run_spec) is not None:
                task.suspicious = self._counted[task] = task.suspicious - 1


class RememberWrites(SchedulerPlugin):
    """Dask computes again whatever a dead worker held, even the None of a task that has stored its tile."""

    name = "daskblas-writes"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        task = self._scheduler.tasks.get(key) if finish == "memory" else None
        if task is None or task.dependents or not (task.type or "").endswith("NoneType"):
            return
        if (tag := tag_of(task.run_spec)) is not None and tag.cost is not None and tag.cost.bytes_written:
            needs = [TaskRef(needed.key) for needed in task.dependencies]
            task.run_spec = TaggedTask(key, _stored, *needs, tag=replace(tag, memory=0, cost=None))


def _stored(*_: Any) -> None:
    pass
