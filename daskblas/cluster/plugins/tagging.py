"""Turning tags into Dask's priorities and restrictions, and loosening those that no worker can meet."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any

from daskblas._compat.distributed import annotate
from daskblas.cluster.annotated import annotations_of
from daskblas.cluster.memory import GPU_RESOURCE, RESOURCE
from daskblas.cluster.plugins.base import (
    AFFINITY,
    MANAGED,
    UNFIT,
    Plugin,
    PollingPlugin,
    ask_for,
    asked_of,
    drop_affinity,
    is_fit,
    is_managed,
)
from daskblas.cluster.plugins.versions import refusal
from daskblas.cluster.tags import tag_of
from daskblas.core.machine import DEVICE_COPIES

_USERS_MEMORY = "MEMORY"
_NEEDS_GPU = "daskblas-gpu"
_SECONDS_WITHOUT_GPU = 60.0  # time for a worker to restart


class ApplyTags(Plugin):
    """Gives each new task the priority, the resources and the worker that its tag names."""

    name = "daskblas-tags"

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **_: Any) -> None:
        gpus, new = _with_gpu(scheduler.running), self.tasks(tasks)
        most = max(scheduler.resources.get(RESOURCE, {}).values(), default=math.inf)
        most_on_gpu = _most_on_gpu(gpus)
        every_thread, gpu_threads = _threads_in_order(scheduler.running), _threads_in_order(gpus)
        # In a graph with tags, MEMORY means daskblas's own resource, unless a worker declares it.
        owns_memory = not scheduler.resources.get(_USERS_MEMORY) and any(tag_of(x.run_spec) for x in new)
        for task in new:
            if task.state != "released" or task.priority is None:
                continue
            if own := annotations_of(task.run_spec):
                annotate(scheduler, task, own)
            tag = tag_of(task.run_spec)
            if owns_memory and (asked := asked_of(task, _USERS_MEMORY)) is not None:
                task.annotations = (task.annotations or {}) | ({} if tag else {MANAGED: True})
                ask_for(task, None, _USERS_MEMORY)
                ask_for(task, asked)
            if tag is None or is_managed(task):
                continue
            task.priority = (task.priority[0] - tag.priority, *task.priority[1:])
            task.annotations = (task.annotations or {}) | {"priority": -task.priority[0], MANAGED: True}
            # Resources together with allow_other_workers can shut a worker down.
            if task.loose_restrictions or asked_of(task) is not None:
                continue
            ask_for(task, min(max(1, tag.memory), most))
            if tag.device == "gpu" and asked_of(task, GPU_RESOURCE) is None:
                ask_for(task, min(max(1, DEVICE_COPIES * tag.memory), most_on_gpu), GPU_RESOURCE)
                task.annotations[_NEEDS_GPU] = True
            threads = gpu_threads if tag.device == "gpu" else every_thread
            if (
                tag.affinity is not None
                and threads
                and not (task.worker_restrictions or task.host_restrictions)
            ):
                task.worker_restrictions = {threads[int(tag.affinity * len(threads))]}
                task.annotations[AFFINITY] = True


class WakeTasks(PollingPlugin):
    """Sees to it that no task waits for more memory than its workers offer.

    Dask wakes no task when a worker declares a resource, or when the one large worker leaves.
    """

    name = "daskblas-wake"
    _no_gpu_since: float | None = None

    def check(self) -> None:
        scheduler, runnable, waits_for_gpu = self.scheduler, [], False
        for task in list(scheduler.unrunnable) if scheduler.running else ():
            if (asked := asked_of(task)) is None or not is_managed(task):
                continue
            drop_affinity(task)  # its worker has left or paused, or is too small
            ask_for(task, None)
            if _NEEDS_GPU in task.annotations:
                waits_for_gpu |= not self._find_gpu(task)
            allowed = self.allowed_workers(task)
            most = max((w.resources.get(RESOURCE, 0) for w in allowed), default=0)
            ask_for(task, min(asked, most or asked))
            if most:
                runnable.append(task)
            # A fit worker that has just joined declares its memory in a moment.
            elif (
                allowed and len(scheduler.running) == len(scheduler.workers) and not any(map(is_fit, allowed))
            ):
                self.fail([task], refusal({f"worker {w.address}": w.extra[UNFIT] for w in allowed}))
        self._no_gpu_since = (self._no_gpu_since or time.monotonic()) if waits_for_gpu else None
        runnable = [task for task in runnable if task.state == "no-worker"]  # a failure may release others
        runnable.sort(key=lambda task: task.priority, reverse=True)
        if runnable:
            scheduler.transitions({x.key: "processing" for x in runnable}, f"daskblas-wake-{time.time()}")

    def _find_gpu(self, task: Any) -> bool:
        """Ask for no more than a GPU offers. If none comes, let the task run without one, and so raise."""
        asked, scheduler = asked_of(task, GPU_RESOURCE), self.scheduler
        ask_for(task, None, GPU_RESOURCE)
        gpus = _with_gpu(self.allowed_workers(task))
        are_paused = _with_gpu(scheduler.workers.values()) and not _with_gpu(scheduler.running)
        since = self._no_gpu_since or time.monotonic()
        if gpus or are_paused or time.monotonic() - since < _SECONDS_WITHOUT_GPU:
            ask_for(task, min(asked, _most_on_gpu(gpus)), GPU_RESOURCE)
        else:
            del task.annotations[_NEEDS_GPU]
        return bool(gpus or are_paused)


def _with_gpu(workers: Iterable[Any]) -> list[Any]:
    return [worker for worker in workers if worker.resources.get(GPU_RESOURCE)]


def _most_on_gpu(workers: Iterable[Any]) -> float:
    return max((worker.resources[GPU_RESOURCE] for worker in workers), default=math.inf)


def _threads_in_order(workers: Iterable[Any]) -> list[str]:
    """The address of each worker, once for each of its threads."""
    return sorted(worker.address for worker in filter(is_fit, workers) for _ in range(worker.nthreads))
