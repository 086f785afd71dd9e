"""The machine to plan for, from `dask.config`, the active client or this computer."""

from __future__ import annotations

import os
import tempfile
from numbers import Real
from typing import Any

import dask
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from daskblas.cluster.install import install_plugins
from daskblas.cluster.memory import check_fits, limit_of, usable_bytes
from daskblas.errors import UsageError
from daskblas.plan.machine import Machine

_WORKER_TO_COME = {"memory_limit": 10**9, "nthreads": 1}
_WORKERS_TO_COME = 4


def active_client() -> Client | None:
    """The client that `compute` would use."""
    try:
        owner = getattr(get_scheduler(), "__self__", None)
    except RuntimeError:  # an asynchronous client cannot be asked from here
        return None
    return owner if isinstance(owner, Client) else None


def _workers(client: Client) -> list[dict[str, Any]]:
    return list(client.scheduler_info(n_workers=-1)["workers"].values())


def current_machine() -> Machine:
    """Also makes sure that the active client's cluster honours tags."""
    memory, count = _memory_setting(), _workers_setting()
    if (client := active_client()) is None:
        one_at_a_time = dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded")
        threads = 1 if one_at_a_time else dask.config.get("num_workers", None) or CPU_COUNT
        return Machine(memory or MEMORY_LIMIT // 2 // threads, count or threads, threads=CPU_COUNT)
    install_plugins(client)
    workers = _workers(client) or [_WORKER_TO_COME] * _WORKERS_TO_COME
    threads = [worker["nthreads"] for worker in workers]
    memory = memory or min(
        usable_bytes(limit_of(worker["memory_limit"], len(workers))) // worker["nthreads"]
        for worker in workers
    )
    return Machine(memory, count * min(threads) if count else sum(threads), threads=sum(threads))


def check_some_worker_fits(needed: int) -> None:
    client = active_client()
    if limits := [worker["memory_limit"] or 0 for worker in (_workers(client) if client else ())]:
        check_fits(needed, max(limits) if all(limits) else None, "the largest worker")


def scratch_root() -> str:
    root = dask.config.get("daskblas.scratch", None) or dask.config.get("temporary-directory", None)
    return os.fspath(root or tempfile.gettempdir())


def _memory_setting() -> int | None:
    value = dask.config.get("daskblas.memory", None)
    if value is None:
        return None
    try:
        nbytes = parse_bytes(value) if isinstance(value, str | Real) and not isinstance(value, bool) else 0
    except (ValueError, OverflowError):
        nbytes = 0
    if nbytes < 1:
        raise UsageError(f"daskblas.memory must be a positive amount such as '600MB', not {value!r}")
    return nbytes


def _workers_setting() -> int | None:
    value = dask.config.get("daskblas.workers", None)
    if value is not None and not (str(value).isdecimal() and int(value) > 0):
        raise UsageError(f"daskblas.workers must be a positive whole number, not {value!r}")
    return None if value is None else int(value)
