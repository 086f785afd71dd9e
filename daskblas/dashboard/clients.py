"""Giving the page to the scheduler of each client in this process, before any call of daskblas.

This registers the one plugin that only watches, and starts no client. If it fails, nothing is said: the
first call of daskblas registers all plugins, and names what is wrong.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from distributed import Scheduler

from daskblas._compat.distributed import after_each_connection, all_clients
from daskblas.cluster import settings
from daskblas.cluster.plugins.versions import version_check
from daskblas.dashboard.plugin import add_page

_SECONDS_TO_ANSWER = 5


def offer_page_to_all() -> None:
    """To the clients that exist, and to those to come. It is called while daskblas is being imported."""
    after_each_connection("daskblas", _offer_page)
    for client in filter(_wants_page, all_clients()):
        if isinstance(scheduler := getattr(client.cluster, "scheduler", None), Scheduler):
            with suppress(Exception):
                client.cluster.sync(add_page, scheduler, callback_timeout=_SECONDS_TO_ANSWER)
        else:  # its scheduler may live in this process all the same, and would wait for this import to end
            threading.Thread(target=_offer_page, args=(client,), name="daskblas-page", daemon=True).start()


def _wants_page(client: Any) -> bool:
    with suppress(Exception):
        is_of_a_task = "-worker-" in client.id
        is_usable = client.status == "running" and not client.asynchronous
        return is_usable and not is_of_a_task and settings.is_on("dashboard")
    return False


def _offer_page(client: Any) -> None:
    if _wants_page(client):
        with suppress(Exception):
            client.sync(client.run_on_scheduler, _page_adder(), callback_timeout=_SECONDS_TO_ANSWER)


def _page_adder() -> Callable[[Any], Any]:
    """What is defined inside a function travels as code, and so runs where daskblas is missing."""
    complaint, module = version_check(), add_page.__module__

    async def add(dask_scheduler: Any) -> None:
        if complaint() is None:
            await import_module(module).add_page(dask_scheduler)

    return add
