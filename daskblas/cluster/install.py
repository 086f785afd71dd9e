"""Preparing a cluster for daskblas, once for each client, and undoing that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import dask

from daskblas.cluster.balance import install_balance
from daskblas.cluster.deaths import install_deaths
from daskblas.cluster.memory import GPU_RESOURCE
from daskblas.cluster.plugins import HOME, install_tags
from daskblas.cluster.states import MARK, UNFIT, ask_for
from daskblas.cluster.versions import check_scheduler
from daskblas.cluster.workers import install_devices, install_memory
from daskblas.errors import UsageError

Installer = Callable[[Any], None]
INSTALLERS: list[Installer] = [check_scheduler, install_memory, install_tags, install_balance, install_deaths]
"""Each is called with the client, in this order. Higher layers add their own."""
_SETTINGS: dict[Installer, str] = {install_tags: "tags", install_balance: "balance", install_deaths: "deaths"}
_PREFIX = "daskblas-"

_installed: WeakKeyDictionary[Any, set[Installer]] = WeakKeyDictionary()


def install_plugins(client: Any, devices: bool = False) -> None:
    done = _installed.setdefault(client, set())
    for install in [*INSTALLERS, *[install_devices] * devices]:
        if install not in done and (install not in _SETTINGS or _is_on(_SETTINGS[install])):
            install(client)
            done.add(install)


def _is_on(name: str) -> bool:
    if not isinstance(value := dask.config.get(f"daskblas.plugins.{name}", True), bool):
        raise UsageError(f"daskblas.plugins.{name} must be True or False, not {value!r}")
    return value


def prepared_clients() -> list[Any]:
    return [client for client, done in list(_installed.items()) if done]


def remove_plugins(client: Any) -> None:
    if unfinished := client.run_on_scheduler(_remove_from):
        raise UsageError(
            f"{unfinished} tasks of daskblas are unfinished on this cluster: wait, or cancel them"
        )
    for other in prepared_clients():
        if other.scheduler is not None and other.scheduler.address == client.scheduler.address:
            _installed[other] &= {check_scheduler}


async def _remove_from(dask_scheduler: Any) -> int:
    scheduler = dask_scheduler
    marked = [task for task in scheduler.tasks.values() if MARK in (task.annotations or {})]
    if unfinished := sum(task.state not in ("memory", "released", "erred") for task in marked):
        return unfinished
    for task in marked:  # a result that is lost must not wait for what new workers no longer offer
        ask_for(task, None)
        ask_for(task, None, GPU_RESOURCE)
        if task.annotations.pop(HOME, False):
            task.worker_restrictions = None
    for name in [name for name in scheduler.plugins if name.startswith(_PREFIX)]:
        await scheduler.plugins[name].close()
        scheduler.remove_plugin(name)
    for name in [name for name in scheduler.worker_plugins if name.startswith(_PREFIX)]:
        await scheduler.unregister_worker_plugin(None, name)
    for worker in scheduler.workers.values():
        worker.extra.pop(UNFIT, None)
    return 0
