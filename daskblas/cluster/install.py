"""Registering daskblas's plugins on a cluster, once for each client, and removing them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from daskblas.cluster import settings
from daskblas.cluster.memory import GPU_RESOURCE
from daskblas.cluster.plugins.balance import Balance
from daskblas.cluster.plugins.base import UNFIT, ask_for, drop_affinity, is_managed
from daskblas.cluster.plugins.deaths import SurviveDeaths
from daskblas.cluster.plugins.queues import KeepMoving
from daskblas.cluster.plugins.tagging import ApplyTags, WakeTasks
from daskblas.cluster.plugins.versions import SpareUnfitWorkers, refusal, version_check
from daskblas.cluster.plugins.workers import device_plugin, memory_plugin
from daskblas.errors import UsageError

PLUGINS: dict[Callable[[], Any], str | None] = {
    memory_plugin: None,
    ApplyTags: "tags",
    WakeTasks: "tags",
    KeepMoving: "tags",
    SpareUnfitWorkers: "tags",
    Balance: "balance",
    SurviveDeaths: "deaths",
}
"""What makes each plugin, and the setting under `daskblas.plugins` that turns it off.

They hear of a new graph in this order. The dashboard, which is a higher layer, adds its own.
"""
_PREFIX = "daskblas-"

_installed: WeakKeyDictionary[Any, set[Callable[[], Any]]] = WeakKeyDictionary()


def install_plugins(client: Any, devices: bool = False) -> None:
    """With `devices`, the workers also look for their GPUs."""
    if client not in _installed and (complaint := client.run_on_scheduler(version_check())):
        raise refusal({"the scheduler": complaint})
    done = _installed.setdefault(client, set())
    for make, setting in (PLUGINS | {device_plugin: None} if devices else PLUGINS).items():
        if make not in done and (setting is None or settings.is_on(setting)):
            client.register_plugin(make())
            done.add(make)


def prepared_clients() -> list[Any]:
    """Those whose scheduler is known to have this daskblas."""
    return list(_installed)


def remove_plugins(client: Any) -> None:
    if count := client.run_on_scheduler(_remove_from):
        raise UsageError(f"{count} tasks of daskblas are unfinished on this cluster: wait, or cancel them")
    for other in prepared_clients():
        if other.scheduler is not None and other.scheduler.address == client.scheduler.address:
            _installed[other].clear()


async def _remove_from(dask_scheduler: Any) -> int:
    """Returns the number of unfinished tasks, and removes nothing unless that is 0."""
    managed = list(filter(is_managed, dask_scheduler.tasks.values()))
    if unfinished := sum(task.state not in ("memory", "released", "erred") for task in managed):
        return unfinished
    for task in managed:  # a result that is lost must not wait for what new workers no longer offer
        ask_for(task, None)
        ask_for(task, None, GPU_RESOURCE)
        drop_affinity(task)
    for name in [name for name in dask_scheduler.plugins if name.startswith(_PREFIX)]:
        await dask_scheduler.plugins[name].close()
        dask_scheduler.remove_plugin(name)
    for name in [name for name in dask_scheduler.worker_plugins if name.startswith(_PREFIX)]:
        await dask_scheduler.unregister_worker_plugin(None, name)
    for worker in dask_scheduler.workers.values():
        worker.extra.pop(UNFIT, None)
    return 0
