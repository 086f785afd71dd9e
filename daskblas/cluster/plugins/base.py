"""What all scheduler plugins share: their life cycle, and the changes that they make to tasks."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterable
from typing import Any

from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from daskblas.cluster.memory import RESOURCE

MANAGED = "daskblas"
"""The annotation of a task whose resources daskblas has set."""
AFFINITY = "daskblas-affinity"
"""The annotation of a task that daskblas, and not the user, has restricted to one worker."""
UNFIT = "daskblas-unfit"
"""Under this name, a worker's description says what is wrong with its daskblas."""

_MILLISECONDS_BETWEEN_CHECKS = 100


class Plugin(SchedulerPlugin):
    """A subclass has a `name` that starts with "daskblas-", by which `detach` finds it."""

    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def tasks(self, keys: Iterable[Any]) -> list[Any]:
        return list(filter(None, map(self.scheduler.tasks.get, keys)))

    def allowed_workers(self, task: Any) -> set[Any]:
        """The running workers that meet the task's restrictions."""
        valid = self.scheduler.valid_workers(task)
        return self.scheduler.running if valid is None else valid

    def reschedule(self, task: Any, worker: Any = None) -> None:
        """On `worker`, if one is given. An attempt that is running is cancelled."""
        before = task.worker_restrictions
        task.worker_restrictions = before if worker is None else {worker.address}
        try:
            self.scheduler.transitions({task.key: "released"}, f"daskblas-place-{time.time()}")
        finally:
            task.worker_restrictions = before

    def fail(self, tasks: Iterable[Any], error: Exception) -> None:
        """Fail those of `tasks` that wait for a worker, and all that depend on them."""
        stimulus, exception = f"daskblas-fail-{time.time()}", pickle.dumps(error)
        for task in tasks:
            if task.state in ("no-worker", "queued"):
                after = self.scheduler.transition(
                    task.key, "erred", exception=exception, cause=task.key, stimulus_id=stimulus
                )
                self.scheduler.transitions(after, stimulus)


class PollingPlugin(Plugin):
    """One whose method `check` is called ten times a second, for what Dask tells no plugin of."""

    async def start(self, scheduler: Any) -> None:
        await super().start(scheduler)
        self._timer = PeriodicCallback(self.check, _MILLISECONDS_BETWEEN_CHECKS)
        self._timer.start()

    async def close(self) -> None:
        self._timer.stop()


def is_fit(worker: Any) -> bool:
    """Whether it has the client's version of daskblas."""
    return UNFIT not in worker.extra


def is_managed(task: Any) -> bool:
    return MANAGED in (task.annotations or {})


def asked_of(task: Any, resource: str = RESOURCE) -> Any:
    """How much of `resource` the task asks for, or None."""
    return (task.resource_restrictions or {}).get(resource)


def ask_for(task: Any, nbytes: float | None, resource: str = RESOURCE) -> None:
    """Let the task ask for that much of `resource`, or for none."""
    others = {name: amount for name, amount in (task.resource_restrictions or {}).items() if name != resource}
    task.resource_restrictions = (others if nbytes is None else others | {resource: nbytes}) or None
    task.annotations["resources"] = task.resource_restrictions or {}


def drop_affinity(task: Any) -> None:
    if task.annotations.pop(AFFINITY, False):
        task.worker_restrictions = None
