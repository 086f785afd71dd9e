"""The plugin that keeps the cost of a worker's death to the tasks that it was running."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from dask.task_spec import TaskRef

from daskblas.cluster.plugins.base import Plugin
from daskblas.cluster.tags import TaggedTask, tag_of


class SurviveDeaths(Plugin):
    """Spares the tasks that only waited on a dead worker, and those that had stored their tiles.

    Dask gives up on a task that was with four workers when they died, even if it only waited there. Tagged
    tasks are all handed out at once, so a long run on machines that come and go would soon fail. Every death
    still counts against the first tasks in line, so one that kills its workers fails in the end.
    """

    name = "daskblas-deaths"

    async def start(self, scheduler: Any) -> None:
        await super().start(scheduler)
        self._threads = {address: worker.nthreads for address, worker in scheduler.workers.items()}
        self._deaths: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._orphans: list[Any] = []

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._threads[worker] = scheduler.workers[worker].nthreads

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if start != "processing" or finish == "erred" or (task := self.scheduler.tasks.get(key)) is None:
            return
        if task.suspicious > self._deaths.get(task, 0):
            self._deaths[task] = task.suspicious
            self._orphans.append(task)
        if finish == "memory" and not task.dependents and (task.type or "").endswith("NoneType"):
            _never_write_again(task)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        # One more than the threads: the news that the first has finished may have died with the worker.
        suspects = self._threads.pop(worker, 1) + 1
        orphans, self._orphans = [task for task in self._orphans if task.priority is not None], []
        for task in sorted(orphans, key=lambda task: task.priority)[suspects:]:
            if tag_of(task.run_spec) is not None:
                task.suspicious = self._deaths[task] = task.suspicious - 1


def _never_write_again(task: Any) -> None:
    """Dask computes again whatever a dead worker held, even the None of a task that has stored its tile."""
    if (tag := tag_of(task.run_spec)) is not None and tag.cost is not None and tag.cost.bytes_written:
        needs = [TaskRef(needed.key) for needed in task.dependencies]
        task.run_spec = TaggedTask(task.key, _stored, *needs, tag=replace(tag, memory=0, cost=None))


def _stored(*_: Any) -> None:
    pass
