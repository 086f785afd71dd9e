"""The plugins that turn tags into Dask's priorities, resources and worker restrictions."""

from __future__ import annotations

import time
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from daskblas.cluster.memory import limit_of, usable_bytes
from daskblas.cluster.tags import tag_of

RESOURCE = "MEMORY"
_MARK = "daskblas"
_HOME = "daskblas-home"
_MILLISECONDS_BETWEEN_CHECKS = 100


def install_tags(client: Any) -> None:
    client.register_plugin(DeclareMemory())
    client.register_plugin(ApplyTags())


class DeclareMemory(WorkerPlugin):
    """Offers the worker's usable memory as a resource, unless its owner has declared an amount."""

    name = "daskblas-memory"
    idempotent = True

    async def setup(self, worker: Any) -> None:
        if RESOURCE not in worker.state.total_resources:
            await worker.set_resources(
                **{RESOURCE: usable_bytes(limit_of(worker.memory_manager.memory_limit))}
            )


class ApplyTags(SchedulerPlugin):
    """Applies tags, and sees to it that no task waits for more memory than its workers offer."""

    name = "daskblas-tags"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Dask wakes no task when a worker declares a resource, or when the one large worker leaves.
        self._timer = PeriodicCallback(self._wake_waiting_tasks, _MILLISECONDS_BETWEEN_CHECKS)
        self._timer.start()

    async def close(self) -> None:
        self._timer.stop()

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        most = max(scheduler.resources.get(RESOURCE, {}).values(), default=None)
        threads = _threads_in_order(scheduler)
        for state in map(scheduler.tasks.get, tasks):
            if state is None or state.state != "released" or (tag := tag_of(state.run_spec)) is None:
                continue
            if state.priority is None or _MARK in (annotations := state.annotations or {}):
                continue
            state.priority = (state.priority[0] - tag.priority, *state.priority[1:])
            state.annotations = annotations | {"priority": -state.priority[0], _MARK: True}
            # Resources together with allow_other_workers can shut a worker down.
            if not state.loose_restrictions and RESOURCE not in (state.resource_restrictions or {}):
                _ask_for(state, max(1, tag.memory) if most is None else min(max(1, tag.memory), most))
                if (
                    tag.home is not None
                    and threads
                    and not (state.worker_restrictions or state.host_restrictions)
                ):
                    state.worker_restrictions = {threads[int(tag.home * len(threads))]}
                    state.annotations[_HOME] = True

    def _wake_waiting_tasks(self) -> None:
        scheduler, runnable = self._scheduler, []
        for state in scheduler.unrunnable if scheduler.running else ():
            asked = (state.resource_restrictions or {}).get(RESOURCE)
            if asked is None or _MARK not in (state.annotations or {}):
                continue
            if state.annotations.pop(_HOME, False):  # its worker has left or paused, or is too small
                state.worker_restrictions = None
            _ask_for(state, None)
            allowed = scheduler.valid_workers(state)
            offers = [w.resources.get(RESOURCE) for w in (scheduler.running if allowed is None else allowed)]
            if offers:
                runnable.append(state)
                most = max(filter(None, offers), default=None)
                asked = most and min(asked, most)
            _ask_for(state, asked)
        if runnable:
            runnable.sort(key=lambda state: state.priority, reverse=True)
            scheduler.transitions(
                {state.key: "processing" for state in runnable}, f"daskblas-wake-{time.time()}"
            )


def _threads_in_order(scheduler: Any) -> list[str]:
    """The address of each running worker, once for each of its threads."""
    return sorted(worker.address for worker in scheduler.running for _ in range(worker.nthreads))


def _ask_for(state: Any, nbytes: float | None) -> None:
    others = {
        name: amount for name, amount in (state.resource_restrictions or {}).items() if name != RESOURCE
    }
    state.resource_restrictions = (others if nbytes is None else others | {RESOURCE: nbytes}) or None
    state.annotations["resources"] = state.resource_restrictions or {}
