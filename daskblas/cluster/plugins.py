"""The plugin that turns tags into Dask's priorities, resources and worker restrictions."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from daskblas.cluster.annotated import annotations_of
from daskblas.cluster.memory import GPU_RESOURCE, RESOURCE
from daskblas.cluster.queues import KeepMoving
from daskblas.cluster.states import MARK, UNFIT, ask_for, fail, is_fit
from daskblas.cluster.tags import tag_of
from daskblas.cluster.versions import SpareUnfitWorkers, refusal
from daskblas.core.machine import DEVICE_COPIES

HOME = "daskblas-home"
_PLAIN = "MEMORY"
_ON_GPU = "daskblas-gpu"
_MILLISECONDS_BETWEEN_CHECKS = 100
_SECONDS_WITHOUT_GPU = 60.0  # time for a worker to restart


def install_tags(client: Any) -> None:
    for plugin in (ApplyTags(), KeepMoving(), SpareUnfitWorkers()):
        client.register_plugin(plugin)


class ApplyTags(SchedulerPlugin):
    """Applies tags, and sees to it that no task waits for more memory than its workers offer."""

    name = "daskblas-tags"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._no_gpu_since: float | None = None
        # Dask wakes no task when a worker declares a resource, or when the one large worker leaves.
        self._timer = PeriodicCallback(self._wake_waiting_tasks, _MILLISECONDS_BETWEEN_CHECKS)
        self._timer.start()

    async def close(self) -> None:
        self._timer.stop()

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        most = max(scheduler.resources.get(RESOURCE, {}).values(), default=None)
        most_on_gpu = max((w.resources[GPU_RESOURCE] for w in _gpus(scheduler)), default=None)
        every_thread, gpu_threads = _threads_in_order(scheduler.running), _threads_in_order(_gpus(scheduler))
        states = list(filter(None, map(scheduler.tasks.get, tasks)))
        takes_over = not scheduler.resources.get(_PLAIN) and any(tag_of(x.run_spec) for x in states)
        for state in states:
            if state.state != "released" or state.priority is None:
                continue
            if own := annotations_of(state.run_spec):
                _annotate(scheduler, state, own)
            if takes_over and _PLAIN in (state.resource_restrictions or {}):
                _take_over(state)
            if (tag := tag_of(state.run_spec)) is None or MARK in (annotations := state.annotations or {}):
                continue
            state.priority = (state.priority[0] - tag.priority, *state.priority[1:])
            state.annotations = annotations | {"priority": -state.priority[0], MARK: True}
            # Resources together with allow_other_workers can shut a worker down.
            if not state.loose_restrictions and RESOURCE not in (state.resource_restrictions or {}):
                ask_for(state, _at_most(tag.memory, most))
                threads = gpu_threads if tag.device == "gpu" else every_thread
                if tag.device == "gpu" and GPU_RESOURCE not in state.resource_restrictions:
                    ask_for(state, _at_most(DEVICE_COPIES * tag.memory, most_on_gpu), GPU_RESOURCE)
                    state.annotations[_ON_GPU] = True
                if (
                    tag.affinity is not None
                    and threads
                    and not (state.worker_restrictions or state.host_restrictions)
                ):
                    state.worker_restrictions = {threads[int(tag.affinity * len(threads))]}
                    state.annotations[HOME] = True

    def _wake_waiting_tasks(self) -> None:
        scheduler, runnable, hopeless = self._scheduler, [], []
        waits_for_gpu = False
        for state in scheduler.unrunnable if scheduler.running else ():
            asked = (state.resource_restrictions or {}).get(RESOURCE)
            if asked is None or MARK not in (state.annotations or {}):
                continue
            if state.annotations.pop(HOME, False):  # its worker has left or paused, or is too small
                state.worker_restrictions = None
            ask_for(state, None)
            if _ON_GPU in state.annotations:
                waits_for_gpu |= not self._find_gpu(state)
            allowed = scheduler.valid_workers(state)
            allowed = scheduler.running if allowed is None else allowed
            # A fit worker that has just joined declares its memory in a moment.
            if most := max((w.resources.get(RESOURCE, 0) for w in allowed), default=0):
                runnable.append(state)
                asked = min(asked, most)
            elif (
                allowed and len(scheduler.running) == len(scheduler.workers) and not any(map(is_fit, allowed))
            ):
                hopeless.append((state, allowed))
            ask_for(state, asked)
        self._no_gpu_since = (self._no_gpu_since or time.monotonic()) if waits_for_gpu else None
        for state, workers in hopeless:
            fail(scheduler, [state], refusal({f"worker {w.address}": w.extra[UNFIT] for w in workers}))
        if runnable:
            runnable.sort(key=lambda state: state.priority, reverse=True)
            scheduler.transitions(
                {state.key: "processing" for state in runnable}, f"daskblas-wake-{time.time()}"
            )

    def _find_gpu(self, state: Any) -> bool:
        """Ask for no more than a GPU offers. If none comes, let the task run without one, and so raise."""
        asked, scheduler = (state.resource_restrictions or {})[GPU_RESOURCE], self._scheduler
        ask_for(state, None, GPU_RESOURCE)
        allowed = scheduler.valid_workers(state)
        offers = [w.resources[GPU_RESOURCE] for w in _gpus(scheduler) if allowed is None or w in allowed]
        paused = any(w.resources.get(GPU_RESOURCE) for w in scheduler.workers.values()) and not _gpus(
            scheduler
        )
        since = self._no_gpu_since or time.monotonic()
        if offers or paused or time.monotonic() - since < _SECONDS_WITHOUT_GPU:
            ask_for(state, _at_most(asked, max(offers, default=None)), GPU_RESOURCE)
        else:
            del state.annotations[_ON_GPU]
        return bool(offers or paused)


def _annotate(scheduler: Any, state: Any, annotations: Mapping[str, Any]) -> None:
    """As Dask would have, had the layer's annotations reached it."""
    every = {**(state.annotations or {}), **annotations}
    scheduler._apply_annotations([state], {name: {state.key: value} for name, value in every.items()})
    if "priority" in annotations:
        state.priority = (-annotations["priority"], *state.priority[1:])


def _take_over(state: Any) -> None:
    """Within a graph of daskblas's, MEMORY means its own resource, as long as no worker declares another."""
    asked, state.annotations = state.resource_restrictions[_PLAIN], dict(state.annotations or {})
    ask_for(state, None, _PLAIN)
    ask_for(state, asked)
    if tag_of(state.run_spec) is None:
        state.annotations[MARK] = True


def _gpus(scheduler: Any) -> list[Any]:
    return [worker for worker in scheduler.running if worker.resources.get(GPU_RESOURCE)]


def _threads_in_order(workers: Any) -> list[str]:
    """The address of each worker, once for each of its threads."""
    return sorted(worker.address for worker in filter(is_fit, workers) for _ in range(worker.nthreads))


def _at_most(nbytes: float, most: float | None) -> float:
    return max(1, nbytes) if most is None else min(max(1, nbytes), most)
