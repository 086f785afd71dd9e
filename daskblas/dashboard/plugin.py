"""The scheduler plugin that follows a cluster's activity, and serves it."""

from __future__ import annotations

from typing import Any

from daskblas._compat.distributed import harmless
from daskblas.cluster.events import TOPIC
from daskblas.cluster.plugins.base import Plugin
from daskblas.cluster.tags import tag_of
from daskblas.dashboard.activity import Activity
from daskblas.dashboard.routes import add_routes
from daskblas.dashboard.spans import add_spans

_EXTENSION = "daskblas-activity"


class Dashboard(Plugin):
    """The plan comes from the tags of the tasks that Dask sets out to run, the rest from their meters."""

    name = "daskblas-dashboard"

    async def start(self, scheduler: Any) -> None:
        await super().start(scheduler)
        # Routes cannot be removed, so the activity outlives this plugin.
        if _EXTENSION not in scheduler.extensions:
            scheduler.extensions[_EXTENSION] = activity = Activity()
            with harmless("serve its page"):
                add_routes(scheduler, activity)
            with harmless("make spans"):
                add_spans(scheduler, activity.number_to_join)
        self.activity: Activity = scheduler.extensions[_EXTENSION]

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "forgotten":
            self.activity.forget(str(key))
        elif finish in ("memory", "erred", "released"):
            self.activity.closed(str(key), finished=finish == "memory")
        elif start == "released" or finish == "waiting":
            state = self.scheduler.tasks[key]
            if (tag := tag_of(state.run_spec)) is not None and tag.cost is not None:
                self.activity.opened(str(key), state.prefix.name, tag.cost)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC and msg["worker"] in self.scheduler.workers:
            self.activity.record(msg)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.activity.worker_left(worker)

    def restart(self, scheduler: Any) -> None:
        for key in list(self.activity.tasks):
            self.activity.forget(key)
