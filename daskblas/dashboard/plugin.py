"""The scheduler plugin that follows a cluster's activity, and serves it. It changes no task's scheduling."""

from __future__ import annotations

import pickle
from collections.abc import Collection
from typing import Any

from daskblas._compat.distributed import harmless
from daskblas.cluster import calls, events
from daskblas.cluster.causes import cause_of
from daskblas.cluster.plugins.base import Plugin
from daskblas.cluster.tags import tag_of
from daskblas.dashboard.activity import Activity
from daskblas.dashboard.routes import add_routes
from daskblas.dashboard.spans import add_spans

_EXTENSION = "daskblas-activity"


async def add_page(scheduler: Any) -> None:
    """Unless it has had one: what `detach` has removed stays so until the next call of daskblas."""
    if _EXTENSION not in scheduler.extensions:
        await scheduler.register_scheduler_plugin(Dashboard(), idempotent=True)


class Dashboard(Plugin):
    """The plan comes from the tags of the tasks that Dask sets out to run, the rest from their meters."""

    name = "daskblas-dashboard"
    _stimulus = ""
    _outputs: Collection[Any] = ()
    """Of the latest graph with tags."""
    _last_failure: tuple[str, Any, str] = "", None, ""

    async def start(self, scheduler: Any) -> None:
        await super().start(scheduler)
        # Routes cannot be removed, so the activity outlives this plugin.
        if _EXTENSION not in scheduler.extensions:
            scheduler.extensions[_EXTENSION] = activity = Activity()
            with harmless("serve its page"):
                add_routes(scheduler, activity)
            with harmless("make spans"):
                add_spans(scheduler)
        self.activity: Activity = scheduler.extensions[_EXTENSION]

    async def close(self) -> None:
        self.restart(self.scheduler)

    def update_graph(
        self, scheduler: Any, *, client: str, keys: Any, tasks: Any, annotations: Any, **news: Any
    ) -> None:
        if any(tag_of(task.run_spec) for task in self.tasks(tasks)):
            self._stimulus, self._outputs = news["stimulus_id"], keys
            call = next(iter(annotations.get(calls.ANNOTATION, {}).values()), None)
            self.activity.submitted(self._stimulus, client, call)

    def transition(self, key: Any, start: str, finish: str, *_: Any, stimulus_id: str, **news: Any) -> None:
        activity = self.activity
        if finish not in ("forgotten", "memory", "released", "erred"):
            if start == "released" or finish == "waiting":
                self._open(self.scheduler.tasks[key], stimulus_id)
        elif activity.tasks and (name := str(key)) in activity.tasks:
            if finish == "forgotten":
                activity.forget(name, stimulus_id)
            else:
                error = self._cause(self.scheduler.tasks[key], stimulus_id) if finish == "erred" else None
                activity.closed(name, stimulus_id, finish == "memory", error)

    def _open(self, task: Any, stimulus: str) -> None:
        tag = tag_of(task.run_spec)
        if (
            (tag is not None and tag.cost is not None)
            or (stimulus == self._stimulus and task.key in self._outputs)
            or (self.activity.tasks and str(task.key) in self.activity.tasks)
        ):
            self.activity.opened(str(task.key), task.prefix.name, tag, stimulus)

    def _cause(self, task: Any, stimulus: str) -> str:
        """One failure may end very many tasks, so its text is made once."""
        blamed = task.exception_blame or task
        if self._last_failure[:2] != (stimulus, blamed.key):
            # What the scheduler raises itself, such as KilledWorker, it has pickled and not described.
            is_own = not blamed.exception_text and isinstance(blamed.exception, bytes)
            error = pickle.loads(blamed.exception) if is_own else blamed.exception_text or "a task failed"
            self._last_failure = stimulus, blamed.key, cause_of(error)
        return self._last_failure[2]

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == events.TOPIC and msg["worker"] in self.scheduler.workers:
            self.activity.record(msg)
        elif topic == calls.TOPIC:
            self.activity.hear(msg)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.activity.worker_left(worker)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.activity.client_left(client)

    def restart(self, scheduler: Any) -> None:
        for key in list(self.activity.tasks):
            self.activity.forget(key, "restart")
        self.activity.client_left(None)
