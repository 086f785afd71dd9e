"""What daskblas sets up on each worker that has it. Other workers are left as they are."""

from __future__ import annotations

import asyncio
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import Reschedule, Status, WorkerPlugin, get_worker

from daskblas.cluster import memory
from daskblas.cluster.memory import GPU_RESOURCE, OWNERS_GPU_RESOURCE, RESOURCE
from daskblas.cluster.plugins.versions import version_check
from daskblas.kernels.dispatch import Busy, local_gpu
from daskblas.storage import halting

_DEVICE_PLUGIN = "daskblas-device"
_SECONDS_BETWEEN_TRIES = 5.0


async def offer_memory(worker: Any) -> None:
    """Declare the worker's usable memory as a resource, unless its owner has declared an amount."""
    halting.finders.add(_cancellation_check)
    if RESOURCE not in worker.state.total_resources:
        limit = memory.limit_of(worker.memory_manager.memory_limit)
        await worker.set_resources(**{RESOURCE: memory.usable_bytes(limit)})


async def offer_device(worker: Any) -> None:
    """The same for its GPU. This is apart, so that work for the CPU opens no GPU."""
    if GPU_RESOURCE not in (declared := worker.state.total_resources):
        if OWNERS_GPU_RESOURCE in declared:
            await worker.set_resources(**{GPU_RESOURCE: declared[OWNERS_GPU_RESOURCE]})
        elif not isinstance(gpu := await asyncio.to_thread(local_gpu), str):
            await worker.set_resources(**{GPU_RESOURCE: memory.usable_device_bytes(gpu.memory)})
        elif isinstance(gpu, Busy):
            worker.loop.call_later(_SECONDS_BETWEEN_TRIES, _offer_device_again, worker)


async def _offer_device_again(worker: Any) -> None:
    if _DEVICE_PLUGIN in worker.plugins and worker.status not in (Status.closing, Status.closed):
        await offer_device(worker)


def _plugin(label: str, function: Callable[[Any], Any]) -> WorkerPlugin:
    """A plugin that calls `function` on each worker that has this daskblas.

    A worker that cannot load a plugin does not start, so this one travels as code, and only names `function`.
    """
    complaint, path = version_check(), f"{function.__module__}:{function.__name__}"

    class SetUp(WorkerPlugin):
        name = label
        idempotent = True

        async def setup(self, worker: Any) -> None:
            if not complaint():
                await pkgutil.resolve_name(path)(worker)

    return SetUp()


memory_plugin = partial(_plugin, "daskblas-memory", offer_memory)
device_plugin = partial(_plugin, _DEVICE_PLUGIN, offer_device)


def _cancellation_check() -> halting.Check | None:
    """What raises once the worker has cancelled this thread's task; None in a thread that runs no task."""
    try:
        worker = get_worker()
        task = worker.state.tasks[worker.get_current_task()]
    except (ValueError, KeyError):
        return None

    def check() -> None:
        # "resumed" is a cancelled task whose result the worker now wants from elsewhere.
        if task.state in ("cancelled", "resumed"):
            raise Reschedule  # no failure, should the task be wanted again before this arrives

    return check
