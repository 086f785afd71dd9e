"""The machine to plan for, from `dask.config`, the active client or this computer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import dask
from distributed import Client

from daskblas._compat.distributed import system_memory
from daskblas._compat.tasks import GET_SCHEDULER, cpu_count
from daskblas.cluster import memory, settings
from daskblas.cluster.install import install_plugins, remove_plugins
from daskblas.cluster.plugins.base import UNFIT
from daskblas.cluster.plugins.versions import refusal
from daskblas.core.cost import GPU_FLOPS_PER_SECOND
from daskblas.core.machine import DEVICE_COPIES, Device, Machine
from daskblas.core.rates import Rates
from daskblas.errors import UsageError
from daskblas.kernels.dispatch import local_gpu

_MEMORY_TO_COME = 10**9
_DEVICE_MEMORY_TO_COME = 2 * 10**9
_WORKERS_TO_COME = 4
_WANTS_GPU = "daskblas.device is 'gpu', or an operand has CuPy chunks, so the work needs a GPU"

trial_memory: ContextVar[int | None] = ContextVar("daskblas_trial_memory", default=None)
"""A budget that is being tried in the place of the setting."""


def configured_get() -> Callable[..., Any] | None:
    """The `get` of the scheduler that `compute` would use, or None for Dask's default."""
    if (find := GET_SCHEDULER.value) is not None:
        return find()
    return getattr(_current_client(), "get", None)


def _current_client() -> Client | None:
    with suppress(ValueError):
        return Client.current()
    return None


def _any_client() -> Client | None:
    try:
        owner = getattr(configured_get(), "__self__", None)
    except RuntimeError:  # Dask refuses to name an asynchronous client
        return _current_client()
    return owner if isinstance(owner, Client) else None


def active_client() -> Client | None:
    """The client that `compute` would use, unless that can only be awaited."""
    return None if (client := _any_client()) is None or client.asynchronous else client


def refuse_asynchronous(what: str) -> None:
    if (client := _any_client()) is not None and client.asynchronous:
        raise UsageError(
            f"{what} waits for its work, so it cannot use an asynchronous Client: "
            "call it in a thread with a Client that is not"
        )


def detach(client: Client | None = None) -> None:
    """Remove daskblas's plugins from a cluster's scheduler and workers.

    Results that the cluster holds stay. The next call of daskblas in this process registers the plugins
    again. The dashboard's page stays too, but follows no more runs until then.

    Parameters
    ----------
    client : distributed.Client, optional
        A client of the cluster. By default, the one that ``compute`` would use.

    Raises
    ------
    UsageError
        If tasks of daskblas are unfinished on the cluster, in which case nothing is removed; if there is no
        client; or if the active one is asynchronous.

    Examples
    --------
    >>> import numpy as np
    >>> from distributed import Client
    >>> import daskblas
    >>> def has_plugins(dask_scheduler):
    ...     return any(name.startswith("daskblas") for name in dask_scheduler.plugins)
    >>> local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    >>> with Client(n_workers=1, processes=False, **local) as client:
    ...     product = daskblas.matmul(np.eye(2), np.eye(2)).compute()
    ...     before = client.run_on_scheduler(has_plugins)
    ...     daskblas.detach()
    ...     after = client.run_on_scheduler(has_plugins)
    >>> before, after
    (True, False)
    """
    refuse_asynchronous("detach")
    if not isinstance(client := client or active_client(), Client):
        raise UsageError("detach needs a Client: create one, or pass it")
    remove_plugins(client)


def fit_workers(client: Client) -> list[dict[str, Any]]:
    """The descriptions of the workers that have this daskblas. Raises if there are only others."""
    cluster = client.cluster if client.asynchronous else None
    info = cluster.scheduler_info if cluster else client.scheduler_info(-1)
    workers = [{**worker, "address": address} for address, worker in info.get("workers", {}).items()]
    if workers and all(UNFIT in worker for worker in workers):
        raise refusal({f"worker {worker['address']}": worker[UNFIT] for worker in workers})
    return [worker for worker in workers if UNFIT not in worker]


def _is_loopback(address: str) -> bool:
    url = urlsplit(address)
    return url.scheme == "inproc" or url.hostname in ("127.0.0.1", "::1", "localhost")


class _Offer(NamedTuple):
    """What the tasks of one worker may hold together, on the host and on its GPU."""

    threads: int
    memory: int
    device_memory: int
    is_on_this_host: bool = False

    @property
    def device_budget(self) -> int:
        """In planned bytes."""
        return self.device_memory // DEVICE_COPIES


def current_machine(device: Device | None = None) -> Machine:
    """For `device`, or else the configured one. Also makes sure that the client's cluster honours tags."""
    budget, count = trial_memory.get() or settings.memory(), settings.workers()
    device, rates = device or settings.device(), settings.rates()
    if (client := _any_client()) is None:
        offers, cores, slots = [_local_offer(device)], cpu_count(), count
    else:
        offers = _cluster_offers(client, device)
        cores, slots = sum(x.threads for x in offers), count and count * min(x.threads for x in offers)
    if budget is not None:
        offers = [x._replace(memory=budget * x.threads) for x in offers]
    return _machine(offers, device, cores, slots, rates)


def _machine(
    offers: list[_Offer], device: Device, cores: int, slots: int | None, rates: Rates | None
) -> Machine:
    """The machine whose tasks every thread can run. Its `larger` has bigger tasks, for fewer threads."""
    on_host = {x.memory // x.threads for x in offers}
    on_gpus = {min(x.memory, x.device_budget) // x.threads for x in offers if x.device_memory}
    budgets = on_gpus if device == "gpu" else on_host | on_gpus
    is_shared = bool(dask.config.get("daskblas.scratch", None)) or all(x.is_on_this_host for x in offers)
    alike, machine = partial(Machine, threads=cores, device=device, shares_scratch=is_shared), None
    for budget in sorted((max(budget, 1) for budget in budgets), reverse=True):
        running = [min(x.threads, x.memory // budget) for x in offers]
        gpus = sum(min(n, x.device_budget // budget) for n, x in zip(running, offers, strict=True))
        real = max(1, gpus if device == "gpu" else sum(running))
        planned = slots or real
        machine = alike(budget, planned, gpu_slots=gpus * planned // real, larger=machine)
        if rates is not None:
            machine = machine.with_rates(rates)
        if gpus == real:
            machine = replace(machine, flops_per_second=GPU_FLOPS_PER_SECOND)
    assert machine is not None
    return machine


def _local_offer(device: Device) -> _Offer:
    one_at_a_time = dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded")
    threads = 1 if one_at_a_time else dask.config.get("num_workers", None) or cpu_count()
    gpu = "" if device == "cpu" else local_gpu()
    if device == "gpu" and isinstance(gpu, str):
        raise UsageError(f"{_WANTS_GPU}, but this process has none ({gpu})")
    device_memory = 0 if isinstance(gpu, str) else memory.usable_device_bytes(gpu.memory)
    return _Offer(threads, system_memory() // 2, device_memory, is_on_this_host=True)


def _cluster_offers(client: Client, device: Device) -> list[_Offer]:
    if not client.asynchronous:
        install_plugins(client, devices=device != "cpu")
    workers = fit_workers(client)
    offers = [
        _Offer(
            worker["nthreads"],
            memory.usable_bytes(memory.limit_of(worker["memory_limit"], len(workers))),
            0 if device == "cpu" else int(worker["resources"].get(memory.GPU_RESOURCE, 0)),
            _is_loopback(worker["address"]),
        )
        for worker in workers
    ]
    if device == "gpu":
        offers = [x for x in offers if x.device_memory]
        # A worker that is still starting has not yet said what it has.
        have_started = workers and all(worker["status"] != "init" for worker in workers)
        if have_started and not offers and not client.asynchronous:
            answers = client.run(_why_no_gpu, workers=[x["address"] for x in workers], on_error="ignore")
            reasons = "; ".join(sorted(set(answers.values())))
            raise UsageError(f"{_WANTS_GPU}, but no worker has one ({reasons})")
    to_come = _Offer(1, memory.usable_bytes(_MEMORY_TO_COME), _DEVICE_MEMORY_TO_COME * (device == "gpu"))
    return offers or [to_come] * _WORKERS_TO_COME


def _why_no_gpu() -> str:
    return gpu if isinstance(gpu := local_gpu(), str) else f"its resource {memory.OWNERS_GPU_RESOURCE} is 0"


def check_some_worker_fits(needed: int) -> None:
    client = active_client()
    if limits := [worker["memory_limit"] or 0 for worker in (fit_workers(client) if client else ())]:
        memory.check_fits(needed, max(limits) if all(limits) else None, "the largest worker")


def scratch_root() -> str:
    root = dask.config.get("daskblas.scratch", None) or dask.config.get("temporary-directory", None)
    return os.fspath(root or tempfile.gettempdir())
