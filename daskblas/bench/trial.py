"""One case with its inputs in place: a timed and checked run of any contender."""

from __future__ import annotations

import importlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import wait
from threadpoolctl import threadpool_limits

import daskblas
from daskblas._compat.tasks import cpu_count
from daskblas.bench import loops
from daskblas.bench.cases import OURS, SLOW_BYTES_PER_SECOND, Case
from daskblas.bench.checks import Check
from daskblas.bench.clusters import CORES, Workers, counting, paused, warm_up
from daskblas.bench.testbed import Testbed

Figures = dict[str, float]
_COUNTS = ("bytes_read", "bytes_written", "requests")


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that it takes, and what it gives."""
    getattr(os, "sync", int)()  # so that no earlier output is still being flushed
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def _load(packages: tuple[str, ...]) -> None:
    for name in packages:
        importlib.import_module(name)


class Trial:
    """With `empty`, the stored inputs have no chunks, which is enough for `build` and `plan`.

    dask.array is stopped when it has worked on a whole job for `limit` seconds.
    """

    def __init__(self, case: Case, testbed: Testbed, empty: bool = False, limit: float | None = None) -> None:
        self._problem, self._scenario, self._job = case.problem, case.scenario, case.problem.job
        self._testbed, self._limit = testbed, limit
        self.client, self.store = testbed.client(case.scenario.workers), testbed.store(case.scenario)
        self._is_remote = self.client is not None and self.client.cluster is None
        self.cores = CORES if self.client is None else sum(self.client.nthreads().values())
        self._checks: dict[Any, Check] = {}
        self._folders = ExitStack()
        folder = self._folders.enter_context(self.store.new_folder()) if empty else self.store.folder
        with self._untimed():
            encoding = case.scenario.encoding
            self._urls = [x.write(folder, self.store.direct, encoding, empty) for x in case.problem.inputs]
            self._stored = [
                x.open(url, self.store.direct) for x, url in zip(case.problem.inputs, self._urls, strict=True)
            ]
            self._held = [
                x.compute() if source.small else None
                for x, source in zip(self._stored, case.problem.inputs, strict=True)
            ]
        if case.scenario.store == "memory":
            self._held = [da.from_array(y, x.chunks) for x, y in zip(self._stored, self._loaded, strict=True)]
        elif case.scenario.store == "cluster":
            wait(held := list(dask.persist(*self._stored)))
            self._held = held
        self._warm: set[str] | None = None

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *error: Any) -> None:
        self._held = []
        vars(self).pop("_loaded", None)
        self._folders.close()

    def _warm_up(self) -> None:
        """Before the first run, and again if one has cost a worker its life."""
        workers = set() if self.client is None else set(self.client.nthreads())
        if workers == self._warm:
            return
        if self.client is not None and self._warm is not None and not self._is_remote:
            self.client.wait_for_workers(len(self._warm), timeout=60)
            workers = set(self.client.nthreads())
            warm_up(self.client)
        if self._problem.compiles:
            loops.load_kernels()
            if self.client is not None:
                self.client.run(loops.load_kernels)
        if self._job is not None and self.client is not None:
            self.client.run(_load, self._job.needs)
        self._warm = workers

    def _renew_cluster(self) -> None:
        """A peer that failed may leave workers dead, paused or still busy."""
        if self.client is not None and not self._is_remote:
            self._testbed.close_cluster()
            self.client, self._warm = self._testbed.client(self._scenario.workers), None

    def _untimed(self) -> AbstractContextManager[Any]:
        """Threads are quicker than a local cluster, and leave its workers' memory as it is."""
        return nullcontext() if self._is_remote else dask.config.set(scheduler="threads")

    @cached_property
    def _loaded(self) -> list[Any]:
        arrays = [np.empty(x.shape, x.dtype) for x in self._stored]
        da.store(self._stored, arrays, lock=False, scheduler="threads")
        return arrays

    def _arguments(self, from_zarr: Callable[..., Any], **options: Any) -> list[Any]:
        return [
            from_zarr(url, **options) if held is None else held
            for url, held in zip(self._urls, self._held, strict=True)
        ]

    def _call(self, contender: str, arguments: Any) -> list[Any]:
        results = self._problem.ways[contender](*arguments)
        return list(results) if isinstance(results, tuple) else [results]

    @cached_property
    def _plain_urls(self) -> list[str]:
        assert self._job is not None
        with self._untimed():
            return [x.write(self.store.folder, self.store.direct, "raw") for x in self._job.plain_inputs]

    def _open(self, contender: str) -> list[Any]:
        options = self.store.options
        if contender == "plain":
            return [daskblas.from_zarr(url, storage_options=options) for url in self._plain_urls]
        if self._job is not None:
            sources = dict(zip(self._urls, self._problem.inputs, strict=True))
            return list(self._job.prepare(*self._arguments(lambda url: sources[url].open(url, options))))
        if contender == "daskblas":
            return self._arguments(daskblas.from_zarr, storage_options=options)
        return self._arguments(da.from_zarr, storage_options=options, chunks=self._problem.dask_chunks)

    def build(self, contender: str = "daskblas") -> list[da.Array]:
        """The lazy results of daskblas or of dask.array, from the opening of the inputs on."""
        return self._call(contender, self._open(contender))

    def plan(self) -> daskblas.Plan:
        return daskblas.explain(*self.build())

    def run(self, contender: str) -> Figures:
        """Raises `WrongResultError` rather than give the figures of a wrong result."""
        self._warm_up()
        with self.store.new_folder() as folder, warnings.catch_warnings():
            if contender not in OURS:
                warnings.simplefilter("ignore")
            measure = {"ram": self._in_ram, "cubed": self._with_cubed}.get(contender, self._with_dask)
            is_fragile = contender == "dask" and self._job is not None
            try:
                figures, results = measure(contender, folder)
            except Exception:
                if is_fragile:
                    self._renew_cluster()
                raise
            if is_fragile and figures.get("restarts"):
                self._renew_cluster()
            return figures | {"error": self._error(contender, results)}

    def _error(self, contender: str, results: list[Any]) -> float:
        """A result is an array, or the URL of one."""
        if self._scenario.store == "cluster":
            results = list(dask.compute(*results))
        arrays = [
            da.from_zarr(x, storage_options=self.store.direct)
            if isinstance(x, str)
            else da.from_array(np.asarray(x), name=False)
            for x in results
        ]
        checker = self._problem.checker_of.get(contender, self._problem.checker)
        with self._untimed():
            if checker not in self._checks:
                self._checks[checker] = checker(*self._stored)
            return self._checks[checker](*arrays)

    @contextmanager
    def _in_this_process(self, blas_threads: int) -> Iterator[None]:
        with paused(self.client), threadpool_limits(blas_threads, user_api="blas"):
            yield

    def _in_ram(self, contender: str, folder: str) -> tuple[Figures, list[Any]]:
        arguments, threads = self._problem.in_ram(*self._loaded), min(self.cores, cpu_count())
        if self._problem.compiles:
            loops.use_threads(threads)
        with self._in_this_process(threads):
            seconds, results = timed(lambda: self._call(contender, arguments))
        return {"seconds": seconds}, results

    def _with_cubed(self, contender: str, folder: str) -> tuple[Figures, list[Any]]:
        """On as many threads as the cluster has, each allowed the memory of one of those."""
        import cubed

        workers = self._scenario.workers or Workers()
        spec = cubed.Spec(
            work_dir=folder,
            allowed_mem=workers.memory // workers.threads,
            executor_name="threads",
            executor_options={"max_workers": self.cores},
            zarr_compressor=None,
        )

        def work() -> list[str]:
            results = self._call(contender, self._arguments(cubed.from_zarr, spec=spec))
            cubed.store(results, urls := [f"{folder}/{i}.zarr" for i in range(len(results))])
            return urls

        with self._in_this_process(blas_threads=1):
            seconds, results = timed(work)
        return {"seconds": seconds}, results

    def _with_dask(self, contender: str, folder: str) -> tuple[Figures, list[Any]]:
        """Without a client, dask.array gets one BLAS thread a task, as it advises. daskblas sees to that."""
        figures: Figures = {}
        opened = [] if self._job is None else self._open(contender)
        first = self._job.plain_first if self._job is not None and contender == "plain" else None

        def work() -> tuple[list[da.Array], list[Any]]:
            earlier = [] if first is None else [first(*opened)]
            urls = self._finish(contender, earlier, f"{folder}/first", figures) if earlier else []
            start = time.perf_counter()
            stored = [daskblas.from_zarr(url, storage_options=self.store.options) for url in urls]
            lazy = self._call(contender, opened + stored) if opened else self.build(contender)
            figures["build_seconds"] = time.perf_counter() - start
            return earlier + lazy, self._finish(contender, lazy, folder, figures)

        before = self.store.counters()
        threads = min(self.cores, cpu_count()) if contender in OURS else 1
        with threadpool_limits(threads, user_api="blas"), counting(self.client) as counts:
            figures["seconds"], (lazy, results) = timed(work)
        figures |= counts | {name: count - before[name] for name, count in self.store.counters().items()}
        if "://" in self.store.folder:  # the system's count leaves out sockets
            figures.pop("file_bytes_read", None)
        if self._job is not None and "bytes_read" in figures:  # it leaves out what Dask's own tasks read
            figures["reported_bytes_read"] = figures.pop("bytes_read")
        if self._scenario.store == "slow":
            figures |= self._transfer_times(figures)
        if contender == "dask":
            figures["tasks"] = len(set().union(*(x.dask for x in lazy)))
        else:
            plan = daskblas.explain(*lazy)
            figures |= {"tasks": plan.tasks} | {f"planned_{name}": getattr(plan, name) for name in _COUNTS}
            if plan.seconds is not None:
                figures["predicted_seconds"] = plan.seconds
        return figures, results

    def _finish(self, contender: str, lazy: list[da.Array], folder: str, figures: Figures) -> list[Any]:
        if self._scenario.store == "memory" or not self._problem.is_stored:
            return list(dask.compute(*lazy))
        if self._scenario.store == "cluster":
            wait(held := list(dask.persist(*lazy)))
            return held
        outputs, options = {f"{folder}/{i}.zarr": x for i, x in enumerate(lazy)}, self.store.options
        if contender in OURS:
            report = daskblas.to_zarr_many(outputs, options)
            found = {name: getattr(report, name) for name in _COUNTS}
            found |= {f"{name}_seconds": spent for name, spent in report.seconds_by_phase.items()}
            figures |= {name: figures.get(name, 0) + amount for name, amount in found.items()}
        else:
            how = {"storage_options": options, "compressors": None, "compute": False}
            self._compute_in_time([x.to_zarr(url, **how) for url, x in outputs.items()])
        return list(outputs)

    def _compute_in_time(self, writes: list[Any]) -> None:
        if self._job is None or self.client is None:
            dask.compute(writes)
            return
        futures = self.client.compute(writes)
        try:
            wait(futures, timeout=self._limit)
        except TimeoutError:
            self.client.cancel(futures)
            raise TimeoutError(f"it was stopped after {self._limit:g} s: raise --limit to wait") from None
        self.client.gather(futures)

    def _transfer_times(self, figures: Figures) -> Figures:
        """What the bytes through the proxy take, if all workers use their bandwidth all the time."""
        rate = SLOW_BYTES_PER_SECOND * (self._scenario.workers.count if self._scenario.workers else 1)
        down, up = figures["store_bytes_read"] / rate, figures["store_bytes_written"] / rate
        return {"download_seconds": down, "upload_seconds": up, "transfer_seconds": down + up}
