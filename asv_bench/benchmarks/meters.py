"""What the meters cost on W1, with the page open.

Repeats of W1 differ by far more than that, so two runs cannot be compared. Instead one run is counted (calls
of meters, events, seconds), and the CPU time of each call, event and refresh is measured on its own.
"""

from __future__ import annotations

import statistics
import threading
import time
import urllib.request
from collections.abc import Callable
from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph
from distributed import Client, get_worker

import daskblas
from daskblas.cluster.events import listening, reporting
from daskblas.cluster.run import run
from daskblas.cluster.tags import Tag, TaggedTask
from daskblas.core.meter import Meter, current_meter, holding, phase
from daskblas.core.summary import Cost

from ._harness import REPEATS, SHRINK, Sample, Workload, check_product, cluster, timed, write_gaussian

N, CHUNK = 8192 // SHRINK, max(32, 1024 // SHRINK)
_ROUNDS = max(2, 200 // SHRINK)
_APART = 0.006  # seconds; Dask sends events that are closer together in one batch, which is cheaper
_calls = [0]


def _count_calls() -> None:
    lock = threading.Lock()

    def counted(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with lock:
                _calls[0] += 1
            return method(*args, **kwargs)

        return call

    for name in ("add", "hold", "switch"):
        setattr(Meter, name, counted(getattr(Meter, name)))


def _calls_so_far() -> int:
    return _calls[0]


def _five_calls() -> None:
    with holding(1), phase("kernel"):
        current_meter().add(flops=1, requests=1, bytes_read=1, bytes_written=1)


def _seconds_per_call() -> float:
    with reporting("gemm", None):
        start = time.thread_time()
        for _ in range(20_000):
            _five_calls()
        return (time.thread_time() - start) / 100_000


def _send_events(really: bool) -> None:
    """The first and the last event of an attempt, which are the dearest, `_ROUNDS` times."""
    worker = get_worker()
    for _ in range(_ROUNDS):
        time.sleep(_APART)
        if not really:
            time.sleep(_APART)
            continue
        with reporting(worker.get_current_task(), worker):
            _five_calls()
            time.sleep(_APART)


def _seconds_per_event(client: Client) -> float:
    """In the workers, and in this process, which holds the scheduler and the client."""

    def cpu_seconds(really: bool) -> float:
        tag = Tag(0, 1, Cost(flops=_ROUNDS))
        graph = HighLevelGraph(
            {"gemm": {"gemm": TaggedTask("gemm", _send_events, really, tag=tag)}}, {"gemm": set()}
        )
        before = time.process_time() + sum(client.run(time.process_time).values())
        run(graph, ["gemm"], {"gemm": tag})
        return time.process_time() + sum(client.run(time.process_time).values()) - before

    return statistics.median(cpu_seconds(True) - cpu_seconds(False) for _ in range(REPEATS)) / (2 * _ROUNDS)


def _seconds_per_refresh(client: Client) -> float:
    """Of serving the page, and of asking for it. The browser's drawing is left out."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.process_time()
    for _ in range(_ROUNDS):
        with opener.open(client.dashboard_link.replace("/status", "/daskblas")) as reply:
            assert b"gemm" in reply.read()
    return (time.process_time() - start) / _ROUNDS


class Meters(Workload):
    """`percent` sets the CPU time of all processes against W1's wall time, as if all of it held W1 up."""

    params = (
        [
            f"meters.{name}"
            for name in (
                "percent",
                "cpu_seconds",
                "w1_seconds",
                "calls",
                "events",
                "seconds_per_call",
                "seconds_per_event",
                "seconds_per_refresh",
            )
        ],
    )

    def setup_cache(self) -> dict[str, Sample]:
        for seed, path in enumerate(("a.zarr", "b.zarr")):
            write_gaussian(path, (N, N), CHUNK, seed)
        a, b, events = daskblas.from_zarr("a.zarr"), daskblas.from_zarr("b.zarr"), []
        with cluster() as client:
            client.run(_count_calls)
            with listening(client, events.append):
                seconds = timed(lambda: daskblas.to_zarr(daskblas.matmul(a, b), "c.zarr"))["seconds"]
            calls = sum(client.run(_calls_so_far).values())
            per_refresh, per_event = _seconds_per_refresh(client), _seconds_per_event(client)
        check_product(*map(da.from_zarr, ("a.zarr", "b.zarr", "c.zarr")))
        per_call = _seconds_per_call()
        cost = calls * per_call + len(events) * per_event + seconds * per_refresh
        sample = {
            "percent": 100 * cost / seconds,
            "cpu_seconds": cost,
            "w1_seconds": seconds,
            "calls": calls,
            "events": len(events),
            "seconds_per_call": per_call,
            "seconds_per_event": per_event,
            "seconds_per_refresh": per_refresh,
        }
        return {"meters": sample}
