"""The local clusters of the cases, and what their workers go through."""

from __future__ import annotations

import gc
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import psutil
from distributed import Client, LocalCluster

import daskblas

CORES = 2
"""Of every local cluster, and so of every contender beside one."""
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
"""They keep OpenBLAS from its best kernels."""


@dataclass(frozen=True)
class Workers:
    count: int = CORES
    threads: int = 1
    memory: int = 10**9


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Nannies leave their workers' thread settings in this process's environment."""
    before = {name: os.environ.get(name) for name in dask.config.get("distributed.nanny.pre-spawn-environ")}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def local_cluster(workers: Workers = Workers()) -> Iterator[Client]:
    """Started and warm, with one BLAS thread for each of the workers' threads."""
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with (
        _environment_kept(),
        LocalCluster(
            n_workers=workers.count,
            threads_per_worker=workers.threads,
            memory_limit=workers.memory,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            env=one_thread,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(_end_at_interrupt)
        warm_up(client)
        yield client


def _end_at_interrupt() -> None:
    """A terminal sends Ctrl-C to the workers too. They then end without a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _import_libraries() -> None:
    """Those of this module come with it."""
    __import__("s3fs")


def warm_up(client: Client | None) -> None:
    """What happens once in the life of a cluster is left out of every contender's time."""
    if client is not None:
        client.run(_import_libraries)
    x = da.ones((64, 64), chunks=32)
    dask.compute(x @ x, daskblas.matmul(x, x))


@contextmanager
def paused(client: Client | None) -> Iterator[None]:
    """Keeps the idle workers of a cluster that was started here off the cores."""
    nannies = getattr(getattr(client, "cluster", None), "workers", {})
    with ExitStack() as stack:
        for nanny in nannies.values():
            process = psutil.Process(nanny.pid)
            stack.callback(process.resume)
            process.suspend()
        yield


def start_counting(dask_worker: Any = None) -> dict[str, float]:
    """Frees what earlier runs left behind, and starts the peak of this process's memory anew."""
    gc.collect()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return process_counters(dask_worker)


def process_counters(dask_worker: Any = None) -> dict[str, float]:
    """What the system and Dask have counted. The peak and the files' bytes are known only on Linux."""
    process = psutil.Process()
    counts = {"cpu_seconds": sum(process.cpu_times()[:2])}
    with suppress(OSError, KeyError, AttributeError):
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        counts["peak_bytes"] = int(status["VmHWM"].split()[0]) * 1024
        counts["file_bytes_read"] = process.io_counters().read_chars
    if dask_worker is not None:
        spills = getattr(dask_worker.data, "cumulative_metrics", {})
        counts["spilled_bytes"] = spills.get(("disk-write", "bytes"), 0)
        counts["bytes_between_workers"] = dask_worker.transfer_outgoing_bytes_total
    return counts


@contextmanager
def counting(client: Client | None) -> Iterator[dict[str, float]]:
    """Gives, once it is left, the sums over the workers (or this process) and the largest peak."""
    totals: dict[str, float] = {}
    before = {"": start_counting()} if client is None else client.run(start_counting)
    yield totals
    after = {"": process_counters()} if client is None else client.run(process_counters)
    for worker, counts in after.items():
        for name, count in counts.items():
            if name == "peak_bytes":
                totals[name] = max(totals.get(name, 0), count)
            else:
                totals[name] = totals.get(name, 0) + count - before.get(worker, {}).get(name, 0)
    if client is not None:
        totals["restarts"] = len(before.keys() - after.keys())
