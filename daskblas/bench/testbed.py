"""The folders, servers and cluster that the cases run on. Each starts when first needed, and is shared."""

from __future__ import annotations

import importlib.util
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import dask
import fsspec
from distributed import Client

from daskblas._compat.distributed import system_memory
from daskblas.bench.cases import SLOW_BYTES_PER_SECOND, SLOW_LATENCY_SECONDS, Case, Scenario
from daskblas.bench.clusters import CORES, Workers, local_cluster, warm_up
from daskblas.bench.proxy import slow_proxy
from daskblas.bench.servers import BUCKET, S3Server, s3_server
from daskblas.cluster.machine import scratch_root
from daskblas.core.summary import format_bytes
from daskblas.errors import UsageError
from daskblas.storage.locate import locate

_FOLDER = "daskblas-bench-1"  # the number changes when the values of an input do
_RUN = "run-"


@dataclass(frozen=True)
class Store:
    """The contenders use `options`. Preparing and checking use `direct`, which nothing slows."""

    folder: str
    options: dict[str, Any] | None = None
    direct: dict[str, Any] | None = None
    counters: Callable[[], dict[str, float]] = dict
    ends_at_interrupt: bool = False

    @contextmanager
    def new_folder(self) -> Iterator[str]:
        """It is removed afterwards."""
        url, is_reachable = f"{self.folder}/{_RUN}{uuid.uuid4().hex}", True
        try:
            yield url
        except KeyboardInterrupt:
            is_reachable = not self.ends_at_interrupt
            raise
        finally:
            if is_reachable:
                fs, path = fsspec.core.url_to_fs(url, **self.direct or {})
                fs.invalidate_cache()
                with suppress(FileNotFoundError):
                    fs.rm(path, recursive=True)


class Testbed(ExitStack):
    """Inputs are kept in a folder of their own in `place`, or without one are removed at the end.

    The cluster at `scheduler` takes the place of every local one with several workers.
    """

    def __init__(self, place: str | None = None, scheduler: str | None = None) -> None:
        super().__init__()
        if place is not None:
            locate(place)  # refuses what is no location
            place = place.rstrip("/") if "://" in place else os.path.abspath(place)
        self._place, self._scheduler = place, scheduler
        self._cluster = ExitStack()
        self._running: tuple[Workers | None, Client | None] | None = None

    def __exit__(self, *error: Any) -> Any:
        try:
            self._cluster.close()
        finally:
            super().__exit__(*error)

    def obstacle(self, case: Case, contender: str = "daskblas") -> str | None:
        """Why this cannot run here."""
        scenario, workers = case.scenario, case.scenario.workers
        if scenario.store in ("s3", "slow"):
            if self._scheduler:
                return "it needs a local cluster: measure your own S3 with --data s3://..."
            if shutil.which("minio") is None:
                return "it needs minio on PATH (conda-forge has it as minio-server)"
        if workers and not self._is_given(workers) and workers.count * workers.memory > system_memory():
            return f"it needs {format_bytes(workers.count * workers.memory)} of memory"
        if (job := case.problem.job) is not None:
            if missing := [name for name in job.needs if importlib.util.find_spec(name) is None]:
                return f"it needs {' and '.join(missing)}: pip install {' '.join(missing)}"
            if job.is_local and "://" in (self._place or ""):
                return "its files must be on disk: give --data a folder"
        if contender == "ram" and 3 * sum(x.values().nbytes for x in case.problem.inputs) > system_memory():
            return "it does not fit this machine's memory"
        if contender == "cubed":
            if importlib.util.find_spec("cubed") is None:
                return "Cubed is not installed"
            if self._is_given(workers) or scenario.store != "place" or "://" in (self._place or ""):
                return "Cubed is measured only from zarr to zarr, on this machine's cores and disk"
        return None

    def _is_given(self, workers: Workers | None) -> bool:
        return bool(self._scheduler and workers and workers.count > 1)

    def client(self, workers: Workers | None) -> Client | None:
        """Makes it the active one, and closes any other."""
        wanted = Workers() if self._is_given(workers) else workers
        if self._running is None or self._running[0] != wanted:
            self.close_cluster()
            self._running = wanted, self._start(wanted)
        return self._running[1]

    def close_cluster(self) -> None:
        """Of a given one, only the client."""
        self._running = None
        self._cluster.close()

    def _start(self, workers: Workers | None) -> Client | None:
        if workers is not None and not self._is_given(workers):
            return self._cluster.enter_context(local_cluster(workers))
        if workers is None:
            self._cluster.enter_context(dask.config.set(scheduler="threads", num_workers=CORES))
            client = None
        else:
            client = self._cluster.enter_context(Client(self._scheduler))
            self._check_workers(client)
        warm_up(client)
        return client

    def _check_workers(self, client: Client) -> None:
        if not client.nthreads():
            raise UsageError("the cluster has no workers")
        if "://" not in (folder := self._at_place.folder):
            with tempfile.NamedTemporaryFile(dir=folder) as mark:
                if not all(client.run(os.path.exists, mark.name).values()):
                    raise UsageError(f"not every worker sees {folder}: give --data a place that all share")

    def store(self, scenario: Scenario) -> Store:
        if scenario.store == "slow":
            return self._behind_proxy
        return self._on_minio if scenario.store == "s3" else self._at_place

    @cached_property
    def _local_folder(self) -> str:
        if self._place is not None and "://" not in self._place:
            Path(folder := os.path.join(self._place, _FOLDER)).mkdir(parents=True, exist_ok=True)
            return folder
        Path(scratch_root()).mkdir(parents=True, exist_ok=True)
        return self.enter_context(tempfile.TemporaryDirectory(prefix="daskblas-bench-", dir=scratch_root()))

    @cached_property
    def _at_place(self) -> Store:
        return Store(f"{self._place}/{_FOLDER}" if "://" in (self._place or "") else self._local_folder)

    @cached_property
    def _server(self) -> S3Server:
        return self.enter_context(s3_server(os.path.join(self._local_folder, "minio")))

    @cached_property
    def _on_minio(self) -> Store:
        server = self._server
        fs = server.filesystem()
        for left_by_an_interrupt in (x for x in fs.ls(BUCKET) if x.startswith(f"{BUCKET}/{_RUN}")):
            fs.rm(left_by_an_interrupt, recursive=True)
        return Store(
            f"s3://{BUCKET}", server.options, server.options, server.counters, ends_at_interrupt=True
        )

    @cached_property
    def _behind_proxy(self) -> Store:
        proxy = self.enter_context(slow_proxy(self._server.port, SLOW_LATENCY_SECONDS, SLOW_BYTES_PER_SECOND))
        names = {"requests": "store_requests", "down": "store_bytes_read", "up": "store_bytes_written"}
        return replace(
            self._on_minio,
            options=replace(self._server, port=proxy.port).options,
            counters=lambda: {names[name]: count for name, count in proxy.counters().items()},
        )
