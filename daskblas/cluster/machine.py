"""The machine to plan for, from `dask.config`, the active client or this computer."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

import dask
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from daskblas.cluster.install import install_plugins, remove_plugins
from daskblas.cluster.memory import (
    GPU_RESOURCE,
    OWNERS_GPU_RESOURCE,
    check_fits,
    limit_of,
    usable_bytes,
    usable_device_bytes,
)
from daskblas.cluster.states import UNFIT
from daskblas.cluster.versions import refusal
from daskblas.core.machine import DEVICE_COPIES, Device, Machine
from daskblas.core.rates import Rates
from daskblas.errors import UsageError
from daskblas.kernels.dispatch import local_gpu

_MEMORY_TO_COME = 10**9
_DEVICE_MEMORY_TO_COME = 2 * 10**9
_WORKERS_TO_COME = 4
_GPU_FLOPS_PER_SECOND = 2e12  # between cards for games and for data centres, in double precision
_WANTS_GPU = "daskblas.device is 'gpu', or an operand has CuPy chunks, so the work needs a GPU"

trial_memory: ContextVar[int | None] = ContextVar("daskblas_trial_memory", default=None)
"""A budget that is being tried in the place of the setting."""


def active_client() -> Client | None:
    """The client that `compute` would use."""
    try:
        owner = getattr(get_scheduler(), "__self__", None)
    except RuntimeError:  # an asynchronous client cannot be asked from here
        return None
    return owner if isinstance(owner, Client) else None


def _asynchronous_client() -> Client | None:
    """The client that `compute` would use, if it can only be awaited."""
    try:
        get_scheduler()
    except RuntimeError:
        with suppress(ValueError):
            return Client.current()
    return None


def refuse_asynchronous(what: str) -> None:
    if _asynchronous_client() is not None:
        raise UsageError(
            f"{what} waits for its work, so it cannot use an asynchronous Client: "
            "call it in a thread with a Client that is not"
        )


def detach(client: Client | None = None) -> None:
    """Remove daskblas's plugins from the cluster of `client`, by default the active one.

    The next call of daskblas in this process installs them again. Raises `UsageError` while tasks of
    daskblas are unfinished there, or if there is no client.
    """
    refuse_asynchronous("detach")
    if not isinstance(client := client or active_client(), Client):
        raise UsageError("detach needs a Client: create one, or pass it")
    remove_plugins(client)


def fit_workers(client: Client) -> list[dict[str, Any]]:
    """Those that have this daskblas. Raises if there are only others."""
    info = (
        client.cluster.scheduler_info if client.asynchronous and client.cluster else client.scheduler_info(-1)
    )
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
    memory, count, device = _memory_setting(), _workers_setting(), device or _device_setting()
    rates = _rates_setting()
    if (client := active_client() or _asynchronous_client()) is None:
        offers, cores = [_local_offer(device)], CPU_COUNT
        slots = count
    else:
        offers = _cluster_offers(client, device)
        cores, slots = sum(x.threads for x in offers), count and count * min(x.threads for x in offers)
    if memory is not None:
        offers = [x._replace(memory=memory * x.threads) for x in offers]
    return _machine(offers, device, cores, slots, rates)


def _machine(
    offers: list[_Offer], device: Device, cores: int, slots: int | None, rates: Rates | None
) -> Machine:
    """With tasks that every thread can run; `larger` leads on to those that only some can."""
    on_host = {x.memory // x.threads for x in offers}
    on_gpus = {min(x.memory, x.device_budget) // x.threads for x in offers if x.device_memory}
    budgets = on_gpus if device == "gpu" else on_host | on_gpus
    is_shared = bool(dask.config.get("daskblas.scratch", None)) or all(x.is_on_this_host for x in offers)
    machine = None
    for budget in sorted((max(budget, 1) for budget in budgets), reverse=True):
        running = [min(x.threads, x.memory // budget) for x in offers]
        gpus = sum(min(n, x.device_budget // budget) for n, x in zip(running, offers, strict=True))
        real = max(1, gpus if device == "gpu" else sum(running))
        planned = slots or real
        machine = Machine(
            budget,
            planned,
            cores,
            device=device,
            gpu_slots=gpus * planned // real,
            larger=machine,
            shares_scratch=is_shared,
        )
        if rates is not None:
            machine = machine.with_rates(rates)
        if gpus == real:
            machine = replace(machine, flops_per_second=_GPU_FLOPS_PER_SECOND)
    assert machine is not None
    return machine


def _local_offer(device: Device) -> _Offer:
    one_at_a_time = dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded")
    threads = 1 if one_at_a_time else dask.config.get("num_workers", None) or CPU_COUNT
    gpu = "" if device == "cpu" else local_gpu()
    if device == "gpu" and isinstance(gpu, str):
        raise UsageError(f"{_WANTS_GPU}, but this process has none ({gpu})")
    device_memory = 0 if isinstance(gpu, str) else usable_device_bytes(gpu.memory)
    return _Offer(threads, MEMORY_LIMIT // 2, device_memory, is_on_this_host=True)


def _cluster_offers(client: Client, device: Device) -> list[_Offer]:
    if not client.asynchronous:
        install_plugins(client, devices=device != "cpu")
    workers = fit_workers(client)
    offers = [
        _Offer(
            worker["nthreads"],
            usable_bytes(limit_of(worker["memory_limit"], len(workers))),
            0 if device == "cpu" else int(worker["resources"].get(GPU_RESOURCE, 0)),
            _is_loopback(worker["address"]),
        )
        for worker in workers
    ]
    if device == "gpu":
        offers = [x for x in offers if x.device_memory]
        # A worker that is still starting has not yet said what it has.
        if (
            not (offers or client.asynchronous)
            and workers
            and all(worker["status"] != "init" for worker in workers)
        ):
            reasons = "; ".join(
                sorted(
                    set(
                        client.run(
                            _why_no_gpu, workers=[x["address"] for x in workers], on_error="ignore"
                        ).values()
                    )
                )
            )
            raise UsageError(f"{_WANTS_GPU}, but no worker has one ({reasons})")
    to_come = _Offer(1, usable_bytes(_MEMORY_TO_COME), _DEVICE_MEMORY_TO_COME * (device == "gpu"))
    return offers or [to_come] * _WORKERS_TO_COME


def _why_no_gpu() -> str:
    return gpu if isinstance(gpu := local_gpu(), str) else f"its resource {OWNERS_GPU_RESOURCE} is 0"


def check_some_worker_fits(needed: int) -> None:
    client = active_client()
    if limits := [worker["memory_limit"] or 0 for worker in (fit_workers(client) if client else ())]:
        check_fits(needed, max(limits) if all(limits) else None, "the largest worker")


def scratch_root() -> str:
    root = dask.config.get("daskblas.scratch", None) or dask.config.get("temporary-directory", None)
    return os.fspath(root or tempfile.gettempdir())


def _memory_setting() -> int | None:
    value = trial_memory.get() or dask.config.get("daskblas.memory", None)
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


def _rates_setting() -> Rates | None:
    value = dask.config.get("daskblas.rates", None)
    if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise UsageError(f"daskblas.rates must be the path of a file from daskblas bench, not {value!r:.60}")
    return None if value is None else Rates.load(value)


def _device_setting() -> Device:
    value = dask.config.get("daskblas.device", None)
    if value is not None and value not in get_args(Device):
        raise UsageError(f"daskblas.device must be 'auto', 'cpu' or 'gpu', not {value!r}")
    return value or "auto"
