"""The scheduler plugin that keeps the ledger."""

from __future__ import annotations

from typing import Any

from distributed import SchedulerPlugin

from daskblas.cluster.events import TOPIC
from daskblas.cluster.tags import tag_of
from daskblas.dashboard.guard import harmless
from daskblas.dashboard.ledger import Ledger
from daskblas.dashboard.routes import add_routes
from daskblas.dashboard.spans import add_spans

_ENDS = frozenset({"memory", "erred", "released"})
_LEDGER = "daskblas-ledger"


def install_dashboard(client: Any) -> None:
    client.register_plugin(KeepLedger())


class KeepLedger(SchedulerPlugin):
    """The plan comes from the tags of the tasks that Dask sets out to run, the rest from their meters."""

    name = "daskblas-dashboard"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Routes cannot be removed, so the ledger outlives this plugin.
        if _LEDGER not in scheduler.extensions:
            scheduler.extensions[_LEDGER] = ledger = Ledger()
            with harmless("serve its page"):
                add_routes(scheduler, ledger)
            with harmless("make spans"):
                add_spans(scheduler, ledger.number_to_join)
        self.ledger: Ledger = scheduler.extensions[_LEDGER]

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "forgotten":
            self.ledger.forget(str(key))
        elif finish in _ENDS:
            self.ledger.closed(str(key), finished=finish == "memory")
        elif start == "released" or finish == "waiting":
            state = self._scheduler.tasks[key]
            if (tag := tag_of(state.run_spec)) is not None and tag.cost is not None:
                self.ledger.opened(str(key), state.prefix.name, tag.cost)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC and msg["worker"] in self._scheduler.workers:
            self.ledger.record(msg)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.ledger.worker_left(worker)

    def restart(self, scheduler: Any) -> None:
        self.ledger.forget_all()
