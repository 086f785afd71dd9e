"""What daskblas sets up on each worker that has it. Other workers are left as they are."""

from __future__ import annotations

import asyncio
from importlib import import_module
from typing import Any

from distributed import WorkerPlugin

from daskblas.cluster.cancelled import check_of_this_thread
from daskblas.cluster.memory import (
    GPU_RESOURCE,
    OWNERS_GPU_RESOURCE,
    RESOURCE,
    limit_of,
    usable_bytes,
    usable_device_bytes,
)
from daskblas.cluster.versions import complaint_maker
from daskblas.kernels.dispatch import local_gpu
from daskblas.storage import halting


def install_memory(client: Any) -> None:
    client.register_plugin(_plugin("daskblas-memory", prepare.__name__))


def install_devices(client: Any) -> None:
    """Apart from the rest, so that work for the CPU opens no GPU."""
    client.register_plugin(_plugin("daskblas-device", declare_device.__name__))


async def prepare(worker: Any) -> None:
    """Offer the worker's usable memory as a resource, unless its owner has declared an amount."""
    halting.finders.add(check_of_this_thread)
    if RESOURCE not in worker.state.total_resources:
        await worker.set_resources(**{RESOURCE: usable_bytes(limit_of(worker.memory_manager.memory_limit))})


async def declare_device(worker: Any) -> None:
    """The same for its GPU."""
    if GPU_RESOURCE not in (declared := worker.state.total_resources):
        if OWNERS_GPU_RESOURCE in declared:
            await worker.set_resources(**{GPU_RESOURCE: declared[OWNERS_GPU_RESOURCE]})
        elif not isinstance(gpu := await asyncio.to_thread(local_gpu), str):
            await worker.set_resources(**{GPU_RESOURCE: usable_device_bytes(gpu.memory)})


def _plugin(label: str, function: str) -> Any:
    """A worker that cannot load a plugin does not start. This one travels as code, and needs no daskblas."""
    complaint, module = complaint_maker(), __name__

    class Prepare(WorkerPlugin):
        name = label
        idempotent = True

        async def setup(self, worker: Any) -> None:
            if not complaint():
                await getattr(import_module(module), function)(worker)

    return Prepare()
