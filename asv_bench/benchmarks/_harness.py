"""What the workloads share: the cluster, the data, the measuring and the check of each result."""

from __future__ import annotations

import logging
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import daskblas

SHRINK = int(os.environ.get("DASKBLAS_BENCH_SHRINK", "1"))
"""Every length is divided by this, for a quick check that the benchmarks run."""
REPEATS = int(os.environ.get("DASKBLAS_BENCH_REPEATS", "3"))

Sample = dict[str, float]

# asv imports this package without putting it on the path, which is all that the workers inherit.
sys.path.append(str(Path(__file__).resolve().parents[1]))


@contextmanager
def cluster() -> Iterator[Client]:
    """The cluster of all workloads, started and with its imports done."""
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="1GB",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as workers,
        Client(workers) as client,
    ):
        client.run(_import_libraries)
        yield client


def _import_libraries() -> None:
    for name in ("daskblas", "s3fs"):
        __import__(name)


def write_gaussian(url: str, shape: tuple[int, ...], chunks: Any, seed: int, **options: Any) -> None:
    daskblas.to_zarr(da.random.default_rng(seed).standard_normal(shape, chunks=chunks), url, **options)


def _worker_counters(dask_worker: Any) -> Sample:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "peak": int(status["VmHWM"].split()[0]) * 1024,
        "spilled": dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0),
        "sent": dask_worker.transfer_outgoing_bytes_total,
    }


def on_cluster(work: Callable[[], Any], prepare: Callable[[], Any] | None = None) -> Sample:
    """Time `work` on a fresh cluster, and see what the workers went through. Each first calls `prepare`."""
    with cluster() as client:
        if prepare is not None:
            client.run(prepare)
        before = client.run(_worker_counters)
        seconds = timed(work)["seconds"]
        after = client.run(_worker_counters)
    return {
        "seconds": seconds,
        "peak_bytes": max(worker["peak"] for worker in after.values()),
        "spilled_bytes": sum(worker["spilled"] for worker in after.values()),
        "bytes_between_workers": sum(worker["sent"] for worker in after.values()),
        "restarts": len(before.keys() - after.keys()),
    }


def timed(work: Callable[[], Any]) -> Sample:
    os.sync()  # so that no earlier output is still being flushed
    start = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start}


def interleaved(contenders: Mapping[str, Callable[[], Sample]], repeats: int = REPEATS) -> dict[str, Sample]:
    """Run the contenders in turn, several times. The median of the seconds, and the worst of the rest."""
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(repeats)]
    return {
        name: {
            figure: (statistics.median if figure == "seconds" else max)(r[name][figure] for r in rounds)
            for figure in rounds[0][name]
        }
        | {"spread": max(s := [r[name]["seconds"] for r in rounds]) / min(s) - 1}
        for name in contenders
    }


def check_product(a: da.Array, b: da.Array, c: da.Array) -> None:
    """C·x against A·(B·x), computed by `dask.array` alone."""
    x = np.random.default_rng(0).standard_normal(b.shape[1]).astype(c.dtype)
    got, wanted = dask.compute(c @ x, a @ (b @ x).compute())
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error < 100 * np.finfo(c.dtype).eps:
        raise AssertionError(f"the product is wrong by {error:.1e}")


class Workload:
    """`setup_cache` gives {contender: {figure: value}}; `params` lists the entries to report."""

    param_names = ("figure",)

    def track_figure(self, results: dict[str, Sample], figure: str) -> float:
        """A figure is "contender.name", or the ratio "name: contender / contender"."""
        if ": " in figure:
            name, pair = figure.split(": ")
            top, bottom = pair.split(" / ")
            return results[top][name] / results[bottom][name]
        contender, name = figure.rsplit(".", 1)
        return results[contender][name]

    track_figure.unit = "as named"  # type: ignore[attr-defined]


def figures(contender: str, *more: str) -> list[str]:
    names = "seconds", "spread", "peak_bytes", "spilled_bytes", "restarts", "bytes_between_workers", *more
    return [f"{contender}.{name}" for name in names]
