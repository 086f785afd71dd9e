"""Measuring the rates of the active client's workers, or of this computer, with all slots busy at once."""

from __future__ import annotations

import math
import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Client, get_worker, wait
from threadpoolctl import threadpool_info

from daskblas.bench import probes
from daskblas.cluster.machine import active_client, current_machine
from daskblas.cluster.run import run
from daskblas.cluster.tags import Tag, TaggedTask
from daskblas.core.rates import KERNELS, Price, Rates
from daskblas.core.summary import Cost
from daskblas.errors import StoreError, UsageError
from daskblas.io import from_zarr, to_zarr
from daskblas.kernels.cpu.threads import blas_threads_at_most
from daskblas.storage.folder import Folder
from daskblas.storage.local import LocalFolder
from daskblas.storage.locate import locate

_SECONDS, _MOST_ROUNDS = 10.0, 5
_PROBE_SECONDS = 0.04
_SIDE, _TINY_SIDE = 2048, 64  # of a probe's arrays; they outgrow a core's caches
_ARRAYS = 3  # the most of those, in double precision, that a probe holds
_DEPTHS, _COLUMNS, _STEPS = (4, 48, 512), (4, 16, 64, 192, 512), (1, 8, 64)
_FEW_SMALL = (32, 64), (16, 16)  # a tile and its chunks: as many of them as a large tile has
_MANY_SMALL = (64, 64), (16, 16)
_EMPTY_TASKS, _MOST_EMPTY_TASKS = 30, 3000

Timer = Callable[[probes.Steps, float], float]


def measure_rates(
    place: str, storage_options: Mapping[str, Any] | None = None, *, tiny: bool = False
) -> Rates:
    """Measure kernels, the store at `place` and the workers, in about 10 seconds. `place` is left as it was.

    With `tiny` every problem is so small that the figures mean nothing.
    """
    settings = {"daskblas.rates": None, "daskblas.workers": None, "daskblas.device": "cpu"}
    with dask.config.set(settings), _own_folder(place, storage_options) as (url, folder):
        client, machine = active_client(), current_machine()
        if client is not None and not client.nthreads():
            raise UsageError("the cluster has no workers to measure: wait for them first")
        side = _TINY_SIDE if tiny else min(_SIDE, math.isqrt(machine.memory // _ARRAYS // 8))
        survey = _Survey(
            folder, machine.slots, max(_TINY_SIDE, side // 16 * 16), 0 if tiny else _PROBE_SECONDS
        )
        to_zarr(np.ones(1), f"{url}/first", storage_options=storage_options)
        threads = min(survey.on_every_slot(_warm_up))

        # Rounds spread each figure over the whole time, because a shared machine's pace drifts.
        start = time.perf_counter()
        for number in range(1, 2 if tiny else _MOST_ROUNDS + 1):
            survey.time_kernels()
            survey.time_tasks(client)
            survey.time_link(client)
            first = from_zarr(f"{url}/first", storage_options=storage_options)
            report = to_zarr(first, f"{url}/copy-{number}", storage_options=storage_options)
            survey.times["call"].append(report.seconds)
            survey.time_store()
            if (time.perf_counter() - start) * (number + 0.5) / number > _SECONDS:
                break
    return survey.rates(threads)


@contextmanager
def _own_folder(place: str, options: Mapping[str, Any] | None) -> Iterator[tuple[str, Folder]]:
    root, name = locate(place, None, options), f"daskblas-rates-{uuid.uuid4().hex}"
    local = Path(root.path) if isinstance(root, LocalFolder) else None
    missing = [] if local is None else [path for path in (local, *local.parents) if not path.exists()]
    try:
        yield f"{str(place).removesuffix('/')}/{name}", root.child(name)
    except BaseException:
        with suppress(StoreError):
            root.child(name).remove()
        raise
    else:
        root.child(name).remove()
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def _warm_up(slot: int) -> int:
    """Compiles the stencil, and gives the threads that BLAS may have in a task here."""
    next(probes.stencil(_TINY_SIDE, 1))
    threads = [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]
    with suppress(ValueError):
        threads.append(get_worker().state.nthreads)
    return min(threads, default=1)


def _timed(timer: Timer, seconds: float, probe: Callable[..., probes.Steps], args: Any, slot: int) -> float:
    with blas_threads_at_most(1):
        return timer(probe(*(x.child(str(slot)) if isinstance(x, Folder) else x for x in args)), seconds)


class _Survey:
    """For each figure, the seconds of a unit of work in each round."""

    def __init__(self, folder: Folder, slots: int, side: int, seconds: float) -> None:
        self._folder, self._slots, self._side, self._seconds = folder, slots, side, seconds
        self._chunks = side // 2, side // 4
        self.times: dict[Any, list[float]] = defaultdict(list)

    def on_every_slot(self, function: Callable[[int], Any]) -> list[Any]:
        tasks = {
            key: TaggedTask(key, function, slot, tag=Tag(0, 1, affinity=(slot + 0.5) / self._slots))
            for slot in range(self._slots)
            for key in [("rates", slot)]
        }
        return run(tasks, list(tasks), {})[0]

    def _time(self, name: Any, probe: Any, *args: Any, timer: Timer = probes.seconds_each) -> None:
        """A folder among `args` stands for one below it for each slot."""
        each = self.on_every_slot(partial(_timed, timer, self._seconds, probe, args))
        self.times[name].append(statistics.harmonic_mean(each) if all(each) else statistics.mean(each))

    def _time_cpu(self, name: str, probe: Any, *args: Any) -> None:
        self._time((name, "cpu"), probe, *args, timer=probes.cpu_seconds_each)

    def time_kernels(self) -> None:
        side = self._side
        for depth in {min(depth, side // 2) for depth in _DEPTHS}:
            self._time(("gemm", depth), probes.gemm, np.dtype("f8"), side, depth)
            self._time(("gemm_single", depth), probes.gemm, np.dtype("f4"), side, depth)
        for columns in {min(columns, side // 4) for columns in _COLUMNS}:
            self._time(("tsqr_r", columns), probes.tsqr, side, columns, False)
            self._time(("tsqr_q", columns), probes.tsqr, side, columns, True)
            self._time(("tsqr_fit", columns), probes.tsqr, side, columns, False, True)
        for steps in _STEPS:
            self._time(("stencil", steps), probes.stencil, side, steps)
        self._time("elementwise", probes.elementwise, side)
        self._time_cpu("elementwise", probes.elementwise, side)
        self._time("fresh", probes.fresh_memory, side)

    def time_store(self) -> None:
        """Nothing is deleted before the end, since a server may go on with that for a while."""
        root, large = self._folder.child("store"), ((self._side,) * 2, self._chunks)
        for size, shapes in {"few": _FEW_SMALL, "many": _MANY_SMALL, "large": large}.items():
            folder = root.child(size)
            self._time(f"write {size}", probes.writing, folder, *shapes)
            self._time(f"read {size}", probes.reading, folder, *shapes)
            if size != "few":
                self._time_cpu(f"read {size}", probes.reading, folder, *shapes)
                self._time_cpu(f"write {size}", probes.writing, root.child(f"{size}-again"), *shapes)
        self._time("latency", probes.round_trips, root.child("few"), "zarr.json")
        root.remove()

    def time_tasks(self, client: Client | None) -> None:
        def scheduler_time() -> float:
            return 0.0 if client is None else client.run_on_scheduler(_thread_time)

        count = min(_EMPTY_TASKS * self._slots, _MOST_EMPTY_TASKS) if self._seconds else self._slots
        keys, tag = [("rates-empty", i) for i in range(count)], Tag(0, 1, Cost())
        before, start = scheduler_time(), time.perf_counter()
        run({key: TaggedTask(key, int, tag=tag) for key in keys}, keys, {})
        self.times["task"].append((time.perf_counter() - start) / math.ceil(count / self._slots))
        self.times["scheduler"].append((scheduler_time() - before) / count)

    def time_link(self, client: Client | None) -> None:
        """Each worker fetches an array from the next, for each of its threads."""
        if client is None or len(threads := client.nthreads()) < 2:
            return
        workers, size = sorted(threads), self._side**2
        pairs = [(x, workers[i - 1]) for i, x in enumerate(workers) for _ in range(threads[x])]
        arrays = [client.submit(np.full, size, 0.1, workers=[source], pure=False) for _, source in pairs]
        wait(arrays)
        start = time.perf_counter()
        client.gather([client.submit(len, x, workers=[to]) for x, (to, _) in zip(arrays, pairs, strict=True)])
        self.times["link"].append((time.perf_counter() - start) / (8 * size))

    def rates(self, blas_threads: int) -> Rates:
        times = {name: statistics.median(values) for name, values in self.times.items()}
        entries: dict[str, Any] = {
            kernel: tuple(sorted((name[1], 1 / x) for name, x in times.items() if name[0] == kernel))
            for kernel in KERNELS
        }
        object_bytes = 8 * math.prod(self._chunks)
        for action in ("read", "write"):
            many, large = (Price(times[x], times[x, "cpu"]) for x in (f"{action} many", f"{action} large"))
            # A large object takes a request too. Noise must not leave its bytes free of charge.
            request = times[f"{action} few"], many.cpu_seconds
            rest = (max(x - y, x / 4) / object_bytes for x, y in zip(large, request, strict=True))
            entries |= {f"{action}_request": many, f"{action}_byte": Price(*rest)}
        return Rates(
            store=self._folder.kind,
            slots=self._slots,
            blas_threads=blas_threads,
            elementwise_byte=Price(times["elementwise"], times["elementwise", "cpu"]),
            latency_seconds=times["latency"],
            fresh_bytes_per_second=1 / times["fresh"],
            link_bytes_per_second=1 / times["link"] if "link" in times else None,
            task_seconds=times["task"],
            scheduler_seconds=times["scheduler"],
            call_seconds=times["call"],
            **entries,
        )


def _thread_time() -> float:
    return time.thread_time()
